"""Whole-evidence audits. The run has 3 clients and 2 rounds, so its end record is round 3."""

from collections.abc import Iterator

from flforensics_conformance.generate.audit import (
    anchors,
    attribution,
    authors,
    custody,
    erasure,
    honest,
    ledger,
    limits,
    summaries,
    witness,
)
from flforensics_conformance.vector import Vector


def vectors() -> Iterator[Vector]:
    for module in (honest, custody, authors, witness, summaries, ledger, anchors, attribution):
        yield from module.vectors()
    yield from limits.vectors()
    yield from erasure.vectors()
