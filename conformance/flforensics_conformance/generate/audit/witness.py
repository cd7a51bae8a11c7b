"""A witness that breaks its rules, or loses its records (step 4.3)."""

from collections.abc import Iterator

from flforensics.audit.findings import Rule, Strength
from flforensics.records.base import SECOND_US, Reason
from flforensics.records.ledger import Disposed
from flforensics.records.rounds import Commitment, Complaint
from flforensics.wire import merkle
from flforensics.wire.cose import Signed
from flforensics_conformance.generate.world.bundle import (
    Bundle,
)
from flforensics_conformance.generate.world.cases import case, files
from flforensics_conformance.generate.world.edits import (
    Edit,
    absent,
    before,
    change,
    plus,
    put,
    rework,
    spoil,
)
from flforensics_conformance.generate.world.federation import (
    EXPERIMENT,
    OTHER,
    SERVER,
    WITNESS,
    filler,
)
from flforensics_conformance.generate.world.run import (
    DEADLINE_S,
    Run,
    at_us,
)
from flforensics_conformance.vector import Vector

# The server has to check what the witness gives it, so entering it is a fault of its own.
ENTERED = (Rule.LEDGER_CONTRADICTS, SERVER, 1)
FIRST = (1, "client-0")


def vectors() -> Iterator[Vector]:
    for cases in (_admissions, _receipts, _manifests, _custody):
        yield from cases()


def _admissions() -> Iterator[Vector]:
    improper = (Rule.ADMISSION_IMPROPER, WITNESS, 1)
    for name, edit in {
        "layout": change("admission", 1, layout=OTHER),
        "base-model": change("admission", 1, base_model=OTHER),
        "deadline": change("admission", 1, deadline_us=plus(1)),
    }.items():
        bundle = files(edit)
        yield case(f"admission-changes-the-{name}", bundle, improper, ENTERED, rules="WIT-2 SRV-3")
    for name, edit in {
        "admission-pins-before-the-charter": rework("pin", 1, by=lambda pin, _: pin - 1),
        "admission-time-not-its-tokens": change("admission", 1, opened_us=plus(1)),
        "admission-token-covers-another": change("time-token", 1, "opening", subjects=(OTHER,)),
        "endorsement-moves-the-pin": change("endorsement", 1, registry_position=plus(-1)),
    }.items():
        yield case(name, files(edit), improper, rules="WIT-2")
    bundle = files(change("admission", 1, registry_head=OTHER))
    yield case("admission-pins-another-head", bundle, (*improper, Strength.DISPUTED), rules="WIT-2")
    grown = before(1, lambda run: run.enroll("client-9"))
    bundle = files(grown, rework("pin", 2, by=lambda pin, _: pin - 1))
    yield case("pin-goes-back", bundle, (Rule.ADMISSION_IMPROPER, WITNESS, 2), rules="WIT-2")
    bundle = files(change("endorsement", 3, registry_position=plus(-1)))
    yield case("end-endorsed-at-another-pin", bundle, (Rule.ADMISSION_IMPROPER, WITNESS, 3))
    yield case("deadline-raised", files(change("opening", 1, deadline_us=0)), rules="WIT-3")
    yield case("deadline-lowered", files(change("opening", 1, deadline_us=2**62)), rules="WIT-3")
    edits = (
        change("opening", 1, deadline_us=at_us(1, 3)),
        change("admission", 1, deadline_us=at_us(1, 3)),
    )
    found = (improper, ENTERED)
    yield case("deadline-inside-the-shortest-window", files(*edits), *found, rules="WIT-3")


