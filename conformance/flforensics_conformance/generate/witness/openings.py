"""Opening and closing rounds."""

from collections.abc import Iterator

from flforensics.records import api
from flforensics.records.base import Reason
from flforensics.records.rounds import CloseRequest, Refusal
from flforensics.wire.hashing import sha256
from flforensics_conformance.generate.witness.script import FIRST, Script
from flforensics_conformance.generate.world.edits import (
    Edit,
    absent,
    before,
    change,
    signed_by,
    spoil,
)
from flforensics_conformance.generate.world.federation import (
    EXPERIMENT,
    OTHER_RUN,
    SERVER,
    STRANGER,
    WITNESS,
    spoiled,
)
from flforensics_conformance.generate.world.run import DEADLINE_S, Run, at_us
from flforensics_conformance.vector import Vector


def vectors() -> Iterator[Vector]:
    script = Script().train(1).endorse(1).train(2).endorse(2).endorse(3)
    run = script.run
    script.holds(
        *(run[tag, 1] for tag in ("opening", "admission", "manifest", "summary", "anchor"))
    )
    script.holds(
        run["endorsement", 1], run["end", 3], run["commitment", *FIRST], run["receipt", *FIRST]
    )
    script.holds(
        *(run["time-token", 1, about] for about in ("opening", "client-0", "close", "anchor"))
    )
    yield script.vector("whole-run", "WIT-1 WIT-2 WIT-6 WIT-8 WIT-9 FILE-4")
    script = Script().train().endorse().restart().at(at_us(5)).open().commit().close().endorse()
    yield script.vector("same-answers-after-a-restart", "GEN-1 WIT-4")
    yield Script().ask(api.OPEN, b"\xa0", "malformed").vector("request-undecodable", "GEN-2")
    yield from _openings()
    yield from _closings()


def _openings() -> Iterator[Vector]:
    for name, edit, reason in (
        ("opening-of-an-unknown-run", change("opening", 1, experiment=OTHER_RUN), "unknown_run"),
        ("opening-key-unknown", signed_by(STRANGER, "opening", 1), "unknown_key"),
        ("opening-signature-bad", spoil("opening", 1), "bad_signature"),
        ("opening-by-a-client", signed_by("client-0", "opening", 1), "wrong_signer"),
        ("opening-by-a-revoked-key", before(1, lambda run: run.revoke(SERVER)), "key_not_valid"),
    ):
        yield Script(edit).open(1, reason).vector(name, "WIT-1")
    script = Script(before(1, lambda run: run.enroll("witness-9")))
    script.name = "witness-9"
    yield script.open(1, "unknown_run").vector("run-of-another-witness", "GEN-2")
    yield Script().open(2, "out_of_order").vector("round-skipped", "WIT-1")
    script = Script(change("plan", rounds=1)).open(1).open(2, "out_of_order")
    yield script.holds(script.run["opening", 2]).vector("round-past-the-plan", "WIT-1")
    script = Script(change("plan", rounds=1)).open(2, "out_of_order")
    script.holds(script.run["opening", 2], held=False)
    yield script.vector("round-skipped-and-past-the-plan", "WIT-1")
    script = Script(change("plan", rounds=5), change("end", 1, aborted=True), rounds=0)
    late = Run()["opening", 1]
    script.endorse(1).ask(api.OPEN, api.Open(late), "out_of_order").holds(late)
    yield script.vector("round-after-the-end", "WIT-1")
    script = Script().open().restart()
    second, third = (script.run.again(SERVER, "opening", 1, deadline_us=n) for n in (1, 2))
    script.ask(api.OPEN, api.Open(second), "equivocation").holds(second).open()
    yield script.vector("second-opening", "WIT-1 GEN-1")
    script = Script().open().ask(api.OPEN, api.Open(spoiled(third)), "equivocation")
    yield script.holds(spoiled(third), held=False).vector("forged-second-opening", "WIT-1")
    script = Script().open()
    script.run.rotate(SERVER)
    again = api.Open(script.run.again(SERVER, "opening", 1))
    script.logged(script.run.length).ask(api.OPEN, again, script.run["opened", 1])
    yield script.vector("same-opening-under-a-new-key", "WIT-1")
    yield Script(change("opening", 1, deadline_us=0)).open().vector("deadline-raised", "WIT-3")
    yield Script(change("opening", 1, deadline_us=2**62)).open().vector("deadline-lowered", "WIT-3")
    script = Script(before(2, lambda run: run.rotate(WITNESS)))
    script.logged(script.run.length - 1).open(1).logged(script.run.length).open(2)
    script.at(at_us(2)).commit(2).ask(
        api.COMMIT, api.Commit(script.run["commitment", *FIRST]), "round_closed"
    )
    refusal = Refusal(
        EXPERIMENT, *FIRST, Reason.ROUND_CLOSED, sha256(script.run["commitment", *FIRST].raw)
    )
    script.holds(script.run.sign("witness#0", refusal))
    yield script.vector("each-round-has-its-pin-and-key", "WIT-2 GEN-3", negative=False)


def _closings() -> Iterator[Vector]:
    def closing(time_us: int, *edits: Edit) -> Script:
        return Script(change("time-token", 1, "close", time_us=time_us), *edits, rounds=1)

    away = absent(1, "client-1")
    yield Script().close(1, "unknown_round").vector("close-an-unopened-round", "WIT-8")
    for name, key, reason in (
        ("a-client", "client-0", "wrong_signer"),
        ("a-stranger", STRANGER, "unknown_key"),
    ):
        yield Script().open().close(1, reason, by=key).vector(f"close-by-{name}", "WIT-8")
    script = closing(at_us(1, 10) - 1, away).open().commit().close(1, "too_early")
    yield script.vector("close-inside-the-shortest-window", "WIT-8")
    yield closing(at_us(1, 10), away).train().vector("close-after-the-shortest-window", "WIT-8")
    yield closing(at_us(1, 3)).train().vector("close-once-all-have-receipts", "WIT-8")
    yield closing(at_us(1, 90), away).train().vector("close-past-the-deadline", "WIT-8")
    yield (
        Script(absent(1, "client-0", "client-1")).train().vector("close-with-no-receipts", "WIT-8")
    )
    script = Script().open().commit(1, "client-1").commit(1, "client-0").close()
    yield script.vector("manifest-in-client-order", "WIT-8")
    script = closing(at_us(1, DEADLINE_S), away).open().commit().restart()
    manifest = script.run["manifest", 1]
    script.at(at_us(1, DEADLINE_S) - 1).wake().holds(manifest, held=False)
    script.at(at_us(1, DEADLINE_S)).wake().holds(manifest).at(at_us(2)).wake().close()
    yield script.vector("closes-by-itself-at-the-deadline", "WIT-8 GEN-1")
    script = Script().train().close(1, "wrong_signer", by="client-0")
    request = script.run.sign(SERVER, CloseRequest(EXPERIMENT, 1))
    yield script.holds(request, held=False).vector("closed-round-still-checks-the-request", "WIT-8")
    script = closing(at_us(1, 90), away).open().commit().at(at_us(1, 90))
    script.ask(api.COMMIT, api.Commit(Run(clients=2)["commitment", 1, "client-1"]), "round_closed")
    script.holds(script.run["manifest", 1], held=False)
    yield script.vector("late-commitment-closes-nothing", "WIT-8")
