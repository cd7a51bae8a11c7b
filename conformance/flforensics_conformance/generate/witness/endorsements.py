"""Endorsements, standings and countersignatures."""

from collections.abc import Iterator

from flforensics.records import api
from flforensics.records.access import Countersignature, Decision
from flforensics.records.base import Level
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO, sha256
from flforensics_conformance.generate.witness.script import Script
from flforensics_conformance.generate.world.edits import (
    before,
    change,
    put,
    rework,
    signed_by,
    spoil,
)
from flforensics_conformance.generate.world.federation import (
    AUTHORITY,
    EXPERIMENT,
    OTHER,
    OTHER_RUN,
    SERVER,
    STRANGER,
    TIME,
    WITNESS,
    spoiled,
)
from flforensics_conformance.generate.world.run import at_us
from flforensics_conformance.vector import Vector


def vectors() -> Iterator[Vector]:
    for cases in (_proposals, _order, _standings, _access):
        yield from cases()


def _proposals() -> Iterator[Vector]:
    token = ("time-token", 1, "anchor")
    for name, edit, reason in (
        ("summary-signature-bad", spoil("summary", 1), "bad_signature"),
        ("summary-by-a-client", signed_by("client-0", "summary", 1), "wrong_signer"),
        ("anchor-signature-bad", spoil("anchor", 1), "bad_signature"),
        ("anchor-key-unknown", signed_by(STRANGER, "anchor", 1), "unknown_key"),
        ("anchor-of-an-unknown-run", change("anchor", 1, experiment=OTHER_RUN), "unknown_run"),
        ("token-by-the-server", signed_by(SERVER, *token), "wrong_signer"),
        ("token-of-another-round", change(*token, round=2), "replayed"),
        ("token-covers-only-the-summary", change(*token, subjects=lambda ids: ids[:1]), "mismatch"),
        ("anchor-names-another-token", change("anchor", 1, token=OTHER), "mismatch"),
        ("anchor-names-another-summary", change("draft", 1, seal=OTHER), "mismatch"),
        ("anchor-has-no-head", change("draft", 1, head=None), "mismatch"),
        ("anchor-head-wrong", change("draft", 1, head=lambda h: h.replace(receipts=1)), "mismatch"),
        ("first-anchor-has-a-predecessor", change("draft", 1, previous=OTHER), "mismatch"),
        ("summary-carries-another-manifest", change("summary", 1, manifest=spoiled), "mismatch"),
    ):
        script = Script(edit).train().endorse(1, reason)
        if reason == "mismatch":
            script.holds(script.run["summary", 1], script.run["anchor", 1])
        yield script.vector(name, "WIT-9 WIT-10")
    script = Script(put("disposed", 1, value=[])).train().endorse()
    yield script.vector("false-summary-is-endorsed", "WIT-9")
    script = Script(
        rework("summary", 1, by=lambda summary, run: run.rotate(SERVER) or summary),
        signed_by("server#1", "summary", 1),
    )
    script.logged(script.run.length - 1).open().commit().commit(1, "client-1").close(by="server#0")
    yield script.logged(script.run.length).endorse().vector("proposal-under-a-new-key", "GEN-3")


def _order() -> Iterator[Vector]:
    yield Script().open().endorse(1, "mismatch").vector("summary-before-the-close", "WIT-9")
    yield Script().endorse(2, "unknown_round").vector("proposal-far-ahead", "WIT-9")
    script = Script().train(1).train(2).endorse(2, "out_of_order").endorse(1).endorse(2)
    yield script.vector("anchor-before-its-predecessor", "WIT-9")
    script = Script(change("draft", 2, previous=OTHER)).train(1).endorse(1).train(2)
    yield script.endorse(2, "mismatch").vector("anchor-unlinked", "WIT-9")
    yield Script(rounds=0).endorse(1).vector("end-of-a-run-with-no-rounds", "WIT-9")
    early = Script(change("plan", rounds=2), change("end", 2, aborted=True), rounds=1).proposal(2)
    script = Script().train(1).endorse(1).open(2).ask(api.ENDORSE, early, "mismatch")
    yield script.holds(early.seal, early.anchor).vector("end-hides-an-open-round", "WIT-9")
    script = Script().train().endorse().endorse(1, "bad_signature", token=spoiled)
    yield script.vector("repeated-proposal-is-checked-again", "WIT-10")
    second = Script(change("summary", 1, model=OTHER)).proposal()
    script = Script().train().endorse().restart().ask(api.ENDORSE, second, "equivocation")
    yield script.holds(second.seal, second.anchor).endorse().vector("second-anchor", "WIT-10 GEN-1")


