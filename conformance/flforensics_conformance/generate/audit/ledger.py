"""A ledger that was signed false, or changed afterwards (step 4.6)."""

from collections.abc import Iterator
from typing import Any

from flforensics.audit.findings import Rule
from flforensics.records.base import Reason
from flforensics.records.ledger import (
    LedgerEntry,
    LedgerRow,
    Refused,
    ScreeningOverride,
    Status,
    Tip,
)
from flforensics_conformance.generate.world.bundle import (
    Bundle,
)
from flforensics_conformance.generate.world.cases import case, files
from flforensics_conformance.generate.world.edits import (
    SCREENING,
    Edit,
    change,
    changed,
    flag,
    plus,
    put,
    rework,
)
from flforensics_conformance.generate.world.federation import (
    EXPERIMENT,
    OTHER,
    SERVER,
    WITNESS,
    spoiled,
)
from flforensics_conformance.generate.world.run import (
    Run,
)
from flforensics_conformance.vector import Vector

ROW = "ledger-row"
CONTRADICTS, ALTERED = (Rule.LEDGER_CONTRADICTS, SERVER, 1), (Rule.LEDGER_ALTERED, SERVER, 1)
REFUSED = Refused(None, Reason.NO_EVIDENCE, None)


def vectors() -> Iterator[Vector]:
    yield from _signed()
    yield from _stored()


def _entered(change_events: Any, *edits: Edit) -> Bundle:
    """A round's events are an `opened` and three `disposed`."""
    return files(rework("events", 1, by=change_events), *edits, rounds=1)


def _first(**fields: Any) -> Any:
    return lambda events, _: [events[0], changed(events[1], **fields), *events[2:]]


def _signed() -> Iterator[Vector]:
    def other_pair(events: list[Any], run: Run) -> Any:
        return _first(witnessed=events[2].witnessed)(events, run)

    def other_commitment(events: list[Any], run: Run) -> Any:
        later = run.again("client-0", "commitment", 1, "client-0", time_us=plus(1))
        return _first(witnessed=lambda pair: pair.replace(commitment=later))(events, run)

    for name, change_events in {
        "ledger-lacks-a-disposition": lambda events, _: events[:-1],
        "ledger-lacks-the-opening": lambda events, _: events[1:],
        "ledger-has-no-entries": lambda events, _: [],
        "ledger-in-another-order": lambda events, _: [events[0], *events[:0:-1]],
        "ledger-opens-twice": lambda events, _: [events[0], *events],
        "ledger-has-an-uncounted-refusal": lambda events, _: [events[0], REFUSED, *events[1:]],
        "ledger-has-an-undeclared-override": lambda events, _: [*events, ScreeningOverride()],
        "entry-has-another-disposition": _first(disposition=lambda d: d.replace(scores=OTHER)),
        "entry-has-another-receipt": other_pair,
    }.items():
        yield case(name, _entered(change_events), CONTRADICTS, rules="SRV-9")
    metrics = "6/6 6/6 3/4 2/2 13/13"
    yield case(
        "entry-has-another-commitment", _entered(other_commitment), CONTRADICTS, metrics=metrics
    )
    yield case(
        "summary-counts-a-refusal-too-many", files(change("summary", 1, refused=1)), CONTRADICTS
    )
    edits = (SCREENING, flag(1, "client-0"), put("override", 1, value=True))
    bundle = files(*edits, rework("events", 1, by=lambda events, _: events[:-1]), clients=1)
    yield case(
        "ledger-lacks-the-override", bundle, CONTRADICTS, (Rule.CLIENT_FLAGGED, "client-0", 1)
    )

    def other_opening(events: list[Any], run: Run) -> list[Any]:
        return [
            events[0].replace(opening=run.again(SERVER, "opening", 1, deadline_us=1)),
            *events[1:],
        ]

    twice = (Rule.EQUIVOCATION, SERVER, 1)
    yield case("entry-has-another-opening", _entered(other_opening), CONTRADICTS, twice)
    bundle = _entered(lambda events, _: [changed(events[0], opening=spoiled), *events[1:]])
    yield case("entry-has-a-forged-opening", bundle, CONTRADICTS, (Rule.RECORD_INVALID, SERVER, 1))
    yield case("entry-has-another-round", files(change("entry", 2, round=2)), CONTRADICTS)
    yield case(
        "entry-has-another-position", files(change("entry", 2, position=7)), CONTRADICTS, ALTERED
    )
    bundle = files(put("entry bytes", 2, value=b"\x00"))
    yield case(
        "signed-entry-undecodable",
        bundle,
        CONTRADICTS,
        ALTERED,
        metrics="10/11 10/11 7/8 3/3 24/24",
    )
    bundle = files(put("start", 1, value=Tip(0, OTHER)))
    yield case("ledger-starts-elsewhere", bundle, CONTRADICTS, ALTERED, rules="SRV-9")
    forked = ((rule, SERVER, 2) for rule in (Rule.LEDGER_CONTRADICTS, Rule.LEDGER_ALTERED))
    bundle = files(rework("start", 2, by=lambda tip, _: Tip(tip.length + 1, tip.hash)))
    yield case("ledger-skips-a-position-between-rounds", bundle, *forked, rules="SRV-9")
    bundle = files(change("end", 3, ledger_tip=OTHER))
    yield case(
        "end-signs-another-tip", bundle, (Rule.LEDGER_CONTRADICTS, SERVER, 3), rules="SRV-11"
    )


