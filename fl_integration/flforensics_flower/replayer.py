"""Recomputing a built-in Flower strategy from a charter's settings, for `flf audit --replay`."""

import ast
import copy
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import flwr
import numpy as np
from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.common import (
    Code,
    FitRes,
    Parameters,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.fedopt import FedOpt
from flwr.serverapp.strategy.multikrum import select_multikrum

from flforensics.aggregation.replayer import (
    ErrorEstimate,
    Fidelity,
    NoReplayerError,
    RootSource,
    to_double,
)
from flforensics.aggregation.updates import Update
from flforensics.records.base import RefusedError
from flforensics.records.registry import Plan
from flforensics.wire.model import Model, Tensor, loaded, values
from flforensics_flower.arrays import NUMPY, model_of
from flforensics_flower.replayable import FIDELITY, FIXED_SETTINGS_SETTING, VERSION_SETTING
from flforensics_flower.replies import API_SETTING, LEGACY
from flforensics_flower.rounding.analysis import History, RoundAnalysis
from flforensics_flower.rounding.inputs import ScalarInputs, get_counts, get_losses
from flforensics_flower.wrapped import Wrapped


class _StoredArray(Array):
    """Read when the strategy asks, so that FedAvg holds one tensor of one update at a time."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(str(tensor.dtype), tuple(tensor.shape), NUMPY, b"")
        self._tensor = tensor

    def numpy(self) -> Tensor:
        return np.array(loaded({"": self._tensor})[""])  # a copy: QFedAvg overwrites it


def _record(model: Model) -> ArrayRecord:
    record = ArrayRecord()
    for name, tensor in model.items():  # the constructor would make plain Arrays of them
        record[name] = _StoredArray(tensor)
    return record


def _create_strategy(cls: Any, plan: Plan, base: Model) -> Any:
    """Numbers only: the names of records and metrics do not change the arithmetic."""
    settings = {}
    for name in {name for each in cls.__mro__[:-1] for name in inspect.signature(each).parameters}:
        text = plan.setting(f"{cls.__name__}.{name}")
        if text is not None and not name.endswith("_key"):
            settings[name] = float(text) if text.endswith("inf") else ast.literal_eval(text)
    parameters = inspect.signature(cls).parameters
    arguments = {name: value for name, value in settings.items() if name in parameters}
    if issubclass(cls, legacy.FedOpt):
        arguments["initial_parameters"] = _parameters(base)
    with _quiet():
        strategy = cls(**arguments)
    vars(strategy).update(settings)  # a base class's argument may have been assigned afterwards
    return strategy


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("flwr")
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was


def _parameters(model: Model) -> Parameters:
    return ndarrays_to_parameters(list(loaded(model).values()))


def _create_metrics(update: Update) -> MetricRecord:
    loss = {} if update.loss is None else {"train_loss": update.loss}
    return MetricRecord({"num-examples": update.samples, **loss})


def _create_content(update: Update) -> RecordDict:
    return RecordDict({"arrays": _record(update.model), "metrics": _create_metrics(update)})


def _run_strategy(
    strategy: Any, number: int, base: Model, updates: Sequence[Update]
) -> Model | None:
    """Each round starts from the signed `base`, so that no deviation carries over."""
    with _quiet(), np.errstate(all="ignore"):
        if isinstance(strategy, legacy.Strategy):
            vars(strategy)["current_weights"] = list(base.values())
            status = Status(Code.OK, "")
            results: Any = [
                (None, FitRes(status, _parameters(u.model), int(u.samples), {})) for u in updates
            ]
            parameters, _ = strategy.aggregate_fit(number, results, [])
            if parameters is None:
                return None
            return dict(zip(base, parameters_to_ndarrays(parameters), strict=True))
        # What `configure_train` would have set.
        strategy.current_arrays = dict(base) if isinstance(strategy, FedOpt) else _record(base)
        metadata = Metadata(0, "", 0, 0, "", "", 0, 1, "train")
        messages = [Message(content=_create_content(u), metadata=metadata) for u in updates]  # type: ignore[call-overload]
        arrays, _ = strategy.aggregate_train(number, messages)
        strategy.current_arrays = None
    return None if arrays is None else model_of(arrays)


def _select_updates(strategy: Any, updates: Sequence[Update]) -> Sequence[Update]:
    """Return the updates that a strategy of the Krum family selects, and otherwise all."""
    if isinstance(strategy, legacy.Krum):
        counts = strategy.num_malicious_clients, strategy.num_clients_to_keep or 1
    elif isinstance(strategy, flower.MultiKrum):
        counts = strategy.num_malicious_nodes, strategy.num_nodes_to_select
    elif isinstance(strategy, flower.Bulyan):
        counts = strategy.num_malicious_nodes, len(updates) - 2 * strategy.num_malicious_nodes
    else:
        return updates
    contents = [_create_content(update) for update in updates]
    by_identity = {id(content): update for content, update in zip(contents, updates, strict=True)}
    with np.errstate(all="ignore"):
        return [by_identity[id(content)] for content in select_multikrum(contents, *counts)]


@np.errstate(all="ignore")
def _is_rescaled_step(base: Model, result: Model, output: Model, bounds: Model) -> bool:
    """Return whether `output - base` is one multiple, of at least 0, of `result - base`."""
    min_factor, max_factor = 0.0, np.inf
    for name, tensor in base.items():
        start, expected, actual = (
            to_double(values(model[name], 0, tensor.size)).real for model in (base, result, output)
        )
        step, actual_step = expected - start, actual - start
        # A factor scales the errors too: |actual_step - factor * step| <= (1 + factor) * bound.
        bound = bounds[name].reshape(-1)
        for sign in (1, -1):
            slope, offset = sign * step + bound, sign * actual_step - bound
            is_bounded = np.isfinite(bound)
            if np.any(is_bounded & ~np.isfinite(offset) | (slope == 0) & (offset > 0)):
                return False
            ratios = offset / slope
            min_factor = ratios.max(initial=min_factor, where=is_bounded & (slope > 0))
            max_factor = ratios.min(initial=max_factor, where=is_bounded & (slope < 0))
    return bool(min_factor <= max_factor)


@dataclass
class _Round:
    """The last round that was aggregated."""

    number: int
    base: Model
    updates: Sequence[Update]
    result: Model
    strategy_before: Any  # only if a count is adjustable: a copy with the state before the round
    history: History
    next_history: History | None = None


class FlowerReplayer:
    """Runs Flower's own class. `flforensics.aggregation.replayer.Replayer` has the contract."""

    def __init__(self, plan: Plan, root_set: RootSource) -> None:
        self._is_legacy = plan.setting(API_SETTING) == LEGACY
        api = legacy if self._is_legacy else flower
        self._cls: Any = vars(api).get(plan.strategy.removeprefix(f"{LEGACY}."), object)
        if not (isinstance(self._cls, type) and self._cls in FIDELITY):
            raise NoReplayerError(f"Flower {flwr.__version__} has no replayable {plan.strategy}")
        self._plan, self._strategy = plan, None
        self._last_round: _Round | None = None
        version = plan.setting(VERSION_SETTING) or "an unknown version"
        self._version_caveat = None
        if version.split(".")[:2] != flwr.__version__.split(".")[:2]:
            self._version_caveat = (
                f"the server ran Flower {version} and this replay ran {flwr.__version__}; "
                "replay with the server's version"
            )
        self.fidelity = Fidelity.ROUGH if self._version_caveat else FIDELITY[self._cls]
        self.has_state = issubclass(self._cls, FedOpt | flower.FedAvgM | legacy.FedOpt)

    def _get_strategy(self, base: Model) -> Any:
        """Created on first use, since some classes take the initial model."""
        if self._strategy is None:
            self._strategy = _create_strategy(self._cls, self._plan, base)
        return self._strategy

    def _get_counts(self, updates: Sequence[Update]) -> ScalarInputs:
        return get_counts(updates, is_exact=self._is_legacy)

    def aggregate(self, number: int, base: Model, updates: Sequence[Update]) -> Model | None:
        strategy, history = self._get_strategy(base), self._advance_history()
        has_fraction = self._get_counts(updates).is_adjustable.any()
        if self._is_legacy and has_fraction:
            raise NoReplayerError("a sample count is not an integer, which the legacy API requires")
        before = copy.deepcopy(strategy) if has_fraction and self.has_state else None
        result = _run_strategy(strategy, number, base, updates)
        if result is not None:
            self._last_round = _Round(number, base, updates, result, before, history)
        return result

    def _advance_history(self) -> History:
        last, self._last_round = self._last_round, None
        if last is None or not self.has_state:
            return History()
        if last.next_history is not None:
            return last.next_history
        analysis = RoundAnalysis(self._strategy, last.number, last.base, last.updates, last.history)
        return analysis.bound_errors(self._get_counts(last.updates))[1]

    def estimate_error(self, output: Model, loss_step_ppm: int) -> ErrorEstimate:
        if (last := self._last_round) is None:
            raise NoReplayerError("estimate_error needs a result of aggregate")
        strategy = self._get_strategy(last.base)
        updates = _select_updates(strategy, last.updates)
        analysis = RoundAnalysis(strategy, last.number, last.base, updates, last.history)
        is_fair = isinstance(strategy, flower.QFedAvg)
        inputs = get_losses(updates, loss_step_ppm) if is_fair else self._get_counts(updates)
        fitted = None
        if inputs.is_adjustable.any():
            inputs = analysis.fit_inputs(inputs, last.result, output)
            # Later rounds continue from the state that the fitted inputs give.
            self._strategy = strategy = last.strategy_before or strategy
            by_client = {update.client: update for update in inputs.apply(updates)}
            adjusted = [by_client.get(update.client, update) for update in last.updates]
            fitted = _run_strategy(strategy, last.number, last.base, adjusted)
        bounds, last.next_history = analysis.bound_errors(inputs)
        return ErrorEstimate(bounds, fitted, self._find_caveat(last, output, bounds))

    def _find_caveat(self, last: _Round, output: Model, bounds: Model) -> str | None:
        if self._version_caveat is not None:
            return self._version_caveat
        if self.fidelity is Fidelity.ROUGH:
            return "rounding can change which updates this strategy selects"
        may_change = self._plan.setting(FIXED_SETTINGS_SETTING) is None and last.number > 1
        if (
            may_change
            and self.has_state
            and _is_rescaled_step(last.base, last.result, output, bounds)
        ):
            return "another server learning rate gives this output, and the plan does not fix it"
        return None

    def is_unusable(
        self, update: Update, base: Model, initial_dtypes: Mapping[str, str]
    ) -> bool | None:
        if not (self._is_legacy or issubclass(self._cls, FedOpt | flower.QFedAvg)):
            return False
        whole = replace(update, model=loaded(update.model))
        try:
            wrapped = Wrapped(self._get_strategy(base), None)
            wrapped.check(whole, _create_metrics(whole), loaded(base), initial_dtypes)
        except RefusedError:
            return True
        except (ValueError, TypeError, SyntaxError):  # the charter's settings make no strategy
            return None
        return None
