"""The `probe` detector: it runs each client's model on the root set, and asks the client nothing.

This module imports no torch, so that any auditor can put its scores into words.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from flforensics.aggregation.detector import Assessment, Streaks, strongest
from flforensics.aggregation.replayer import Fidelity, NoReplayerError, RootSource, lacks_package
from flforensics.aggregation.updates import Update
from flforensics.records.registry import Plan
from flforensics.wire.model import Model

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import nn

    from flforensics_flower.training.root_set import RootSet

NAME = "probe"
SIGNALS = ("margin", "errors", "trigger")
REASONS = (
    "its model blurred the very classes that it favours, as training on wrong labels does",
    "its model got the root set far more wrong than the others, even allowing for its class mix",
    "its model began to react to one small patch of the image, as to a backdoor's trigger",
)
# How far another processor's float32 may move a signal, as a share of its threshold.
TOLERANCE = 0.02
# A flipper that hides its norm has a margin near 1 in every round, an honest client only in a few.
WATCHED_FLAGS, WATCHED_MARGIN = 5, 0.7


def _assessments(
    updates: Sequence[Update], signals: Sequence[Sequence[float]], streaks: Streaks, slack: float
) -> list[Assessment]:
    judged = []
    for update, row in zip(updates, signals, strict=True):
        moved = [max(0, each + slack * (1 + each)) for each in row]
        flags = streaks.get(update.client, 0)
        flagged = max(moved) >= 1 or (flags >= WATCHED_FLAGS and moved[0] >= WATCHED_MARGIN)
        judged.append(Assessment(flagged, (max(moved), *moved), flags + flagged))
    return judged


class ProbeDetector:
    """Scores are the highest signal, then the three. A signal of 1 or more flags the update."""

    name, fidelity = NAME, Fidelity.ROUGH
    is_calibrated = False  # not measured on sites of very unequal sizes

    def __init__(self, root_set: "RootSet | Callable[[], RootSet]") -> None:
        self._source = root_set

    @cached_property
    def flf_root_set(self) -> "RootSet":
        return self._source() if callable(self._source) else self._source

    @classmethod
    def on(cls, network: "nn.Module", inputs: "ArrayLike", labels: "ArrayLike") -> "ProbeDetector":
        """For a classifier, and a few hundred samples whose labels are known to be right."""
        from flforensics_flower.training.root_set import RootSet

        return cls(RootSet(network, inputs, labels))

    @classmethod
    def of_plan(cls, plan: Plan, root_set: RootSource) -> "ProbeDetector":
        if plan.detector != NAME:
            raise NoReplayerError(f"{plan.detector} is not a known one")
        try:
            from flforensics_flower.training.root_set import retained_root_set
        except ImportError as error:
            raise lacks_package("it", error) from error
        return cls(retained_root_set(plan, root_set))

    @staticmethod
    def explain(scores: Sequence[float]) -> str | None:
        return strongest(scores[1:], REASONS)

    def _signals(self, base: Model, updates: Sequence[Update]) -> list[list[float]]:
        from flforensics_flower.probe.signals import signals

        models = [{name: update.model[name] for name in base} for update in updates]
        return signals(self.flf_root_set, base, models)

    def assess(
        self, parameters: Model, updates: Sequence[Update], streaks: Streaks
    ) -> list[Assessment]:
        return _assessments(updates, self._signals(parameters, updates), streaks, 0)

    def bounds(
        self, parameters: Model, updates: Sequence[Update], least: Streaks, most: Streaks
    ) -> tuple[list[Assessment], list[Assessment]]:
        signals = self._signals(parameters, updates)
        against = _assessments(updates, signals, least, -TOLERANCE)
        return against, _assessments(updates, signals, most, TOLERANCE)
