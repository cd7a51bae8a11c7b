"""Records that are not authentic, that conflict, or whose key was compromised (step 4.2)."""

from collections.abc import Iterator
from typing import Any

from flforensics.audit.findings import Rule, Strength
from flforensics_conformance.generate.world.bundle import (
    VALIDATOR,
    Bundle,
)
from flforensics_conformance.generate.world.cases import case
from flforensics_conformance.generate.world.edits import (
    before,
    plus,
    signed_by,
)
from flforensics_conformance.generate.world.federation import (
    OTHER,
    OTHER_RUN,
    SERVER,
    STRANGER,
    WITNESS,
    spoiled,
)
from flforensics_conformance.generate.world.run import (
    Run,
)
from flforensics_conformance.vector import Vector


def vectors() -> Iterator[Vector]:
    for cases in (_forged, _conflicts, _compromised):
        yield from cases()


def _forged() -> Iterator[Vector]:
    """Each would be an equivocation if it were authentic."""
    run = Run(before(1, lambda run: run.enroll("server-2")))
    second = run.again(SERVER, "opening", 1, deadline_us=1)
    update = run.again("client-0", "commitment", 1, "client-0", update=OTHER)
    records = {
        "record-of-another-round": run["opening", 2],
        "record-of-another-run": run.again(SERVER, "opening", 1, experiment=OTHER_RUN),
        "record-under-an-unknown-key": run.sign(STRANGER, second.record),
        "record-with-a-bad-signature": spoiled(second),
        "record-by-another-role": run.sign(WITNESS, second.record),
        "record-by-an-unchartered-server": run.sign("server-2", second.record),
        "commitment-with-a-bad-signature": spoiled(update),
        "commitment-in-anothers-name": run.sign("client-1", update.record),
        "copy-with-a-bad-signature": spoiled(run["opening", 1]),
        "registry-event-in-a-round": run.events[0],
    }
    for name, signed in records.items():
        bundle = Bundle(run).add(WITNESS, 1, signed)
        yield case(name, bundle, (Rule.RECORD_INVALID, WITNESS, 1), rules="REG-6 OUT-2")
    bundle = Bundle(run).add(WITNESS, 1, spoiled(second)).add(SERVER, 1, spoiled(second))
    found = ((Rule.RECORD_INVALID, party, 1) for party in (WITNESS, SERVER))
    yield case("forgery-in-two-files", bundle, *found)
    bundle = Bundle(run).add(WITNESS, 1, spoiled(second)).trailer(SERVER, registry_length=plus(1))
    found_too = ((Rule.REGISTRY_SHORT,), (Rule.RECORD_INVALID, WITNESS, 1))
    yield case("short-log-excuses-no-bad-signature", bundle, *found_too)


def _conflicts() -> Iterator[Vector]:
    run = Run()
    unlisted, stray = (Rule.RECEIPT_UNLISTED, WITNESS, 1), (Rule.VOTE_STRAY, VALIDATOR, 1)
    cases: list[tuple[str, tuple[Any, ...], dict[str, Any], list[Any]]] = [
        (SERVER, ("opening", 1), {"deadline_us": plus(1)}, []),
        (SERVER, ("summary", 1), {"time_us": plus(1)}, []),
        (SERVER, ("end", 3), {"time_us": plus(1)}, []),
        (SERVER, ("anchor", 1), {"token": OTHER}, []),
        (WITNESS, ("admission", 1), {"token": OTHER}, []),
        (WITNESS, ("manifest", 1), {"token": OTHER}, []),
        (WITNESS, ("endorsement", 1), {"anchor": OTHER}, []),
        (WITNESS, ("receipt", 1, "client-0"), {"token": OTHER}, [unlisted]),
        ("client-0", ("commitment", 1, "client-0"), {"update": OTHER}, []),
        (VALIDATOR, ("vote", 1, VALIDATOR), {"anchor": OTHER}, [stray]),
    ]
    for party, slot, fields, also in cases:
        bundle = Bundle(run).add(VALIDATOR, slot[1], run.again(party, *slot, **fields))
        yield case(f"two-{slot[0]}-records", bundle, (Rule.EQUIVOCATION, party, slot[1]), *also)
    run = Run(before(2, lambda run: run.rotate(SERVER)))
    bundle = Bundle(run).add(WITNESS, 1, run.again("server#1", "opening", 1, deadline_us=1))
    yield case("two-openings-under-two-keys", bundle, (Rule.EQUIVOCATION, SERVER, 1))
    vote = run.again(VALIDATOR, "vote", 1, VALIDATOR, time_us=plus(1))
    bundle = Bundle(run).add(WITNESS, 1, run.sign_again("server#0", run["opening", 1]), vote)
    yield case("second-signature-is-no-conflict", bundle, rules="ENC-7 AUD-6")
    # At the later pin, every commitment of client-0 would be under an ended key.
    run = Run(before(3, lambda run: run.revoke("client-0")))
    pin = {"registry_position": run.length, "registry_head": run.head(run.length)}
    bundle = Bundle(run).add(WITNESS, 1, run.again(WITNESS, "admission", 1, **pin))
    metrics = "11/11 11/11 8/8 3/3 24/24"
    yield case("lowest-pin-counts", bundle, (Rule.EQUIVOCATION, WITNESS, 1), metrics=metrics)
    run = Run(before(3, lambda run: run.rotate(SERVER)), signed_by("server#0", "end", 3))
    pin = {"registry_position": run.length, "registry_head": run.head(run.length)}
    alone = run.again(WITNESS, "admission", 2, round=3, opening=OTHER, **pin)
    bundle = Bundle(run).add(VALIDATOR, 3, alone)
    found = (Rule.RECORD_DELETED, WITNESS, 3)
    yield case("admission-with-no-opening-pins-nothing", bundle, found, rules="OUT-2")
    run = Run(before(2, lambda run: run.rotate("client-0")))
    bundle = Bundle(run).drop(WITNESS, 2, "opening").drop(SERVER, 2, "ledger-row", 0)
    lacks = ((Rule.RECORD_DELETED, WITNESS, 2), (Rule.LEDGER_ALTERED, SERVER, 2))
    yield case("summary-alone-vouches-for-a-pin", bundle, *lacks)


def _compromised() -> Iterator[Vector]:
    run = Run(before(2, lambda run: run.enroll("client-9")))
    run.revoke("client-0", compromised_since=run.position)
    yield case("key-compromised-since-a-round", Bundle(run), (Rule.KEY_COMPROMISED, "client-0", 2))
    run = Run(before(2, lambda run: run.rotate("client-0")))
    run.revoke("client-0#0", compromised_since=0)
    yield case("ended-key-found-compromised", Bundle(run), (Rule.KEY_COMPROMISED, "client-0", 1))
    second = run.again("client-0", "commitment", 2, "client-0", update=OTHER)
    found = ((Rule.KEY_COMPROMISED, "client-0", 1), (Rule.EQUIVOCATION, "client-0", 2))
    yield case("ended-key-excuses-nothing-later", Bundle(run).add(WITNESS, 2, second), *found)
    run = Run()
    run.revoke("client-0", compromised_since=run.length + 1)
    second = run.again("client-0", "commitment", 1, "client-0", update=OTHER)
    doubted = (Rule.EQUIVOCATION, "client-0", 1, Strength.DISPUTED)
    bundle = Bundle(run).add(WITNESS, 1, second)
    yield case("compromised-key-proves-nothing", bundle, doubted, rules="AUD-7")
