"""The audit, from files to verdict."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from flforensics.audit.accusations import Accusations
from flforensics.audit.case import Case
from flforensics.audit.docket import Docket
from flforensics.audit.erasure import ErasureAuditor
from flforensics.audit.file_checks import check_inventory
from flforensics.audit.findings import Rule, Verdict
from flforensics.audit.limits import AuditLimitError
from flforensics.audit.public import audit_anchors
from flforensics.audit.result import Audit
from flforensics.audit.rounds import Rounds
from flforensics.audit.sections import sections
from flforensics.records.base import Role
from flforensics.records.evidence import EvidenceFile
from flforensics.records.ledger import Summary
from flforensics.records.registry import Charter

if TYPE_CHECKING:
    from flforensics.audit.replay import RetentionAuditor


def audit(
    files: Sequence[EvidenceFile],
    authority: bytes,
    replay: bool = False,
    not_before_us: int | None = None,
) -> Audit:
    """Audit one run's evidence `files` against the authority's public key.

    With `replay`, also recompute each round from the updates in the server's file. With
    `not_before_us`, in microseconds since the Unix epoch, a file exported earlier is `missing`.

    Raises:
        InputError: There is no file, the files are not those of one run, or they exceed a limit.
    """
    return examine(Case(files, authority, not_before_us), replay=replay)


def examine(
    case: Case, after_round: Callable[[Docket], object] = lambda _: None, replay: bool = False
) -> Audit:
    """`after_round` is shown each round's authentic records, before they are let go."""
    try:
        return _examine_files(case, after_round, replay)
    except AuditLimitError as error:
        # No later finding could lift a violation, so that verdict is kept. Any other is void.
        if case.result.verdict is not Verdict.VIOLATED:
            raise AuditLimitError(f"the evidence is refused: {error}") from None
        case.skip(f"the rest of the evidence, which is refused: {error}")
        return case.result


def _examine_files(case: Case, after_round: Callable[[Docket], object], replay: bool) -> Audit:
    check_inventory(case)
    charter = case.read_registry()
    if charter is None:
        case.skip("every signature and round: the run's charter and keys are unknown")
        return case.result
    with ExitStack() as stack:
        retention = _open_retention(case, charter, replay, stack)
        erasure = ErasureAuditor(case, charter)
        if case.is_public:
            audit_anchors(case, charter)
            erasure.finish()
            return case.result
        run, accusations = Rounds(case, charter), Accusations(charter.plan.detector)
        for number, held in stack.enter_context(closing(sections(case))):
            docket = run.audit_round(number, held)
            summaries = (
                [docket.ledger_seal.of(Summary)] if docket.ledger_seal else docket.all(Summary)
            )
            if summaries and summaries[0] is not None:
                accusations.note(docket, summaries[0].record)
                if retention is not None:
                    retention.check_round(docket, summaries[0])
            erasure.check_round(docket, held)
            after_round(docket)
        run.finish()
        erasure.finish()
    accusations.fill_coverage(case.result.coverage)
    if retention is not None:
        retention.finish()
    if not replay or retention is None:
        case.skip(
            "the arithmetic: aggregation, detector flags, and rejections for a tensor's content"
        )
    return case.result


def _open_retention(
    case: Case, charter: Charter, replay: bool, stack: ExitStack
) -> "RetentionAuditor | None":
    file = case.sole[Role.SERVER]
    if not charter.terms.retention_days:
        cause = "the charter's retention_days is 0, so the server retains no updates"
    elif file is None or not file.level.is_private:
        actual = "there is none" if file is None else f"{file.name} is at the {file.level} level"
        cause = f"that needs the server's file at the investigator or admin level, and {actual}"
    else:
        # These need NumPy, which would double the time of a small audit.
        from flforensics.audit.replay import ReplayAuditor, RetentionAuditor
        from flforensics.audit.stored import ModelReader

        reader = ModelReader(stack.enter_context(file.open()))
        return ReplayAuditor(case, charter, reader) if replay else RetentionAuditor(charter, reader)
    if replay:
        case.report(Rule.REPLAY_UNAVAILABLE, None, f"no round can be replayed: {cause}")
    return None
