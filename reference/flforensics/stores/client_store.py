"""A client's store on disk: removing the bytes of deleted private data (CLI-7)."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flforensics.errors import StoreError
from flforensics.records.base import Role
from flforensics.records.directory import Directory
from flforensics.roles.client import Client
from flforensics.roles.update_cache import PURGE_PENDING_KEY
from flforensics.stores.federation import Federation
from flforensics.stores.sqlite import SqliteStore, StoreBusyError


@contextmanager
def open_client(federation: Federation, name: str, directory: Directory) -> Iterator[Client]:
    """Open the client `name`, and on exit purge what it has deleted.

    Raises:
        InputError: `federation` holds no keys of `name`.
        StoreError: The store cannot be opened or written.
    """
    with federation.party(name, "shared") as means:
        client = Client(means, directory)
        try:
            yield client
        finally:
            # The purge stays pending, so the next process that opens the store repeats it.
            with suppress(StoreBusyError):
                purge_deleted_rows(client)


def purge_deleted_rows(client: Client) -> None:
    """Remove deleted private rows from SQLite's free pages and WAL, if there are any.

    Raises:
        StoreBusyError: Another process is reading the store.
    """
    store = client.store
    assert isinstance(store, SqliteStore)
    if store.get(PURGE_PENDING_KEY) is not None:
        store.scrub()
        store.delete(PURGE_PENDING_KEY)


def delete_cached_updates(federation: Federation, name: str) -> int:
    """Delete every cached update of the client `name`, offline, and return their number.

    Raises:
        StoreError: The store cannot be written, or another process is reading it.
    """
    with federation.party(name, "shared") as means:
        client = Client(means)
        entries = client.update_cache.list_cached()
        for entry in entries:
            client.delete_update(entry.experiment, entry.round)
        purge_deleted_rows(client)
    return len(entries)


def erase_client_stores(
    federation: Federation, directory: Directory
) -> dict[str, int | StoreError]:
    """Apply the tombstones of `directory` to each client store in `federation` that they name.

    Returns, by client, the number of rounds erased or the error that prevented it.
    """
    named_clients = {tombstone.client for _, tombstone in directory.tombstones}
    results: dict[str, int | StoreError] = {}
    for name in federation.local_parties():
        keys = directory.parties.get(name)
        is_named = keys and keys[0].role is Role.CLIENT and named_clients & {name, None}
        if not is_named or not (federation.home(name) / "store.db").exists():
            continue
        try:
            with federation.party(name, "shared") as means:
                client = Client(means, directory)
                results[name] = client.apply_tombstones()
                purge_deleted_rows(client)
        except StoreError as error:
            results[name] = error
    return results
