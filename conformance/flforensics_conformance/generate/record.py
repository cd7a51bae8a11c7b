"""Every rule of spec/records.cddl. The bounds are read from that file."""

from collections.abc import Iterator

from flforensics_conformance.generate import record_envelopes, record_fields
from flforensics_conformance.vector import Vector


def vectors() -> Iterator[Vector]:
    yield from record_fields.vectors()
    yield from record_envelopes.vectors()
