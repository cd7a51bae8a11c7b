"""Transcripts for the witness (WIT-1 to WIT-12, ACC-3)."""

from collections.abc import Iterator

from flforensics_conformance.generate.witness import endorsements, openings, receipts
from flforensics_conformance.vector import Vector


def vectors() -> Iterator[Vector]:
    for module in (openings, receipts, endorsements):
        yield from module.vectors()
