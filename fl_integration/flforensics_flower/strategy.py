"""The server's half for the Message API: a wrapper around any strategy that aggregates tensors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flforensics.aggregation.detector import Detector
from flforensics.errors import InputError
from flforensics_flower import secagg
from flforensics_flower.exclusions import IncompatibleRepliesError
from flforensics_flower.hooks import Hooks
from flforensics_flower.locate import Folder
from flforensics_flower.recorder import DEFAULT_DETECTOR, Recorder, hooked
from flforensics_flower.rounds import Rounds
from flforensics_flower.start_arguments import parse_start_arguments
from flforensics_flower.wrapped import Wrapped


class ForensicStrategy(Recorder, Strategy):
    """Goes outermost, around any DP wrapper.

    `federation` is the folder, or the `Context` whose run config names it. The `detector`'s flags
    are recorded; with `screening`, flagged updates are also left out. `loss_key` names the
    training loss among a reply's metrics, if it is not `train_loss`, `train-loss` or `loss`.
    With `replayable=False`, the strategy's settings may change during a run, and no audit
    recomputes the model. `allow_incompatible_replies` suppresses `IncompatibleRepliesError`.
    """

    def __init__(
        self,
        strategy: Strategy,
        federation: Folder | Context | None = None,
        *,
        screening: bool = False,
        detector: Detector | None = DEFAULT_DETECTOR,
        loss_key: str | None = None,
        replayable: bool = True,
        allow_incompatible_replies: bool = False,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(_WRONG_API)
        super().__init__(federation, screening, detector, replayable, allow_incompatible_replies)
        Wrapped(strategy, loss_key)  # raises for an unsupported strategy
        self._loss_key, self.strategy = loss_key, strategy

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Call the strategy's own `start` with these arguments, and record the run.

        Raises:
            IncompatibleRepliesError: The run completed without a reply that bare Flower would use.
            InputError: The run cannot be recorded.
        """
        result = None
        try:
            with self.recording(*parse_start_arguments(self.strategy.start, args, kwargs)):
                result = self.strategy.start(*args, **kwargs)
        except IncompatibleRepliesError as error:
            error.result = result
            raise
        return result

    @contextmanager
    def recording(
        self,
        grid: Grid,
        arrays: ArrayRecord,
        count: int,
        timeout: float | None,
        nonce: bytes | None = None,
    ) -> Iterator[Rounds]:
        """While this is open, the inner strategy's own methods leave evidence.

        With the `nonce` of a run that was killed, the caller must restore the strategy's state.
        """
        wrapped = Wrapped(self.strategy, self._loss_key)
        with self._recording(wrapped, grid, arrays, count, timeout, nonce) as rounds:
            hooks = Hooks(self.strategy, wrapped, rounds)
            with hooked(self.strategy, hooks.create_attributes()):
                yield rounds

    def __getattr__(self, name: str) -> Any:
        """An app goes on calling its strategy's own methods, such as `privacy_spent`."""
        if name == "strategy":  # not set yet, while we are being copied
            raise AttributeError(name)
        return getattr(self.strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """`wrapper.eta = 0.1` must reach the strategy, as it does without the wrapper.

        Raises:
            InputError: `name` is a method that `start` calls on the strategy, not on the wrapper.
        """
        if name in Strategy.__abstractmethods__:
            raise InputError(f"replace {name} on the strategy, not on its ForensicStrategy")
        inner = vars(self).get("strategy")
        if inner is None or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(inner, name, value)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        raise InputError(_ONLY_START)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        raise InputError(_ONLY_START)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()


_ONLY_START = "ForensicStrategy must be the outermost strategy, and be run through its start()"
_WRONG_API = (
    "ForensicStrategy wraps a strategy from flwr.serverapp.strategy; for one from "
    f"flwr.server.strategy, use ForensicServer. Neither runs in a workflow: {secagg.WHY}"
)
