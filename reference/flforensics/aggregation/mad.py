"""The paper's detector, equations 7 to 11 (AGG-2)."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flforensics.aggregation.detector import Assessment, Streaks, strongest
from flforensics.aggregation.replayer import Fidelity, NoReplayerError, RootSource
from flforensics.aggregation.updates import Update, delta_blocks
from flforensics.records.registry import Plan
from flforensics.wire.model import Model, Tensor

NAME = "mad"
EPSILON = 1e-9
NORMAL_SCALE = 1.4826
FEWEST_CLIENTS = 3  # among two, neither is the outlier
CEILING = 1e100  # below it no sum overflows, in whatever order it is taken
REASONS = (
    "its update points away from the mean",
    "its update lies far from the median",
    "it reported an unusually high loss",
)


def rounding_slack(parameters: Model) -> float:
    """Twice what two orders of summing n values can do to a signal's distance from its median."""
    return (sum(tensor.size for tensor in parameters.values()) + 64) * 2.0**-49


def geometry(parameters: Model, updates: Sequence[Update]) -> tuple[Tensor, Tensor]:
    """Each update's cosine deviation from the mean (8) and distance from the median (9)."""
    count = len(updates)
    dot, norm, distance = np.zeros((3, count))
    mean_norm = 0.0
    with np.errstate(over="ignore"):
        for name in sorted(parameters):
            for _, deltas in delta_blocks(name, parameters, updates):
                np.clip(deltas, -CEILING, CEILING, out=deltas)
                # Summed in sorted order, so that the order of the updates cannot change it.
                ranked = np.sort(deltas, axis=0)
                mean = sum(ranked[1:], ranked[0]) / count
                dot += np.einsum("ij,j->i", deltas, mean)
                norm += np.einsum("ij,ij->i", deltas, deltas)
                mean_norm += np.einsum("j,j", mean, mean)
                deltas -= (ranked[count // 2] + ranked[(count - 1) // 2]) / 2
                distance += np.einsum("ij,ij->i", deltas, deltas)
    return 1 - dot / (np.sqrt(norm) * np.sqrt(mean_norm) + EPSILON), np.sqrt(distance)


@dataclass(frozen=True)
class MadDetector:
    strictness: float = 2.5
    fewest_votes: int = 2
    high_score: float = 3.5
    moderate_score: float = 2.0
    persistence_rounds: int = 2

    @property
    def name(self) -> str:
        """It goes into the charter, so it holds whatever differs from the paper's settings."""
        changed = {k: v for k, v in vars(self).items() if v != getattr(MadDetector, k)}
        return f"{NAME} {json.dumps(changed)}" if changed else NAME

    @classmethod
    def named(cls, name: str) -> "MadDetector | None":
        kind, _, text = name.partition(" ")
        try:
            detector = cls(**json.loads(text or "{}"))
        except (ValueError, TypeError, RecursionError):
            return None
        sane = all(
            type(value) in (int, float) and 0 <= value < 1e9 for value in vars(detector).values()
        )
        return detector if kind == NAME and sane else None

    @classmethod
    def of_plan(cls, plan: Plan, root_set: RootSource) -> "MadDetector":
        if (detector := cls.named(plan.detector or "")) is None:
            raise NoReplayerError(f"{plan.detector} is not a known one")
        return detector

    @staticmethod
    def explain(scores: Sequence[float]) -> str | None:
        return strongest(scores[1:], REASONS)

    @property
    def fidelity(self) -> Fidelity:
        return Fidelity.MARGIN

    def assess(
        self, parameters: Model, updates: Sequence[Update], streaks: Streaks
    ) -> list[Assessment]:
        """Scores are the aggregate, then the z-scores of cosine, distance and loss."""
        clients = [update.client for update in updates]
        return self.judge(clients, self.signals(parameters, updates), streaks)

    def bounds(
        self, parameters: Model, updates: Sequence[Update], least: Streaks, most: Streaks
    ) -> tuple[list[Assessment], list[Assessment]]:
        clients = [update.client for update in updates]
        signals, slack = self.signals(parameters, updates), rounding_slack(parameters)
        return self.judge(clients, signals, least, -slack), self.judge(
            clients, signals, most, slack
        )

    def signals(self, parameters: Model, updates: Sequence[Update]) -> list[Tensor]:
        if len(updates) < FEWEST_CLIENTS:
            return []
        losses = np.array([update.loss for update in updates], dtype=np.float64)
        return [*geometry(parameters, updates), np.clip(losses, -CEILING, CEILING)]

    def judge(
        self,
        clients: Sequence[str],
        signals: Sequence[Tensor],
        streaks: Streaks,
        slack: float = 0,
    ) -> list[Assessment]:
        """A replay bounds rounding with `slack`: above 0 it favours a flag, below 0 none."""
        if not signals:
            return [Assessment(False, (0.0,) * 4, 0) for _ in clients]
        # A cosine deviation is a difference from 1, so its rounding error is a share of 1.
        # The committed loss has none.
        outliers = map(self._outliers, signals, (1, 0, 0), (slack, slack, 0))
        votes, z_scores = zip(*outliers, strict=True)
        scores = np.sort(z_scores, axis=0)[1:].mean(axis=0)
        assessments = []
        for index, client in enumerate(clients):
            score = float(scores[index])
            streak = streaks.get(client, 0) + 1 if score >= self.moderate_score else 0
            flagged = (
                sum(bool(vote[index]) for vote in votes) >= self.fewest_votes
                or score >= self.high_score
                or streak >= self.persistence_rounds
            )
            parts = (float(z_score[index]) for z_score in z_scores)
            assessments.append(Assessment(flagged, (score, *parts), streak))
        return assessments

    def _outliers(self, signal: Tensor, unit: float, slack: float) -> tuple[Tensor, Tensor]:
        """Votes and z-scores (10, 11). NaN marks a value that was not reported."""
        reported = signal[~np.isnan(signal)]
        if reported.size < FEWEST_CLIENTS:
            return np.zeros(signal.size, dtype=bool), np.zeros(signal.size)
        median = np.median(reported)
        mad = np.median(np.abs(reported - median))
        excess = np.fmax(0, signal - median + slack * (unit + np.abs(signal) + abs(median)))
        mad = max(0, mad - slack * (unit + mad + 2 * abs(median)))
        # With a MAD of zero, epsilon keeps rounding noise from counting as a deviation.
        return excess > self.strictness * mad + EPSILON, excess / (NORMAL_SCALE * mad + EPSILON)
