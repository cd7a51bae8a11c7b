"""The number that weights each update, which a commitment fixes only to within an interval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from flforensics.aggregation.updates import Update
from flforensics.records.private import MILLION
from flforensics.wire.model import Tensor

QFEDAVG_LOSS_OFFSET = 1e-10  # Flower adds it to each loss
_ITERATION_COUNT, _MAX_SOLVE_COUNT = 40, 100
# These two are in units of an interval's half-width.
_DIFFERENCE_STEP = 1e-2
_RIDGE = 1e-2
_CONVERGED_RESIDUAL = 1e-2  # in units of the rounding error


@dataclass(frozen=True)
class ScalarInputs:
    """Each update's sample count or loss. The server's strategy saw one in `lows` to `highs`."""

    field: str  # of `Update`
    values: Tensor
    lows: Tensor
    highs: Tensor
    is_adjustable: Tensor

    @property
    def errors(self) -> Tensor:
        """The largest distance from each value to an end of its interval."""
        errors: Tensor = np.maximum(self.values - self.lows, self.highs - self.values)
        return errors

    def apply(self, updates: Sequence[Update]) -> list[Update]:
        """Return `updates` with the adjustable values in place of the committed ones."""
        rows = zip(updates, self.values.tolist(), self.is_adjustable, strict=True)
        return [
            replace(update, **{self.field: value}) if is_adjustable else update
            for update, value, is_adjustable in rows
        ]


def get_counts(updates: Sequence[Update], is_exact: bool) -> ScalarInputs:
    """Return the sample counts, which have six decimals unless `is_exact`.

    A whole count is not adjustable, so that integer counts leave a server no choice of weights.
    """
    counts = np.array([update.samples for update in updates], np.float64)
    errors = 0 if is_exact else 0.5 / MILLION + counts * 2**-50
    return ScalarInputs("samples", counts, counts - errors, counts + errors, counts % 1 != 0)


def get_losses(updates: Sequence[Update], loss_step_ppm: int) -> ScalarInputs:
    """Return the losses, which are rounded to six decimals and then to `loss_step_ppm`."""
    losses = np.array([update.loss for update in updates], np.float64)
    errors = (loss_step_ppm + 1) / 2 / MILLION + np.abs(losses) * 2**-50
    is_saturated = np.abs(losses) + errors >= 2**63 / MILLION * (1 - 2**-40)
    highs = np.where(is_saturated, np.inf, losses + errors)
    # The server rejects a negative loss under the one strategy that uses the loss.
    return ScalarInputs("loss", losses, np.maximum(losses - errors, 0), highs, ~is_saturated)


def fit_inputs(inputs: ScalarInputs, get_residuals: Callable[[Tensor], Tensor]) -> ScalarInputs:
    """Return `inputs` with the values, within their intervals, that minimise `get_residuals`.

    This is the Gauss-Newton method. Residuals are in units of their rounding error.
    """
    indexes = np.flatnonzero(inputs.is_adjustable)
    lows, highs = inputs.lows[indexes], inputs.highs[indexes]
    # Positions are on a logarithmic scale, since QFedAvg takes powers of a loss that may be near 0.
    log_widths = np.log1p((highs - lows) / (lows + QFEDAVG_LOSS_OFFSET))

    def get_values(position: Tensor) -> Tensor:
        values = inputs.values.copy()
        increments = (lows + QFEDAVG_LOSS_OFFSET) * np.expm1((position + 1) / 2 * log_widths)
        values[indexes] = np.clip(lows + increments, lows, highs)
        return values

    def evaluate(position: Tensor) -> Tensor:
        return np.nan_to_num(get_residuals(get_values(position))).clip(-1e100, 1e100)

    position = np.zeros(indexes.size)
    for _ in range(_ITERATION_COUNT):
        residuals, columns = evaluate(position), []
        for index in range(indexes.size):
            moved = position.copy()
            moved[index] += (step := -np.copysign(_DIFFERENCE_STEP, position[index]))
            columns.append((evaluate(moved) - residuals) / step)
        jacobian = np.stack(columns, axis=1)
        previous, position = position, _solve_bounded(jacobian, jacobian @ position - residuals)
        if np.abs(jacobian @ (position - previous)).max(initial=0) < _CONVERGED_RESIDUAL:
            break
    return replace(inputs, values=get_values(position))


def _solve_bounded(matrix: Tensor, target: Tensor) -> Tensor:
    """Approximate the least-squares solution of `matrix @ x = target` with each |x| at most 1.

    This is ridge regression, in which the penalty of each x that is out of range grows.
    """
    size = matrix.shape[1]
    reduced = np.asarray(np.linalg.qr(np.column_stack([matrix, target]), mode="r"))
    penalties, target = np.full(size, _RIDGE), np.concatenate([reduced[:, -1], np.zeros(size)])
    for _ in range(_MAX_SOLVE_COUNT):
        penalised = np.concatenate([reduced[:, :-1], np.diag(penalties)])
        solution: Tensor = np.linalg.lstsq(penalised, target, rcond=None)[0]
        if not (is_outside := np.abs(solution) > 1).any():
            break
        penalties[is_outside] *= 2
    return np.clip(solution, -1, 1)
