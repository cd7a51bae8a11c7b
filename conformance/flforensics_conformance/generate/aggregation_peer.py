"""The `flf.peer` detector (AGG-4).

Each case states whether its last update is flagged. The formulas are evaluated pair by pair, only
to show the signals and to check that no score is close enough to 1 for rounding to decide it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import mean, median_high
from typing import Any

from flforensics_conformance.generate.plain.tensors import described, number, tensor
from flforensics_conformance.vector import Vector

Delta = tuple[float, float]
MIN_CLEARANCE = 0.005
EAST: Delta = (1, 0)
# Unit vectors with a mean cosine of 0.52 among them, and of 0.8 with `EAST`.
SPREAD: list[Delta] = [(0.8, 0.6), (0.8, -0.6)] * 2


@dataclass(frozen=True)
class Case:
    """`is_flagged` is the last update's expected flag. No other update is flagged."""

    is_flagged: bool
    deltas: Sequence[Delta]
    counts: Sequence[float] = ()  # by default 100 each
    slack_ppb: int = 0
    counter: int = 0  # the last update's value in an integer tensor

    def get_counts(self) -> Sequence[float]:
        """Return each update's sample count."""
        return self.counts or [100] * len(self.deltas)


def _create_case(is_flagged: bool, delta: Delta, count: float = 100, **options: Any) -> Case:
    """Return a case with four peers, each with the delta `EAST` and 100 samples."""
    return Case(is_flagged, [*[EAST] * 4, delta], [*[100] * 4, count], **options)


CASES = {
    "equal-updates": _create_case(False, EAST),
    "all-deltas-zero": Case(False, [(0, 0)] * 5),
    "own-delta-zero": _create_case(False, (0, 0)),
    "median-norm-zero": Case(False, [(0, 0), (0, 0), (1000, 0)]),
    "two-updates": Case(False, [EAST, (1000, 0)]),
    "three-updates": Case(True, [EAST, EAST, (1000, 0)]),
    "even-count-uses-upper-median": Case(False, [EAST, EAST, (3, 0), (20, 0)]),
    "length-below-limit": _create_case(False, (7.75, 0)),
    "length-above-limit": _create_case(True, (8.25, 0)),
    "large-site-below-limit": _create_case(False, (390, 0), 5000),
    "large-site-above-limit": _create_case(True, (410, 0), 5000),
    "small-site-with-median-norm": _create_case(False, EAST, 2),
    "fractional-count": Case(False, [EAST, EAST, (11, 0)], [1, 1, 1.4]),
    "false-count-of-a-peer": Case(False, [EAST, EAST, (0, 0), (50, 0)], [1, 1, 10**9, 50]),
    "opposed-below-raised-limit": _create_case(False, (-47, 0)),
    "opposed-above-raised-limit": _create_case(True, (-49, 0)),
    "sign-flip": _create_case(True, (-1, 0)),
    "sign-flip-among-four": Case(False, [EAST, EAST, EAST, (-0.75, 0)]),
    "sign-flip-with-divided-peers": Case(False, [EAST, EAST, (0, 1), (0, -1), (-1, 0)]),
    "opposition-below-limit": Case(False, [*SPREAD, (-0.73, 0.68)]),
    "opposition-above-limit": Case(True, [*SPREAD, (-0.77, 0.64)]),
    "negation-farther-than-peers": _create_case(False, (-0.96, 0.28)),
    "negation-with-positive-slack": _create_case(True, (-0.96, 0.28), slack_ppb=6 * 10**6),
    "opposed-norm-below-half": _create_case(False, (-0.48, 0)),
    "opposed-norm-above-half": _create_case(True, (-0.52, 0)),
    "opposed-weight-below-quarter": _create_case(True, (-1, 0), 130),
    "opposed-weight-above-quarter": _create_case(False, (-1, 0), 137),
    "huge-values-are-clamped": Case(False, [(1e100, 0), (1e100, 0), (1e308, 0)]),
    "tiny-values-are-zero": Case(False, [(1e-101, 0), (1e-101, 0), (1, 0)]),
    "integer-tensors-are-ignored": _create_case(False, EAST, counter=10**6),
    "length-with-positive-slack": _create_case(True, (7.75, 0), slack_ppb=5 * 10**7),
    "length-with-negative-slack": _create_case(False, (8.25, 0), slack_ppb=-5 * 10**7),
    "limit-with-positive-slack": _create_case(True, (-45, 0), slack_ppb=5 * 10**7),
    "opposition-with-positive-slack": Case(True, [*SPREAD, (-0.73, 0.68)], slack_ppb=2 * 10**7),
    "opposition-with-negative-slack": Case(False, [*SPREAD, (-0.77, 0.64)], slack_ppb=-2 * 10**7),
}


