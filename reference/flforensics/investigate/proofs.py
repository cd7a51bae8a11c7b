"""Making and checking inclusion proofs (`spec/proof.md`)."""

from collections.abc import Sequence

from flforensics.audit import Audit
from flforensics.errors import ForensicsError
from flforensics.investigate.facts import Facts, Handled
from flforensics.investigate.inquiry import inquire
from flforensics.records.anchors import disposition_hashes
from flforensics.records.base import REGISTRY, Reason
from flforensics.records.checks import RoundView, require
from flforensics.records.directory import Directory, Key
from flforensics.records.evidence import EvidenceFile
from flforensics.records.ledger import Status
from flforensics.records.proof import InclusionProof, LeafPath
from flforensics.records.registry import Action, Charter, KeyStatement, Policy
from flforensics.wire import merkle


def make_proof(
    files: Sequence[EvidenceFile],
    authority: bytes,
    client: str,
    round_: int,
    not_before_us: int | None = None,
) -> tuple[InclusionProof, Audit]:
    """Raises `ForensicsError`, with the reason, unless the update was used and anchored."""
    wanted: list[Facts] = []

    def keep(facts: Facts) -> None:
        if facts.number == round_:
            wanted.append(facts)

    inquiry = inquire(files, authority, each_round=keep, not_before_us=not_before_us)
    if not wanted:
        raise ForensicsError(f"the evidence has no authentic receipts of round {round_}")
    proof = _assemble(wanted[0], client)
    verify_proof(proof, authority)
    return proof, inquiry.audit


def _path(hashes: list[bytes], index: int) -> LeafPath:
    return LeafPath(index, tuple(merkle.inclusion_proof(hashes, index)))


def _assemble(facts: Facts, client: str) -> InclusionProof:
    docket, where = facts.docket, f"{client} in round {facts.number}"
    own = [each for each in facts.handled if each.client == client]
    if not own:
        raise ForensicsError(f"the evidence has no authentic receipt for {where}")
    if not (facts.anchored and facts.summary and facts.certificate):
        raise ForensicsError(f"the evidence has no anchored summary of round {facts.number}")
    best, summary = max(own, key=lambda each: each.is_used), facts.summary.record
    pair, told = best
    if told is None or not best.is_used:
        what = f"it is {told.status}" if told else "the summary omits it"
        raise ForensicsError(f"the update of {where} was not used: {what}")
    receipts = docket.leaves(summary.manifest.record) or []
    if pair.receipt.id not in receipts:
        raise ForensicsError(f"the receipt for {where} cannot be shown to be in the manifest")
    certificate = facts.certificate.replace(votes=facts.certificate.votes[: docket.terms.quorum])

    directory, experiment = docket.case.directory, docket.charter.experiment
    log = [event.record.statement for event in directory.events]
    chartered_at = directory.chartered_at[experiment]
    charter = log[chartered_at - 1].of(Charter)
    policy = next(filter(None, (s.of(Policy) for s in reversed(log[:chartered_at]))))
    assert charter is not None
    proposal = certificate.proposal
    signed = (charter, pair.commitment, pair.receipt, *vars(proposal).values(), *certificate.votes)
    started = sorted({directory.keys[each.key_id].since for each in signed})
    return InclusionProof(
        tuple(filter(None, (log[position - 1].of(KeyStatement) for position in started))),
        policy,
        charter,
        pair,
        _path(list(map(merkle.leaf_hash, receipts)), receipts.index(pair.receipt.id)),
        told,
        _path(disposition_hashes(summary), summary.dispositions.index(told)),
        certificate,
    )


def _enrolled(proof: InclusionProof, authority: bytes) -> Directory:
    """Without the log no key has a position, so each counts as valid throughout."""
    directory = Directory(authority)
    for signed in proof.keys:
        statement = signed.record
        message = f"the trusted authority did not enrol the key of {statement.party}"
        starts = statement.action in (Action.ENROLL, Action.ROTATE)
        require(starts and signed.is_signed_by(authority), message, Reason.UNKNOWN_KEY)
        key = Key(statement.party, statement.role, statement.public_key, since=0)
        is_consistent = directory.keys.setdefault(key.id, key) == key
        require(is_consistent, "one key is enrolled for two parties or roles", Reason.UNKNOWN_KEY)
    return directory


def _includes(leaf: bytes, path: LeafPath, size: int, root: bytes) -> bool:
    return merkle.verify_inclusion(merkle.leaf_hash(leaf), path.index, size, path.siblings, root)


def verify_proof(proof: InclusionProof, authority: bytes) -> dict[str, object]:
    """What the proof shows. Raises `RefusedError` if it does not hold."""
    # PRF-1. The authority vouches for each key.
    directory = _enrolled(proof, authority)
    # PRF-2. The registry chartered the run, on the authority's terms.
    charter, policy = proof.charter.record, proof.policy
    by_registry = directory.signer(proof.charter).party == REGISTRY
    require(by_registry, "the registry did not sign the charter", Reason.WRONG_SIGNER)
    agreed = policy.is_signed_by(authority) and policy.record.terms == charter.terms
    require(agreed, "the charter's terms are not the authority's", Reason.AGAINST_POLICY)
    # PRF-3. The update was witnessed, and its round is final.
    commitment, receipt = proof.witnessed.commitment.record, proof.witnessed.receipt
    view = RoundView(directory, charter, commitment.round, position=0)
    view.check_witnessed(proof.witnessed)
    view.check_certificate(proof.certificate)
    # PRF-4. The anchor holds the receipt and the disposition.
    anchor, told = proof.certificate.proposal.anchor, proof.disposition
    head = anchor.record.head
    require(head is not None, "the anchor is that of a run's end, not of a round")
    assert head is not None
    listed = _includes(receipt.id, proof.receipt_path, head.receipts, head.receipts_root)
    require(listed, "the anchor does not hold the receipt")
    place = (proof.disposition_path, head.dispositions, head.dispositions_root)
    require(_includes(told.encode(), *place), "the anchor does not hold the disposition")
    # PRF-5. The disposition says that this update was used.
    ours = (receipt.id, commitment.client, commitment.samples)
    same = (told.receipt, told.client, told.samples) == ours
    require(same, "the disposition has another receipt, client or sample count")
    require(told.status is Status.USED, f"the update was not used: it is {told.status}")
    return {
        "experiment": charter.experiment.hex(),
        **Handled(proof.witnessed, told).to_json(),
        "anchor": anchor.id.hex(),
    }
