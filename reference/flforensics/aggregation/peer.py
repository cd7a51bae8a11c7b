"""The default detector: it flags what neither a site's size nor its labels explain (AGG-4).

Local work grows at most linearly with the sample count, so a delta is too long only if both its
norm and its norm per sample exceed the peers'. A site whose labels differ from its peers' opposes
them, with a delta that grows until it balances theirs in the average. Opposition therefore raises
the norm limit. It is flagged only in an update with too little weight to balance the others, and
whose negation is about as close to the others as they are to each other.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from flforensics.aggregation.detector import Assessment, Streaks, strongest
from flforensics.aggregation.replayer import Fidelity, RootSource
from flforensics.aggregation.updates import Update, delta_blocks
from flforensics.records.private import fixed_point
from flforensics.records.registry import Plan
from flforensics.wire.model import Model, Tensor

NAME = "flf.peer"
MIN_UPDATES, MIN_UPDATES_FOR_DIRECTION = 3, 5
NORM_RATIO_LIMIT, OPPOSITION_ALLOWANCE = 8, 5
OPPOSITION_LIMIT, MIN_NORM_RATIO, MAX_WEIGHTED_FRACTION = 0.6, 0.5, 0.25
COSINE_DISTANCE_FACTOR, COSINE_DISTANCE_TOLERANCE = 2, 0.01
MAX_SCORE = 1000
# Between these magnitudes no square underflows and no sum overflows, in any order of summation.
MIN_MAGNITUDE, MAX_MAGNITUDE = 1e-100, 1e100
REASONS = (
    "its update was far longer than the others, even allowing for its sample count",
    "its update pointed against a direction on which the others agreed",
)


@dataclass(frozen=True)
class Measurements:
    """One element for each update. `oppositions` is minus the mean cosine with the others."""

    counts: Tensor
    norms: Tensor
    oppositions: Tensor


def _iter_delta_blocks(parameters: Model, updates: Sequence[Update]) -> Iterator[Tensor]:
    for name in sorted(parameters):
        for _, deltas in delta_blocks(name, parameters, updates):
            np.clip(deltas, -MAX_MAGNITUDE, MAX_MAGNITUDE, out=deltas)
            deltas *= np.abs(deltas) >= MIN_MAGNITUDE
            yield deltas


def measure_updates(parameters: Model, updates: Sequence[Update]) -> Measurements:
    """Measure `updates` in two passes over blocks: one for the norms, one for the cosines."""
    counts = np.array([fixed_point(update.samples) for update in updates], dtype=np.float64)
    squares, cosine_sums = np.zeros((2, len(updates)))
    if len(updates) < MIN_UPDATES:
        return Measurements(counts, squares, cosine_sums)
    with np.errstate(over="ignore", under="ignore"):
        for deltas in _iter_delta_blocks(parameters, updates):
            squares += np.einsum("ij,ij->i", deltas, deltas)
        norms = np.sqrt(squares)
        divisors = np.where(norms > 0, norms, 1)[:, None]
        for units in _iter_delta_blocks(parameters, updates):
            units /= divisors
            cosine_sums += np.einsum("ij,ij->i", units, units.sum(axis=0) - units)
    return Measurements(counts, norms, -cosine_sums / (len(updates) - 1))


def compute_rounding_slack(parameters: Model, update_count: int) -> float:
    """Return a bound on how far two orders of summation move a cosine or a ratio of norms."""
    return (sum(tensor.size for tensor in parameters.values()) + update_count + 64) * 2.0**-49


def _compute_upper_median(values: Tensor) -> float:
    return float(np.partition(values, values.size // 2)[values.size // 2])


def _compute_directions(measurements: Measurements, norm_ratios: Tensor, slack: float) -> Tensor:
    """Return the lowest of four terms, each of which is at least 1 if its condition holds."""
    oppositions, update_count = measurements.oppositions, norm_ratios.size
    if update_count < MIN_UPDATES_FOR_DIRECTION:
        return np.zeros(update_count)
    # For each update, the mean cosine over the pairs that do not include it.
    agreements = (2 * oppositions - oppositions.sum()) / (update_count - 2)
    max_distances = COSINE_DISTANCE_FACTOR * (1 - agreements) + COSINE_DISTANCE_TOLERANCE
    weighted_norms = measurements.counts * measurements.norms
    with np.errstate(divide="ignore"):
        terms = [
            (oppositions + slack) / OPPOSITION_LIMIT,
            oppositions + max_distances + 6 * slack,
            norm_ratios / MIN_NORM_RATIO,
            MAX_WEIGHTED_FRACTION * weighted_norms.sum() / weighted_norms,
        ]
    return np.asarray(np.min(terms, axis=0))


def judge_measurements(measurements: Measurements, slack: float = 0) -> list[Assessment]:
    """Return each update's assessment. A positive `slack` favours a flag, a negative one none."""
    counts, norms, oppositions = measurements.counts, measurements.norms, measurements.oppositions
    if norms.size < MIN_UPDATES or (median_norm := _compute_upper_median(norms)) == 0:
        return [Assessment(False, (0.0, 0.0, 0.0), 0)] * norms.size
    norm_ratios = norms / median_norm
    per_sample_ratios = norms / counts / _compute_upper_median(norms / counts)
    limits = NORM_RATIO_LIMIT * (1 + OPPOSITION_ALLOWANCE * np.maximum(0, oppositions - slack))
    lengths = np.minimum(norm_ratios, per_sample_ratios) / limits
    directions = _compute_directions(measurements, norm_ratios, slack)
    signals = np.clip(np.stack([lengths, directions], axis=1) * (1 + slack), 0, MAX_SCORE)
    return [Assessment(max(row) >= 1, (max(row), *row), 0) for row in signals.tolist()]


class PeerDetector:
    """Scores are the higher signal, then `length` and `direction`. A score of 1 flags an update."""

    name, fidelity = NAME, Fidelity.MARGIN
    is_calibrated = False  # it repeatedly flags some small honest sites in skewed two-class tasks

    @classmethod
    def of_plan(cls, plan: Plan, root_set: RootSource) -> "PeerDetector":
        """Return the detector, which has no settings."""
        return cls()

    @staticmethod
    def explain(scores: Sequence[float]) -> str | None:
        """Return the reason of the higher signal in `scores`."""
        return strongest(scores[1:], REASONS)

    def assess(
        self, parameters: Model, updates: Sequence[Update], streaks: Streaks
    ) -> list[Assessment]:
        """Assess one round's valid updates. The detector is stateless and ignores `streaks`."""
        return judge_measurements(measure_updates(parameters, updates))

    def bounds(
        self, parameters: Model, updates: Sequence[Update], least: Streaks, most: Streaks
    ) -> tuple[list[Assessment], list[Assessment]]:
        """Return the assessments with all rounding against a flag, and with all of it for one."""
        measurements = measure_updates(parameters, updates)
        slack = compute_rounding_slack(parameters, len(updates))
        return judge_measurements(measurements, -slack), judge_measurements(measurements, slack)
