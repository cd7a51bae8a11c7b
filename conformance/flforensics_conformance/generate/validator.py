"""Transcripts for a validator (VAL-1 to VAL-3)."""

from collections.abc import Iterator
from typing import Any, Self

from flforensics.records import api
from flforensics.records.anchors import Certificate, Proposal
from flforensics.wire.hashing import ZERO
from flforensics_conformance.generate.world.bundle import VALIDATOR
from flforensics_conformance.generate.world.edits import (
    Edit,
    before,
    change,
    plus,
    put,
    rework,
    signed_by,
    spoil,
)
from flforensics_conformance.generate.world.federation import (
    EXPERIMENT,
    OTHER,
    OTHER_RUN,
    SERVER,
    STRANGER,
    spoiled,
)
from flforensics_conformance.generate.world.run import Run, at_us
from flforensics_conformance.generate.world.transcript import Transcript
from flforensics_conformance.vector import Vector


class Script(Transcript):
    """A number for an answer is `finalized`; a text is the reason of a refusal."""

    def __init__(self, *edits: Edit, **sizes: Any) -> None:
        super().__init__(Run(*edits, clients=1, **sizes), VALIDATOR)

    def canvass(
        self, certificates: list[Certificate], proposal: Proposal | None, answer: api.Ballot | str
    ) -> Self:
        return self.ask(api.CANVASS, api.Canvass(EXPERIMENT, tuple(certificates), proposal), answer)

    def propose(self, number: int, answer: int | str, *certified: int, votes: bool = True) -> Self:
        run, vote = self.run, self.run["vote", number, VALIDATOR]
        ballot = answer if isinstance(answer, str) else api.Ballot(answer, vote if votes else None)
        self.at(vote.record.time_us if votes else 0)
        proposal = run["certificate", number].proposal
        return self.canvass([run["certificate", n] for n in certified], proposal, ballot)

    def certify(self, *numbers: int, answer: int | str) -> Self:
        ballot = answer if isinstance(answer, str) else api.Ballot(answer, None)
        return self.canvass([self.run["certificate", n] for n in numbers], None, ballot)

    def finality(self, number: int, is_final: bool) -> Self:
        answer = api.Finality(self.run["certificate", number] if is_final else None)
        return self.ask(api.FINALITY, api.RoundQuery(EXPERIMENT, number), answer)


def vectors() -> Iterator[Vector]:
    for cases in (_progress, _proposals, _certificates, _forks):
        yield from cases()


def _progress() -> Iterator[Vector]:
    script = Script().propose(1, 0).finality(1, False).propose(2, 1, 1).propose(3, 2, 2)
    script.certify(3, answer=3).restart().finality(1, True).finality(3, True)
    yield script.holds(script.run["vote", 1, VALIDATOR]).vector("whole-run", "VAL-1 VAL-3")
    script = Script().propose(1, 0).restart().at(at_us(5)).propose(1, 0)
    yield script.vector("same-vote-after-a-restart", "VAL-2 GEN-1")
    yield Script().certify(1, answer=1).propose(1, 1).vector("vote-for-the-final-anchor", "VAL-2")
    yield Script().certify(1, 1, 2, 1, answer=2).vector("certificate-repeated", "VAL-3")
    script = Script().propose(3, 0, votes=False)
    script.holds(script.run["anchor", 3], script.run["endorsement", 3]).propose(3, 2, 1, 2)
    yield script.vector("no-vote-until-caught-up", "VAL-2")
    script = Script().certify(2, answer=0).finality(2, False)
    script.holds(script.run["anchor", 2], script.run["endorsement", 2])
    yield script.vector("certificate-ahead-is-not-taken", "VAL-2", negative=True)
    script = Script(change("plan", rounds=1)).propose(3, 0, votes=False)
    script.holds(script.run["anchor", 3], held=False)
    yield script.vector("no-exhibit-past-the-plan", "VAL-2", negative=True)
    script = Script().certify(2, answer=0).propose(1, 0)
    script.holds(script.run["vote", 2, "validator-1"], script.run["anchor", 1], held=False)
    yield script.vector("no-votes-kept-ahead-and-no-proposal-on-voting", "VAL-2")
    script = Script(change("endorsement", 2, registry_position=plus(1)))
    yield script.propose(2, "mismatch").vector("ahead-and-past-the-log", "VAL-2")
    script = Script().ask(api.FINALITY, api.RoundQuery(OTHER_RUN, 1), api.Finality(None))
    yield script.vector("finality-of-an-unknown-run", "GEN-2")
    script = Script(before(2, lambda run: run.rotate(VALIDATOR)))
    script.logged(script.run.length - 1).propose(1, 0).logged(script.run.length).propose(2, 1, 1)
    yield script.vector("vote-under-a-rotated-key", "GEN-3")
    script = Script(before(1, lambda run: run.enroll("validator-9")))
    script.name = "validator-9"
    yield script.propose(1, "unknown_run").vector("run-of-other-validators", "GEN-2")
    script = Script().ask(api.CANVASS, api.Canvass(OTHER_RUN, (), None), "unknown_run")
    yield script.vector("run-unknown", "GEN-2")
    yield Script().ask(api.CANVASS, b"\x80", "malformed").vector("request-undecodable", "GEN-2")


