"""Makes the mod's refusals of messages outside a training round visible on the server."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from flwr.app import Message, MessageType, Metadata
from flwr.serverapp import Grid

from flforensics.errors import InputError
from flforensics_flower import envelope
from flforensics_flower.exclusions import ERROR_PREFIX, Differences, format_causes

_ATTRIBUTE = "_flf_guard"


class GridGuard:
    """Replaces two methods of one grid object, which stays usable wherever the app holds it."""

    def __init__(self, grid: Grid) -> None:
        self._send_and_receive = grid.send_and_receive
        self._differences: Differences | None = None
        self._window_s = 0.0
        self._is_sending = False
        self._requests: list[Metadata] = []
        # The `timeout` that the app gave `send_and_receive` for the current requests, if called.
        self.requested_timeout_s: float | None = None
        vars(grid)["send_and_receive"] = self.send_and_receive
        if isinstance(grid, Grid):  # an app's stand-in for a grid may lack this method
            self._pull_messages = grid.pull_messages
            vars(grid)["pull_messages"] = self.pull_messages

    @contextmanager
    def track_run(self, differences: Differences, window_s: float) -> Iterator[None]:
        """Report refusals to `differences`, and wait at most `window_s` for training replies."""
        self._differences, self._window_s = differences, window_s
        try:
            yield
        finally:
            self._differences, self._requests = None, []

    def set_requests(self, messages: Iterable[Message]) -> None:
        """Declare the handshake or training `messages` whose replies the caller will judge."""
        self._requests = [message.metadata for message in messages]
        self.requested_timeout_s = None

    def pair_with_nodes(self, replies: Iterable[Message]) -> list[tuple[int, Message]]:
        """Return each reply to the current requests with the id of the addressed node.

        An error reply that the SuperLink generates has the SuperLink as its source.
        """
        # The grid sets `message_id` in place when it sends a message.
        nodes = {r.message_id: r.dst_node_id for r in self._requests if r.message_id}
        pairs = []
        for reply in replies:
            node = reply.metadata.src_node_id
            if reply.has_error():
                node = nodes.get(reply.metadata.reply_to_message_id, node)
            pairs.append((node, reply))
        return pairs

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Call the grid's own method.

        Raises:
            InputError: A `train` message bypasses the strategy during a run, or the mod refused
                every one of several messages, or any message outside a run.
        """
        messages = list(messages)
        is_recorded = [m.has_content() and envelope.RECORD in m.content for m in messages]
        if self._differences is not None:
            for message, has_envelope in zip(messages, is_recorded, strict=True):
                if message.metadata.message_type == MessageType.TRAIN and not has_envelope:
                    with self._differences.track_errors():
                        raise InputError(
                            f"a 'train' message to node {message.metadata.dst_node_id} does not "
                            "come from the strategy's configure_train, so it cannot be recorded"
                        )
            if any(is_recorded):
                self.requested_timeout_s = math.inf if timeout is None else timeout
                timeout = self._window_s if timeout is None else min(timeout, self._window_s)
        self._is_sending = True
        try:
            replies = list(self._send_and_receive(messages, timeout=timeout))
        finally:
            self._is_sending = False
        if not all(is_recorded):
            self._check_replies(replies, len(messages))
        return replies

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Call the grid's own method. Raises `InputError` on a refusal outside a run."""
        replies = list(self._pull_messages(message_ids))
        if not self._is_sending:  # Flower's `send_and_receive` calls this method
            request_ids = {request.message_id for request in self._requests}
            others = [r for r in replies if r.metadata.reply_to_message_id not in request_ids]
            self._check_replies(others, None)
        return replies

    def _check_replies(self, replies: list[Message], message_count: int | None) -> None:
        causes = [
            f"node {reply.metadata.src_node_id} refused a {reply.metadata.message_type!r} "
            f"message: {reply.error.reason}"
            for reply in replies
            if reply.has_error() and str(reply.error.reason).startswith(ERROR_PREFIX)
        ]
        if self._differences is not None:
            for cause in causes:
                self._differences.add_cause(cause)
        if causes and (self._differences is None or 1 < len(causes) == message_count):
            raise InputError(format_causes(causes))


def guard_grid(grid: Grid) -> GridGuard:
    """Make `grid` raise `InputError` when `forensic_mod` refuses a message outside a run.

    The wrappers call this when a run starts. Calling it again has no further effect.
    """
    if _ATTRIBUTE not in vars(grid):
        vars(grid)[_ATTRIBUTE] = GridGuard(grid)
    guard: GridGuard = vars(grid)[_ATTRIBUTE]
    return guard
