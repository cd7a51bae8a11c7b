"""Bounds on the work that hostile files can cause an audit (OUT-5)."""

from flforensics.errors import InputError, LimitError
from flforensics.records.base import MAX_CLIENTS
from flforensics.records.evidence import Body, EvidenceFile, UndecodableCounter
from flforensics.records.ledger import LedgerRow
from flforensics.records.private import Disclosure

MAX_INVALID_ITEMS = 1024
MAX_UNAUTHENTICATED_ROUNDS = 256
FREE_ROUND_ITEMS, ROUND_ITEMS_PER_KEY = 4096, 32
_STALE_REGISTRY_HINT = "if the registry's file is old, export it again"


class AuditLimitError(InputError):
    """The audit cannot continue within its limits."""


class AuditLimits:
    """Counts what an honest set of files has little of. Each method raises `AuditLimitError`."""

    def __init__(self) -> None:
        self._invalid_count = self._unauthenticated_count = 0
        self._undecodable_entries = UndecodableCounter()

    def count_invalid_item(self, message: str) -> None:
        """Count one AUD-5 finding, whether or not it repeats an earlier one."""
        self._invalid_count += 1
        if self._invalid_count > MAX_INVALID_ITEMS:
            raise AuditLimitError(
                f"more than {MAX_INVALID_ITEMS} items are invalid; the last one: {message}"
            )

    def count_undecodable_entry(self, file: EvidenceFile, size_bytes: int) -> None:
        """Count one ledger entry of `size_bytes` that does not decode."""
        try:
            self._undecodable_entries.add(size_bytes)
        except LimitError as error:
            raise AuditLimitError(f"in the ledger of {file.name}, {error}") from None

    def count_unauthenticated_round(self, round_number: int) -> None:
        """Count one round that has items, none of which is an authentic record."""
        self._unauthenticated_count += 1
        if self._unauthenticated_count > MAX_UNAUTHENTICATED_ROUNDS:
            raise AuditLimitError(
                f"more than {MAX_UNAUTHENTICATED_ROUNDS} rounds have no authentic record, the last "
                f"being round {round_number}; {_STALE_REGISTRY_HINT}"
            )


class RoundItemCounter:
    """Counts one file's items in one round, which the audit holds in memory together."""

    def __init__(self, file: EvidenceFile, round_number: int, key_count: int) -> None:
        self._file, self._round_number = file, round_number
        self._limit = FREE_ROUND_ITEMS + ROUND_ITEMS_PER_KEY * key_count
        self._count = 0
        # A sender that was never enrolled has a ledger row, and a disclosure that gives the cause.
        self._free_counts: dict[type, int] = {LedgerRow: MAX_CLIENTS, Disclosure: MAX_CLIENTS}

    def add(self, body: Body) -> None:
        """Count `body`. Raises `AuditLimitError` if it exceeds the limit."""
        if self._free_counts.get(type(body)):
            self._free_counts[type(body)] -= 1
            return
        self._count += 1
        if self._count > self._limit:
            raise AuditLimitError(
                f"{self._file.name} has more items in round {self._round_number} than the enrolled "
                f"keys account for (limit {self._limit}); {_STALE_REGISTRY_HINT}"
            )
