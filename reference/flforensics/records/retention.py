"""Retained models, and the authority's orders to keep or destroy them."""

import math
from enum import StrEnum
from functools import cached_property
from typing import Annotated

from flforensics.records.base import Party, Role, Round
from flforensics.wire.cose import Record
from flforensics.wire.hashing import CHUNK_BYTES
from flforensics.wire.schema import Id, Limit, Struct, Uint

# In a plan: the digest, in hex, of the samples that its detector or strategy trusts.
ROOT_SET_SETTING = "flf.root_set"
MAX_TENSORS = 1 << 16  # in one model or update


class Dtype(StrEnum):
    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"

    @cached_property
    def itemsize(self) -> int:
        return int("".join(filter(str.isdigit, self)) or 8) // 8


class TensorInfo(Struct):
    name: str
    dtype: Dtype
    shape: Annotated[tuple[Uint, ...], Limit(0, 64)]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def chunks(self) -> int:
        return -(-self.size_bytes // CHUNK_BYTES)


class Owner(StrEnum):
    INITIAL = "initial"
    CLIENT = "client"
    OUTPUT = "output"
    ROOT_SET = "root_set"


class Retained(Struct):
    """A model or an update. In a file, one frame for each of its tensors' chunks follows."""

    owner: Owner
    client: Party | None
    tensors: Annotated[tuple[TensorInfo, ...], Limit(0, MAX_TENSORS)]


class Hold(Record, author=Role.AUTHORITY):
    """A legal hold on one run, or on all. A later one for the same scope replaces it."""

    experiment: Id | None
    active: bool
    time_us: Uint


class Tombstone(Record, author=Role.AUTHORITY):
    """Orders the erasure of what is retained so far. A field that is left out means "every"."""

    experiment: Id | None
    round: Round | None
    client: Party | None
    time_us: Uint

    def covers(self, experiment: bytes, round_: int, owner: Owner, client: str | None) -> bool:
        if self.experiment not in (None, experiment) or self.round not in (None, round_):
            return False
        if self.client is not None:
            return client == self.client
        return owner not in (Owner.INITIAL, Owner.ROOT_SET) or self.round is None