def _compute_dot_product(first: Sequence[float], second: Sequence[float]) -> float:
    return first[0] * second[0] + first[1] * second[1]


def _compute_signals(case: Case, index: int) -> tuple[float, float]:
    deltas = [
        [max(-1e100, min(1e100, value)) * (abs(value) >= 1e-100) for value in delta]
        for delta in case.deltas
    ]
    norms, counts = [math.hypot(*delta) for delta in deltas], case.get_counts()
    norm, slack = norms[index], case.slack_ppb / 10**9
    if len(deltas) < 3 or median_high(norms) == 0 or norm == 0:
        return 0, 0
    units = [[value / (each or 1) for value in d] for d, each in zip(deltas, norms, strict=True)]
    others = units[:index] + units[index + 1 :]
    opposition = -mean(_compute_dot_product(units[index], other) for other in others)
    agreement = mean(_compute_dot_product(*pair) for pair in combinations(others, 2))
    per_sample = [each / count for each, count in zip(norms, counts, strict=True)]
    weighted = [each * count for each, count in zip(norms, counts, strict=True)]
    ratio = norm / median_high(norms)
    length = min(ratio, per_sample[index] / median_high(per_sample))
    length /= 8 * (1 + 5 * max(0, opposition - slack))
    direction = min(
        (opposition + slack) / 0.6,
        opposition + 2 * (1 - agreement) + 0.01 + 6 * slack,
        2 * ratio,
        sum(weighted) / (4 * weighted[index]),
    )
    return length * (1 + slack), max(0, direction) * (1 + slack) * (len(deltas) >= 5)


def _create_model(delta: Delta, counter: int) -> list[dict[str, Any]]:
    """Return a model whose two values are in two tensors, which form one vector."""
    first = tensor("float64", delta[0], name="a")
    second = tensor("float32", 0.5 + delta[1], name="b")
    return described([first, second, tensor("int32", counter, name="steps")])


def _create_vector(name: str, case: Case) -> Vector:
    last_index = len(case.deltas) - 1
    flags = [False] * last_index + [case.is_flagged]
    signals = [_compute_signals(case, index) for index in range(last_index + 1)]
    scores = [max(pair) for pair in signals]
    if [s >= 1 for s in scores] != flags or any(abs(s - 1) < MIN_CLEARANCE for s in scores):
        raise ValueError(f"case {name} has scores {scores}, expected clear flags {flags}")
    updates = [
        {
            "samples": str(number(count)),
            "tensors": _create_model(delta, case.counter * (index == last_index)),
        }
        for index, (delta, count) in enumerate(zip(case.deltas, case.get_counts(), strict=True))
    ]
    base = _create_model((0, 0), 0)
    request = {"op": "peer", "slack_ppb": case.slack_ppb, "base": base, "updates": updates}
    working = {"signals_of_the_last": [f"{signal:.4g}" for signal in signals[-1]]}
    return Vector(f"peer-{name}", ("AGG-4",), case.is_flagged, request, {"flagged": flags}, working)


def generate_vectors() -> Iterator[Vector]:
    """Yield a vector for each case.

    Raises:
        ValueError: A case's stated flag differs from the formulas, or is too close to call.
    """
    for name, case in CASES.items():
        yield _create_vector(name, case)
