"""Byzantine validators. All of them in a run are among the same f."""

from collections.abc import Callable

from flforensics.errors import UnreachableError
from flforensics.records import api
from flforensics.records.anchors import Certificate, Vote
from flforensics.records.base import SECOND_US, Role, RoundRecord
from flforensics.roles.exchange import Answer, Call
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import labelled
from flforensics_sim.actors import Adversary
from flforensics_sim.network import Process
from flforensics_sim.truth import Outcome

Honest = Callable[[Call], Process[Answer]]


class ValidatorAdversary(Adversary, abstract=True):
    role = Role.VALIDATOR

    def garbage(self, answer: bytes, call: Call) -> Process[tuple[bytes, Signed[Vote] | None]]:
        """The ballot with a vote for no real anchor, under the voter's current key."""
        node = next(node for node in self.nodes if node.name == call.party)
        try:
            yield from node.drive(node.party.sync())
        except UnreachableError:
            return answer, None
        at = (api.Canvass.decode(call.body).experiment, self.round)
        vote = node.party.sign(Vote(*at, labelled("garbage", self.round), node.clock_us()))
        return api.Ballot.decode(answer).replace(vote=vote).encode(), vote


class ValidatorDown(ValidatorAdversary):
    """A validator stops answering, for good."""

    def answer(self, call: Call, honest: Honest) -> Process[Answer]:
        if self.truth.opened < self.round:
            return (yield from honest(call))
        if not self.has_acted:
            self.act(f"{self.party} goes down")
        return UnreachableError("connection refused")


class ValidatorSlow(ValidatorAdversary):
    """A validator takes seconds over every answer."""

    def answer(self, call: Call, honest: Honest) -> Process[Answer]:
        if not self.has_acted:
            self.act(f"{self.party} drags its feet")
        yield self.stage.sleep(self.rng.uniform(2, 8))
        return (yield from honest(call))


class VoteTwice(ValidatorAdversary):
    """A validator votes for a round's anchor, and in a later answer for another."""

    outcome = Outcome.PROVEN

    def answer(self, call: Call, honest: Honest) -> Process[Answer]:
        answer = yield from honest(call)
        if call.endpoint != api.CANVASS.name or not isinstance(answer, bytes):
            return answer
        node = next(node for node in self.nodes if node.name == call.party)
        first = node.party.archive.kept(Vote, api.Canvass.decode(call.body).experiment, self.round)
        if first is None or api.Ballot.decode(answer).vote:
            return answer
        answer, second = yield from self.garbage(answer, call)
        if second is not None:
            self.act(
                f"{call.party} votes a second time in round {self.round}",
                party=call.party,
                observed=lambda: self.truth.surfaced(first.raw, second.raw),
            )
        return answer


class VoteGarbage(ValidatorAdversary):
    """A validator votes for an anchor that nobody proposed."""

    outcome = Outcome.DISPUTED

    def answer(self, call: Call, honest: Honest) -> Process[Answer]:
        if call.endpoint != api.CANVASS.name:
            return (yield from honest(call))
        request = api.Canvass.decode(call.body)
        proposals = [request.proposal] if request.proposal else []
        proposals = proposals or [certificate.proposal for certificate in request.certificates]
        if all(proposal.anchor.record.round != self.round for proposal in proposals):
            return (yield from honest(call))
        answer = yield from honest(call._replace(body=request.replace(proposal=None).encode()))
        if not isinstance(answer, bytes):
            return answer
        answer, vote = yield from self.garbage(answer, call)
        if vote is not None:
            self.act(
                f"{self.party} votes for garbage", observed=lambda: self.truth.surfaced(vote.raw)
            )
        return answer


class FalseVoteTime(ValidatorAdversary):
    """A validator dates its votes a day late."""

    def misstate(self, record: RoundRecord) -> RoundRecord | None:
        if not isinstance(record, Vote):
            return None
        return record.replace(time_us=record.time_us + 86_400 * SECOND_US)


class Forget(ValidatorAdversary):
    """A validator loses its whole disk, and carries on as if it had never voted."""

    def run(self) -> Process[None]:
        yield self.stage.when("final", self.round)
        self.act(f"{self.party} wipes its disk")
        on_crash, self.node.on_crash = self.node.on_crash, lambda: None
        self.node.crash()
        self.node.disk.rows.clear()
        self.node.on_crash = on_crash
        self.node.boot()


class StripCertificate(ValidatorAdversary):
    """A validator removes votes from a certificate in its store."""

    outcome = Outcome.ALTERED

    def after_run(self) -> None:
        party = self.node.party
        for experiment in party.directory.charters:
            if certificate := party.archive.get(Certificate, experiment, self.round):
                party.archive.put(
                    certificate.replace(votes=certificate.votes[:1]), experiment, self.round
                )
                self.act(f"{self.party} strips the certificate of round {self.round}")
