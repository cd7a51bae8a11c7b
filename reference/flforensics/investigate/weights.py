"""Model files, read without running anything in them. The content tells the format."""

import json
import math
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from flforensics.errors import InputError
from flforensics.wire.model import BFLOAT16, Model, Tensor, dtype_name

T = TypeVar("T")
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_SAFETENSORS: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    "C64": np.dtype("<c8"),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{
        f"{k}{bits}": np.dtype(f"<{k.lower()}{bits // 8}") for k in "IU" for bits in (8, 16, 32, 64)
    },
}


def read_model(path: Path) -> Model:
    with path.open("rb") as stream:
        start = stream.read(9)
    try:
        if start.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(path) as archive:
                is_torch = any(name.endswith("/data.pkl") for name in archive.namelist())
            model = _torch(path, is_zip=True) if is_torch else _npz(path)
        elif start[8:] == b"{":
            model = _safetensors(path, int.from_bytes(start[:8], "little"))
        elif start.startswith(b"\x80"):
            model = _torch(path, is_zip=False)
        else:
            raise ValueError("it is not safetensors, npz or a torch state dict")
        for name, tensor in model.items():
            name.encode(), dtype_name(tensor)
    except Exception as error:  # the parsers of NumPy and torch let errors of many types through
        raise InputError(f"{path} cannot be read as a model: {error}") from error
    return model


def _unique(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Another reader might take the other of two tensors with one name."""
    found: dict[str, T] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{name!r} is in it twice")
        found[name] = value
    return found


def _safetensors(path: Path, header_bytes: int) -> Model:
    data = np.memmap(path, np.uint8, "r").view(np.ndarray)
    if header_bytes > min(_MAX_HEADER_BYTES, data.size - 8):
        raise ValueError("its header is too long")
    header = json.loads(data[8 : 8 + header_bytes].tobytes(), object_pairs_hook=_unique)
    header.pop("__metadata__", None)
    body, model, at = data[8 + header_bytes :], {}, 0
    for name, info in sorted(header.items(), key=lambda entry: entry[1]["data_offsets"]):
        if info["dtype"] not in _SAFETENSORS:
            raise ValueError(f"tensors of type {info['dtype']} are not supported")
        dtype, shape = _SAFETENSORS[info["dtype"]], info["shape"]
        end = at + math.prod(shape) * dtype.itemsize
        if info["data_offsets"] != [at, end] or end > body.size or min(shape, default=0) < 0:
            raise ValueError(f"{name!r} is not where the header says")
        model[name], at = body[at:end].view(dtype).reshape(shape), end
    if at != body.size:
        raise ValueError("it has bytes that belong to no tensor")
    return model


def _npz(path: Path) -> Model:
    with np.load(path, allow_pickle=False) as archive:
        model = _unique((name, archive[name]) for name in archive.files)
    if not all(isinstance(tensor, np.ndarray) for tensor in model.values()):
        raise ValueError("it holds something other than arrays")
    # NumPy saves the bfloat16 of ml_dtypes as two opaque bytes.
    return {name: t.view(BFLOAT16) if t.dtype == np.dtype("V2") else t for name, t in model.items()}


def _torch(path: Path, is_zip: bool) -> Model:
    from pickle import UnpicklingError

    try:
        import torch
    except ImportError as error:
        raise ValueError("it needs torch: pip install torch, or convert it") from error

    def array(tensor: torch.Tensor) -> Tensor:
        if tensor.dtype is torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy().view(BFLOAT16)
        return tensor.numpy(force=True)

    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except UnpicklingError as error:  # torch's own message advises running the file's code
        raise ValueError("it holds more than tensors; save the model's state_dict()") from error
    if not isinstance(state, Mapping) or not all(
        isinstance(name, str) and isinstance(value, torch.Tensor) for name, value in state.items()
    ):
        raise ValueError("it is not a flat state dict; save the model's state_dict() alone")
    return {name: array(tensor) for name, tensor in state.items()}
