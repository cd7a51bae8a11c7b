"""A server that signs a false summary, lineage or end (steps 4.4 and 4.5)."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flforensics.audit.findings import Rule
from flforensics.records.base import REGISTRY
from flforensics.records.ledger import (
    Disposed,
)
from flforensics.records.rounds import Witnessed
from flforensics_conformance.generate.world.bundle import (
    VALIDATOR,
    Bundle,
)
from flforensics_conformance.generate.world.cases import case, files
from flforensics_conformance.generate.world.edits import (
    DETECTING,
    SCREENING,
    Edit,
    change,
    flag,
    put,
    rework,
    screen,
    told,
)
from flforensics_conformance.generate.world.federation import (
    OTHER,
    SERVER,
    STRANGER,
    WITNESS,
    spoiled,
)
from flforensics_conformance.generate.world.run import (
    Run,
    at_us,
)
from flforensics_conformance.vector import Vector

INVALID = (Rule.SUMMARY_INVALID, SERVER, 1)
FIRST = (1, "client-0")


def vectors() -> Iterator[Vector]:
    for cases in (_lineage, _ending, _accounts, _form, _carried, _screening):
        yield from cases()


def _lineage() -> Iterator[Vector]:
    for name, number, edit in (
        ("first-opening-not-on-the-initial-model", 1, change("opening", 1, base_model=OTHER)),
        ("opening-not-on-the-last-output", 2, change("opening", 2, base_model=OTHER)),
        ("end-names-another-model", 3, change("end", 3, model=OTHER)),
    ):
        yield case(name, files(edit), (Rule.LINEAGE_BROKEN, SERVER, number), rules="SRV-2")
    last_us = at_us(1, 5)
    last = put("clock", 1, "client-1", value=last_us)
    sooner = change("time-token", 2, "opening", time_us=last_us - 1)
    disputed = (Rule.CLOCK_DISPUTED, SERVER, 2)
    yield case("opening-older-than-an-update-in-it", files(last, sooner), disputed)
    future = put("clock", 1, "client-1", value=at_us(2, 4))
    edits = (future, change("opening", 1, deadline_us=at_us(3)))
    yield case("receipt-names-a-later-token", files(*edits), disputed, rules="OUT-2")
    same = change("time-token", 2, "opening", time_us=last_us)
    yield case("opening-as-old-as-an-update-in-it", files(last, same), rules="AUD-31")
    unused = told(1, "client-1", "rejected", "non_finite")
    yield case("opening-older-than-an-unused-update", files(last, sooner, unused), rules="AUD-31")


def _ending() -> Iterator[Vector]:
    def contradicts(*numbers: int) -> list[tuple[Any, ...]]:
        return [(Rule.END_CONTRADICTS, SERVER, number) for number in numbers]

    bundle = files(change("plan", rounds=3))
    yield case(
        "complete-with-a-round-undone", bundle, *contradicts(3), metrics="11/13 11/11 8/8 3/4 24/29"
    )
    bundle = files(change("plan", rounds=1), change("end", 3, aborted=True))
    yield case("round-past-the-plan", bundle, *contradicts(2), rules="SRV-1")
    yield case("round-after-an-aborted-one", files(put("aborted", 1, value=True)), *contradicts(2))
    bundle = files(put("aborted", 2, value=True))
    yield case("complete-after-an-aborted-round", bundle, *contradicts(3), rules="SRV-11")
    run = Run(change("plan", rounds=9), change("end", 3, aborted=True))
    opening = run.again(SERVER, "opening", 2, round=3, base_model=run["end", 3].record.model)
    yield case("opening-beside-the-end", Bundle(run).add(WITNESS, 3, opening), *contradicts(3))
    anchor = run.again(SERVER, "anchor", 3, round=4, previous=run["anchor", 3].id)
    yield case("anchor-past-the-end", Bundle(run).add(WITNESS, 4, anchor), *contradicts(4))
    unfinished = [(Rule.ANCHOR_MISSING, None, 4), (Rule.RECORD_MISSING, SERVER, 4)]
    bundle = Bundle(run).add(WITNESS, 4, run.again(SERVER, "end", 3, round=4))
    metrics = "11/11 11/11 8/8 3/3 24/24"
    yield case("second-end", bundle, *contradicts(4), *unfinished, metrics=metrics)
    bundle = Bundle(run).add(WITNESS, 4, run.again(SERVER, "opening", 2, round=4))
    unfinished += [(Rule.RECORD_MISSING, WITNESS, 4)]
    yield case("opening-past-the-end", bundle, *contradicts(4), *unfinished)


def _fabricated(entries: list[Disposed], run: Run) -> list[Disposed]:
    """The server makes up a receipt, and can only sign it itself."""
    pair = entries[0].witnessed.replace(receipt=run.again(SERVER, "receipt", *FIRST))
    return [*entries, Disposed(pair, entries[0].disposition.replace(receipt=pair.receipt.id))]


def _accounts() -> Iterator[Vector]:
    omitted, invented = (Rule.RECEIPT_OMITTED, SERVER, 1), (Rule.RECEIPT_INVENTED, SERVER, 1)
    run = Run(rework("disposed", 1, by=lambda entries, _: entries[1:]))
    yield case("update-omitted", Bundle(run), omitted, metrics="10/11 10/10 6/8 3/3 24/24")
    bundle = Bundle(run, REGISTRY, SERVER, VALIDATOR)
    yield case("update-omitted-and-no-witness-file", bundle, INVALID, (Rule.FILE_MISSING,))
    yield case("every-update-omitted", files(put("disposed", 1, value=[])), omitted)
    bundle = files(rework("disposed", 1, by=lambda entries, _: [*entries, entries[0]]))
    yield case("update-counted-twice", bundle, invented, metrics="11/11 12/12 7/9 3/3 24/24")
    entered = (Rule.LEDGER_CONTRADICTS, Rule.RECORD_INVALID)
    bundle = files(rework("disposed", 1, by=_fabricated))
    yield case("update-fabricated", bundle, invented, *((rule, SERVER, 1) for rule in entered))
    bundle = files(rework("disposed", 2, by=lambda now, run: [run["disposed", 1][0], *now[1:]]))
    rules = (Rule.RECEIPT_OMITTED, Rule.RECEIPT_INVENTED, *entered)
    found = ((rule, SERVER, 2) for rule in rules)
    yield case("update-replayed-for-a-new-one", bundle, *found, metrics="10/11 11/11 6/9 3/3 24/24")
    bundle = files(rework("disposed", 1, by=lambda entries, _: entries[::-1]))
    yield case("dispositions-reordered", bundle, INVALID, rules="SRV-8")
    reweighted = (Rule.UPDATE_REWEIGHTED, SERVER, 1)
    yield case(
        "sample-count-changed", files(change("disposition", *FIRST, samples=OTHER)), reweighted
    )
    bundle = files(change("disposition", *FIRST, client="client-9"))
    yield case("update-given-another-owner", bundle, reweighted)
    disputed = (Rule.UPDATE_DISPUTED, SERVER, 1)
    yield case("update-not-received", files(told(*FIRST, "not_received")), disputed)
    contested = (
        "malformed empty_reply extra_records missing_metric digest_mismatch metadata_mismatch"
    )
    for reason in contested.split():
        bundle = files(told(*FIRST, "rejected", reason), rounds=1)
        yield case(f"contested-as-{reason.replace('_', '-')}", bundle, disputed, rules="SRV-4")


def _form() -> Iterator[Vector]:
    unused = told(*FIRST, "rejected", "non_finite")
    for name, edit in {
        "used-with-a-reason": told(*FIRST, "used", "non_finite"),
        "rejected-with-no-reason": told(*FIRST, "rejected"),
        "rejected-for-an-unlisted-reason": told(*FIRST, "rejected", "clock_skew"),
        "excluded-with-no-reason": told(*FIRST, "excluded"),
        "excluded-for-an-unlisted-reason": told(*FIRST, "excluded", "non_finite"),
        "order-lacks-a-used-update": change("summary", 1, order=(0, 1)),
        "order-repeats-an-update": change("summary", 1, order=(0, 1, 2, 2)),
        "order-out-of-range": change("summary", 1, order=(0, 1, 3)),
        "strategy-not-the-plans": change("summary", 1, strategy="krum"),
        "some-not-aggregated": told(*FIRST, "excluded", "not_aggregated"),
        "one-update-aborted": told(*FIRST, "excluded", "round_aborted"),
    }.items():
        yield case(name, files(edit, rounds=1), INVALID, rules="SRV-8")
    bundle = files(unused, change("summary", 1, order=(0, 1, 2)), rounds=1)
    yield case("order-holds-an-unused-update", bundle, INVALID, rules="SRV-8")
    bundle = files(told(*FIRST, "not_received", "non_finite"), rounds=1)
    yield case("not-received-with-a-reason", bundle, INVALID, (Rule.UPDATE_DISPUTED, SERVER, 1))
    moved = put("output", 1, value={"weight": np.zeros(3, np.float32)})
    bundle = files(unused, moved, clients=1)
    yield case("model-changes-with-no-update", bundle, INVALID, rules="SRV-6")
    edits = (put("aborted", 1, value=True), change("end", 2, aborted=True))
    bundle = files(*edits, told(*FIRST, "used"), rounds=1)
    yield case("aborted-round-uses-an-update", bundle, INVALID, rules="SRV-11")


def _carried() -> Iterator[Vector]:
    def carrying(tag: str, forge: Any) -> Bundle:
        return files(
            rework("summary", 1, by=lambda s, run: s.replace(**{tag: forge(run[tag, 1], run)}))
        )

    bundle = carrying("manifest", lambda signed, _: spoiled(signed))
    yield case("summary-carries-a-forged-manifest", bundle, INVALID, rules="OUT-2")
    bundle = carrying("manifest", lambda signed, run: run.sign(STRANGER, signed.record))
    yield case("summary-carries-a-strangers-manifest", bundle, INVALID)
    bundle = carrying("admission", lambda signed, _: spoiled(signed))
    entered = (Rule.LEDGER_CONTRADICTS, SERVER, 1)
    yield case("summary-carries-a-forged-admission", bundle, INVALID, entered, rules="OUT-2")

    def second_receipt(key: str) -> Edit:
        def make(_: object, run: Run) -> list[Witnessed]:
            receipt = run.again(key, "receipt", *FIRST, token=OTHER)
            return [Witnessed(run["commitment", *FIRST], receipt)]

        return rework("unlisted", 1, by=make)

    bundle = files(second_receipt(STRANGER), told(*FIRST, "rejected", "non_finite"))
    held = (Rule.RECORD_INVALID, SERVER, 1)
    yield case("unlisted-receipt-forged", bundle, INVALID, entered, held)
    by_witness = ((rule, WITNESS, 1) for rule in (Rule.EQUIVOCATION, Rule.RECEIPT_UNLISTED))
    yield case("client-used-twice", files(second_receipt(WITNESS)), INVALID, *by_witness)


def _screening() -> Iterator[Vector]:
    abused = (Rule.SCREENING_ABUSED, SERVER, 1)
    first, second = ((Rule.CLIENT_FLAGGED, f"client-{index}", 1) for index in (0, 1))
    override, both = put("override", 1, value=True), (screen(*FIRST), screen(1, "client-1"))
    rejected = told(1, "client-2", "rejected", "non_finite")
    aborted = (put("aborted", 1, value=True), change("end", 2, aborted=True))
    cases: dict[str, tuple[list[Edit], list[Any]]] = {
        "flag-with-no-detector": ([flag(*FIRST)], [first]),
        "flag-on-a-rejected-update": (
            [DETECTING, told(*FIRST, "rejected", "non_finite", flagged=True)],
            [first],
        ),
        "flag-in-an-aborted-round": ([DETECTING, flag(*FIRST), *aborted], [first]),
        "screened-with-no-flag": ([SCREENING, told(*FIRST, "excluded", "screened")], []),
        "screened-with-no-screening": ([DETECTING, screen(*FIRST)], [first]),
        "flagged-and-not-screened": ([SCREENING, flag(*FIRST)], [first]),
        "override-with-enough-survivors": ([SCREENING, flag(*FIRST), override], [first]),
        "override-with-no-flag": ([SCREENING, override], []),
        "screened-with-too-few-survivors": ([SCREENING, *both], [first, second]),
        "rejected-update-counted-as-a-survivor": ([SCREENING, screen(*FIRST), rejected], [first]),
        "screened-despite-the-override": ([SCREENING, *both, override], [first, second]),
    }
    for name, (edits, flagged) in cases.items():
        yield case(name, files(*edits, rounds=1), abused, *flagged, rules="SRV-7")
