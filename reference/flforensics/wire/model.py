"""The model digest (ENC-10, ENC-11): a hash tree over each tensor's little-endian C-order bytes."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flforensics.errors import InputError
from flforensics.wire import cbor, merkle
from flforensics.wire.hashing import CHUNK_BYTES, labelled

Tensor = NDArray[Any]
Model = Mapping[str, Tensor]

# NumPy has no bfloat16: view the raw 16-bit words as this.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}
_WIDTHS = {"b": (1,), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8, 16)}


def dtype_name(tensor: Tensor) -> str:
    dtype = tensor.dtype
    if dtype.itemsize in _WIDTHS.get(dtype.kind, ()):
        return "bool" if dtype.kind == "b" else f"{_KINDS[dtype.kind]}{dtype.itemsize * 8}"
    if dtype == BFLOAT16:
        return "bfloat16"
    raise InputError(f"tensors of type {dtype} are not supported")


def dtype_named(name: str) -> np.dtype[Any]:
    """As it is stored: little-endian."""
    return BFLOAT16 if name == "bfloat16" else np.dtype(name).newbyteorder("<")


def values(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Elements `start` to `stop` in C order; a view where the memory layout allows."""
    return tensor.reshape(-1)[start:stop] if tensor.flags.c_contiguous else tensor.flat[start:stop]


def numeric(tensor: Tensor) -> Tensor:
    """The same numbers, in a type that NumPy computes with."""
    if tensor.dtype == BFLOAT16:
        return np.asarray(tensor["bfloat16"].astype(np.uint32) << 16).view(np.float32)
    return tensor


def loaded(model: Model) -> dict[str, Tensor]:
    """As real arrays, if its tensors are read on demand."""
    return {name: values(t, 0, t.size).reshape(t.shape) for name, t in model.items()}


def _chunk(tensor: Tensor, start: int) -> memoryview:
    part = values(tensor, start, start + CHUNK_BYTES // tensor.itemsize)
    if part.dtype.kind == "b":
        part = part.view(np.uint8) != 0
    return part.astype(part.dtype.newbyteorder("<"), copy=False).view(np.uint8).data


def _starts(tensor: Tensor) -> range:
    return range(0, tensor.size, CHUNK_BYTES // tensor.itemsize)


def chunks_of(tensor: Tensor) -> Iterator[memoryview]:
    return (_chunk(tensor, start) for start in _starts(tensor))


def _chunk_hash(chunk: tuple[Tensor, int]) -> bytes:
    return merkle.leaf_hash(_chunk(*chunk))


def model_digest(model: Model) -> bytes:
    names = sorted(model)  # code point order is UTF-8 byte order
    dtypes = [dtype_name(model[name]) for name in names]
    starts = [_starts(model[name]) for name in names]
    chunks = [(model[name], at) for name, each in zip(names, starts, strict=True) for at in each]
    if sum(tensor.nbytes for tensor in model.values()) > 4 * CHUNK_BYTES:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            hashes = pool.map(_chunk_hash, chunks)
    else:
        hashes = map(_chunk_hash, chunks)
    leaves = (
        cbor.encode([name, dtype, model[name].shape, merkle.root([*islice(hashes, len(each))])])
        for name, dtype, each in zip(names, dtypes, starts, strict=True)
    )
    return labelled("model", len(names), merkle.root_of(leaves))


def layout_digest(model: Model) -> bytes:
    """Binds the order of the tensors, for code that takes them by position."""
    return labelled("layout", list(model))


def update_digest(nonce: bytes, update: Model) -> bytes:
    return labelled("update", nonce, model_digest(update))
