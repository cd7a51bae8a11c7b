"""The arithmetic of Flower's strategies for one tensor, with each element's error bound.

Flower's own code gives a replay's result. These formulas only bound how far another evaluation of
it can be. `rows` has one row of float64 values for each update.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower

from flforensics.wire.model import Tensor
from flforensics_flower.rounding.approximation import Approximation, Precision
from flforensics_flower.rounding.inputs import QFEDAVG_LOSS_OFFSET, ScalarInputs

# The moments of an optimiser for one tensor.
State = Sequence[Approximation]


def _sum_rows(rows: Tensor, weights: Tensor, precision: Precision, scale: float) -> Approximation:
    """A weighted sum in any order, whose partial sums may be `scale` times larger."""
    magnitudes, relative_error = np.abs(rows), precision.bound_relative_error(len(rows) + 3)
    total = np.abs(weights) @ magnitudes
    # A weight can underflow too.
    underflow = (magnitudes * precision.underflow).sum(axis=0) + len(rows) * precision.underflow
    is_finite = total * (1 + relative_error) * scale < precision.overflow
    error = np.where(is_finite, total * relative_error + underflow, np.inf)
    return Approximation(weights @ rows, error, precision)


def average_by_count(
    rows: Tensor, counts: ScalarInputs, precision: Precision, divides_last: bool
) -> Approximation:
    """FedAvg. With `divides_last`, the products are summed before the division by the total."""
    total = counts.values.sum()
    mean = _sum_rows(rows, counts.values / total, precision, max(1, total) if divides_last else 1)
    # Changing count i by d moves the mean by d (row i - mean) / (the changed total).
    count_error = counts.errors @ np.abs(rows - mean.value) / counts.lows.sum()
    max_weight_ratio = (counts.highs / counts.values).max() * total / counts.lows.sum()
    return Approximation(mean.value, mean.error * max_weight_ratio + count_error, precision)


def average_trimmed(rows: Tensor, cut_count: int, precision: Precision) -> Approximation:
    """FedTrimmedAvg and FedMedian: the mean without `cut_count` values at each end."""
    return _average_rows(np.sort(rows, axis=0)[cut_count : len(rows) - cut_count], precision)


def average_closest(rows: Tensor, keep_count: int, precision: Precision) -> Approximation:
    """Bulyan's last step: the mean of the `keep_count` values closest to the median."""
    indexes = np.abs(rows - np.median(rows, axis=0)).argsort(axis=0)[:keep_count]
    return _average_rows(np.take_along_axis(rows, indexes, axis=0), precision)


def _average_rows(rows: Tensor, precision: Precision) -> Approximation:
    return _sum_rows(rows, np.full(len(rows), 1 / len(rows)), precision, len(rows))


def apply_momentum(
    strategy: Any, base: Approximation, mean: Approximation, state: State
) -> tuple[Approximation, State]:
    """FedAvgM. Returns the output and the new state."""
    step = base - mean
    if strategy.server_momentum > 0 and state:
        step = step + _with_precision(state[0], base) * strategy.server_momentum
    return base - step * strategy.server_learning_rate, [step]


def apply_adaptive_step(
    strategy: Any, number: int, base: Approximation, mean: Approximation, state: State
) -> tuple[Approximation, State]:
    """FedAdagrad, FedAdam and FedYogi in round `number`. Returns the output and the new state."""
    zero = Approximation(0.0, 0.0, base.precision)
    first, second = (_with_precision(moment, base) for moment in state or (zero, zero))
    beta_1, beta_2, rate = strategy.beta_1, strategy.beta_2, strategy.eta
    delta = mean - base
    square = delta * delta
    first = first * beta_1 + delta * (1 - beta_1)
    rate_error = 0.0
    if isinstance(strategy, flower.FedAdam | legacy.FedAdam):
        second = second * beta_2 + square * (1 - beta_2)
        corrections = 1 - np.power([beta_1, beta_2], number + 1.0)
        rate *= np.sqrt(corrections[1]) / corrections[0]
        # `pow` is not correctly rounded, and the subtraction amplifies its error.
        rate_error = abs(rate) * 4 * Precision().epsilon * (1 / np.abs(corrections)).sum()
    elif isinstance(strategy, flower.FedYogi | legacy.FedYogi):
        second = second - square * (1 - beta_2) * (second - square).take_sign()
    else:
        second = second + square
    rate_error += abs(rate) * base.precision.epsilon + base.precision.underflow
    step = first * Approximation(rate, rate_error, base.precision)
    return base + step / (second.take_square_root() + strategy.tau), [first, second]


def _with_precision(moment: Approximation, other: Approximation) -> Approximation:
    return Approximation(moment.value, moment.error, other.precision)


@dataclass(frozen=True)
class FairWeights:
    """QFedAvg's output is the base less the sum of `factors` times (base - update), over `divisor`.

    Each is a triple: the value, a lower bound and an upper bound.
    """

    factors: tuple[Tensor, Tensor, Tensor]
    divisor: tuple[float, float, float]


def get_fair_weights(
    strategy: Any, losses: ScalarInputs, squared_norms: Approximation
) -> FairWeights:
    """`squared_norms` has the squared norm of each update's delta over the learning rate."""
    gain, exponent = 1 / strategy.client_learning_rate, strategy.q
    points = np.array([losses.values, losses.lows, losses.highs]) + QFEDAVG_LOSS_OFFSET

    def bound_term(term: Tensor) -> Tensor:
        """A power is monotonic in the loss, so its bounds are at the ends of the interval."""
        return np.array([term[0], term[1:].min(axis=0), term[1:].max(axis=0)])

    factors = bound_term(gain * points**exponent)
    slopes = bound_term(exponent * points ** (exponent - 1))
    norm, error = squared_norms.value, squared_norms.error
    products = [slope * end for slope in slopes[1:] for end in (norm - error, norm + error)]
    curvatures = np.array([slopes[0] * norm, np.min(products, axis=0), np.max(products, axis=0)])
    value, low, high = (curvatures + factors).sum(axis=1)
    relative_error = squared_norms.precision.bound_relative_error(len(norm) + 8)
    errors = relative_error * (np.abs(curvatures) + np.abs(factors)).sum(axis=1)
    divisor = (value, low - errors[1], high + errors[2])
    return FairWeights((factors[0], factors[1], factors[2]), divisor)


def apply_fair_step(base: Approximation, rows: Tensor, weights: FairWeights) -> Approximation:
    """QFedAvg."""
    (factors, lows, highs), (divisor, min_divisor, max_divisor) = weights.factors, weights.divisor
    deltas, precision = base.value - rows, base.precision
    largest = _sum_rows(deltas, np.maximum(np.abs(lows), np.abs(highs)), precision, 1)
    # The delta is rounded, scaled by the gain and by the power, and divided: 3 times the sum's
    # error covers that. An underflow before a multiplication is scaled by it.
    sum_error = 3 * largest.error + precision.underflow * np.abs(highs).sum()
    sum_error = sum_error + np.maximum(factors - lows, highs - factors) @ np.abs(deltas)
    step = factors @ deltas / divisor
    max_ratio = np.maximum(divisor / min_divisor - 1, 1 - divisor / max_divisor)
    error = sum_error / min_divisor + np.abs(step) * max_ratio + precision.underflow
    is_bounded = precision.underflow / precision.epsilon < min_divisor < max_divisor
    is_bounded = is_bounded and max_divisor < precision.overflow
    return base - Approximation(step, np.where(is_bounded, error, np.inf), precision)
