"""The audit of a public export: one unbroken chain of final anchors, up to the run's end."""

from flforensics.audit.anchor_checks import check_anchors, find_finality
from flforensics.audit.case import Case
from flforensics.audit.compromised_keys import discard_superseded_records, mark_compromised_records
from flforensics.audit.docket import Docket
from flforensics.audit.file_checks import check_trailers
from flforensics.audit.findings import Rule
from flforensics.audit.sections import sections
from flforensics.records.anchors import Anchor
from flforensics.records.evidence import EvidenceFile
from flforensics.records.registry import Charter
from flforensics.wire.cose import Signed


def audit_anchors(case: Case, charter: Charter) -> None:
    coverage, metrics = case.result.coverage, case.result.metrics
    position, last = case.directory.chartered_at[charter.experiment], 0
    certified: dict[EvidenceFile, int] = {}
    before: list[Signed[Anchor]] = []
    for number, held in sections(case):
        docket = Docket(case, charter, number, position, held)
        pins = [c.proposal.endorsement.record.registry_position for _, c in docket.certificates]
        position = max(position, min(min(pins, default=0), case.directory.length))
        docket = Docket(case, charter, number, position, held)
        docket.authenticate()
        mark_compromised_records(docket)
        docket.check_equivocation()
        discard_superseded_records(docket)
        check_anchors(docket, before if number == last + 1 else [], is_past_end=False)
        finality = find_finality(docket, certified)
        metrics.bcs.add(finality is not None)
        head = finality.proposal.anchor.record.head if finality else None
        if head is not None:
            coverage.rounds, coverage.receipts = (
                coverage.rounds + 1,
                coverage.receipts + head.receipts,
            )
        elif finality is not None:
            coverage.status = "sealed"
        if docket.is_end_record:
            coverage.end_round = coverage.end_round or number
        last, before = number, docket.all(Anchor)
    if coverage.status != "sealed":
        case.report(Rule.END_MISSING, charter.terms.server, "no final anchor ends the run")
    check_trailers(case, charter, position)
    case.describe(charter)
    case.skip("everything but the anchors: a public export holds no receipts, ledger or summaries")
