"""Flower's arrays as tensors, without a copy."""

import math
from functools import lru_cache
from io import BytesIO
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.lib import format as npy

from flforensics.errors import InputError
from flforensics.wire.model import Model, Tensor, dtype_name

NUMPY = "numpy.ndarray"
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit


@lru_cache(maxsize=4096)
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = BytesIO(header)
    readers = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
    return readers[npy.read_magic(stream)](stream)


def tensor_of(array: Array) -> Tensor:
    """What `array.numpy()` would give. Only the npy header counts, as it does there."""
    data = array.data
    if array.stype != NUMPY:
        raise InputError(f"an array is serialised as {array.stype[:40]!r}, not as {NUMPY}")
    length_end = 10 if data[6:7] == b"\x01" else 12
    start = length_end + int.from_bytes(data[8:length_end], "little")
    try:
        shape, fortran, dtype = _read_header(data[: min(start, _MAX_HEADER_BYTES)])
        if dtype.kind not in "biufc" or min(shape, default=0) < 0:
            raise ValueError(f"{dtype} of shape {shape}")
        flat = np.frombuffer(data, dtype, math.prod(shape), start)
        tensor = flat.reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # NumPy's header parser lets errors of many types through
        raise InputError(f"an array is not a numeric npy array: {error}") from error
    dtype_name(tensor)
    return tensor


def model_of(record: ArrayRecord) -> dict[str, Tensor]:
    return {name: tensor_of(array) for name, array in record.items()}


def record_of(model: Model) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor) for name, tensor in model.items()})