def _proposals() -> Iterator[Vector]:
    token = ("time-token", 1, "anchor")
    defects: list[tuple[str, Edit, str]] = []
    for part, slot in {
        "anchor": ("anchor", 1),
        "token": token,
        "endorsement": ("endorsement", 1),
    }.items():
        defects += [
            (f"{part}-signature-bad", spoil(*slot), "bad_signature"),
            (f"{part}-key-unknown", signed_by(STRANGER, *slot), "unknown_key"),
            (f"{part}-by-a-client", signed_by("client-0", *slot), "wrong_signer"),
            (f"{part}-of-another-run", change(*slot, experiment=OTHER_RUN), "replayed"),
        ]
    defects += [
        ("server-key-revoked", before(1, lambda run: run.revoke(SERVER)), "key_not_valid"),
        ("endorsement-of-another-round", change("endorsement", 1, round=2), "replayed"),
        ("endorsement-of-another-anchor", change("endorsement", 1, anchor=OTHER), "mismatch"),
        ("position-past-the-log", change("endorsement", 1, registry_position=plus(1)), "mismatch"),
        ("anchor-names-another-token", change("anchor", 1, token=OTHER), "mismatch"),
        ("token-subjects-reversed", change(*token, subjects=lambda ids: ids[::-1]), "mismatch"),
        ("token-covers-more", change(*token, subjects=lambda ids: (*ids, OTHER)), "mismatch"),
        ("first-anchor-has-a-predecessor", change("draft", 1, previous=OTHER), "mismatch"),
    ]
    for name, edit, reason in defects:
        yield Script(edit).propose(1, reason).vector(f"proposal-{name}", "VAL-1")
        yield Script(edit).certify(1, answer=reason).vector(f"certificate-{name}", "VAL-3")
    unlinked = change("draft", 2, previous=ZERO)
    script = Script(unlinked).propose(2, "mismatch", 1).finality(1, True)
    script.holds(script.run["anchor", 2], script.run["endorsement", 2])
    yield script.vector("proposal-unlinked", "VAL-1 VAL-2")
    yield Script(unlinked).certify(1, 2, answer="mismatch").vector("certificate-unlinked", "VAL-3")
    root, response = {"rfc3161_root": b"\x30\x00"}, change("anchor", 1, rfc3161=b"\x30\x00")
    yield Script(response).propose(1, "mismatch").vector("rfc3161-token-undue", "TIME-2")
    yield Script(**root).propose(1, "mismatch").vector("rfc3161-token-absent", "TIME-2")
    yield (
        Script(response, **root).propose(1, "bad_signature").vector("rfc3161-token-empty", "TIME-2")
    )


