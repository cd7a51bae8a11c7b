"""A request's tensors as the reference's arrays."""

from typing import Any

import numpy as np

from flforensics.wire.model import BFLOAT16, Model, Tensor, chunks_of, dtype_name


def _array(tensor: dict[str, Any]) -> Tensor:
    name = tensor["dtype"]
    dtype = BFLOAT16 if name == "bfloat16" else np.dtype(name).newbyteorder("<")
    return np.frombuffer(bytes.fromhex(tensor["data"]), dtype).reshape(tensor["shape"])


def read_model(tensors: list[dict[str, Any]]) -> Model:
    return {tensor["name"]: _array(tensor) for tensor in tensors}


def write_model(model: Model) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": dtype_name(tensor),
            "shape": list(tensor.shape),
            "data": b"".join(chunks_of(tensor)).hex(),
        }
        for name, tensor in model.items()
    ]
