"""Replies that bare Flower would deliver to the strategy, and that a recorded run excludes.

The server cannot tell an honest client's incompatible reply from an attacker's. Raising at once
would let one client stop the training, and not raising would return another result than bare
Flower's. So the run completes, and the wrapper raises afterwards.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flforensics.aggregation.updates import is_finite
from flforensics.errors import ForensicsError, InputError
from flforensics.records.base import Reason, RefusedError
from flforensics.report.text import printable
from flforensics.roles.intake import Reply
from flforensics.wire.model import Model

log = logging.getLogger("flwr")
# The start of the reason in an error reply that FL-Forensics made.
ERROR_PREFIX = "FL-Forensics:"
MAX_LISTED_CAUSES = 5
_INCOMPATIBLE_REASONS = (
    Reason.WRONG_NAMES,
    Reason.WRONG_SHAPE,
    Reason.WRONG_DTYPE,
    Reason.UNUSABLE,
)


class IncompatibleRepliesError(InputError):
    """The run has ended and is sealed, but its result may differ from bare Flower's.

    `result` is what `ForensicStrategy.start` or `ForensicServer.fit` would have returned. If the
    app's own exception ended the run, `result` is `None` and `__cause__` is that exception.
    """

    result: Any = None


def is_key_refusal(refusal: RefusedError) -> bool:
    """Return whether the server or the mod refused a client because its key is not valid."""
    suffix = f"({Reason.KEY_NOT_VALID})"
    return refusal.reason is Reason.KEY_NOT_VALID or refusal.message.endswith(suffix)


def is_incompatible(reply: Reply, refusal: RefusedError, base: Model, is_built_in: bool) -> bool:
    """Return whether `refusal` can hit an honest client, and not only a corrupt or forged `reply`.

    `is_built_in` says that the strategy is one of Flower's, which gives no meaning to a tensor
    without elements. A custom strategy may use one as a placeholder.
    """
    if reply.update is None:
        return refusal.message.startswith(ERROR_PREFIX) and not is_key_refusal(refusal)
    if refusal.reason is Reason.BAD_SAMPLE_COUNT:
        return 0 <= reply.update.samples < 1
    if refusal.reason is Reason.NON_FINITE:
        return not is_finite(base)
    if refusal.reason is Reason.WRONG_SHAPE and is_built_in:
        return all(reply.update.model[name].size for name in base if base[name].size)
    return refusal.reason in _INCOMPATIBLE_REASONS


def format_causes(causes: list[str]) -> str:
    """Join the first `MAX_LISTED_CAUSES` of `causes`, with control characters escaped."""
    text = "; ".join(printable(cause[:600]) for cause in causes[:MAX_LISTED_CAUSES])
    omitted_count = len(causes) - MAX_LISTED_CAUSES
    return f"{text}; and {omitted_count} more" if omitted_count > 0 else text


class Differences:
    """Collects the causes for which a run's result may differ from bare Flower's."""

    def __init__(self) -> None:
        self.causes: list[str] = []
        self._raised_errors: list[str] = []

    def add_cause(self, cause: str) -> None:
        """Log `cause`, and keep it for `create_error`."""
        log.warning("FL-Forensics: unlike bare Flower: %s", format_causes([cause]))
        self.causes.append(cause)

    @contextmanager
    def track_errors(self) -> Iterator[None]:
        """Remember each `ForensicsError` that this block raises, since the app may catch it."""
        try:
            yield
        except ForensicsError as error:
            self._raised_errors.append(str(error))
            raise

    def add_caught_errors(self) -> None:
        """Add the tracked errors as causes. Call it if none of them ended the run."""
        for message in self._raised_errors:
            self.add_cause(f"the app caught this error: {message}")

    def create_error(self) -> IncompatibleRepliesError:
        """Return the exception that reports all causes."""
        return IncompatibleRepliesError(
            f"the run has ended, but its result may differ from bare Flower's: "
            f"{format_causes(self.causes)}. Correct the cause, or pass "
            "allow_incompatible_replies=True to accept such a result"
        )
