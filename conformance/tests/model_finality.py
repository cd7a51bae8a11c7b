"""`finality.pml` against real validators and the real auditor. We play everyone else."""

from model_replay import Replay, mask

from flforensics.audit.findings import Strength
from flforensics.records import api
from flforensics.records.anchors import Certificate, Endorsement, Proposal
from flforensics.records.base import RefusedError
from flforensics.wire.hashing import ZERO


class FinalityReplay(Replay):
    def __init__(self):
        super().__init__()
        self.validators = self.world.terms.validators
        self.proposals = {}  # by the model's number for the anchor
        self.votes = {}  # by validator and anchor id

    def proposal(self, anchor, number, previous, endorsed=True):
        if anchor not in self.proposals:
            link = self.proposal(previous, 1, 0).anchor.id if previous else ZERO
            signed, token = self.sign_anchor(number, self.world.random(32), None, link)
            self.proposals[anchor] = Proposal(signed, token, self.endorsement(number, signed.id))
        proposal = self.proposals[anchor]
        if endorsed:
            return proposal
        return proposal.replace(endorsement=self.endorsement(number, self.world.random(32)))

    def endorsement(self, number, anchor_id):
        record = Endorsement(self.experiment, number, anchor_id, self.position)
        return self.world.sign("witness", record)

    def propose(self, validator, *anchor):
        name, proposal = self.validators[validator], self.proposal(*anchor)
        ballot = self.call(name, api.CANVASS, api.Canvass(self.experiment, (), proposal))
        if isinstance(ballot, RefusedError):
            return f"{ballot.reason} 0"
        if ballot.vote is None:
            return "lagging 0"
        voted = ballot.vote.record.anchor
        self.votes[name, voted] = ballot.vote
        [chosen] = (a for a, known in self.proposals.items() if known.anchor.id == voted)
        return f"{self.novelty(ballot.vote, name)} {chosen}"

    def certify(self, validator, anchor, number, previous, endorsed, shown, byzantine_votes):
        name, proposal = (
            self.validators[validator],
            self.proposal(anchor, number, previous, endorsed),
        )
        voters = [voter for index, voter in enumerate(self.validators) if shown >> index & 1]
        votes = [self.votes[voter, proposal.anchor.id] for voter in voters]
        for _ in range(byzantine_votes):
            self.world.now_us += 1
            votes.append(self.byzantine_vote(number, proposal.anchor.id))
        before = self.finalized(name)
        request = api.Canvass(self.experiment, (Certificate(proposal, tuple(votes)),), None)
        ballot = self.call(name, api.CANVASS, request)
        if isinstance(ballot, RefusedError):
            return f"{ballot.reason} {self.finalized(name)}"
        if ballot.finalized < number:
            return f"lagging {ballot.finalized}"
        held = self.call(name, api.FINALITY, api.RoundQuery(self.experiment, number)).certificate
        if held.proposal.anchor != proposal.anchor:
            return "another anchor"
        return f"{'known' if ballot.finalized == before else 'final'} {ballot.finalized}"

    def finalized(self, name):
        return self.call(name, api.CANVASS, api.Canvass(self.experiment, (), None)).finalized

    def audit(self):
        """The server hands in every vote, and the Byzantine validator has voted for everything."""
        byzantine = [self.byzantine_vote(1, self.proposal(a, 1, 0).anchor.id) for a in (1, 2)]
        for vote in (*self.votes.values(), *byzantine):
            self.world.server.archive.keep(vote, vote.id)
        proven = {f.party for f in self.world.audit().findings if f.strength is Strength.PROVEN}
        return f"equivocators {mask(proven, self.validators)}"
