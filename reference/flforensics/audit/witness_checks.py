"""Did the witness keep its rules, and its records? (AUD-8 to AUD-12)"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from flforensics.audit.docket import Docket
from flforensics.audit.findings import Rule
from flforensics.records.anchors import Anchor, Endorsement
from flforensics.records.base import RefusedError, Role
from flforensics.records.checks import LOG_DEPENDENT_REASONS, RoundView, check_binding, require
from flforensics.records.rounds import (
    Admission,
    Commitment,
    Manifest,
    Opened,
    Opening,
    Receipt,
    TimeToken,
)
from flforensics.wire.cose import Signed


@dataclass
class Freshness:
    """What the witness accepted in earlier rounds, and must not accept again (WIT-5)."""

    sequences: dict[str, int] = field(default_factory=dict)
    nonces: dict[str, set[bytes]] = field(default_factory=lambda: defaultdict(set))

    def check(self, commitment: Commitment) -> None:
        client = commitment.client
        require(commitment.sequence > self.sequences.get(client, -1), "the sequence number is old")
        require(commitment.nonce not in self.nonces[client], "the nonce has been used")

    def add(self, commitment: Commitment) -> None:
        self.sequences[commitment.client] = commitment.sequence
        self.nonces[commitment.client].add(commitment.nonce)


def check_conduct(docket: Docket, position_before: int, freshness: Freshness) -> None:
    _check_listing(docket)
    admissions = docket.all(Admission)
    opening = docket.by_id(Opening, admissions[0].record.opening) if admissions else None
    if len(admissions) != 1 or opening is None:
        if docket.all(Receipt):
            docket.case.skip(f"round {docket.number}'s receipts: it has no one witnessed opening")
        return
    opened = Opened(opening, admissions[0])
    # Keys are judged at the position that the witness signed, whatever else the pool holds.
    view = replace(docket.view, position=opened.admission.record.registry_position)
    if docket.case.reaches(view.position):
        _check_admission(docket, view, opened, position_before)
        _check_receipts(docket, view, opened, freshness)
    for manifest in docket.all(Manifest):
        _check_manifest(docket, opened, manifest)


def check_endorsements(docket: Docket, admitted_before: Sequence[Signed[Admission]]) -> None:
    """Validators judge keys at the position that an endorsement repeats."""
    admissions = docket.all(Admission)
    for signed in docket.all(Endorsement):
        anchor = docket.by_id(Anchor, signed.record.anchor)
        ends = anchor is not None and anchor.record.head is None
        pins = {a.record.registry_position for a in (admitted_before if ends else admissions)}
        if pins and signed.record.registry_position not in pins:
            message = "the witness endorsed an anchor under another position than it had pinned"
            docket.report(Rule.ADMISSION_IMPROPER, docket.terms.witness, message, signed)


def _token_time(docket: Docket, token_id: bytes, subject: bytes) -> int | None:
    """A token that is absent is a matter of custody, not of conduct."""
    token = docket.by_id(TimeToken, token_id)
    if token is None:
        return None
    require(subject in token.record.subjects, "its time token covers something else")
    return token.record.time_us


def _check_admission(docket: Docket, view: RoundView, opened: Opened, position_before: int) -> None:
    admission, witness = opened.admission.record, docket.terms.witness
    is_in_log = view.directory.has_event(view.position, admission.registry_head)
    try:
        time_us = _token_time(docket, admission.token, admission.opening)
        require(time_us in (None, admission.opened_us), "its time is not its token's")
        if is_in_log:
            require(view.position >= position_before, "the pinned position went back")
        view.check_opened(opened)
    except RefusedError as refusal:
        if is_in_log or refusal.reason not in LOG_DEPENDENT_REASONS:
            message = f"the witness admitted the opening improperly: {refusal.message}"
            docket.report(Rule.ADMISSION_IMPROPER, witness, message, opened.admission)


def _check_receipts(docket: Docket, view: RoundView, opened: Opened, freshness: Freshness) -> None:
    admission = opened.admission.record
    is_in_log = view.directory.has_event(view.position, admission.registry_head)
    invited = frozenset(opened.opening.record.invited)
    seen = []
    for signed in docket.all(Receipt):
        receipt = signed.record
        commitment = docket.commitment(receipt)
        try:
            time_us = _token_time(docket, receipt.token, receipt.commitment)
            require(time_us in (None, receipt.time_us), "its time is not its token's")
            if commitment is not None:
                check_binding(commitment, receipt)
                view.check_commitment(commitment, admission, invited)
                view.check_timing(commitment.record, admission, receipt.time_us)
                seen.append(commitment.record)
                freshness.check(commitment.record)
        except RefusedError as refusal:
            if is_in_log or refusal.reason not in LOG_DEPENDENT_REASONS:
                client, witness = receipt.client, docket.terms.witness
                message = f"the witness gave {client} an improper receipt: {refusal.message}"
                docket.report(Rule.RECEIPT_IMPROPER, witness, message, signed, client=client)
    for accepted in seen:
        freshness.add(accepted)


def _check_manifest(docket: Docket, opened: Opened, signed: Signed[Manifest]) -> None:
    manifest, admission = signed.record, opened.admission.record
    invited = len(opened.opening.record.invited)
    try:
        require(manifest.admission == opened.admission.id, "it is for another admission")
        time_us = _token_time(docket, manifest.token, opened.admission.id)
        on_time = time_us is None or manifest.closed_us == min(time_us, admission.deadline_us)
        require(on_time, "its time is not its token's")
        allowed = docket.view.may_close(admission, invited, manifest.size, manifest.closed_us)
        require(allowed, "invited clients still had time to commit")
        receipts = (docket.by_id(Receipt, leaf) for leaf in docket.leaves(manifest) or ())
        clients = [receipt.record.client for receipt in receipts if receipt]
        require(clients == sorted(clients), "its receipts are not in the order of their clients")
    except RefusedError as refusal:
        message = f"the witness closed the round improperly: {refusal.message}"
        docket.report(Rule.MANIFEST_IMPROPER, docket.terms.witness, message, signed)


def _check_listing(docket: Docket) -> None:
    witness = docket.terms.witness
    for manifest in docket.all(Manifest):
        leaves = docket.leaves(manifest.record)
        listed = frozenset(leaves or ())
        for receipt in docket.all(Receipt):
            if leaves is not None and receipt.id not in listed:
                client = receipt.record.client
                message = f"the witness gave {client} a receipt and left it out of the manifest"
                evidence = (receipt, manifest)
                docket.report(Rule.RECEIPT_UNLISTED, witness, message, *evidence, client=client)


def check_receipts_kept(docket: Docket) -> bool:
    """Whether the witness's file holds its manifest's receipts, their commitments and tokens."""
    manifests = docket.held(Manifest, Role.WITNESS)
    if not manifests:
        return False
    tokens = {token.id for token in docket.held(TimeToken, Role.WITNESS)}
    needed = {pair.receipt.record.token for pair in docket.witnessed}
    needed |= {signed.record.token for signed in docket.held(Admission, Role.WITNESS)}
    needed |= {signed.record.token for signed in manifests}
    ids = [pair.receipt.id for pair in docket.witnessed]
    if all(docket.leaves(manifest.record) != ids for manifest in manifests):
        message = "the receipts in the witness's file are not those of its manifest"
    elif any(docket.commitment(p.receipt.record) != p.commitment for p in docket.witnessed):
        message = "a commitment in the witness's file is not the one that its receipt is for"
    elif not needed <= tokens and docket.case.knows_all_keys:
        message = "the witness's file lacks a time token that its records name"
    else:
        return True
    docket.report(Rule.RECEIPTS_ALTERED, docket.terms.witness, message, manifests[0])
    return False
