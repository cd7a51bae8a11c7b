"""Checks that roles make as a run goes and the auditor makes again afterwards.

Each raises `RefusedError`. None depends on registry events after the pinned position, save to
recognise a newer service key: what passed for an honest party passes for the auditor.
"""

from collections.abc import Container
from dataclasses import dataclass

from flforensics.records import rfc3161
from flforensics.records.anchors import Anchor, Certificate, Proposal, Vote
from flforensics.records.base import Reason, RefusedError, RoundRecord
from flforensics.records.directory import Directory, Key
from flforensics.records.registry import Charter
from flforensics.records.rounds import (
    Admission,
    Commitment,
    Complaint,
    Opened,
    Receipt,
    TimeToken,
    Witnessed,
)
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import sha256

# Whether a record fails for one of these depends on which branch of a forked log one has read.
LOG_DEPENDENT_REASONS = (Reason.UNKNOWN_KEY, Reason.KEY_NOT_VALID)


def require(holds: bool, message: str, reason: Reason = Reason.MISMATCH) -> None:
    if not holds:
        raise RefusedError(reason, message)


@dataclass(frozen=True)
class RoundView:
    """One round of a run, with keys as they stand at the round's pinned position."""

    directory: Directory
    charter: Charter
    round: int
    position: int

    def author(self, signed: Signed[RoundRecord]) -> Key:
        """The key of the party that may sign this record in this round, and did (REG-6)."""
        record = signed.record
        if record.round != self.round or record.experiment != self.charter.experiment:
            raise RefusedError(Reason.REPLAYED, f"the {record.tag} belongs to another round or run")
        key = self.directory.signer(signed)
        named = record.client if isinstance(record, (Commitment, Complaint)) else key.party
        entitled = key.role == record.author and self.charter.terms.allows(key.party, key.role)
        if not entitled or named != key.party:
            raise RefusedError(Reason.WRONG_SIGNER, f"{key.party} may not sign this {record.tag}")
        if not self.serves(key, record):
            message = f"the key of {key.party} is not valid at log position {self.position}"
            raise RefusedError(Reason.KEY_NOT_VALID, message)
        return key

    def serves(self, key: Key, record: RoundRecord) -> bool:
        if isinstance(record, (Commitment, Receipt)):
            return key.is_valid_at(self.position)
        # A service that lost its key finishes the round with the next one.
        return not key.has_ended_at(self.position)

    def check_pin(self, admission: Admission) -> None:
        chartered_at = self.directory.chartered_at[self.charter.experiment]
        pinned = admission.registry_position
        matches = chartered_at <= pinned and self.directory.has_event(
            pinned, admission.registry_head
        )
        require(matches, "the admission pins a position that is not in the registry's log")

    def check_opened(self, opened: Opened) -> None:
        self.author(opened.opening)
        self.author(opened.admission)
        opening, admission = opened.opening.record, opened.admission.record
        repeated = (admission.opening, admission.base_model, admission.layout)
        signed = (opened.opening.id, opening.base_model, opening.layout)
        require(repeated == signed, "the admission does not repeat the opening")
        deadline_us = self.charter.terms.deadline_us(admission.opened_us, opening.deadline_us)
        require(admission.deadline_us == deadline_us, "the admission has the wrong deadline")

    def check_commitment(
        self, signed: Signed[Commitment], admission: Admission, invited: Container[str]
    ) -> None:
        self.author(signed)
        commitment = signed.record
        answers = (commitment.opening, commitment.base_model)
        if answers != (admission.opening, admission.base_model):
            raise RefusedError(Reason.WRONG_OPENING, "the commitment answers another opening")
        if commitment.client not in invited:
            raise RefusedError(Reason.NOT_INVITED, f"{commitment.client} was not invited")

    def check_timing(self, commitment: Commitment, admission: Admission, time_us: int) -> None:
        if time_us > admission.deadline_us:
            raise RefusedError(Reason.ROUND_CLOSED, f"round {self.round} is past its deadline")
        if abs(commitment.time_us - time_us) > self.charter.terms.skew_us:
            seconds = (commitment.time_us - time_us) / 1e6
            message = f"the commitment's time is {seconds:+.1f} s from trusted time"
            raise RefusedError(Reason.CLOCK_SKEW, message)

    def check_witnessed(self, witnessed: Witnessed) -> None:
        self.author(witnessed.commitment)
        self.author(witnessed.receipt)
        check_binding(witnessed.commitment, witnessed.receipt.record)

    def may_close(self, admission: Admission, invited: int, receipts: int, time_us: int) -> bool:
        earliest_us = admission.opened_us + self.charter.terms.shortest_window_us
        return receipts >= invited or time_us >= earliest_us

    def check_anchor(self, anchor: Signed[Anchor], token: Signed[TimeToken]) -> None:
        self.author(anchor)
        self.author(token)
        covered = token.record.subjects == anchor.record.subjects
        require(covered and anchor.record.token == token.id, "the token is for another anchor")
        self.outside_time_us(anchor.record)

    def outside_time_us(self, anchor: Anchor) -> int | None:
        """When the charter's RFC 3161 authority, if it names one, saw the anchor's subjects."""
        root = self.charter.terms.rfc3161_root
        require((root is None) == (anchor.rfc3161 is None), "an RFC 3161 token is absent, or undue")
        if root is None or anchor.rfc3161 is None:
            return None
        return rfc3161.verified_time_us(anchor.rfc3161, anchor.subjects, root)

    def check_proposal(self, proposal: Proposal) -> None:
        self.check_anchor(proposal.anchor, proposal.token)
        self.author(proposal.endorsement)
        endorsed = proposal.endorsement.record.anchor == proposal.anchor.id
        require(endorsed, "the witness endorsed another anchor")

    def voter(self, vote: Signed[Vote], anchor: bytes) -> str:
        party = self.author(vote).party
        require(vote.record.anchor == anchor, f"{party} voted for another anchor")
        return party

    def check_certificate(self, certificate: Certificate) -> None:
        self.check_proposal(certificate.proposal)
        voters = {self.voter(vote, certificate.proposal.anchor.id) for vote in certificate.votes}
        enough = len(voters) == len(certificate.votes) >= self.charter.terms.quorum
        require(enough, "the votes are not a quorum of different validators", Reason.NO_QUORUM)


def check_binding(commitment: Signed[Commitment], receipt: Receipt) -> None:
    expected = (commitment.record.client, commitment.id, sha256(commitment.raw))
    bound = (receipt.client, receipt.commitment, receipt.envelope) == expected
    require(bound, "the receipt is for another commitment or signature")
