"""Merkle roots, inclusion proofs and consistency proofs (ENC-8)."""

from collections.abc import Iterator, Sequence
from typing import Any

from flforensics_conformance.generate.plain.hashes import (
    flipped,
    mth,
    node,
    noise,
    path,
    sha256,
    subproof,
)
from flforensics_conformance.vector import Vector

RULES = ("ENC-8",)
LEAVES = [b"leaf %d" % index for index in range(13)]


def _root(name: str, leaves: Sequence[bytes]) -> Vector:
    request = {"op": "merkle_root", "leaves": leaves}
    working = {"leaf_hashes": [mth([leaf]) for leaf in leaves]}
    return Vector(f"root-of-{name}", RULES, False, request, {"root": mth(leaves)}, working)


def _proof(name: str, valid: bool, request: dict[str, Any]) -> Vector:
    return Vector(name, RULES, not valid, request, {"valid": valid})


def _inclusion(index: int, size: int) -> dict[str, Any]:
    leaves = LEAVES[:size]
    facts = {"leaf": leaves[index], "index": index, "size": size}
    return {"op": "merkle_inclusion", **facts, "path": path(index, leaves), "root": mth(leaves)}


def _consistency(old_size: int, size: int) -> dict[str, Any]:
    old = {"old_size": old_size, "old_root": mth(LEAVES[:old_size])}
    new = {"size": size, "root": mth(LEAVES[:size]), "path": subproof(old_size, LEAVES[:size])}
    return {"op": "merkle_consistency", **old, **new}


def _damaged(good: dict[str, Any]) -> dict[str, dict[str, Any]]:
    first, second, *rest = hashes = good["path"]
    changes: dict[str, dict[str, Any]] = {
        "root-changed": {"root": flipped(good["root"])},
        "first-hash-changed": {"path": [flipped(first), second, *rest]},
        "last-hash-changed": {"path": [*hashes[:-1], flipped(hashes[-1])]},
        "hashes-swapped": {"path": [second, first, *rest]},
        "hash-dropped": {"path": hashes[:-1]},
        "hash-added": {"path": [*hashes, noise("hash")]},
        "hash-of-33-bytes": {"path": [first + b"\x00", second, *rest]},
        "path-empty": {"path": []},
        "size-doubled": {"size": 2 * good["size"]},
    }
    return {name: good | change for name, change in changes.items()}


def _bad_inclusions() -> dict[str, dict[str, Any]]:
    good, lone, pair = _inclusion(2, 7), _inclusion(0, 1), _inclusion(1, 2)
    last, inner = _inclusion(3, 4), mth(LEAVES[:1]) + mth(LEAVES[1:2])
    extra, long = noise("hash"), noise("hash", 33)
    return _damaged(good) | {
        "leaf-changed": good | {"leaf": flipped(good["leaf"])},
        "leaf-given-as-its-hash": good | {"leaf": mth([good["leaf"]])},
        "index-of-the-sibling": good | {"index": 3},
        "index-plus-2-to-the-32": good | {"index": 2 + 2**32},
        "index-equals-size": lone | {"index": 1},
        "index-past-size-with-the-same-low-bits": last | {"index": 7},
        "size-zero": lone | {"size": 0},
        "inner-node-given-as-a-leaf": lone | {"leaf": inner, "root": mth(LEAVES[:2])},
        "leaf-hashed-without-its-prefix": lone | {"root": sha256(lone["leaf"])},
        # These three do hash to their roots.
        "path-too-short-for-the-size": pair | {"size": 4},
        "path-too-long-for-the-size": lone | {"path": [extra], "root": node(extra, lone["root"])},
        "root-made-with-a-long-hash": pair | {"path": [long], "root": node(long, mth(LEAVES[1:2]))},
    }


def _bad_consistencies() -> dict[str, dict[str, Any]]:
    good, same, full = _consistency(3, 7), _consistency(4, 4), _consistency(4, 7)
    return _damaged(good) | {
        "old-root-changed": good | {"old_root": flipped(good["old_root"])},
        "old-root-of-a-full-tree-changed": full | {"old_root": flipped(full["old_root"])},
        "old-root-of-a-full-tree-in-the-path": full | {"path": [full["old_root"], *full["path"]]},
        "old-size-changed": good | {"old_size": 4},
        "old-size-zero": same | {"old_size": 0, "old_root": mth([])},
        "both-sizes-zero": same | {"old_size": 0, "old_root": mth([]), "size": 0, "root": mth([])},
        "old-size-past-size": same | {"old_size": 5},
        "one-size-with-two-roots": same | {"root": flipped(same["root"])},
        "one-size-with-a-path": same | {"path": [same["root"]]},
        "two-sizes-with-one-root": same | {"size": 5},
    }


def _large() -> Iterator[Vector]:
    """In a tree of 2^40 + 1 leaves, the last leaf's only sibling is the root of all before it."""
    before, size = noise("root of 2^40 leaves"), 2**40 + 1
    whole = {"size": size, "root": node(before, mth(LEAVES[:1]))}
    last = {"index": size - 1, "path": [before]}
    yield _proof("inclusion-past-32-bits", True, _inclusion(0, 1) | whole | last)
    grown = {"old_size": size - 1, "old_root": before, "path": [mth(LEAVES[:1])]}
    yield _proof("consistency-past-32-bits", True, _consistency(1, 1) | whole | grown)


def vectors() -> Iterator[Vector]:
    for size in (*range(9), 13):
        yield _root(f"{size}-leaves", LEAVES[:size])
    yield _root("an-empty-leaf", [b""])
    yield _root("three-equal-leaves", LEAVES[:1] * 3)
    for index, size in ((0, 1), (0, 2), (1, 2), (2, 3), (4, 5), (5, 6), (2, 7), (6, 7), (12, 13)):
        yield _proof(f"inclusion-of-{index}-in-{size}", True, _inclusion(index, size))
    for old, size in ((1, 1), (1, 2), (2, 5), (3, 7), (4, 7), (6, 7), (7, 7), (6, 8), (10, 13)):
        yield _proof(f"consistency-of-{old}-with-{size}", True, _consistency(old, size))
    yield from _large()
    for name, request in _bad_inclusions().items():
        yield _proof(f"inclusion-{name}", False, request)
    for name, request in _bad_consistencies().items():
        yield _proof(f"consistency-{name}", False, request)
