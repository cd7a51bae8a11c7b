"""The interface through which detectors plug in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Protocol, Self

from flforensics.aggregation.replayer import Fidelity, RootSource
from flforensics.aggregation.updates import Update
from flforensics.records.registry import Plan
from flforensics.wire.model import Model

ENTRY_POINTS = "flforensics.detectors"
Streaks = Mapping[str, int]


@dataclass(frozen=True)
class Assessment:
    flagged: bool
    scores: tuple[float, ...]
    streak: int  # counts suspect rounds, in the detector's own way; lost if the client misses one


class Detector(Protocol):
    """All that a server needs."""

    @property
    def name(self) -> str: ...

    def assess(
        self, parameters: Model, updates: Sequence[Update], streaks: Streaks
    ) -> list[Assessment]:
        """Judge one round's valid updates against the base model's `parameters`.

        `streaks` is from the round before. The server stores it, so a restart changes nothing.
        """
        ...


class AuditedDetector(Detector, Protocol):
    """What an auditor needs too. An entry point names the class, by the first word of `name`.

    The class sets `is_calibrated = True` if its false accusation rate on honest sites of unequal
    sizes and label distributions is measured. An audit accuses nobody for any other detector.
    """

    @classmethod
    def of_plan(cls, plan: Plan, root_set: RootSource) -> Self:
        """Raises `NoReplayerError` if this installation cannot run it."""
        ...

    @staticmethod
    def explain(scores: Sequence[float]) -> str | None:
        """Why an update with these scores is suspect, as a clause. They may be any numbers."""
        ...

    @property
    def fidelity(self) -> Fidelity:
        """`ROUGH` if an honest server's result can lie outside the bounds."""
        ...

    def bounds(
        self, parameters: Model, updates: Sequence[Update], least: Streaks, most: Streaks
    ) -> tuple[list[Assessment], list[Assessment]]:
        """The assessments with all rounding against a flag, and with all of it for one."""
        ...


def strongest(signals: Sequence[float], reasons: Sequence[str]) -> str | None:
    """The reason of the highest signal."""
    return reasons[signals.index(max(signals))] if len(signals) == len(reasons) else None


def detector_class(name: str) -> type[AuditedDetector] | None:
    from flforensics.aggregation import mad, peer

    if name == peer.NAME:
        return peer.PeerDetector
    kind = name.partition(" ")[0]
    if kind == mad.NAME:
        return mad.MadDetector
    return next((point.load() for point in entry_points(group=ENTRY_POINTS, name=kind)), None)


def is_detector_calibrated(name: str) -> bool:
    """Return whether the detector `name` is installed and declares that it is calibrated."""
    try:
        return getattr(detector_class(name), "is_calibrated", False) is True
    except ImportError:  # a plug-in whose dependencies the auditor lacks
        return False
