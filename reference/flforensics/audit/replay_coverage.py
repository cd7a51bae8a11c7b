"""Which rounds a requested replay left out, and why (AUD-36)."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from flforensics.audit.case import Case
from flforensics.audit.findings import Rule


class ReplayCoverage:
    """Call `record_round` for each round that has a summary, then `finish`."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._recorded_rounds: set[int] = set()
        self._rounds_by_cause = defaultdict[str, set[int]](set)

    def record_round(self, number: int, causes: Iterable[str]) -> None:
        """Count round `number` as recomputed if `causes` is empty, and otherwise as left out."""
        self._recorded_rounds.add(number)
        causes = list(causes)
        for cause in causes:
            self._rounds_by_cause[cause].add(number)
        if not causes:
            self._case.result.coverage.replayed.append(number)

    def finish(self) -> None:
        """Report AUD-36 for each cause. If there is none, set the scope to `computation`."""
        case, coverage = self._case, self._case.result.coverage
        for number in set(coverage.unfinished_rounds) - self._recorded_rounds:
            self._rounds_by_cause["there is no authentic summary"].add(number)
        for cause, numbers in self._rounds_by_cause.items():
            rounds = _format_rounds(numbers)
            case.report(Rule.REPLAY_UNAVAILABLE, None, f"{rounds} cannot be replayed: {cause}")
            case.skip(f"the arithmetic of {rounds}: {cause}")
        known_count = len(self._recorded_rounds | set(coverage.unfinished_rounds))
        if known_count < coverage.rounds:
            cause = "the ledger seals them with an end record in place of their summary"
            message = f"{coverage.rounds - known_count} of the rounds cannot be replayed: {cause}"
            case.report(Rule.REPLAY_UNAVAILABLE, None, message)
        elif not coverage.completed_rounds:
            case.skip("the arithmetic: the run completed no round, so there is none to replay")
        elif not self._rounds_by_cause:
            case.result.scope = "computation"


def _format_rounds(numbers: set[int]) -> str:
    """Return text such as `round 2` or `rounds 1-3, 7`."""
    ranges = []
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'rounds' if len(numbers) > 1 else 'round'} {', '.join(ranges)}"
