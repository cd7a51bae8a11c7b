"""The paper's metrics that need ground truth (equations 14, 17, 18 and 20)."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from flforensics.audit.accusations import stands_accused
from flforensics.errors import InputError

TRUTH_FILE = "truth.json"
Truth = Mapping[str, Collection[int]]  # the rounds in which each attacker attacked
Observation = tuple[str, int, bool]  # a client, a round, and whether it was flagged then


def write_truth(folder: Path, truth: Truth) -> None:
    attackers = {client: sorted(rounds) for client, rounds in truth.items()}
    (folder / TRUTH_FILE).write_text(json.dumps({"format": 1, "attackers": attackers}))


def read_truth(folder: Path) -> Truth:
    path = folder / TRUTH_FILE
    try:
        match json.loads(path.read_bytes()):
            case {"format": 1, "attackers": dict(attackers)}:
                return {client: set(map(int, rounds)) for client, rounds in attackers.items()}
    except (FileNotFoundError, TypeError, ValueError):
        pass
    raise InputError(f'{path} must hold {{"format": 1, "attackers": {{"client-3": [1, 2]}}}}')


def _share(part: int, whole: int) -> float:
    """With nothing to find and nothing claimed, a detector has made no mistake."""
    return part / whole if whole else 1


@dataclass(frozen=True)
class Detection:
    tp: int
    fp: int
    fn: int
    tn: int
    aa: float
    far: float

    @property
    def f1(self) -> float:
        return _share(2 * self.tp, 2 * self.tp + self.fp + self.fn)

    def fqi(self, metrics: Mapping[str, float | None]) -> float:
        """A component that cannot be computed counts as 0."""
        evidence = sum(metrics[name] or 0 for name in ("eas", "hcir_external", "bcs")) / 3
        return 0.25 * evidence + 0.25 * (self.aa + 1 - self.far) / 2 + 0.5 * self.f1

    def to_json(self) -> dict[str, float]:
        return {
            "precision": self.tp / (self.tp + self.fp) if self.tp + self.fp else float(not self.fn),
            "recall": _share(self.tp, self.tp + self.fn),
            "f1": self.f1,
            "ems": self.aa * (1 - self.far),
            **vars(self),
        }


def score(
    observations: Collection[Observation], truth: Truth, attributable: bool = True
) -> Detection:
    """An attacker counts as attributed only if its updates are signed and witnessed."""
    outcomes = Counter((at in truth.get(client, ()), flag) for client, at, flag in observations)
    seen = Counter(client for client, _, _ in observations)
    flags = Counter(client for client, _, flagged in observations if flagged)
    accused = {client for client, count in flags.items() if stands_accused(count, seen[client])}
    benign = seen.keys() - truth.keys()
    return Detection(
        tp=outcomes[True, True],
        fp=outcomes[False, True],
        fn=outcomes[True, False],
        tn=outcomes[False, False],
        aa=_share(attributable * len(accused & truth.keys()), len(truth)),
        far=len(accused & benign) / len(benign) if benign else 0,
    )
