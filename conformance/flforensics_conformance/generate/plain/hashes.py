"""Digests (ENC-9), and the recursive definitions of RFC 9162, section 2.1."""

import hashlib
from collections.abc import Sequence
from typing import Any

from flforensics_conformance.generate.plain.cbor import cbor


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def noise(label: str, length: int = 32) -> bytes:
    """Arbitrary bytes, the same on every run."""
    return hashlib.shake_256(label.encode()).digest(length)


def flipped(data: bytes, at: int = -1) -> bytes:
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


def preimage(label: str, *values: Any) -> bytes:
    return cbor([f"flf/1/{label}", *values])


def node(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right)


def _split(size: int) -> int:
    k = 1
    while 2 * k < size:
        k *= 2
    return k


def mth(leaves: Sequence[bytes]) -> bytes:
    if len(leaves) <= 1:
        return sha256(b"\x00" + leaves[0] if leaves else b"")
    k = _split(len(leaves))
    return node(mth(leaves[:k]), mth(leaves[k:]))


def path(m: int, leaves: Sequence[bytes]) -> list[bytes]:
    if len(leaves) == 1:
        return []
    k = _split(len(leaves))
    if m < k:
        return [*path(m, leaves[:k]), mth(leaves[k:])]
    return [*path(m - k, leaves[k:]), mth(leaves[:k])]


def subproof(m: int, leaves: Sequence[bytes], b: bool = True) -> list[bytes]:
    if m == len(leaves):
        return [] if b else [mth(leaves)]
    k = _split(len(leaves))
    if m <= k:
        return [*subproof(m, leaves[:k], b), mth(leaves[k:])]
    return [*subproof(m - k, leaves[k:], False), mth(leaves[:k])]
