"""Federated averaging and the detectors."""

from collections.abc import Iterator

from flforensics_conformance.generate import aggregation_fedavg, aggregation_mad, aggregation_peer
from flforensics_conformance.vector import Vector


def vectors() -> Iterator[Vector]:
    yield from aggregation_fedavg.vectors()
    yield from aggregation_mad.vectors()
    yield from aggregation_peer.generate_vectors()