def _receipts() -> Iterator[Vector]:
    improper, skew_us = (Rule.RECEIPT_IMPROPER, WITNESS, 1), 5 * SECOND_US
    deadline_us = at_us(1, DEADLINE_S)
    for name, edit in {
        "receipt-time-not-its-tokens": change("receipt", *FIRST, time_us=plus(1)),
        "receipt-token-covers-another": change("time-token", *FIRST, subjects=(OTHER,)),
        "receipt-past-the-deadline": put("clock", *FIRST, value=deadline_us + 1),
        "receipt-for-a-fast-clock": change("commitment", *FIRST, time_us=plus(skew_us + 1)),
        "receipt-for-a-slow-clock": change("commitment", *FIRST, time_us=plus(-skew_us - 1)),
        "receipt-for-the-uninvited": change("opening", 1, invited=lambda names: names[1:]),
        "receipt-for-another-opening": change("commitment", *FIRST, opening=OTHER),
        "receipt-for-another-base-model": change("commitment", *FIRST, base_model=OTHER),
    }.items():
        yield case(name, files(edit), improper, rules="WIT-5")
    for name, edit in {
        "receipt-at-the-deadline": put("clock", *FIRST, value=deadline_us),
        "clock-fast-by-the-skew": change("commitment", *FIRST, time_us=plus(skew_us)),
        "clock-slow-by-the-skew": change("commitment", *FIRST, time_us=plus(-skew_us)),
        "token-covers-a-batch": change("time-token", *FIRST, subjects=lambda ids: (OTHER, *ids)),
    }.items():
        yield case(name, files(edit), rules="WIT-5 WIT-6")
    bundle = files(change("commitment", 2, "client-0", sequence=1))
    yield case("receipt-for-an-old-sequence", bundle, (Rule.RECEIPT_IMPROPER, WITNESS, 2))
    bundle = files(absent(2, "client-0"), change("commitment", 3, "client-0", sequence=1), rounds=3)
    yield case("old-sequence-after-an-absence", bundle, (Rule.RECEIPT_IMPROPER, WITNESS, 3))
    again = (Rule.RECEIPT_IMPROPER, WITNESS, 3)
    bundle = files(change("commitment", 3, "client-0", nonce=filler(FIRST, 16)), rounds=3)
    yield case("receipt-for-a-used-nonce", bundle, again, rules="WIT-5")
    bundle = files(change("commitment", 2, "client-1", nonce=filler(FIRST, 16)))
    yield case("two-clients-with-one-nonce", bundle, rules="WIT-5")
    numbers = (change("commitment", n, "client-0", sequence=s) for n, s in ((1, 9), (2, 4), (3, 5)))
    found = (Rule.RECEIPT_IMPROPER, WITNESS, 2)
    yield case("old-sequence-replaces-the-higher", files(*numbers, rounds=3), found)
    bundle = files(change("receipt", *FIRST, client="a"))
    yield case("receipt-names-another-client", bundle, improper, ENTERED, rules="WIT-6")
    edits = (
        change("time-token", *FIRST, subjects=(OTHER,)),
        change("receipt", *FIRST, commitment=OTHER),
    )
    yield case("receipt-names-another-id", files(*edits), improper, ENTERED, rules="WIT-6")
    bundle = files(before(1, lambda run: run.revoke("client-0")), rounds=1)
    metrics = "6/6 6/6 4/4 2/2 12/13"
    yield case("receipt-for-a-revoked-key", bundle, improper, ENTERED, metrics=metrics)
    held = ((Rule.RECORD_INVALID, party, 1) for party in (SERVER, WITNESS))
    bundle = files(spoil("commitment", *FIRST))
    yield case("receipt-for-a-forgery", bundle, improper, ENTERED, *held, rules="OUT-2")


