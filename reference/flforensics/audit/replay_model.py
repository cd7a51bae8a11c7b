"""Recomputing a round's model with the plan's strategy (AUD-39)."""

from dataclasses import dataclass, replace

from flforensics.aggregation.replayer import (
    Fidelity,
    NoReplayerError,
    Replayer,
    RootSource,
    load_replayer,
)
from flforensics.aggregation.updates import Update
from flforensics.audit.deviation import Comparison, compare_models, has_same_layout
from flforensics.audit.exhibits import RetainedRound
from flforensics.audit.findings import Rule, Strength
from flforensics.records.base import Reason
from flforensics.records.ledger import Status
from flforensics.records.registry import Charter
from flforensics.wire.model import Model, layout_digest, loaded, model_digest


@dataclass(frozen=True)
class Judgement:
    """The strength of AUD-39, or `None` for a match. `detail` continues the finding's message."""

    strength: Strength | None
    comparison: Comparison | None = None
    detail: str = ""


class ModelChecker:
    """`replayer` is `None` if the plan's strategy cannot be run."""

    def __init__(self, charter: Charter, root_set: RootSource) -> None:
        self._terms = charter.terms
        self._last_round = 0  # that was recomputed
        self._failure: str | None = None
        self.replayer: Replayer | None = None
        try:
            self.replayer = load_replayer(charter.plan, root_set)
        except NoReplayerError as error:
            self._failure = str(error)

    def check_round(self, retained: RetainedRound) -> str | None:
        """Report a false model. Return the cause if the round cannot be recomputed.

        A round in which an input is unavailable is skipped: `update_gaps` has that cause.
        """
        if (replayer := self.replayer) is None:
            return self._failure
        number, summary = retained.docket.number, retained.summary.record
        if replayer.has_state and number != self._last_round + 1:
            return "the strategy's state depends on an earlier round that was not recomputed"
        if replayer.has_state and layout_digest(retained.base) != summary.admission.record.layout:
            # The state may be by position, and only the order that was sent is signed.
            return "its base model is retained in another order"
        try:
            inputs = _list_inputs(retained)
            if inputs is None:
                return None
            if inputs:
                self._recompute_model(retained, replayer, inputs)
        except NoReplayerError as error:
            return str(error)
        except Exception as error:  # a library can raise anything on a dishonest server's input
            return f"the strategy raised {type(error).__name__}: {error}"
        self._last_round = number
        return None

    def _recompute_model(
        self, retained: RetainedRound, replayer: Replayer, inputs: list[Update]
    ) -> None:
        summary, output = retained.summary.record, retained.output
        result = replayer.aggregate(summary.round, loaded(retained.base), inputs)
        digest = summary.admission.record.base_model if result is None else model_digest(result)
        if digest == summary.model:
            return
        judgement = Judgement(_get_mismatch_strength(replayer))
        if replayer.fidelity is not Fidelity.EXACT and result is not None and summary.order:
            if output is None:
                raise NoReplayerError("the result differs, and the output model is unavailable")
            limits = self._terms.loss_step_ppm, self._terms.margin_ppb
            judgement = judge_output(replayer, result, output, *limits)
        if judgement.comparison is not None:
            coverage = retained.docket.case.result.coverage
            judgement.comparison.record_deviation(coverage, summary.round)
        if judgement.strength is not None:
            subject = f"the model that {self._terms.server} signed"
            message = f"{subject} is not what its strategy makes of the updates{judgement.detail}"
            retained.report(Rule.AGGREGATION_FALSE, message, None, judgement.strength, digest)


def judge_output(
    replayer: Replayer, result: Model, output: Model, loss_step_ppm: int, margin_ppb: int
) -> Judgement:
    """Judge a signed `output` whose digest is not that of `result`, the last of `replayer`."""
    strength = _get_mismatch_strength(replayer)
    if not has_same_layout(result, output):
        return Judgement(strength, detail=": its tensors have other names, shapes or dtypes")
    estimate = replayer.estimate_error(output, loss_step_ppm)
    comparison = compare_models(result, output, estimate, margin_ppb)
    if comparison.is_match:
        return Judgement(None, comparison)
    if estimate.caveat is not None or not comparison.exceeds_bound:
        strength = Strength.DISPUTED
    detail = "; ".join(filter(None, [comparison.describe(), estimate.caveat]))
    return Judgement(strength, comparison, f": {detail}")


def _get_mismatch_strength(replayer: Replayer) -> Strength:
    return Strength.DISPUTED if replayer.fidelity is Fidelity.ROUGH else Strength.PROVEN


def _list_inputs(retained: RetainedRound) -> list[Update] | None:
    """Return the strategy's inputs with tensors in the base's order; `None` if one is unavailable.

    Raises:
        NoReplayerError: The summary's `order` has an index that is not a valid update's.
    """
    summary = retained.summary.record
    if any(index >= len(summary.dispositions) for index in summary.order):
        raise NoReplayerError("the summary's order has an index that is out of range")
    dispositions = [summary.dispositions[index] for index in summary.order] or [
        d for d in summary.dispositions if d.reason is Reason.NOT_AGGREGATED
    ]
    if any(d.status not in (Status.USED, Status.EXCLUDED) for d in dispositions):
        raise NoReplayerError("the summary's order lists an update that is not valid")
    updates = dict(retained.updates)
    inputs = []
    for disposition in dispositions:
        if (update := updates[disposition]) is None:
            return None
        model: Model = {name: update.model[name] for name in retained.base}
        inputs.append(replace(update, model=model))
    return inputs
