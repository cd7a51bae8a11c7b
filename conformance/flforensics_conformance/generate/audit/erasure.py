"""Files of a server that has read a tombstone (AUD-41, FILE-8)."""

from collections.abc import Iterator

from flforensics.audit.findings import Rule
from flforensics.records.base import Level
from flforensics.records.private import Disclosure
from flforensics.records.retention import Hold, Owner, Tombstone
from flforensics_conformance.generate.world.bundle import Bundle, retained
from flforensics_conformance.generate.world.cases import case
from flforensics_conformance.generate.world.federation import EXPERIMENT, SERVER
from flforensics_conformance.generate.world.run import Run, at_us
from flforensics_conformance.vector import Vector

CLIENT = "client-0"
PENDING = (Rule.ERASURE_PENDING, SERVER)


def _create_bundle(*hold_states: bool) -> Bundle:
    """A tombstone for `CLIENT`, then holds. The charter retains nothing, so nothing is absent."""
    run = Run(rounds=1, retention_days=0)
    run.order(Tombstone(EXPERIMENT, None, CLIENT, at_us(9)))
    for is_active in hold_states:
        run.order(Hold(EXPERIMENT, is_active, at_us(9)))
    return Bundle(run).trailer(SERVER, level=Level.INVESTIGATOR)


def _add_update(bundle: Bundle, client: str = CLIENT) -> Bundle:
    return bundle.add(SERVER, 1, retained(1, Owner.CLIENT, client, bundle.run["update", 1, client]))


def _add_statement(bundle: Bundle, position: int, state: int) -> Bundle:
    return bundle.add(SERVER, 1, Disclosure("flf.erasure", bytes(16), (position, state)))


def vectors() -> Iterator[Vector]:
    """Yield the vectors of this module."""
    position = _create_bundle().run.length
    carried_out = _add_statement(_add_update(_create_bundle(), "client-1"), position, 1)
    yield case("erasure-carried-out", carried_out, rules="FILE-8")
    withheld = _add_statement(_create_bundle(), position, 0)
    yield case("erasure-withheld-only", withheld, PENDING, rules="FILE-8")
    yield case("erased-update-still-held", _add_update(_create_bundle()), PENDING)
    contradicted = _add_statement(_add_update(_create_bundle()), position, 1)
    yield case("erasure-statement-contradicted", contradicted, PENDING, rules="FILE-8")
    bundle = _create_bundle()
    bundle.add(SERVER, 1, bundle.run["samples", 1, CLIENT])
    yield case("erased-sample-count-still-held", bundle, PENDING)
    unread = _add_update(_create_bundle()).trailer(SERVER, registry_length=position - 1)
    yield case("tombstone-not-yet-read", unread, rules="REG-7")
    yield case("erasure-suspended-by-a-hold", _add_update(_create_bundle(True)), rules="REG-7")
    released = _add_update(_create_bundle(True, False))
    yield case("erasure-pending-after-a-hold", released, PENDING, rules="REG-7")
    released.trailer(SERVER, registry_length=position + 1)
    yield case("exported-during-a-hold", released, rules="REG-7")