def _standings() -> Iterator[Vector]:
    script = Script(clients=3, rounds=1).train()
    said = script.run["summary", 1].record.dispositions
    a, b, c = (sha256(b"\x00" + disposition.encode()) for disposition in said)
    query = api.StandingQuery(EXPERIMENT, 1, "client-1")
    early = Script().train().ask(api.STANDING, query, "too_early")
    yield early.vector("standing-before-the-endorsement", "WIT-12")
    unknown = Script().ask(api.STANDING, query.replace(experiment=OTHER_RUN), "too_early")
    yield unknown.vector("standing-in-an-unknown-run", "WIT-12 GEN-2")
    script.endorse().ask(api.STANDING, query, api.Standing(said[1], 1, (a, c)))
    last = api.Standing(said[2], 2, (sha256(b"\x01" + a + b),))
    script.ask(api.STANDING, query.replace(client="client-2"), last)
    script.ask(api.STANDING, query.replace(client="client-9"), api.Standing(None, 0, ()))
    yield script.vector("standings", "WIT-12")


def _access() -> Iterator[Vector]:
    run = Script().run
    record = Decision(1, ZERO, EXPERIMENT, "auditor", Level.AUDITOR, True, at_us(1))
    first = run.sign(SERVER, record)
    second = run.sign(SERVER, record.replace(position=2, previous=first.id))

    def send(
        script: Script, *decisions: Signed[Decision], reason: str = "", by: str = SERVER
    ) -> Script:
        last = decisions[-1]
        signed = run.sign(
            WITNESS, Countersignature(by, last.record.position, last.id, script.now_us)
        )
        return script.ask(
            api.COUNTERSIGN, api.Countersign(decisions), reason or api.Countersigned(signed)
        )

    script = send(send(Script(), first).restart(), first, second)
    script = send(script, run.sign(AUTHORITY, record), by=AUTHORITY)
    yield script.vector("access-logs-countersigned", "ACC-3")
    yield send(send(Script(), first).at(at_us(2)), first).vector("countersigned-anew", "ACC-3")
    script = Script(before(2, lambda run: run.rotate(WITNESS)))
    newest = script.run.sign(WITNESS, Countersignature(SERVER, 1, first.id, script.now_us))
    script.ask(api.COUNTERSIGN, api.Countersign((first,)), api.Countersigned(newest))
    yield script.vector("countersigned-with-the-newest-key", "ACC-3")
    fork = run.sign(SERVER, record.replace(granted=False))
    script = send(Script(), first, spoiled(second), reason="bad_signature")
    yield send(script, fork).vector("refused-decisions-are-not-stored", "ACC-3")
    script = send(send(Script(), first).restart(), fork, reason="equivocation")
    yield script.vector("access-log-forks", "ACC-3")
    for name, decisions, reason in (
        ("access-log-skips", [second], "equivocation"),
        ("access-log-key-unknown", [run.sign(STRANGER, record)], "unknown_key"),
        ("access-log-signature-bad", [first, spoiled(second)], "bad_signature"),
        ("access-logs-mixed", [first, run.sign(TIME, second.record)], "mismatch"),
    ):
        yield send(Script(), *decisions, reason=reason).vector(name, "ACC-3")
