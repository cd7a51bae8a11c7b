"""The interface through which an auditor recomputes a charter's strategy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from importlib.metadata import entry_points
from typing import Protocol

import numpy as np

from flforensics.aggregation import fedavg
from flforensics.aggregation.updates import Update
from flforensics.errors import ForensicsError, install_line
from flforensics.records.registry import Plan
from flforensics.wire.model import Model, Tensor, numeric

ENTRY_POINTS = "flforensics.replayers"
# Settings in a plan: the entry point that replays it, and why nothing can, if it is random.
REPLAYER_SETTING, RANDOM_SETTING = "flf.replayer", "flf.random"
# A setting in a plan: why the strategy cannot be replayed, although it is not random.
NOT_REPLAYABLE_SETTING = "flf.not_replayable"
# Gives the plan's root set, once the first round is under way.
RootSource = Callable[[], Model]


class NoReplayerError(ForensicsError):
    """This installation cannot recompute the strategy, or the detector."""


class Fidelity(Enum):
    """How closely an honest server's result must match ours."""

    EXACT = auto()
    MARGIN = auto()  # to within the replayer's error bounds
    ROUGH = auto()  # usually to within those bounds, which are not guaranteed


@dataclass(frozen=True)
class ErrorEstimate:
    """How far an honest server's output can be from a replayer's last result."""

    bounds: Model  # of each element's absolute deviation; infinite where there is no bound
    # The result for the counts and losses that best explain the signed output, among those that
    # round to the committed ones. `None` if the committed values are the best.
    fitted: Model | None = None
    caveat: str | None = None  # why an honest server may exceed the bounds


def to_double(tensor: Tensor) -> Tensor:
    """Return the values of `tensor` as float64, or as complex128 if they are complex."""
    tensor = numeric(tensor)
    return np.asarray(tensor, np.complex128 if tensor.dtype.kind == "c" else np.float64)


class Replayer(Protocol):
    """Made by an entry point from the `Plan` and a `RootSource`, and shown the rounds in order."""

    @property
    def fidelity(self) -> Fidelity: ...

    @property
    def has_state(self) -> bool:
        """Whether a round's result depends on the rounds before it."""
        ...

    def aggregate(self, number: int, base: Model, updates: Sequence[Update]) -> Model | None:
        """The updates' tensors are read from disk on demand: use `wire.model.values`."""
        ...

    def estimate_error(self, output: Model, loss_step_ppm: int) -> ErrorEstimate:
        """Called after `aggregate` if the signed `output` differs in value and not in layout."""
        ...

    def is_unusable(
        self, update: Update, base: Model, initial_dtypes: Mapping[str, str]
    ) -> bool | None:
        """Whether the server had to reject this as `unusable`; `None` if that cannot be told."""
        ...


class _FedAvg:
    fidelity, has_state = Fidelity.EXACT, False

    def aggregate(self, number: int, base: Model, updates: Sequence[Update]) -> Model | None:
        return fedavg.fedavg(base, updates)

    def estimate_error(self, output: Model, loss_step_ppm: int) -> ErrorEstimate:
        return ErrorEstimate({name: np.zeros(tensor.shape) for name, tensor in output.items()})

    def is_unusable(
        self, update: Update, base: Model, initial_dtypes: Mapping[str, str]
    ) -> bool | None:
        return False


def lacks_package(what: str, error: ImportError) -> NoReplayerError:
    extra = {"flwr": "flower", "torch": "experiments"}.get((error.name or "").partition(".")[0])
    hint = f": {install_line(extra)}" if extra else ""
    return NoReplayerError(f"{what} needs {error.name}, which is not installed{hint}")


def load_replayer(plan: Plan, root_set: RootSource) -> Replayer:
    """Return a replayer for the strategy of `plan`.

    Raises:
        NoReplayerError: The plan rules out a replay, or this installation has no replayer for it.
    """
    if (reason := plan.setting(RANDOM_SETTING)) is not None:
        raise NoReplayerError(f"the plan declares that the aggregation is random ({reason})")
    if (reason := plan.setting(NOT_REPLAYABLE_SETTING)) is not None:
        raise NoReplayerError(f"the plan declares that {plan.strategy} is not replayable: {reason}")
    if plan.strategy == fedavg.NAME:
        return _FedAvg()
    if not (name := plan.setting(REPLAYER_SETTING)):
        raise NoReplayerError(
            f"the plan names no replayer for {plan.strategy}, as is the case for a custom strategy "
            "and for one that was modified or had state from an earlier run"
        )
    for entry_point in entry_points(group=ENTRY_POINTS, name=name):
        try:
            replayer: Replayer = entry_point.load()(plan, root_set)
        except ImportError as error:
            raise lacks_package("its replayer", error) from error
        return replayer
    raise NoReplayerError(f"the replayer {name!r} for {plan.strategy} is not installed")
