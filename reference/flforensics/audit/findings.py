"""The auditor's rules, with their ids in `spec/audit.md`."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, StrEnum


class Strength(StrEnum):
    PROVEN = "proven"
    ALTERED = "altered"
    DISPUTED = "disputed"
    MISSING = "missing"
    STATISTICAL = "statistical"


class Verdict(StrEnum):
    VERIFIED = "verified"
    UNRESOLVED = "unresolved"
    VIOLATED = "violated"


class Rule(Enum):
    FILE_MISSING = 1, Strength.MISSING
    FILE_DAMAGED = 2, Strength.ALTERED
    REGISTRY_BROKEN = 3, Strength.ALTERED
    REGISTRY_SHORT = 4, Strength.MISSING
    RECORD_INVALID = 5, Strength.ALTERED
    EQUIVOCATION = 6, Strength.PROVEN
    KEY_COMPROMISED = 7, Strength.DISPUTED
    ADMISSION_IMPROPER = 8, Strength.PROVEN
    RECEIPT_IMPROPER = 9, Strength.PROVEN
    MANIFEST_IMPROPER = 10, Strength.PROVEN
    RECEIPT_UNLISTED = 11, Strength.PROVEN
    RECEIPTS_ALTERED = 12, Strength.ALTERED
    RECORD_DELETED = 13, Strength.ALTERED
    RECORD_MISSING = 14, Strength.MISSING
    LINEAGE_BROKEN = 15, Strength.PROVEN
    RECEIPT_OMITTED = 16, Strength.PROVEN
    RECEIPT_INVENTED = 17, Strength.PROVEN
    UPDATE_REWEIGHTED = 18, Strength.PROVEN
    SCREENING_ABUSED = 19, Strength.PROVEN
    SUMMARY_INVALID = 20, Strength.PROVEN
    LEDGER_CONTRADICTS = 21, Strength.PROVEN
    LEDGER_ALTERED = 22, Strength.ALTERED
    ANCHOR_CONTRADICTS = 23, Strength.PROVEN
    END_CONTRADICTS = 24, Strength.PROVEN
    CERTIFICATE_INVALID = 25, Strength.ALTERED
    ANCHOR_MISSING = 26, Strength.MISSING
    END_MISSING = 27, Strength.MISSING
    ANCHOR_LATE = 28, Strength.DISPUTED
    VOTE_STRAY = 29, Strength.DISPUTED
    UPDATE_DISPUTED = 30, Strength.DISPUTED
    CLOCK_DISPUTED = 31, Strength.DISPUTED
    COMPLAINT = 32, Strength.DISPUTED
    CLIENT_FLAGGED = 33, Strength.STATISTICAL
    RETENTION_GAP = 34, Strength.MISSING
    RETAINED_ALTERED = 35, Strength.ALTERED
    REPLAY_UNAVAILABLE = 36, Strength.MISSING
    REJECTION_FALSE = 37, Strength.PROVEN
    FLAG_FALSE = 38, Strength.PROVEN
    AGGREGATION_FALSE = 39, Strength.PROVEN
    PLAN_BROKEN = 40, Strength.PROVEN
    ERASURE_PENDING = 41, Strength.DISPUTED

    def __init__(self, number: int, strength: Strength) -> None:
        self.id = f"AUD-{number}"
        self.strength = strength

    @property
    def code(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Finding:
    """`party` is the culprit only if `proven`. `client` is whose update is concerned."""

    rule: str
    code: str
    strength: Strength
    party: str | None
    round: int | None
    client: str | None
    evidence: tuple[str, ...]
    message: str


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    strengths = {finding.strength for finding in findings}
    if strengths & {Strength.PROVEN, Strength.ALTERED}:
        return Verdict.VIOLATED
    if strengths & {Strength.DISPUTED, Strength.MISSING}:
        return Verdict.UNRESOLVED
    return Verdict.VERIFIED
