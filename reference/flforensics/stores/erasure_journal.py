"""The tombstones of a confirmed client erasure, stored until the registry's log has all of them.

The registry appends one tombstone at a time. Without this journal, an interrupted erasure would
look complete once the tombstones that did reach the log were carried out.
"""

from collections.abc import Sequence
from pathlib import Path

from flforensics.errors import DecodeError, StoreError
from flforensics.records.base import Role
from flforensics.records.directory import Directory
from flforensics.records.retention import Tombstone
from flforensics.stores.federation import Federation
from flforensics.stores.files import write_private_file
from flforensics.wire.hashing import sha256
from flforensics.wire.schema import Struct

_SUFFIX = ".erasure"


class ErasureJournal(Struct):
    round_tombstones: tuple[Tombstone, ...]
    client_tombstone: Tombstone  # submitted last


def _get_path(federation: Federation, client_tombstone: Tombstone) -> Path:
    scope_digest = sha256(client_tombstone.replace(time_us=0).encode())
    return federation.home(Role.AUTHORITY) / f"{scope_digest.hex()[:32]}{_SUFFIX}"


def write_journal(
    federation: Federation, round_tombstones: Sequence[Tombstone], client_tombstone: Tombstone
) -> None:
    """Store the tombstones, replacing any journal for the same client, run and round."""
    journal = ErasureJournal(tuple(round_tombstones), client_tombstone)
    write_private_file(_get_path(federation, client_tombstone), journal.encode())


def delete_journal(federation: Federation, client_tombstone: Tombstone) -> None:
    """Delete the journal for the client, run and round of `client_tombstone`, if there is one."""
    _get_path(federation, client_tombstone).unlink(missing_ok=True)


def list_interrupted_erasures(federation: Federation, directory: Directory) -> list[ErasureJournal]:
    """Return the journals whose client tombstone is not in the log of `directory`.

    Raises:
        StoreError: A journal does not decode.
    """
    submitted = {tombstone for _, tombstone in directory.tombstones}
    journals = []
    for path in sorted(federation.home(Role.AUTHORITY).glob(f"*{_SUFFIX}")):
        try:
            journals.append(ErasureJournal.decode(path.read_bytes()))
        except DecodeError as error:
            raise StoreError(f"the erasure journal {path} is damaged: {error}") from error
    return [journal for journal in journals if journal.client_tombstone not in submitted]
