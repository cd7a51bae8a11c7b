"""Merkle trees of RFC 9162, section 2.1 (ENC-8). Functions take leaf hashes, not leaves."""

from collections.abc import Iterable, Sequence
from hashlib import sha256


def leaf_hash(leaf: bytes | memoryview) -> bytes:
    digest = sha256(b"\x00")
    digest.update(leaf)
    return digest.digest()


def _node(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


class Tree:
    """Every level is kept, so that each proof costs only its own length."""

    def __init__(self, hashes: Sequence[bytes]) -> None:
        self._levels = [level := list(hashes)]
        while len(level) > 1:
            unpaired = level[-1:] if len(level) % 2 else []
            self._levels.append(level := [*map(_node, level[::2], level[1::2]), *unpaired])
        self.root = level[0] if level else sha256().digest()

    def proof(self, index: int) -> list[bytes]:
        if not 0 <= index < len(self._levels[0]):
            raise IndexError(f"no leaf {index} in a tree of {len(self._levels[0])}")
        siblings = ((level, index >> height ^ 1) for height, level in enumerate(self._levels))
        return [level[at] for level, at in siblings if at < len(level)]


def root(hashes: Sequence[bytes]) -> bytes:
    return Tree(hashes).root


def root_of(leaves: Iterable[bytes]) -> bytes:
    return root([leaf_hash(leaf) for leaf in leaves])


def inclusion_proof(hashes: Sequence[bytes], index: int) -> list[bytes]:
    return Tree(hashes).proof(index)


def _climb(
    index: int, last: int, start: bytes, path: Sequence[bytes]
) -> tuple[bytes, bytes] | None:
    """Roots of the tree that ends at node `index` and of the whole, if the path's length fits."""
    prefix = whole = start
    for sibling in path:
        if last == 0:
            return None
        if index & 1 or index == last:
            prefix, whole = _node(sibling, prefix), _node(sibling, whole)
            while index and not index & 1:
                index, last = index >> 1, last >> 1
        else:
            whole = _node(whole, sibling)
        index, last = index >> 1, last >> 1
    return (prefix, whole) if last == 0 else None


def verify_inclusion(
    leaf: bytes, index: int, size: int, proof: Sequence[bytes], expected_root: bytes
) -> bool:
    if not 0 <= index < size or any(len(digest) != 32 for digest in (leaf, *proof)):
        return False
    roots = _climb(index, size - 1, leaf, proof)
    return roots is not None and roots[1] == expected_root


def verify_consistency(
    old_size: int, size: int, old_root: bytes, new_root: bytes, proof: Sequence[bytes]
) -> bool:
    if not 0 < old_size <= size or any(len(digest) != 32 for digest in (old_root, *proof)):
        return False
    if old_size == size:
        return not proof and old_root == new_root
    if not proof:
        return False
    start, *path = [old_root, *proof] if old_size.bit_count() == 1 else proof
    index, last = old_size - 1, size - 1
    while index & 1:
        index, last = index >> 1, last >> 1
    return _climb(index, last, start, path) == (old_root, new_root)
