"""Tensors as bytes, and their digests (ENC-10 to ENC-12)."""

import struct
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from flforensics_conformance.generate.plain.cbor import cbor
from flforensics_conformance.generate.plain.hashes import mth, preimage
from flforensics_conformance.vector import Repeated

CHUNK_BYTES = 2**20
MAX_NUMBER = 2**63 - 1
# A complex value is two floats, and a bfloat16 is the upper half of a float32.
FORMATS = {
    "bool": "?",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
    "float16": "e",
    "bfloat16": "f",
    "float32": "f",
    "float64": "d",
    "complex64": "f",
    "complex128": "d",
}


def pack(dtype: str, values: Sequence[float]) -> bytes:
    start = 2 if dtype == "bfloat16" else 0
    return b"".join(struct.pack(f"<{FORMATS[dtype]}", value)[start:] for value in values)


def unpack(dtype: str, data: bytes) -> list[float]:
    if dtype == "bfloat16":
        data = b"".join(bytes(2) + data[at : at + 2] for at in range(0, len(data), 2))
    return [float(value) for (value,) in struct.iter_unpack(f"<{FORMATS[dtype]}", data)]


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    data: bytes | Repeated

    @property
    def content(self) -> bytes:
        if isinstance(self.data, bytes):
            return self.data
        return (self.data.unit * (self.data.length // len(self.data.unit) + 1))[: self.data.length]

    @property
    def leaf(self) -> bytes:
        data = bytes(map(bool, self.content)) if self.dtype == "bool" else self.content
        chunks = [data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES)]
        return cbor([self.name, self.dtype, self.shape, mth(chunks)])


def tensor(dtype: str, *values: float, name: str = "w") -> Tensor:
    return Tensor(name, dtype, [len(values)], pack(dtype, values))


def described(model: Sequence[Tensor]) -> list[dict[str, Any]]:
    return [each._asdict() for each in model]


def leaves(model: Sequence[Tensor]) -> list[bytes]:
    return [each.leaf for each in sorted(model, key=lambda each: each.name.encode())]


def model_preimage(model: Sequence[Tensor]) -> bytes:
    return preimage("model", len(model), mth(leaves(model)))


def number(value: float) -> int:
    scaled = value * 1e6
    if abs(scaled) >= 2**63:
        return MAX_NUMBER if scaled > 0 else -MAX_NUMBER
    return round(Fraction(scaled))
