"""Getting one sealed round after another endorsed, voted on and finalized (SRV-10)."""

from contextlib import suppress

from flforensics.errors import UnreachableError
from flforensics.records import api, rfc3161
from flforensics.records.anchors import (
    Anchor,
    Certificate,
    Proposal,
    Vote,
    round_head,
    token_subjects,
)
from flforensics.records.base import RefusedError
from flforensics.records.checks import RoundView, require
from flforensics.records.ledger import End, Summary
from flforensics.records.rounds import TimeToken
from flforensics.roles.exchange import Call, Calls, Exchange, ask, ask_each
from flforensics.roles.server import Server
from flforensics.roles.storage import Table
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO


class Anchoring:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.certificates = Table(server.store, "certificate", Certificate)
        self.finalized = sum(1 for _ in self.certificates.scan_encoded())
        # How far each validator is thought to be. Its ballot corrects us.
        self._holds: dict[str, int] = {}
        self._confirmed: dict[str, int] = {}
        self._votes: dict[str, Signed[Vote]] = {}

    def view(self, number: int) -> RoundView:
        server = self.server
        pinned = server.round_view(number) or server.round_view(number - 1)
        position = pinned.position if pinned else server.directory.chartered_at[server.experiment]
        return RoundView(server.directory, server.charter, number, position)

    def finalize(self, seal: Signed[Summary | End]) -> Exchange[None]:
        view = self.view(seal.record.round)
        terms = view.charter.terms
        proposal = yield from self.propose(view, seal)
        # First without waiting for the slowest; then again, for those that had to catch up.
        for patient in (False, True):
            silent = [name for name in terms.validators if name not in self._votes]
            needed = terms.quorum - len(self._votes)
            if needed > 0:
                ballots = yield from self._canvass(
                    silent, proposal, len(silent) if patient else needed
                )
                self._count(view, proposal, [b.vote for b in ballots if b.vote])
        if len(self._votes) < terms.quorum:
            count = f"{len(self._votes)} of the {terms.quorum} votes that it needs"
            raise UnreachableError(f"the anchor of round {view.round} has {count}")
        votes = tuple(vote for _, vote in sorted(self._votes.items()))
        self.certificates.put(Certificate(proposal, votes), view.round)
        self.finalized, self._votes = view.round, {}

    def propose(self, view: RoundView, seal: Signed[Summary | End]) -> Exchange[Proposal]:
        server, at = self.server, (self.server.experiment, view.round)
        anchor, token = server.archive.kept(Anchor, *at), server.archive.kept(TimeToken, *at)
        if anchor is None or token is None:
            head = round_head(seal.record)
            token = yield from server.stamp(view, *token_subjects(seal.id, head))
            outside = yield from _outside_token(view, token.record.subjects)
            before = server.archive.kept(Anchor, server.experiment, view.round - 1)
            record = Anchor(*at, seal.id, head, token.id, before.id if before else ZERO, outside)
            anchor = server.sign_in(view, record)
            with server.store.transaction():
                server.archive.keep(token)
                server.archive.keep(anchor)
        request = api.Endorse(seal, anchor, token)
        answer = yield from ask(view.charter.terms.witness, api.ENDORSE, request)
        yield from server.learn(answer.endorsement)
        proposal = Proposal(anchor, token, answer.endorsement)
        try:
            view.check_proposal(proposal)
            pinned = answer.endorsement.record.registry_position == view.position
            require(pinned, "the endorsement names another position than the admission")
        except RefusedError:
            server.exhibit(view, answer.endorsement)
            raise
        return proposal

    def _count(self, view: RoundView, proposal: Proposal, votes: list[Signed[Vote]]) -> None:
        for vote in votes:
            with suppress(RefusedError):
                self._votes[view.voter(vote, proposal.anchor.id)] = vote

    def publish(self) -> Exchange[None]:
        """Hand out certificates: to every validator that answers, and to a quorum at least."""
        terms = self.server.charter.terms

        def lagging() -> list[str]:
            return [v for v in terms.validators if self._confirmed.get(v, 0) < self.finalized]

        for _ in range(2 + self.finalized // api.CERTIFICATE_PAGE):
            names = lagging()
            if not names or not (yield from self._canvass(names, None, len(names))):
                break
        if len(terms.validators) - len(lagging()) < terms.quorum:
            raise UnreachableError(f"{', '.join(lagging())} did not take the latest certificate")

    def _canvass(
        self, validators: list[str], proposal: Proposal | None, enough: int
    ) -> Exchange[list[api.Ballot]]:
        requests = {}
        for name in validators:
            holds = self._holds.get(name, max(0, self.finalized - 1))
            self._holds[name] = last = min(self.finalized, holds + api.CERTIFICATE_PAGE)
            certificates = tuple(self.certificates[n,] for n in range(holds + 1, last + 1))
            requests[name] = api.Canvass(self.server.experiment, certificates, proposal)
        ballots = yield from ask_each(api.CANVASS, requests, enough)
        for name, ballot in ballots.items():
            self._holds[name] = self._confirmed[name] = min(ballot.finalized, self.finalized)
        # Any vote may turn out to be one of two, so all are kept.
        votes = [b.vote for b in ballots.values() if b.vote]
        votes = [vote for vote in votes if vote.record.round <= self.finalized + 1]
        yield from self.server.learn(*votes)
        with self.server.store.transaction():
            for vote in votes:
                self.server.exhibit(self.view(vote.record.round), vote)
        return list(ballots.values())


def _outside_token(view: RoundView, subjects: tuple[bytes, ...]) -> Exchange[bytes | None]:
    root = view.charter.terms.rfc3161_root
    if root is None:
        return None
    [answer] = yield Calls((Call(rfc3161.PEER, "", rfc3161.request(subjects)),), 1)
    if isinstance(answer, Exception):
        raise answer
    # An anchor is signed only once, so a bad token must never get into it.
    rfc3161.verified_time_us(answer, subjects, root)
    return answer