def _manifests() -> Iterator[Vector]:
    improper = (Rule.MANIFEST_IMPROPER, WITNESS, 1)
    bundle = files(change("manifest", 1, admission=OTHER))
    yield case("manifest-of-another-admission", bundle, improper, (Rule.SUMMARY_INVALID, SERVER, 1))
    bundle = files(change("time-token", 1, "close", subjects=(OTHER,)))
    yield case("manifest-token-covers-another", bundle, improper, rules="WIT-8")
    bundle = files(change("manifest", 1, closed_us=plus(1)))
    yield case("manifest-time-not-its-tokens", bundle, improper, rules="WIT-8")

    bundle = files(rework("listed", 1, by=lambda pairs, _: pairs[::-1]))
    yield case("manifest-not-in-the-order-of-clients", bundle, improper, rules="WIT-8")

    def closed(time_us: int, *edits: Edit) -> Bundle:
        return files(change("time-token", 1, "close", time_us=time_us), *edits)

    away = absent(1, "client-1")
    yield case("closed-too-early", closed(at_us(1, 10) - 1, away), improper, rules="WIT-8")
    yield case("closed-after-the-shortest-window", closed(at_us(1, 10), away), rules="WIT-8")
    yield case("closed-once-all-have-receipts", closed(at_us(1, 3)), rules="WIT-8")
    yield case("closed-at-the-deadline", closed(at_us(1, 90), away), rules="WIT-8")
    unlisted = (Rule.RECEIPT_UNLISTED, WITNESS, 1)
    left_out = rework("listed", 1, by=lambda pairs, _: pairs[1:])
    metrics = "11/11 11/11 7/8 3/3 24/24"
    yield case("receipt-left-out-and-carried", files(left_out), unlisted, metrics=metrics)
    run = Run()
    empty = run.again(WITNESS, "manifest", 1, size=0, root=merkle.root([]))
    bundle = Bundle(run).add(SERVER, 1, empty)
    yield case("second-manifest-is-empty", bundle, unlisted, (Rule.EQUIVOCATION, WITNESS, 1))
    run = Run(left_out, put("unlisted", 1, value=[]))
    bundle = Bundle(run).file("client-0").add("client-0", 1, run["witnessed", *FIRST])
    yield case("receipt-left-out-and-shown-by-its-client", bundle, unlisted)


def _with_commitment(entries: list[Disposed], commitment: Signed[Commitment]) -> list[Disposed]:
    first = entries[0]
    return [first.replace(witnessed=first.witnessed.replace(commitment=commitment)), *entries[1:]]


def _custody() -> Iterator[Vector]:
    altered, run = (Rule.RECEIPTS_ALTERED, WITNESS, 1), Run()
    bundle = Bundle(run).drop(WITNESS, 1, "witnessed", 1)
    yield case("witness-deletes-a-receipt", bundle, altered, metrics="11/11 11/11 8/8 2/3 24/24")
    bundle = Bundle(run).swap(WITNESS, 1, "witnessed", 0, 1)
    yield case("witness-reorders-receipts", bundle, altered, rules="FILE-2")
    twin = run.sign_again("client-0", run["commitment", *FIRST])
    bundle = files(rework("disposed", 1, by=lambda entries, _: _with_commitment(entries, twin)))
    metrics = "11/11 11/11 7/8 3/3 24/24"
    yield case("ledger-has-another-signature-of-a-commitment", bundle, ENTERED, metrics=metrics)
    later = run.again("client-0", "commitment", *FIRST, time_us=plus(1))
    bundle = Bundle(run).alter(WITNESS, 1, "witnessed", commitment=later)
    yield case("witness-swaps-a-commitment", bundle, altered)
    for name, index in {"an-admission": 0, "a-receipt": 1, "a-manifest": 4}.items():
        bundle = Bundle(run).drop(WITNESS, 1, "time-token", index)
        yield case(f"witness-deletes-the-token-of-{name}", bundle, altered)
    for reason in (Reason.WRONG_MODEL, Reason.WRONG_DISPOSITION):
        complaint = run.sign("client-1", Complaint(EXPERIMENT, 1, "client-1", reason, OTHER))
        bundle = Bundle(run).add(WITNESS, 1, complaint)
        yield case(
            f"complaint-of-a-{reason.replace('_', '-')}", bundle, (Rule.COMPLAINT, SERVER, 1)
        )
    bundle = Bundle(run).add(WITNESS, 1, run.sign("client-2", complaint.record))
    yield case("complaint-in-anothers-name", bundle, (Rule.RECORD_INVALID, WITNESS, 1))
