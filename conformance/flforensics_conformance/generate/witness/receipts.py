"""Receipts, refusals and complaints."""

from collections.abc import Iterator
from typing import Any

from flforensics.records import api
from flforensics.records.base import SECOND_US, Reason
from flforensics.records.rounds import Complaint, Refusal
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO, sha256
from flforensics_conformance.generate.witness.script import FIRST, Script
from flforensics_conformance.generate.world.edits import (
    absent,
    before,
    change,
    plus,
    put,
    signed_by,
    spoil,
)
from flforensics_conformance.generate.world.federation import (
    EXPERIMENT,
    OTHER,
    OTHER_RUN,
    STRANGER,
    WITNESS,
    filler,
    spoiled,
)
from flforensics_conformance.generate.world.run import DEADLINE_S, at_us
from flforensics_conformance.vector import Vector

SKEW_US = 5 * SECOND_US


def vectors() -> Iterator[Vector]:
    for cases in (_first, _repeats, _freshness, _complaints):
        yield from cases()


def _refusal(script: Script, signed: Signed[Any], reason: str, client: str | None) -> Signed[Any]:
    record = Refusal(EXPERIMENT, signed.record.round, client, Reason(reason), sha256(signed.raw))
    return script.run.sign(WITNESS, record)


def _first() -> Iterator[Vector]:
    slot, deadline_us = ("commitment", *FIRST), at_us(1, DEADLINE_S)
    yield Script().commit(*FIRST, "unknown_round").vector("commitment-before-the-opening", "WIT-5")
    script = Script(change(*slot, experiment=OTHER_RUN)).open().commit(*FIRST, "unknown_round")
    yield script.vector("commitment-of-another-run", "WIT-5")
    # With each: whether the refusal names the client, and whether the commitment is an exhibit.
    for name, edit, reason, named, kept in (
        ("key-unknown", signed_by(STRANGER, *slot), "unknown_key", False, False),
        ("signature-bad", spoil(*slot), "bad_signature", False, False),
        ("in-anothers-name", signed_by("client-1", *slot), "wrong_signer", False, False),
        (
            "key-revoked",
            before(1, lambda run: run.revoke("client-0")),
            "key_not_valid",
            True,
            False,
        ),
        ("for-another-opening", change(*slot, opening=OTHER), "wrong_opening", True, False),
        ("on-another-model", change(*slot, base_model=OTHER), "wrong_opening", True, True),
        ("uninvited", change("opening", 1, invited=("client-1",)), "not_invited", True, True),
        (
            "past-the-deadline",
            put("clock", *FIRST, value=deadline_us + 1),
            "round_closed",
            True,
            True,
        ),
        ("clock-fast", change(*slot, time_us=plus(SKEW_US + 1)), "clock_skew", True, True),
        ("clock-slow", change(*slot, time_us=plus(-SKEW_US - 1)), "clock_skew", True, True),
    ):
        script = Script(edit).open().commit(*FIRST, reason)
        signed = script.run[slot]
        script.holds(_refusal(script, signed, reason, "client-0" if named else None))
        yield script.holds(signed, held=kept).vector(f"commitment-{name}", "WIT-5 WIT-7")
    for name, edit in {
        "at-the-deadline": put("clock", *FIRST, value=deadline_us),
        "clock-fast-by-the-skew": change(*slot, time_us=plus(SKEW_US)),
        "clock-slow-by-the-skew": change(*slot, time_us=plus(-SKEW_US)),
    }.items():
        yield Script(edit).open().commit().vector(f"commitment-{name}", "WIT-5 WIT-6")
    script = Script(before(2, lambda run: run.revoke("client-0")))
    script.logged(script.run.length - 1).open().logged(script.run.length).commit()
    yield script.vector("revocation-waits-for-the-next-opening", "REG-6")
    script = Script(absent(1, "client-1")).train().restart()
    late = Script().run.again("client-1", "commitment", 1, "client-1", time_us=script.now_us)
    script.ask(api.COMMIT, api.Commit(late), "round_closed").close()
    yield script.vector("commitment-after-the-close", "WIT-5 GEN-1")
    script = Script().open()
    stale = [script.run.again("client-0", *slot, time_us=time_us) for time_us in (1, 2)]
    for signed, is_first in zip(stale, (True, False), strict=True):
        script.ask(api.COMMIT, api.Commit(signed), "clock_skew")
        script.holds(_refusal(script, signed, "clock_skew", "client-0"), held=is_first)
    yield script.commit().vector("refused-twice-then-witnessed", "WIT-7 CLI-4")
    script = Script(*(change("commitment", n, "client-0", time_us=0) for n in (1, 2)))
    for number in (1, 2):
        signed = script.open(number).run["commitment", number, "client-0"]
        script.ask(api.COMMIT, api.Commit(signed), "clock_skew")
        script.holds(_refusal(script, signed, "clock_skew", "client-0"))
    yield script.vector("refusal-in-each-round", "WIT-7")


