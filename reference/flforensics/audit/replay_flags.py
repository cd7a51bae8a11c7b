"""Recomputing the detector's flags and scores (AUD-38)."""

from collections.abc import Sequence

from flforensics.aggregation.detector import Assessment, AuditedDetector, Streaks, detector_class
from flforensics.aggregation.replayer import Fidelity, NoReplayerError, RootSource
from flforensics.aggregation.updates import parameters
from flforensics.audit.exhibits import RetainedRound
from flforensics.audit.findings import Rule, Strength
from flforensics.records.ledger import Disposition, Status
from flforensics.records.private import fixed_point
from flforensics.records.registry import Plan

_MAX_STREAK = 1 << 32


class FlagChecker:
    """A flag is false only if it is so with every signal moved by rounding in its favour."""

    def __init__(self, plan: Plan, root_set: RootSource) -> None:
        self._detector: AuditedDetector | None = None
        self._failure: str | None = None
        # The lower and upper bounds of each client's streak after `_last_round`.
        self._streak_bounds: tuple[Streaks, Streaks] = ({}, {})
        self._last_round = 0
        if plan.detector is None:
            return
        try:
            if (cls := detector_class(plan.detector)) is None:
                raise NoReplayerError(f"{plan.detector} is not a known one")
            self._detector = cls.of_plan(plan, root_set)
        except NoReplayerError as error:
            self._failure = f"the detector cannot be run: {error}"

    def check_round(self, retained: RetainedRound) -> str | None:
        """Report each false flag or score. Return the cause if the detector cannot be run.

        A round in which a valid update is unavailable is skipped: `update_gaps` has that cause.
        """
        if self._detector is None:
            return self._failure
        valid = [pair for pair in retained.updates if pair[0].status is not Status.REJECTED]
        updates = [update for _, update in valid if update is not None]
        if len(updates) < len(valid):
            return None
        clients, number = [update.client for update in updates], retained.docket.number
        if number != self._last_round + 1:
            self._streak_bounds = ({}, dict.fromkeys(clients, _MAX_STREAK))
        trained = parameters(retained.base, retained.initial_dtypes)
        try:
            lows, highs = self._detector.bounds(trained, updates, *self._streak_bounds)
        except Exception as error:  # a plug-in can raise anything on a dishonest server's input
            self._detector = None
            self._failure = f"the detector raised {type(error).__name__}: {error}"
            return self._failure
        self._last_round = number
        self._streak_bounds = (
            {client: low.streak for client, low in zip(clients, lows, strict=True)},
            {client: high.streak for client, high in zip(clients, highs, strict=True)},
        )
        strength = Strength.DISPUTED if self._detector.fidelity is Fidelity.ROUGH else None
        server = retained.docket.terms.server
        for (disposition, _), low, high in zip(valid, lows, highs, strict=True):
            if action := _describe_mismatch(retained, disposition, low, high):
                message = f"{server} {action}, and the charter's detector says otherwise"
                retained.report(Rule.FLAG_FALSE, message, disposition.client, strength)
        return None


def _describe_mismatch(
    retained: RetainedRound, disposition: Disposition, low: Assessment, high: Assessment
) -> str | None:
    client = disposition.client
    if low.flagged == high.flagged != disposition.flagged:
        return f"flagged {client}" if disposition.flagged else f"did not flag {client}"
    scores = retained.docket.disclosures.get(disposition.scores or b"")
    if scores is not None and not are_scores_within(scores.numbers, low.scores, high.scores):
        return f"signed scores for {client}"
    return None


def are_scores_within(
    numbers: Sequence[int], lows: Sequence[float], highs: Sequence[float]
) -> bool:
    """Return whether each fixed-point score in `numbers` is between its two bounds.

    The slack leaves the loss's z exact, so this also allows for its last bits.
    """
    return len(numbers) == len(lows) and all(
        fixed_point(low * (1 - 1e-9)) - 1 <= number <= fixed_point(high * (1 + 1e-9)) + 1
        for number, low, high in zip(numbers, lows, highs, strict=True)
    )
