"""The steps of `spec/replay.md` for each round: retention, rejections, flags and the model.

Each step reports its own findings, and returns the cause if it could not run. A round counts as
recomputed only if there is no such cause.
"""

from collections.abc import Sequence

from flforensics.aggregation.replayer import NoReplayerError
from flforensics.aggregation.updates import Update, countable, defect, dtypes
from flforensics.audit.case import Case
from flforensics.audit.docket import Docket
from flforensics.audit.exhibits import Exhibits, RetainedRound, retained_dispositions
from flforensics.audit.findings import Rule, Strength
from flforensics.audit.replay_coverage import ReplayCoverage
from flforensics.audit.replay_flags import FlagChecker
from flforensics.audit.replay_model import ModelChecker
from flforensics.audit.stored import ModelReader
from flforensics.records.base import Reason
from flforensics.records.ledger import Disposition, Status, Summary
from flforensics.records.registry import Charter
from flforensics.records.retention import Owner
from flforensics.wire.cose import Signed
from flforensics.wire.model import Model, loaded


class RetentionAuditor:
    """Checks the retained models against their signed digests (AUD-34, AUD-35)."""

    def __init__(self, charter: Charter, reader: ModelReader) -> None:
        self._plan, self._reader = charter.plan, reader
        self._initial_dtypes: dict[str, str] | None = None
        self._root_set: Model | None = None
        # Why round 1 did not supply the initial model and the root set; empty if it did.
        self._initial_gaps = ["round 1 has no summary, so the initial model is unavailable"]
        self._model_digest = b""
        self._model: Model | None = None
        self._model_gaps: list[str] = []

    def check_round(self, docket: Docket, signed: Signed[Summary]) -> None:
        """Check one round. Rounds must come in ascending order."""
        self._read_round(docket, signed)

    def finish(self) -> None:
        """Report what is known only after the last round."""

    def _read_round(self, docket: Docket, signed: Signed[Summary]) -> RetainedRound | list[str]:
        """Return the round's retained data, or the causes that prevent every replay step."""
        summary, base_digest = signed.record, signed.record.admission.record.base_model
        if docket.number == 1 and not summary.aborted:
            self._read_initial_model(Exhibits(docket, self._reader))
        base, base_gaps = self._model, self._model_gaps
        if self._model_digest != base_digest:
            base, base_gaps = None, ["the base model is not the output of the round before"]
        exhibits = Exhibits(docket, self._reader)
        updates = [(d, exhibits.update(d)) for d in retained_dispositions(summary)]
        output = base
        if summary.model != base_digest:
            output_exhibits = Exhibits(docket, self._reader)
            output = output_exhibits.global_model(Owner.OUTPUT, summary.model)
            self._model_digest, self._model = summary.model, output
            self._model_gaps = [f"{gap}, in an earlier round" for gap in output_exhibits.gaps]
        if self._initial_dtypes is None or self._initial_gaps:
            return self._initial_gaps
        if base is None:
            return base_gaps
        return RetainedRound(
            docket, signed, self._initial_dtypes, base, updates, output, exhibits.gaps
        )

    def _read_initial_model(self, exhibits: Exhibits) -> None:
        self._model_digest = self._plan.initial_model
        self._model = exhibits.global_model(Owner.INITIAL, self._model_digest)
        self._root_set = exhibits.root_set()
        self._initial_dtypes = None if self._model is None else dtypes(self._model)
        self._initial_gaps = exhibits.gaps


class ReplayAuditor(RetentionAuditor):
    """Also recomputes each round from the retained data (AUD-36 to AUD-39)."""

    def __init__(self, case: Case, charter: Charter, reader: ModelReader) -> None:
        super().__init__(charter, reader)
        self._coverage = ReplayCoverage(case)
        self._flag_checker = FlagChecker(charter.plan, self._load_root_set)
        self._model_checker = ModelChecker(charter, self._load_root_set)

    def check_round(self, docket: Docket, signed: Signed[Summary]) -> None:
        """Check and recompute one round. Rounds must come in ascending order."""
        retained = self._read_round(docket, signed)
        if signed.record.aborted:
            causes = []
        elif isinstance(retained, RetainedRound):
            causes = self._replay_round(retained)
        else:
            causes = retained
        self._coverage.record_round(docket.number, causes)

    def finish(self) -> None:
        """Report the rounds that were left out, and set the scope."""
        self._coverage.finish()

    def _load_root_set(self) -> Model:
        if self._root_set is None:
            raise NoReplayerError("the charter names no root set")
        return loaded(self._root_set)

    def _replay_round(self, retained: RetainedRound) -> list[str]:
        """Return the causes for which the round does not count as recomputed."""
        available = [(d, update) for d, update in retained.updates if update is not None]
        accepted = [pair for pair in available if pair[0].status is not Status.REJECTED]
        rejected = [pair for pair in available if pair[0].status is Status.REJECTED]
        causes: list[str | None] = [*retained.update_gaps]
        causes += [self._check_rejection(retained, *pair) for pair in rejected]
        if _report_invalid_updates(retained, accepted):
            causes.append("the server accepted an invalid update")
        else:
            causes.append(self._flag_checker.check_round(retained))
            causes.append(self._model_checker.check_round(retained))
        return [cause for cause in causes if cause is not None]

    def _check_rejection(
        self, retained: RetainedRound, disposition: Disposition, update: Update
    ) -> str | None:
        """Report AUD-37 for a false rejection. Return the cause if it cannot be judged."""
        if _find_defect(retained, update) is not None:
            return None
        client, server = update.client, retained.docket.terms.server
        message = f"{server} rejected {client}'s update as {disposition.reason}"
        if disposition.reason is Reason.UNUSABLE:
            cause = "an update was rejected as unusable, which cannot be judged"
            if (replayer := self._model_checker.replayer) is None:
                return f"{cause} without the strategy"
            is_unusable = replayer.is_unusable(update, retained.base, retained.initial_dtypes)
            if is_unusable:
                return None
            if is_unusable is None:
                message += ", and the replay finds no cause for that"
                retained.report(Rule.REJECTION_FALSE, message, client, Strength.DISPUTED)
                return f"{cause} from the committed values"
        retained.report(Rule.REJECTION_FALSE, f"{message}, which it is not", client)
        return None


def _find_defect(retained: RetainedRound, update: Update) -> Reason | None:
    if not countable(update.samples):
        return Reason.BAD_SAMPLE_COUNT
    return defect(update.model, retained.base, retained.initial_dtypes)


def _report_invalid_updates(
    retained: RetainedRound, accepted: Sequence[tuple[Disposition, Update]]
) -> bool:
    """Report AUD-37 for each update in `accepted` that has a defect. Return whether any has."""
    server, has_defect = retained.docket.terms.server, False
    for _, update in accepted:
        if (reason := _find_defect(retained, update)) is not None:
            message = f"{server} accepted {update.client}'s update, which is {reason}"
            retained.report(Rule.REJECTION_FALSE, message, update.client)
            has_defect = True
    return has_defect
