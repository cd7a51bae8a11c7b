"""From flags to accusations: one flag is noise, and a pattern over rounds is worth a look."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from flforensics.audit.docket import Docket
from flforensics.audit.result import Coverage
from flforensics.records.ledger import Status, Summary
from flforensics.records.private import MILLION

FEWEST_FLAGS, LEAST_SHARE = 3, 0.25


def stands_accused(flagged: int, assessed: int) -> bool:
    return flagged >= max(FEWEST_FLAGS, LEAST_SHARE * assessed)


class Accusations:
    def __init__(self, detector: str | None) -> None:
        self._detector = detector
        self._assessed: Counter[str] = Counter()
        self._flags: dict[str, dict[int, Sequence[int]]] = defaultdict(dict)

    def note(self, docket: Docket, summary: Summary) -> None:
        valid = (d for d in summary.dispositions if d.status in (Status.USED, Status.EXCLUDED))
        for told in valid if self._detector and not summary.aborted else ():
            self._assessed[told.client] += 1
            if told.flagged:
                scores = docket.disclosures.get(told.scores or b"")
                self._flags[told.client][docket.number] = scores.numbers if scores else ()

    def fill_coverage(self, coverage: Coverage) -> None:
        """List the repeatedly flagged clients: as accused only if the detector is calibrated."""
        if not (entries := self._list_repeatedly_flagged()):
            return
        from flforensics.aggregation.detector import is_detector_calibrated  # needs NumPy

        if is_detector_calibrated(self._detector or ""):
            coverage.accused = entries
        else:
            coverage.uncalibrated_flags = entries

    def _list_repeatedly_flagged(self) -> list[dict[str, Any]]:
        return [
            {
                "client": client,
                "rounds": list(flags),
                "assessed": self._assessed[client],
                "reasons": self._reasons([numbers for numbers in flags.values() if numbers]),
            }
            for client, flags in sorted(self._flags.items())
            if stands_accused(len(flags), self._assessed[client])
        ]

    def _reasons(self, disclosed: Sequence[Sequence[int]]) -> dict[str, int]:
        """Each with its count of rounds. Only a private export has the scores."""
        if not disclosed:
            return {}
        from flforensics.aggregation.detector import detector_class  # needs NumPy

        if (cls := detector_class(self._detector or "")) is None:
            return {}
        words = (cls.explain([n / MILLION for n in numbers]) for numbers in disclosed)
        return dict(Counter(filter(None, words)).most_common())
