"""The `mad` detector (AGG-2, AGG-3).

Each case plants an outlier and says who is flagged. The formulas are then worked through, only to
show the working and to make sure that no comparison is close enough for rounding to tip it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from flforensics_conformance.generate.plain.tensors import described, number, tensor
from flforensics_conformance.vector import Vector

EPSILON, CLEARANCE = 1e-9, 0.01
DEFAULTS = {
    "strictness": 2.5,
    "fewest_votes": 2,
    "high_score": 3.5,
    "moderate_score": 2.0,
    "persistence_rounds": 2,
}
BASE = (0.5, -0.25)
ALIKE = [(1.0, 2.0)] * 7
# Along one line, so that only their distances differ.
SPREAD = [(float(x), 0.0) for x in (100, 101, 103, 97, 106, 95)]
# Their cosine deviations differ by far more than any slack.
FANNED = [(10, 0), (8, 6), (8, -7), (5, 9), (4, -10), (9, 3)]
# With a seventh that is higher, their median is 1 and their MAD is 0.1.
LOSSES = (0.7, 0.8, 0.9, 1.0, 1.0, 1.1)


@dataclass(frozen=True)
class Case:
    """The last client is the suspect. `streak` is its streak after the round."""

    flagged: bool
    streak: int
    deltas: Sequence[tuple[float, float]]
    losses: Sequence[float | None] = ()
    before: int = 0
    settings: Mapping[str, float] = field(default_factory=dict)
    slack_ppb: int = 0
    counter: int = 0  # the suspect's value in an integer tensor

    @property
    def reported(self) -> Sequence[float | None]:
        return self.losses or [None] * len(self.deltas)


def _loss(flagged: bool, streak: int, score: float, **more: Any) -> Case:
    """Only the loss stands out, by as much as makes this score."""
    return Case(flagged, streak, ALIKE, (*LOSSES, round(1 + 2 * score * 0.14826, 4)), **more)


def _far(flagged: bool, streak: int, x: float, **more: Any) -> Case:
    """The distances have a median of 4, and a MAD of 2."""
    return Case(flagged, streak, [*SPREAD, (x, 0)], **more)


CASES = {
    "nobody-stands-out": Case(False, 0, [*SPREAD, (104, 0)], (*LOSSES, 1.2)),
    "all-alike-so-every-mad-is-zero": Case(False, 0, ALIKE, [1] * 7),
    "nobody-moved": Case(False, 0, [(0, 0)] * 4),
    "one-differs-and-the-mad-is-zero": Case(True, 1, [*ALIKE[1:], (1, 2.5)]),
    "sign-flipped": Case(True, 1, [*SPREAD, (-100, 0)]),
    "scaled-up": _far(True, 1, 1000),
    "huge-values-are-held-alike": Case(
        False, 0, [*[(0, 1e100 * n) for n in (2, 3, 4)], (0, 1e308)]
    ),
    "turned-aside": Case(True, 1, [*SPREAD, (100, 50)]),
    "even-count-takes-the-middle-two": Case(False, 0, ALIKE[:4], (1, 2, 4, 9)),
    "three-updates-are-enough": Case(True, 1, [(1, 2), (1, 2), (-9, 0)]),
    "two-updates-are-too-few": Case(False, 0, [(1, 2), (-900, 0)], (1, 99), before=5),
    "one-update-is-too-few": Case(False, 0, [(1, 2)], before=5),
    "low-loss-is-no-outlier": Case(False, 0, ALIKE, (*LOSSES[2:], 1.1, 1.1, -50)),
    "three-losses-are-enough": Case(True, 1, ALIKE, (None, None, None, None, 1, 1.1, 50)),
    "two-losses-are-too-few": Case(
        False, 0, ALIKE, (*[None] * 5, 1, 50), settings={"strictness": 0, "fewest_votes": 1}
    ),
    "absent-loss-is-not-zero": Case(False, 0, ALIKE, (-5, -5.1, -4.9, -5, -5.2, -4.8, None)),
    "integer-tensors-do-not-count": Case(False, 0, ALIKE, counter=10**6),
    "two-votes-with-a-low-score": _far(True, 0, 110.5, losses=(*LOSSES, 1.27)),
    "one-vote-and-nearly-another": _far(False, 0, 110.5, losses=(*LOSSES, 1.24)),
    "score-just-under-moderate": _loss(False, 0, 1.95),
    "score-just-over-moderate": _loss(False, 1, 2.05),
    "score-just-under-high": _loss(False, 1, 3.45),
    "score-just-over-high": _loss(True, 1, 3.55),
    "second-moderate-round": _loss(True, 2, 2.05, before=1),
    "fifth-moderate-round": _loss(True, 5, 2.05, before=4),
    "streak-ends": _loss(False, 0, 1.95, before=4),
    "set-fewest-votes": _loss(True, 0, 1, settings={"fewest_votes": 1}),
    "set-strictness": _far(False, 0, 110.5, losses=(*LOSSES, 1.27), settings={"strictness": 3}),
    "set-high-score": _loss(True, 1, 3, settings={"high_score": 2.9}),
    "set-moderate-score": _loss(False, 0, 2.5, before=1, settings={"moderate_score": 2.75}),
    "set-persistence-rounds": _loss(False, 2, 2.5, before=1, settings={"persistence_rounds": 3}),
    "distance-under-high": Case(False, 1, [*FANNED, (53, 0)]),
    "distance-under-high-with-slack-above": Case(True, 1, [*FANNED, (53, 0)], slack_ppb=10**7),
    "distance-over-high": Case(True, 1, [*FANNED, (55.5, 0)]),
    "distance-over-high-with-slack-below": Case(False, 1, [*FANNED, (55.5, 0)], slack_ppb=-(10**7)),
    "slack-leaves-the-loss-alone": _loss(True, 1, 3.55, slack_ppb=-(10**8)),
}

NAMES = {
    "plain": ("mad", True),
    "no-settings": ("mad {}", True),
    "space-alone": ("mad ", True),
    "any-json-spelling": ('mad  {"high\\u005fscore" : 35e-1, "strictness":0 }', True),
    "just-under-the-limit": ('mad {"high_score": 999999999.5}', True),
    "last-of-a-repeated-setting": ('mad {"strictness": -1, "strictness": 1}', True),
    "another-detector": ("krum", False),
    "empty": ("", False),
    "upper-case": ("MAD", False),
    "longer": ("mad2", False),
    "no-space": ("mad{}", False),
    "not-json": ("mad strictness=3", False),
    "not-an-object": ("mad []", False),
    "text-after-the-object": ("mad {} x", False),
    "unknown-setting": ('mad {"other": 1}', False),
    "negative-setting": ('mad {"strictness": -1}', False),
    "setting-at-the-limit": ('mad {"high_score": 1e9}', False),
    "setting-is-text": ('mad {"strictness": "3"}', False),
    "setting-is-true": ('mad {"fewest_votes": true}', False),
    "setting-is-null": ('mad {"strictness": null}', False),
    "setting-is-nan": ('mad {"strictness": NaN}', False),
}


def _signals(case: Case) -> list[Sequence[float | None]]:
    deltas = [[max(-1e100, min(1e100, value)) for value in delta] for delta in case.deltas]
    columns = list(zip(*deltas, strict=True))
    mean, middle = [sum(sorted(c)) / len(c) for c in columns], [median(c) for c in columns]
    cosine = [
        1 - (x * mean[0] + y * mean[1]) / (math.hypot(x, y) * math.hypot(*mean) + EPSILON)
        for x, y in deltas
    ]
    return [cosine, [math.dist(delta, middle) for delta in deltas], case.reported]


def _reaches(value: float, threshold: float) -> bool:
    if abs(value - threshold) < CLEARANCE * threshold:
        raise ValueError(f"{value} is too close to {threshold}")
    return value >= threshold


def _worked(case: Case, client: int) -> tuple[bool, int, list[float]]:
    """A client's flag, streak, and z-scores."""
    if len(case.deltas) < 3:
        return False, 0, []
    settings, slack = DEFAULTS | dict(case.settings), case.slack_ppb / 10**9
    votes, z_scores = 0, []
    for signal, unit, s in zip(_signals(case), (1, 0, 0), (slack, slack, 0), strict=True):
        x, known = signal[client], [each for each in signal if each is not None]
        if x is None or len(known) < 3:
            z_scores.append(0.0)
            continue
        m = median(known)
        mad = median(abs(each - m) for each in known)
        excess = max(0, x - m + s * (unit + abs(x) + abs(m)))
        mad = max(0, mad - s * (unit + mad + 2 * abs(m)))
        votes += _reaches(excess, settings["strictness"] * mad + EPSILON)
        z_scores.append(excess / (1.4826 * mad + EPSILON))
    score, before = sum(sorted(z_scores)[1:]) / 2, case.before * (client == len(case.deltas) - 1)
    streak = before + 1 if _reaches(score, settings["moderate_score"]) else 0
    flagged = _reaches(score, settings["high_score"]) or votes >= settings["fewest_votes"]
    return flagged or streak >= settings["persistence_rounds"], streak, z_scores


