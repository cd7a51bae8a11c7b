"""What a Message API strategy's own `start` calls in place of two of its methods."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp.strategy import Strategy

from flforensics_flower.rounds import Rounds
from flforensics_flower.wrapped import Wrapped


@dataclass(frozen=True)
class _Hook:
    """Calls `replacement`. A copy or pickle of the strategy gets the `original` method instead."""

    replacement: Callable[..., Any]
    original: Callable[..., Any]
    flf_wraps_own_method = True  # `PlanSettings` does not count a hook as the app's patch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.replacement(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.original,)


class Hooks:
    """Each hook forwards any further arguments that a subclass has added to its method."""

    def __init__(self, strategy: Strategy, wrapped: Wrapped, rounds: Rounds) -> None:
        self._wrapped, self._rounds = wrapped, rounds
        self._configure: Callable[..., Any] = strategy.configure_train
        self._aggregate: Callable[..., Any] = strategy.aggregate_train

    def create_attributes(self) -> dict[str, object]:
        """Return the attributes to set on the strategy for the duration of a run."""
        return {
            "configure_train": _Hook(self._configure_train, self._configure),
            "aggregate_train": _Hook(self._aggregate_train, self._aggregate),
        }

    def _configure_train(
        self, server_round: int, arrays: ArrayRecord, *args: Any, **kwargs: Any
    ) -> list[Message]:
        with self._rounds.track_errors():
            with self._rounds.check_plan():
                messages = list(self._configure(server_round, arrays, *args, **kwargs))
            return self._rounds.open(server_round, arrays, messages)

    def _aggregate_train(
        self, server_round: int, replies: Iterable[Message], *args: Any, **kwargs: Any
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        with self._rounds.track_errors():
            selection = self._rounds.select(replies)
            replies = [reply for _, reply in selection.replies]
            with self._rounds.check_plan(), self._wrapped.noise_for_fewer(len(selection.screened)):
                arrays, metrics = self._aggregate(server_round, replies, *args, **kwargs)
            self._rounds.conclude(arrays)
        return arrays, metrics
