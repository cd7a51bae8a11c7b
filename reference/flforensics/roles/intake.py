"""The server's judgement of one round's replies: checks, screening, outcome (SRV-4 to SRV-7)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from flforensics.aggregation.detector import Detector
from flforensics.aggregation.updates import Update, countable, defect, is_finite, parameters
from flforensics.errors import InputError
from flforensics.records.base import Reason, RefusedError
from flforensics.records.checks import require
from flforensics.records.ledger import (
    CONTESTED_REJECTIONS,
    REASONS,
    Disposed,
    Disposition,
    Refused,
    Status,
    needs_override,
)
from flforensics.records.private import (
    Disclosure,
    coarsened,
    fixed_point,
    hide_numbers,
    hide_text,
)
from flforensics.records.retention import MAX_TENSORS, Owner
from flforensics.records.rounds import Opened, Submission, Witnessed
from flforensics.roles.server import Outcome, Server, Streak
from flforensics.wire.model import Model, dtype_name, model_digest, update_digest

MAX_NAMES_BYTES = 8 << 20  # so that the description of a retained update fits in one item


@dataclass(frozen=True)
class Reply:
    """What came from a client. `fault` says why no update could be read from it."""

    sender: str | None
    submission: Submission | None = None
    update: Update | None = None
    fault: RefusedError | None = None


def disposition(witnessed: Witnessed, status: Status, reason: Reason | None = None) -> Disposition:
    commitment = witnessed.commitment.record
    return Disposition(witnessed.receipt.id, commitment.client, commitment.samples, status, reason)


class Intake:
    """Call `offer` for each reply, `select` once, and `conclude` with the aggregate."""

    def __init__(
        self, server: Server, opened: Opened, base: Model, initial_dtypes: Mapping[str, str]
    ) -> None:
        self.base = base
        self._server, self._initial_dtypes = server, initial_dtypes
        self._admission = opened.admission.record
        self._invited = frozenset(opened.opening.record.invited)
        self._view = server.view(self._admission)
        self._witnessed: dict[str, Witnessed] = {}
        server.unconcluded = self._witnessed
        self._dispositions: dict[str, Disposition] = {}
        self._valid: list[Update] = []
        self._refused: list[Refused] = []
        self._disclosures: list[tuple[str | None, Disclosure]] = []
        self._streaks: list[Streak] = []
        self._override = False

    def offer(self, reply: Reply) -> RefusedError | None:
        """Record a reply, and say why if it cannot be used."""
        try:
            submission = self._check_evidence(reply)
        except RefusedError as error:
            refusal = reply.fault or error
            if reply.submission is not None:
                self._server.notice(reply.submission.witnessed)
            detail = hide_text("detail", self._server.means.random, refusal.message)
            self._disclosures.append((reply.sender, detail))
            self._refused.append(Refused(reply.sender, refusal.reason, detail.digest))
            return refusal
        witnessed, client = submission.witnessed, submission.witnessed.commitment.record.client
        self._witnessed[client] = witnessed
        try:
            self._valid.append(self._check_update(reply, submission))
        except RefusedError as rejection:
            listed = rejection.reason in REASONS[Status.REJECTED]
            reason = rejection.reason if listed else Reason.MALFORMED
            self._dispositions[client] = disposition(witnessed, Status.REJECTED, reason)
            return rejection
        self._dispositions[client] = disposition(witnessed, Status.USED)
        return None

    def _check_evidence(self, reply: Reply) -> Submission:
        if reply.submission is None:
            raise RefusedError(Reason.NO_EVIDENCE, "the reply has no commitment and receipt")
        witnessed = reply.submission.witnessed
        self._view.check_commitment(witnessed.commitment, self._admission, self._invited)
        self._view.check_witnessed(witnessed)
        client = witnessed.commitment.record.client
        require(client == reply.sender, f"the commitment is by {client}", Reason.REPLAYED)
        require(client not in self._witnessed, f"{client} has replied before", Reason.REPLAYED)
        return reply.submission

    def _check_update(self, reply: Reply, submission: Submission) -> Update:
        commitment, update = submission.witnessed.commitment.record, reply.update
        if update is None:
            fault = reply.fault or RefusedError(Reason.EMPTY_REPLY, "the reply has no update")
            # Nothing is retained, so the reason must not be one that a replay would check.
            contested = fault.reason in CONTESTED_REJECTIONS
            raise fault if contested else RefusedError(Reason.MALFORMED, fault.message)
        if len(update.model) > MAX_TENSORS:
            message = f"it has {len(update.model)} tensors; the limit is {MAX_TENSORS}"
            raise RefusedError(Reason.MALFORMED, message)
        names_bytes = sum(len(name) + 8 * len(t.shape) + 32 for name, t in update.model.items())
        require(names_bytes <= MAX_NAMES_BYTES, "its tensors' names are too long", Reason.MALFORMED)
        bound = update_digest(commitment.nonce, update.model) == commitment.update
        require(bound, "the update is not the committed one", Reason.DIGEST_MISMATCH)
        loss, step_ppm = update.loss, self._view.charter.terms.loss_step_ppm
        loss = loss if loss is None or math.isnan(loss) else coarsened(loss, step_ppm)
        for name, value, opening, digest in (
            ("samples", update.samples, submission.samples, commitment.samples),
            ("loss", loss, submission.loss, commitment.loss),
        ):
            agrees = _opens(name, value, opening, digest)
            require(agrees, f"the {name} value is not the committed one", Reason.METADATA_MISMATCH)
        client = commitment.client
        self._disclosures += [(client, d) for d in (submission.samples, submission.loss) if d]
        self._server.retain(Owner.CLIENT, client, update.model)
        # From here on, the committed numbers: they are all that a replay will have.
        loss = submission.loss.number if submission.loss else None
        update = replace(update, samples=submission.samples.number, loss=loss)
        message = "the sample count is out of range, expected 1e-6 to 9.2e12"
        require(countable(update.samples), message, Reason.BAD_SAMPLE_COUNT)
        if (reason := defect(update.model, self.base, self._initial_dtypes)) is not None:
            raise RefusedError(reason, self._describe_defect(update.model, reason))
        if reply.fault is not None:
            raise reply.fault
        return update

    def _describe_defect(self, model: Model, reason: Reason) -> str:
        """Name the first tensor of `model` for which `defect` returns `reason`."""
        base = self.base
        if reason is Reason.WRONG_NAMES:
            if missing_names := [name for name in base if name not in model]:
                problem = f"lacks tensor {missing_names[0]!r:.200}"
            else:
                problem = f"has the extra tensor {next(n for n in model if n not in base)!r:.200}"
            return f"the update {problem}: it has {len(model)} tensors, expected {len(base)}"
        name = next(
            name
            for name in base
            if defect({name: model[name]}, {name: base[name]}, self._initial_dtypes) is reason
        )
        actual, expected = model[name], base[name]
        if reason is Reason.WRONG_SHAPE:
            return f"tensor {name!r} has shape {actual.shape}, expected {expected.shape}"
        if reason is Reason.WRONG_DTYPE:
            return f"tensor {name!r} is {dtype_name(actual)}, expected {dtype_name(expected)}"
        suffix = "" if is_finite({name: expected}) else "; the global model has such values too"
        return f"tensor {name!r} has NaN or infinity, expected finite values{suffix}"

    def select(self, detector: Detector | None) -> list[Update]:
        """Flag, screen if the charter says so, and return what to aggregate, in reply order."""
        server, plan = self._server, self._view.charter.plan
        if (detector and detector.name) != plan.detector:
            raise InputError(f"the charter names the detector {plan.detector!r}")
        if detector is None or not self._valid:
            return list(self._valid)
        before = server.outcomes.get(self._view.round - 1)
        streaks = {streak.client: streak.rounds for streak in before.streaks} if before else {}
        assessments = detector.assess(
            parameters(self.base, self._initial_dtypes), self._valid, streaks
        )
        self._override = needs_override(self._view.charter, [a.flagged for a in assessments])
        for update, assessment in zip(self._valid, assessments, strict=True):
            scores = hide_numbers("scores", server.means.random, *assessment.scores)
            self._disclosures.append((update.client, scores))
            self._amend(update.client, flagged=assessment.flagged, scores=scores.digest)
            if assessment.streak:
                self._streaks.append(Streak(update.client, assessment.streak))
            if assessment.flagged and plan.screening and not self._override:
                self._amend(update.client, status=Status.EXCLUDED, reason=Reason.SCREENED)
        return self._used()

    def _amend(self, client: str, **changes: object) -> None:
        self._dispositions[client] = self._dispositions[client].replace(**changes)

    def _used(self) -> list[Update]:
        return [u for u in self._valid if self._dispositions[u.client].status is Status.USED]

    def conclude(self, model: Model | None) -> None:
        """`None` says that the strategy made no new model."""
        if model is None:
            for update in self._used():
                self._amend(update.client, status=Status.EXCLUDED, reason=Reason.NOT_AGGREGATED)
        elif not self._used():
            raise InputError("a round that uses no update cannot change the model")
        outcome = Outcome(
            model=self._admission.base_model if model is None else model_digest(model),
            override=self._override,
            disposed=tuple(Disposed(self._witnessed[c], d) for c, d in self._dispositions.items()),
            order=tuple(self._dispositions[update.client].receipt for update in self._used()),
            refused=tuple(self._refused),
            streaks=tuple(self._streaks),
        )
        if self._view.round == 1:
            self._server.retain(Owner.INITIAL, None, self.base)
        if model is not None:
            self._server.retain(Owner.OUTPUT, None, model)
        self._server.conclude(outcome, self._disclosures)


def _opens(
    name: str, value: float | None, opening: Disclosure | None, digest: bytes | None
) -> bool:
    if value is None or opening is None:
        return value is None and opening is None and digest is None
    if math.isnan(value):
        return False
    return (opening.digest, opening.field, opening.numbers) == (digest, name, (fixed_point(value),))