def _rehashed(bundle: Bundle) -> Bundle:
    """The chain holds again, but the signed tips are the old ones."""
    tip = Tip.genesis(EXPERIMENT)
    for entry in bundle.drafts[SERVER].entries:
        if isinstance(entry.body, LedgerRow):
            entry.body, tip = tip.extend(entry.round, LedgerEntry.decode(entry.body.entry).event)
    return bundle


def _stored() -> Iterator[Vector]:
    """With no new signature nobody is proven guilty (OUT-2)."""
    run = Run(rounds=1)
    at_end = (Rule.LEDGER_ALTERED, SERVER, 2)

    def stored(name: str, bundle: Bundle, *found: Any, metrics: str = "") -> Vector:
        return case(name, bundle, *found, metrics=metrics, rules="OUT-2")

    bundle = Bundle(run).alter(SERVER, 1, ROW, 1, hash=OTHER)
    yield stored("stored-hash-changed", bundle, ALTERED, metrics="6/6 4/6 4/4 2/2 13/13")
    rejected = changed(
        run["disposed", 1][0], disposition=lambda d: d.replace(status=Status.REJECTED)
    )
    entry = run["entry", 1].replace(event=rejected).encode()
    bundle = Bundle(run).alter(SERVER, 1, ROW, 1, entry=entry)
    yield stored("stored-entry-changed", bundle, ALTERED, metrics="6/6 5/6 4/4 2/2 13/13")
    bundle = _rehashed(Bundle(run).alter(SERVER, 1, ROW, 1, entry=entry))
    yield stored(
        "stored-entry-changed-and-rehashed",
        bundle,
        ALTERED,
        at_end,
        metrics="6/6 6/6 4/4 2/2 13/13",
    )
    bundle = Bundle(run).alter(SERVER, 1, ROW, 1, entry=b"")
    yield stored("stored-entry-undecodable", bundle, ALTERED, metrics="5/6 5/6 3/4 2/2 13/13")
    bundle = Bundle(run).drop(SERVER, 1, ROW, 2)
    yield stored("stored-entry-deleted", bundle, ALTERED, metrics="5/6 4/5 3/4 2/2 13/13")
    bundle = _rehashed(Bundle(run).drop(SERVER, 1, ROW, 2))
    yield stored(
        "stored-entry-deleted-and-rehashed",
        bundle,
        ALTERED,
        at_end,
        metrics="5/6 5/5 3/4 2/2 13/13",
    )
    yield stored("stored-entries-swapped", Bundle(run).swap(SERVER, 1, ROW, 1, 2), ALTERED)
    bundle = Bundle(run).drop(SERVER, 1, ROW, 0)
    yield stored("stored-opening-deleted", bundle, ALTERED, metrics="5/6 4/5 4/4 2/2 13/13")
    bundle = Bundle(run).drop(SERVER, 1, ROW, 4)
    yield stored("stored-summary-deleted", bundle, ALTERED, at_end, metrics="5/6 4/5 3/4 1/2 13/13")
    row, _ = Tip.after(run["end", 2]).extend(2, REFUSED)
    yield stored("entry-appended-after-the-end", Bundle(run).add(SERVER, 2, row), at_end)
    bundle = (
        Bundle(run)
        .drop_rounds(2)
        .add(SERVER, 2, Tip.after(run["summary", 1]).extend(2, REFUSED)[0])
    )
    found = (
        (Rule.END_MISSING, SERVER),
        (Rule.ANCHOR_MISSING, None, 2),
        (Rule.RECORD_MISSING, WITNESS, 2),
    )
    yield stored("entries-that-nothing-seals", bundle, at_end, *found)
