"""What the server and the escrow share: they store data that a tombstone can cover (FILE-8)."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from flforensics.records.erasure import create_statement, list_tombstones
from flforensics.records.evidence import Item
from flforensics.roles.party import Party


class DataCustodian(Party, ABC):
    """A party that carries out tombstones, and states in its private file whether it has."""

    # Set by the storage layer while deleted rows can still be read from the store's files.
    is_purge_pending = False

    @abstractmethod
    def list_pending_tombstones(self, experiment: bytes) -> set[int]:
        """Return the log positions of the tombstones that cover stored data of the run."""

    @abstractmethod
    def obey_tombstones(self) -> int:
        """Delete what tombstones cover, except in held runs. Return the number of models."""

    def iter_erasure_statements(self, experiment: bytes) -> Iterator[bytes]:
        """Yield one encoded item for each tombstone that applies to the run."""
        positions = list_tombstones(self.directory, experiment)
        pending = self.list_pending_tombstones(experiment) if positions else set()
        for position in positions:
            is_carried_out = position not in pending and not self.is_purge_pending
            yield Item(1, create_statement(position, is_carried_out)).encode()
