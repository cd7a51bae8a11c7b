"""Steps 5 and 7: dispositions, summaries, the end record and the ledger that chains them."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, NamedTuple

from flforensics.records.base import MAX_CLIENTS, Party, Reason, Role, Round, RoundRecord
from flforensics.records.registry import Charter
from flforensics.records.rounds import Admission, Manifest, Opened, Receipt, Witnessed
from flforensics.wire import cbor
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import labelled, sha256
from flforensics.wire.schema import Digest, Limit, Struct, Text, Uint


class Status(StrEnum):
    USED = "used"
    EXCLUDED = "excluded"
    REJECTED = "rejected"
    NOT_RECEIVED = "not_received"


# The committed bytes show whether one of these is true.
CHECKABLE_REJECTIONS = frozenset(
    {
        Reason.BAD_SAMPLE_COUNT,
        Reason.WRONG_NAMES,
        Reason.WRONG_SHAPE,
        Reason.WRONG_DTYPE,
        Reason.NON_FINITE,
        Reason.UNUSABLE,
    }
)
# These say that something other than the committed update arrived: one word against another.
CONTESTED_REJECTIONS = frozenset(
    {
        Reason.MALFORMED,
        Reason.EMPTY_REPLY,
        Reason.EXTRA_RECORDS,
        Reason.MISSING_METRIC,
        Reason.DIGEST_MISMATCH,
        Reason.METADATA_MISMATCH,
    }
)
REASONS: dict[Status, frozenset[Reason | None]] = {
    Status.USED: frozenset({None}),
    Status.EXCLUDED: frozenset({Reason.SCREENED, Reason.NOT_AGGREGATED, Reason.ROUND_ABORTED}),
    Status.REJECTED: CHECKABLE_REJECTIONS | CONTESTED_REJECTIONS,
    Status.NOT_RECEIVED: frozenset({None}),
}


class Disposition(Struct):
    receipt: Digest
    client: Party
    samples: Digest
    status: Status
    reason: Reason | None = None
    flagged: bool = False
    scores: Digest | None = None


class Summary(RoundRecord, author=Role.SERVER):
    """Carries the witness's records that it relies on, so that it can be judged alone."""

    max_bytes = cbor.MAX_BYTES

    admission: Signed[Admission]
    manifest: Signed[Manifest]
    dispositions: Annotated[tuple[Disposition, ...], Limit(0, 2 * MAX_CLIENTS)]
    unlisted: Annotated[tuple[Signed[Receipt], ...], Limit(0, MAX_CLIENTS)]
    order: Annotated[tuple[Uint, ...], Limit(0, MAX_CLIENTS)]
    refused: Uint
    strategy: Text
    override: bool
    aborted: bool
    model: Digest
    registry_length: Uint
    ledger_length: Uint
    ledger_tip: Digest
    time_us: Uint


class End(RoundRecord, author=Role.SERVER):
    aborted: bool
    cause: Digest | None
    model: Digest
    ledger_length: Uint
    ledger_tip: Digest
    time_us: Uint


class Disposed(Struct):
    witnessed: Witnessed
    disposition: Disposition


class Refused(Struct):
    """A reply that came with no good receipt."""

    client: Party | None
    reason: Reason
    detail: Digest | None


class ScreeningOverride(Struct):
    pass


class Sealed(Struct):
    seal: Signed[Summary | End]


Event = Opened | Refused | Disposed | ScreeningOverride | Sealed


class LedgerEntry(Struct):
    position: Uint
    previous: Digest
    round: Round
    event: Event


class LedgerRow(Struct):
    """An entry as it is stored."""

    entry: bytes
    hash: Digest


class Tip(NamedTuple):
    length: int
    hash: bytes

    @classmethod
    def genesis(cls, experiment: bytes) -> "Tip":
        return cls(0, labelled("ledger", experiment))

    @classmethod
    def after(cls, seal: Signed[Summary | End]) -> "Tip":
        """Where the ledger stands once this record has been entered."""
        before = cls(seal.record.ledger_length, seal.record.ledger_tip)
        return before.extend(seal.record.round, Sealed(seal))[1]

    def extend(self, round_: int, event: Event) -> tuple[LedgerRow, "Tip"]:
        entry = LedgerEntry(self.length, self.hash, round_, event).encode()
        row = LedgerRow(entry, sha256(entry))
        return row, Tip(self.length + 1, row.hash)


def needs_override(charter: Charter, flags: Sequence[bool]) -> bool:
    """Whether screening the flagged valid updates would leave too few (SRV-7)."""
    survivors = flags.count(False)
    return charter.plan.screening and any(flags) and survivors < charter.terms.fewest_survivors
