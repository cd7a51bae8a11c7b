"""A validator: votes once a round and keeps the chain of finality certificates (VAL-1 to VAL-3)."""

from flforensics.records import api
from flforensics.records.anchors import Certificate, Proposal, Vote
from flforensics.records.base import Reason, RefusedError, Role
from flforensics.records.checks import RoundView, require
from flforensics.records.directory import Directory
from flforensics.records.registry import Charter
from flforensics.roles.exchange import Exchange
from flforensics.roles.party import Means, Party
from flforensics.roles.storage import Table
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO
from flforensics.wire.schema import Digest, Struct, Uint


class Chain(Struct):
    finalized: Uint = 0
    anchor: Digest = ZERO


class Validator(Party):
    role = Role.VALIDATOR
    routes = {api.CANVASS: "canvass", api.FINALITY: "finality"}  # noqa: RUF012

    def __init__(self, means: Means, directory: Directory | None = None) -> None:
        super().__init__(means, directory)
        self._chains = Table(means.store, "chain", Chain)

    def chain(self, experiment: bytes) -> Chain:
        return self._chains.get(experiment) or Chain()

    def canvass(self, request: api.Canvass) -> Exchange[api.Ballot]:
        charter = yield from self.find_charter(request.experiment)
        for certificate in request.certificates:
            view = yield from self._view(charter, certificate.proposal, *certificate.votes)
            self._finalize(view, certificate)
        vote = None
        if request.proposal is not None:
            view = yield from self._view(charter, request.proposal)
            vote = self._vote(view, request.proposal)
        return api.Ballot(self.chain(charter.experiment).finalized, vote)

    def _view(
        self, charter: Charter, proposal: Proposal, *votes: Signed[Vote]
    ) -> Exchange[RoundView]:
        position = proposal.endorsement.record.registry_position
        signed = (proposal.anchor, proposal.token, proposal.endorsement, *votes)
        yield from self.learn(*signed, position=position)
        return RoundView(self.directory, charter, proposal.anchor.record.round, position)

    def _finalize(self, view: RoundView, certificate: Certificate) -> None:
        experiment, proposal = view.charter.experiment, certificate.proposal
        chain, anchor = self.chain(experiment), proposal.anchor
        final = self.archive.get(Certificate, experiment, view.round)
        if view.round > chain.finalized + 1:
            self._keep_for_later(view, proposal)
            return
        if final and final.proposal.anchor.id == anchor.id:
            return
        try:
            view.check_certificate(certificate)
            require(final is None, "this round has its anchor", Reason.EQUIVOCATION)
            require(anchor.record.previous == chain.anchor, "the anchor is not linked to ours")
        except RefusedError:
            self.exhibit(view, anchor, proposal.endorsement, *certificate.votes)
            raise
        with self.store.transaction():
            self.archive.put(certificate, experiment, view.round)
            self._chains.put(Chain(view.round, anchor.id), experiment)

    def _keep_for_later(self, view: RoundView, proposal: Proposal) -> None:
        """We cannot judge it yet, and may be the only honest party ever to see it."""
        if view.round <= view.charter.plan.rounds + 1:
            self.exhibit(view, proposal.anchor, proposal.endorsement)

    def finality(self, query: api.RoundQuery) -> api.Finality:
        return api.Finality(self.archive.get(Certificate, query.experiment, query.round))

    def _vote(self, view: RoundView, proposal: Proposal) -> Signed[Vote] | None:
        """No vote while we lag: the ballot tells the sender which certificates we need."""
        experiment, anchor = view.charter.experiment, proposal.anchor
        chain = self.chain(experiment)
        if view.round > chain.finalized + 1:
            self._keep_for_later(view, proposal)
            return None
        vote = self.archive.kept(Vote, experiment, view.round)
        final = self.archive.get(Certificate, experiment, view.round)
        try:
            view.check_proposal(proposal)
            if final is None:
                require(anchor.record.previous == chain.anchor, "the anchor is not linked to ours")
            chosen = final.proposal.anchor.id if final else vote and vote.record.anchor
            require(chosen in (None, anchor.id), "this round has its anchor", Reason.EQUIVOCATION)
        except RefusedError:
            self.exhibit(view, anchor, proposal.endorsement)
            raise
        if vote is None:
            vote = self.sign_in(
                view, Vote(experiment, view.round, anchor.id, self.means.clock_us())
            )
            self.archive.keep(vote)
        return vote