def _certificates() -> Iterator[Vector]:
    def voters(*indexes: int) -> Edit:
        return put("voters", 1, value=[f"validator-{index}" for index in indexes])

    last, outsider = ("vote", 1, "validator-2"), before(1, lambda run: run.enroll("validator-9"))
    for name, edits, reason in (
        ("one-vote-short", [voters(0, 1)], "no_quorum"),
        ("one-validator-voting-twice", [voters(0, 1, 1)], "no_quorum"),
        ("quorum-and-a-repeat", [voters(0, 1, 2, 2)], "no_quorum"),
        ("vote-signature-bad", [spoil(*last)], "bad_signature"),
        ("vote-key-unknown", [signed_by(STRANGER, *last)], "unknown_key"),
        ("vote-by-an-outsider", [outsider, voters(0, 1, 9)], "wrong_signer"),
        (
            "vote-by-a-revoked-key",
            [before(1, lambda run: run.revoke("validator-2"))],
            "key_not_valid",
        ),
        ("vote-of-another-round", [change(*last, round=2)], "replayed"),
        ("vote-for-another-anchor", [change(*last, anchor=OTHER)], "mismatch"),
        ("quorum-and-a-stray-vote", [voters(0, 1, 2, 3), change(*last, anchor=OTHER)], "mismatch"),
    ):
        script = Script(*edits).certify(1, answer=reason).finality(1, False)
        yield script.holds(script.run["vote", 1, "validator-0"]).vector(name, "VAL-3 VAL-2")
    rotated = rework("voters", 1, by=lambda names, run: run.rotate(VALIDATOR) or names)
    script = Script(rotated, signed_by("validator-0#0", *last)).certify(1, answer="no_quorum")
    yield script.vector("one-validator-under-two-keys", "VAL-3")
    yield Script(voters(3, 2, 1, 0)).certify(1, answer=1).vector("every-vote-in-any-order", "VAL-3")
    yield Script(validators=7).certify(1, answer=1).vector("five-votes-of-seven", "VAL-3")
    script = Script(voters(0, 1, 2, 3), validators=7).certify(1, answer="no_quorum")
    yield script.vector("four-votes-of-seven", "VAL-3")


def _forks() -> Iterator[Vector]:
    """Only a witness that endorses twice can bring these about."""
    fork = Script(change("summary", 1, model=OTHER)).run["certificate", 1]
    exhibits = (fork.proposal.anchor, fork.proposal.endorsement)
    script = Script().propose(1, 0).restart().canvass([], fork.proposal, "equivocation")
    yield script.holds(*exhibits).propose(1, 0).vector("second-proposal", "VAL-2 GEN-1")
    script = Script().certify(1, answer=1).canvass([], fork.proposal, "equivocation")
    yield script.holds(*exhibits).vector("proposal-against-a-certificate", "VAL-2")
    script = Script().certify(1, answer=1).restart().canvass([fork], None, "equivocation")
    yield (
        script.holds(*exhibits, *fork.votes).finality(1, True).vector("second-certificate", "VAL-3")
    )
    script = Script().propose(1, 0).canvass([fork], None, api.Ballot(1, None))
    script.canvass([], fork.proposal, api.Ballot(1, script.run["vote", 1, VALIDATOR]))
    yield script.vector("outvoted-and-votes-no-more", "VAL-2")
    anchor, proposal = script.run["anchor", 1], script.run["certificate", 1].proposal
    script = Script().canvass([], proposal.replace(token=spoiled(proposal.token)), "bad_signature")
    script.run.rotate(SERVER)
    copy = script.run.again(SERVER, "anchor", 1)
    script.logged(script.run.length).canvass([], proposal.replace(anchor=copy), "mismatch")
    script.holds(anchor).holds(copy, held=False)
    yield script.vector("second-exhibit-must-conflict", "VAL-2")
