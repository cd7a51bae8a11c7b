"""A round's share of the metrics and of the coverage."""

from collections import Counter

from flforensics.audit.anchor_checks import Finality
from flforensics.audit.docket import Docket
from flforensics.audit.result import Coverage, Metrics
from flforensics.records.base import Role
from flforensics.records.ledger import Disposed, End, Refused, Status, Summary
from flforensics.records.rounds import Admission, Manifest, Opened, Opening, Receipt, Refusal

# Beside the receipts: opening and summary in the ledger; five artifacts in all (MET-1, MET-5).
ROUND_ENTRIES, ROUND_ARTIFACTS = 2, 5
END_ENTRIES, END_ARTIFACTS = 1, 2


def count_unseen(metrics: Metrics, rounds: int, ends: int) -> None:
    metrics.lcr.add(0, rounds * ROUND_ENTRIES + ends * END_ENTRIES)
    metrics.eas.add(0, rounds * ROUND_ARTIFACTS + ends * END_ARTIFACTS)
    metrics.bcs.add(0, rounds + ends)


def _is_anchored(docket: Docket, finality: Finality | None) -> bool:
    seal = docket.ledger_seal
    return bool(finality and seal and finality.proposal.anchor.record.seal == seal.id)


def count_end(docket: Docket, finality: Finality | None) -> None:
    metrics = docket.case.result.metrics
    metrics.lcr.add(bool(docket.held(End, Role.SERVER)), END_ENTRIES)
    metrics.eas.add(1 + bool(finality), END_ARTIFACTS)
    metrics.bcs.add(_is_anchored(docket, finality))


def count_round(docket: Docket, finality: Finality | None, receipts_kept: bool) -> None:
    metrics = docket.case.result.metrics
    receipts = {receipt.id: receipt for receipt in docket.all(Receipt)}
    manifest = next(iter(docket.held(Manifest, Role.WITNESS) or docket.all(Manifest)), None)
    expected = max(len(receipts), manifest.record.size if manifest else 0)
    entered = [event.witnessed for event in docket.events if isinstance(event, Disposed)]
    present = Counter(pair.receipt.id for pair in entered if pair.receipt.id in receipts)
    agreeing = {
        pair.receipt.id
        for pair in entered
        if pair.receipt.raw in docket.authors
        and docket.commitment(pair.receipt.record) == pair.commitment
    }
    summary = docket.ledger_seal.of(Summary) if docket.ledger_seal else None
    opened = any(isinstance(event, Opened) for event in docket.events)
    metrics.lcr.add(opened + len(present) + bool(summary), ROUND_ENTRIES + expected)
    if docket.case.sole[Role.WITNESS] is not None:
        invented = len(entered) - len(present)
        metrics.hcir_external.add(len(agreeing), expected + invented)
        if manifest is not None:
            ids = summary and [disposition.receipt for disposition in summary.record.dispositions]
            metrics.hcir_external.add(ids is not None and ids == docket.leaves(manifest.record))
    metrics.bcs.add(receipts_kept and _is_anchored(docket, finality))
    artifacts = sum(bool(docket.all(cls)) for cls in (Opening, Admission, Manifest, Summary))
    commitments = (docket.commitment(receipt.record) for receipt in receipts.values())
    verifiable = sum(c is not None and c.raw in docket.authors for c in commitments)
    available = artifacts + bool(finality) + len(receipts) + verifiable
    metrics.eas.add(available, ROUND_ARTIFACTS + 2 * expected)


def describe_round(docket: Docket, finality: Finality | None, ever_invited: set[str]) -> None:
    coverage, number = docket.case.result.coverage, docket.number
    completed_before = coverage.completed_rounds
    committed = {receipt.record.client for receipt in docket.all(Receipt)}
    coverage.receipts += len(committed)
    invited = {client for opening in docket.all(Opening) for client in opening.record.invited}
    ever_invited |= invited
    for client in sorted(invited - committed):
        coverage.invited_and_absent.setdefault(client, []).append(number)

    def set_aside(by: str, client: str | None, status: str, reason: str | None) -> None:
        entry = {"round": number, "by": by, "client": client, "status": status, "reason": reason}
        coverage.set_aside.append(entry)

    server, anchored = docket.terms.server, finality and finality.proposal.anchor.record.seal
    for refusal in (signed.record for signed in docket.all(Refusal)):
        set_aside(docket.terms.witness, refusal.client, "refused", refusal.reason)
    for event in docket.events:
        if isinstance(event, Refused):
            set_aside(server, event.client, "refused", event.reason)
    for signed in sorted(docket.all(Summary), key=lambda summary: summary.id != anchored)[:1]:
        coverage.overrides += [number] * signed.record.override
        for disposition in signed.record.dispositions:
            coverage.dispositions[disposition.status] += 1
            if disposition.reason is not None:
                set_aside(server, disposition.client, disposition.status, disposition.reason)
        _count_summary(coverage, signed.record)
    if coverage.completed_rounds == completed_before:
        coverage.unfinished_rounds.append(number)


def _count_summary(coverage: Coverage, summary: Summary) -> None:
    if summary.aborted:
        coverage.aborted_round = summary.round
    else:
        coverage.completed_rounds += 1
    used_count = sum(disposition.status is Status.USED for disposition in summary.dispositions)
    smallest = coverage.smallest_round
    if used_count and (smallest is None or used_count < smallest["used"]):
        coverage.smallest_round = {"round": summary.round, "used": used_count}
