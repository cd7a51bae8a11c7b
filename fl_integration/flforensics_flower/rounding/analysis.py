"""The error analysis of one round: every tensor's bounds, and the inputs that fit an output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.fedopt import FedOpt

from flforensics.aggregation.replayer import to_double
from flforensics.aggregation.updates import BLOCK_ELEMENTS, Update
from flforensics.wire.model import Model, Tensor, numeric, values
from flforensics_flower.rounding import formulas
from flforensics_flower.rounding.approximation import Approximation, Precision
from flforensics_flower.rounding.inputs import ScalarInputs, fit_inputs

# The fit uses this many evenly spaced elements of a model, and as many that deviate most.
_SAMPLE_SIZE = 2048
_MIN_TENSOR_SAMPLE_SIZE = 8
_MIN_FIT_EPSILON = 2**-26


@dataclass(frozen=True)
class History:
    """What earlier rounds leave for each tensor. It never depends on a server's deviation."""

    states: Mapping[str, formulas.State] = field(default_factory=dict)
    precisions: Mapping[str, Precision] = field(default_factory=dict)


@dataclass(frozen=True)
class _Block:
    """Some elements of one tensor."""

    base: Approximation
    rows: Tensor
    state: formulas.State


class RoundAnalysis:
    """`updates` are those that `strategy` averages, so for Krum only the selected ones."""

    def __init__(
        self, strategy: Any, number: int, base: Model, updates: Sequence[Update], history: History
    ) -> None:
        self._strategy, self._number, self._history = strategy, number, history
        self._base, self._updates = base, updates
        self._precisions = {
            name: history.precisions.get(name, Precision()).narrow(
                numeric(values(model[name], 0, 0)).dtype
                for model in (base, *(update.model for update in updates))
            )
            for name in base
        }

    @np.errstate(all="ignore")
    def bound_errors(self, inputs: ScalarInputs) -> tuple[dict[str, Tensor], History]:
        """Return the most by which two honest outputs differ, and the next round's history."""
        bounds, states = {}, {}
        for name in self._base:
            results = [self._evaluate(self._read(name, s), inputs) for s in self._list_slices(name)]
            bounds[name] = 2 * np.concatenate([output.error for output, _ in results])
            states[name] = [
                Approximation(
                    np.concatenate([part.value for part in parts]),
                    np.concatenate([part.error for part in parts]),
                    self._precisions[name],
                )
                for parts in zip(*(state for _, state in results), strict=True)
            ]
        return bounds, History(states, self._precisions)

    @np.errstate(all="ignore")
    def fit_inputs(self, inputs: ScalarInputs, result: Model, output: Model) -> ScalarInputs:
        """Return the `inputs` that best explain `output`. The committed ones gave `result`."""
        exact_inputs = replace(inputs, lows=inputs.values, highs=inputs.values)
        sample_size = max(_MIN_TENSOR_SAMPLE_SIZE, _SAMPLE_SIZE // len(self._base))
        samples = []
        for name in (name for name, tensor in self._base.items() if tensor.size):
            actual = to_double(values(output[name], 0, output[name].size))
            deviations = np.abs(actual - to_double(result[name]).reshape(-1))
            indexes = np.union1d(
                deviations.argsort()[-sample_size:],
                np.linspace(0, actual.size - 1, sample_size).astype(np.intp),
            )
            block = self._read(name, indexes)
            state = [replace(moment, error=np.zeros(indexes.size)) for moment in block.state]
            block = replace(block, state=state)
            errors = self._evaluate(block, exact_inputs)[0].error
            # Finite differences in float64 cannot resolve a residual of float64's own precision.
            errors = errors * max(1, _MIN_FIT_EPSILON / block.base.precision.epsilon)
            samples.append((block, actual[indexes], errors))

        def get_residuals(candidates: Tensor) -> Tensor:
            candidate = replace(inputs, values=candidates)
            residuals = [
                (self._evaluate(block, candidate)[0].value - actual) / error
                for block, actual, error in samples
            ]
            return np.concatenate([each.view(np.float64) for each in residuals])

        return fit_inputs(inputs, get_residuals)

    def _list_slices(self, name: str) -> list[slice]:
        width = max(256, BLOCK_ELEMENTS // len(self._updates))
        return [
            slice(start, start + width) for start in range(0, self._base[name].size or 1, width)
        ]

    def _read(self, name: str, index: Tensor | slice) -> _Block:
        def read_elements(model: Model) -> Tensor:
            if isinstance(index, slice):
                return to_double(values(model[name], index.start, index.stop))
            return to_double(values(model[name], 0, model[name].size)[index])

        return _Block(
            Approximation(read_elements(self._base), 0.0, self._precisions[name]),
            np.array([read_elements(update.model) for update in self._updates]),
            [moment.select(index) for moment in self._history.states.get(name, ())],
        )

    def _evaluate(
        self, block: _Block, inputs: ScalarInputs
    ) -> tuple[Approximation, formulas.State]:
        strategy, rows, precision = self._strategy, block.rows, block.base.precision
        if isinstance(strategy, flower.FedMedian | legacy.FedMedian):
            return formulas.average_trimmed(rows, (len(rows) - 1) // 2, precision), ()
        if isinstance(strategy, flower.FedTrimmedAvg | legacy.FedTrimmedAvg):
            return formulas.average_trimmed(rows, int(strategy.beta * len(rows)), precision), ()
        if isinstance(strategy, flower.Bulyan):
            keep_count = len(rows) - 2 * strategy.num_malicious_nodes
            return formulas.average_closest(rows, keep_count, precision), ()
        if isinstance(strategy, flower.QFedAvg):
            weights = formulas.get_fair_weights(strategy, inputs, self._squared_norms)
            return formulas.apply_fair_step(block.base, rows, weights), ()
        divides_last = isinstance(strategy, legacy.Krum) or not getattr(strategy, "inplace", True)
        mean = formulas.average_by_count(rows, inputs, precision, divides_last)
        if isinstance(strategy, FedOpt | legacy.FedOpt):
            return formulas.apply_adaptive_step(
                strategy, self._number, block.base, mean, block.state
            )
        if isinstance(strategy, flower.FedAvgM) and strategy.server_opt:
            return formulas.apply_momentum(strategy, block.base, mean, block.state)
        return mean, ()

    @cached_property
    def _squared_norms(self) -> Approximation:
        """For QFedAvg: of each update's delta over the learning rate, across all tensors."""
        norms, size = np.zeros(len(self._updates)), 0
        for name, tensor in self._base.items():
            size += tensor.size
            for block in (self._read(name, index) for index in self._list_slices(name)):
                deltas = (block.base.value - block.rows) / self._strategy.client_learning_rate
                norms += np.square(np.abs(deltas)).sum(axis=1)
        precision = max(self._precisions.values(), key=lambda each: each.epsilon)
        # NumPy sums pairwise within each buffer of 8,192 elements, and the buffers in sequence.
        depth = min(size, 40) + size // 8192 + len(self._base) + 8
        errors = norms * precision.bound_relative_error(depth) + size * precision.underflow
        errors[norms + errors >= precision.overflow] = np.inf
        return Approximation(norms, errors, precision)