def _repeats() -> Iterator[Vector]:
    def again(reason: str = "", **fields: Any) -> tuple[Script, Signed[Any]]:
        script = Script().open().commit().restart()
        signed = script.run.again("client-0", "commitment", *FIRST, **fields)
        return script.ask(
            api.COMMIT, api.Commit(signed), reason or script.run["witnessed", *FIRST]
        ), signed

    yield again(time_us=plus(1))[0].vector("same-update-at-a-new-time", "WIT-5 CLI-4")
    script, signed = again("equivocation", update=OTHER)
    yield script.holds(signed).vector("second-update", "WIT-5 WIT-7 GEN-1")
    script = Script().open().commit()
    pair = script.run["witnessed", *FIRST]
    script.ask(api.COMMIT, api.Commit(spoiled(pair.commitment)), pair)
    yield script.vector("witnessed-id-before-any-check", "WIT-4")
    script = Script().open().commit()
    flood = [script.run.again("client-0", "commitment", *FIRST, update=filler(n)) for n in range(3)]
    for signed in flood:
        script.ask(api.COMMIT, api.Commit(signed), "equivocation")
    script.holds(*flood[:2]).holds(flood[2], held=False)
    yield script.vector("only-two-exhibits-are-kept", "WIT-7")


def _freshness() -> Iterator[Vector]:
    def second_round(reason: str = "", **fields: Any) -> Script:
        script = Script(change("commitment", 2, "client-0", **fields))
        return script.open(1).commit(1).restart().open(2).commit(2, "client-0", reason)

    yield second_round(sequence=9).vector("sequence-has-a-gap", "WIT-5")
    yield second_round("replayed", sequence=1).vector("sequence-repeated", "WIT-5")
    yield second_round("replayed", sequence=0).vector("sequence-falls", "WIT-5")
    used, others = (Script().run["commitment", 1, f"client-{n}"].record.nonce for n in (0, 1))
    yield second_round("replayed", nonce=used).vector("nonce-repeated", "WIT-5")
    script = Script(change("commitment", 2, "client-0", nonce=others)).open(1).commit(1, "client-1")
    yield script.open(2).commit(2).vector("nonce-of-another-client", "WIT-5")
    edits = [change("opening", 1, deadline_us=at_us(3)), change("commitment", *FIRST, sequence=9)]
    script = Script(*edits, put("clock", *FIRST, value=at_us(2, 3))).open(1).open(2).commit(2)
    yield script.commit(*FIRST, "replayed").vector("earlier-round-after-a-later-one", "WIT-5")


def _complaints() -> Iterator[Vector]:
    run = Script().run
    record = Complaint(EXPERIMENT, *FIRST, Reason.WRONG_MODEL, OTHER)
    first, second, other = (
        run.sign("client-0", record.replace(**fields))
        for fields in ({}, {"subject": ZERO}, {"reason": Reason.WRONG_DISPOSITION})
    )
    script = Script().open()
    for signed in (first, second, other):
        script.ask(api.COMPLAIN, api.Complain(signed), api.Done())
    script.holds(first, other).holds(second, held=False)
    yield script.vector("first-complaint-for-each-reason", "WIT-11")
    script = Script().ask(api.COMPLAIN, api.Complain(first), "unknown_round")
    yield script.vector("complaint-about-an-unopened-round", "WIT-11")
    script = Script(change("opening", 1, invited=lambda names: names[1:])).open()
    script.ask(api.COMPLAIN, api.Complain(first), api.Done()).holds(first)
    yield script.vector("complaint-by-an-uninvited-client", "WIT-11")
    forged = run.sign("client-1", record)
    script = Script().open().ask(api.COMPLAIN, api.Complain(forged), "wrong_signer")
    yield script.holds(forged, held=False).vector("complaint-in-anothers-name", "WIT-11")