def _model(delta: tuple[float, float], counter: int) -> list[dict[str, Any]]:
    """The two values are in two tensors, which the detector takes as one vector."""
    first = tensor("float32", BASE[0] + delta[0], name="a")
    second = tensor("float64", BASE[1] + delta[1], name="b")
    return described([first, second, tensor("int32", counter, name="steps")])


def _vector(name: str, case: Case) -> Vector:
    last = len(case.deltas) - 1
    flags, streaks = [False] * last + [case.flagged], [0] * last + [case.streak]
    worked = [_worked(case, client) for client in range(last + 1)]
    if [each[:2] for each in worked] != list(zip(flags, streaks, strict=True)):
        raise ValueError(f"{name} does not do what it says: {worked}")
    updates = [
        {
            "loss": None if loss is None else str(number(loss)),
            "streak": case.before * (at == last),
            "tensors": _model(delta, case.counter * (at == last)),
        }
        for at, (delta, loss) in enumerate(zip(case.deltas, case.reported, strict=True))
    ]
    settings = ", ".join(f'"{key}": {value}' for key, value in case.settings.items())
    request = {
        "op": "mad",
        "detector": f"mad {{{settings}}}" if settings else "mad",
        "slack_ppb": case.slack_ppb,
        "base": _model((0, 0), 0),
        "updates": updates,
    }
    working = {"z_scores_of_the_last": [f"{z:.4g}" if z > 0.01 else "0" for z in worked[-1][2]]}
    rules = ("AGG-2", "AGG-3") if settings else ("AGG-2",)
    expected = {"flagged": flags, "streaks": streaks}
    return Vector(f"mad-{name}", rules, case.flagged, request, expected, working)


def vectors() -> Iterator[Vector]:
    for name, case in CASES.items():
        yield _vector(name, case)
    for name, (text, known) in NAMES.items():
        request = {"op": "mad_name", "detector": text}
        yield Vector(f"mad-name-{name}", ("AGG-3",), not known, request, {"valid": known})
