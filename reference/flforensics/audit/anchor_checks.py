"""Was the round anchored, on time, as the server tells it? (AUD-23, AUD-25 to AUD-31)"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from flforensics.audit.docket import Docket
from flforensics.audit.findings import Rule
from flforensics.records.anchors import Anchor, Certificate, Endorsement, Proposal, Vote, round_head
from flforensics.records.base import RefusedError
from flforensics.records.evidence import EvidenceFile
from flforensics.records.ledger import Summary
from flforensics.records.rounds import Manifest, TimeToken
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO


class Finality(NamedTuple):
    proposal: Proposal
    # The (f+1)-th latest vote's time. An honest validator voted no earlier, and one no later.
    time_us: int
    quorum_time_us: int  # the time of the vote that made a quorum, which may be false


def compute_finality(docket: Docket) -> Finality | None:
    """Return the first valid certificate's proposal with its times, and report nothing."""
    for _, certificate in docket.certificates:
        with suppress(RefusedError):
            docket.view.check_certificate(certificate)
            return _time_proposal(docket, certificate)
    return None


def _time_proposal(docket: Docket, certificate: Certificate) -> Finality:
    terms, proposal = docket.terms, certificate.proposal
    earliest_us: dict[str, int] = {}
    for vote in (*certificate.votes, *docket.all(Vote)):
        if vote.record.anchor == proposal.anchor.id:
            validator, time_us = docket.case.directory.signer(vote).party, vote.record.time_us
            earliest_us[validator] = min(time_us, earliest_us.get(validator, time_us))
    times_us = sorted(earliest_us.values())
    max_faulty = len(terms.validators) - terms.quorum
    return Finality(proposal, times_us[-max_faulty - 1], times_us[terms.quorum - 1])


def find_finality(docket: Docket, certified: dict[EvidenceFile, int]) -> Finality | None:
    """`certified` holds each file's last round with a certificate, and is updated."""
    final = None
    for file, certificate in docket.certificates:
        custodian, proposal = file.header.custodian, certificate.proposal
        if certified.get(file, 0) != docket.number - 1:
            message = f"{file.name} does not hold exactly one certificate for each round so far"
            docket.report(Rule.CERTIFICATE_INVALID, custodian, message)
        certified[file] = docket.number
        try:
            docket.view.check_certificate(certificate)
        except RefusedError as refusal:
            if docket.is_certain(refusal):
                message = f"{file.name} holds a bad certificate: {refusal.message}"
                docket.report(Rule.CERTIFICATE_INVALID, custodian, message, proposal.anchor)
        else:
            final = final or certificate
    if final is None:
        docket.report(Rule.ANCHOR_MISSING, None, "no finality certificate was supplied")
        return None
    return _time_proposal(docket, final)


def check_anchors(docket: Docket, before: Sequence[Signed[Anchor]], is_past_end: bool) -> None:
    server = docket.terms.server
    links = [ZERO] if docket.number == 1 else [anchor.id for anchor in before]
    named = {(seal.id, round_head(seal.record)) for seal in docket.seals}
    for signed in docket.all(Anchor):
        anchor = signed.record
        if named and (anchor.seal, anchor.head) not in named:
            message = f"{server} anchored something other than the summary or end that it signed"
            docket.report(Rule.ANCHOR_CONTRADICTS, server, message, signed, *docket.seals)
        if links and anchor.previous not in links:
            message = f"{server} signed an anchor that does not follow its previous one"
            docket.report(Rule.ANCHOR_CONTRADICTS, server, message, signed, *before)
    endorsed = {endorsement.record.anchor for endorsement in docket.all(Endorsement)}
    for vote in docket.all(Vote):
        if (endorsed or is_past_end) and vote.record.anchor not in endorsed:
            validator = docket.authors[vote.raw]
            message = f"{validator} voted for an anchor that the witness is not known to endorse"
            docket.report(Rule.VOTE_STRAY, validator, message, vote)


def check_times(docket: Docket, finality: Finality) -> None:
    terms, anchor = docket.terms, finality.proposal.anchor
    token: TimeToken = finality.proposal.token.record
    seal = next((seal for seal in docket.seals if seal.id == anchor.record.seal), None)
    if seal is None or not docket.case.relies_on(TimeToken):
        return
    record = seal.record
    manifest = docket.by_id(Manifest, record.manifest.id) if isinstance(record, Summary) else None
    closed_us = manifest.record.closed_us if manifest else None
    witnesses_us = max(finality.time_us, docket.view.outside_time_us(anchor.record) or 0)
    start_us = token.time_us if closed_us is None else closed_us
    delay_us = max(token.time_us, witnesses_us - terms.skew_us) - start_us
    if delay_us > terms.anchor_deadline_us:
        message = (
            f"the anchor became final {delay_us / 1e6:.0f} s after the round closed, and "
            f"{terms.anchor_deadline_us / 1e6:.0f} s are allowed; an outage would look the same"
        )
        docket.report(Rule.ANCHOR_LATE, terms.server, message, anchor)
    elif finality.quorum_time_us - terms.skew_us > start_us + terms.anchor_deadline_us:
        docket.case.skip(
            f"whether the quorum for the anchor of {docket.label} formed in time: "
            "the votes that are dated late are few enough to be false"
        )
    if not (closed_us or 0) - terms.skew_us <= record.time_us <= token.time_us + terms.skew_us:
        message = f"the time in the {record.tag} is not between the close and the anchor's token"
        docket.report(Rule.CLOCK_DISPUTED, terms.server, message, seal)
