"""Comparing a signed model with its recomputation, element by element (`spec/replay.md`).

An element has two limits. Its error bound is the most by which an honest server can differ, so
only a deviation above it is proof. Updates can make that bound arbitrarily large, so a match also
needs the deviation to be within the tolerance, which depends on the recomputed result alone.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from flforensics.aggregation.replayer import ErrorEstimate, to_double
from flforensics.aggregation.updates import BLOCK_ELEMENTS
from flforensics.audit.result import Coverage
from flforensics.wire.model import Model, Tensor, numeric, values

# Added to the margin, in units of the result's machine epsilon, which exceeds it for float16.
_EPSILON_COUNT = 8


@dataclass(frozen=True, order=True)
class Deviation:
    """One element's absolute deviation and error bound. Either can be infinite."""

    deviation: float = 0.0
    bound: float = 0.0
    tensor: str = ""


@dataclass
class Comparison:
    """The element with the largest deviation: of all, and of those above each limit."""

    largest: Deviation = field(default_factory=Deviation)
    above_bound: Deviation = field(default_factory=Deviation)
    above_tolerance: Deviation = field(default_factory=Deviation)

    @property
    def exceeds_bound(self) -> bool:
        """Whether some element differs by more than an honest server's can."""
        return self.above_bound.deviation > 0

    @property
    def is_match(self) -> bool:
        """Whether every element is within its error bound and its tolerance."""
        return not self.exceeds_bound and self.above_tolerance.deviation == 0

    def describe(self) -> str:
        """Return the element that prevents a match, as a clause."""
        element = self.above_bound if self.exceeds_bound else self.above_tolerance
        text = f"an element of tensor {element.tensor[:80]!r} differs by {element.deviation:.3g}"
        if self.exceeds_bound:
            return f"{text}, and its error bound is {element.bound:.3g}"
        return f"{text}; its error bound, {element.bound:.3g}, is too large to show a match"

    def record_deviation(self, coverage: Coverage, number: int) -> None:
        """Set `coverage.largest_deviation` if round `number` has a larger one than any before."""
        previous, largest = coverage.largest_deviation, self.largest
        if previous is None or (
            previous["deviation"] is not None and largest.deviation > previous["deviation"]
        ):
            coverage.largest_deviation = {
                "round": number,
                "tensor": largest.tensor,
                # JSON has no infinity.
                "deviation": largest.deviation if math.isfinite(largest.deviation) else None,
                "bound": largest.bound if math.isfinite(largest.bound) else None,
            }


def has_same_layout(first: Model, second: Model) -> bool:
    """Return whether names, shapes and dtype kinds agree. NumPy 1 and 2 differ in float width."""

    def get_layout(model: Model) -> dict[str, tuple[tuple[int, ...], str]]:
        return {n: (t.shape, numeric(values(t, 0, 0)).dtype.kind) for n, t in model.items()}

    return get_layout(first) == get_layout(second)


def compare_models(
    result: Model, output: Model, estimate: ErrorEstimate, margin_ppb: int
) -> Comparison:
    """Compare the signed `output` with the recomputed `result`, which has the same layout."""
    comparison = Comparison()
    for name, tensor in result.items():
        fitted = tensor if estimate.fitted is None else estimate.fitted[name]
        dtype = numeric(tensor).dtype
        epsilon = float(np.finfo(dtype).eps) if dtype.kind in "fc" else 0.0
        relative_tolerance = margin_ppb / 1e9 + _EPSILON_COUNT * epsilon
        min_scale = _get_min_scale(fitted)
        for start in range(0, tensor.size, BLOCK_ELEMENTS):
            expected, closest, actual, bounds = (
                to_double(values(each, start, start + BLOCK_ELEMENTS))
                for each in (tensor, fitted, output[name], estimate.bounds[name])
            )
            bounds = np.where(np.isfinite(expected) & ~np.isnan(bounds), bounds, np.inf)
            deviations, residuals = _subtract(expected, actual), _subtract(closest, actual)
            scales = np.where(np.isfinite(closest), np.maximum(np.abs(closest), min_scale), 0)
            residuals[residuals <= relative_tolerance * scales] = 0
            excesses = np.where(deviations > bounds, deviations, 0)
            comparison = Comparison(
                max(comparison.largest, _find_largest(name, deviations, bounds)),
                max(comparison.above_bound, _find_largest(name, excesses, bounds)),
                max(comparison.above_tolerance, _find_largest(name, residuals, bounds)),
            )
    return comparison


def _get_min_scale(tensor: Tensor) -> float:
    """Return the scale of an element that is near 0: the median magnitude, and at most 1."""
    magnitudes = np.abs(to_double(tensor))
    magnitudes = magnitudes[magnitudes > 0]
    return float(np.median(np.minimum(magnitudes, 1))) if magnitudes.size else 0.0


def _subtract(first: Tensor, second: Tensor) -> Tensor:
    """Return absolute differences: 0 for two NaNs or equal infinities, infinite for one NaN."""
    with np.errstate(all="ignore"):
        differences = np.abs(first - second)
    is_equal = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(is_equal, 0.0, np.where(np.isnan(differences), np.inf, differences))


def _find_largest(name: str, deviations: Tensor, bounds: Tensor) -> Deviation:
    index = deviations.argmax()
    return Deviation(float(deviations[index]), float(bounds[index]), name)
