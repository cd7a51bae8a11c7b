"""What an audit returns."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from flforensics.audit.findings import Finding, Verdict, verdict_of

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_TIME_US = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // timedelta(microseconds=1)


def format_time(time_us: int) -> str:
    """Return `time_us` in RFC 3339 form, rounded down to a second and clamped to the year 9999."""
    time = _EPOCH + timedelta(microseconds=min(time_us, _MAX_TIME_US))
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


@dataclass
class Ratio:
    good: int = 0
    total: int = 0

    def add(self, good: int, total: int = 1) -> None:
        self.good += good
        self.total += total

    @property
    def value(self) -> float | None:
        return self.good / self.total if self.total else None


@dataclass
class Metrics:
    """Equations 15, 16 and 19. No denominator but the local one comes from the server."""

    lcr: Ratio = field(default_factory=Ratio)
    hcir_local: Ratio = field(default_factory=Ratio)
    hcir_external: Ratio = field(default_factory=Ratio)
    bcs: Ratio = field(default_factory=Ratio)
    eas: Ratio = field(default_factory=Ratio)

    def values(self) -> dict[str, float | None]:
        return {name: ratio.value for name, ratio in vars(self).items()}


@dataclass
class Coverage:
    """What was examined, what was not, and what is recorded without being a finding."""

    experiment: str | None = None
    strategy: str | None = None
    files: list[dict[str, str]] = field(default_factory=list)
    absent_validators: list[str] = field(default_factory=list)
    rounds_planned: int | None = None
    rounds: int = 0  # that were opened
    completed_rounds: int = 0  # that have a summary which is not aborted
    aborted_round: int | None = None
    unfinished_rounds: list[int] = field(default_factory=list)  # opened and not completed
    end_round: int | None = None  # the `round` of the end record, which is no training round
    smallest_round: dict[str, int] | None = None  # of those that used an update: `round`, `used`
    status: str = "unsealed"
    final_model: str | None = None  # the end record's model, unless it is the initial model
    receipts: int = 0
    dispositions: Counter[str] = field(default_factory=Counter)
    set_aside: list[dict[str, Any]] = field(default_factory=list)
    accused: list[dict[str, Any]] = field(default_factory=list)
    # Entries as in `accused`, for a detector that is not calibrated.
    uncalibrated_flags: list[dict[str, Any]] = field(default_factory=list)
    overrides: list[int] = field(default_factory=list)
    invited_and_absent: dict[str, list[int]] = field(default_factory=dict)
    never_invited: list[str] = field(default_factory=list)
    replayed: list[int] = field(default_factory=list)
    # Of the replayed models that are not identical: `round`, `tensor`, `deviation` and `bound`.
    largest_deviation: dict[str, Any] | None = None
    erased: list[dict[str, Any]] = field(default_factory=list)
    access: list[dict[str, Any]] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    other_runs: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


@dataclass
class Audit:
    scope: str = "records"
    findings: list[Finding] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    metrics: Metrics = field(default_factory=Metrics)
    as_of_us: int | None = None  # the oldest export time among the files

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "scope": self.scope,
            "as_of": None if self.as_of_us is None else format_time(self.as_of_us),
            "findings": [vars(finding) for finding in self.findings],
            "coverage": vars(self.coverage),
            "metrics": self.metrics.values(),
        }
