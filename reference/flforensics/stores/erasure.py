"""Carrying out tombstones in the server's and the escrow's stores (SRV-14, ESC-2)."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from flforensics.records.base import Role
from flforensics.records.directory import Directory
from flforensics.records.erasure import list_tombstones
from flforensics.records.registry import Charter
from flforensics.roles.custodian import DataCustodian
from flforensics.roles.escrow import Escrow
from flforensics.roles.server import Server
from flforensics.stores.federation import Federation
from flforensics.stores.sqlite import SqliteStore


def list_data_custodians(charter: Charter) -> list[str]:
    """Return the parties that store the run's updates: the server, and the escrow if any."""
    return [charter.terms.server, *filter(None, [charter.terms.escrow])]


def get_store_path(federation: Federation, charter: Charter, custodian: str) -> Path:
    """Return the path of the store in which `custodian` keeps its data on the run."""
    if custodian == charter.terms.server:
        return federation.charter_path(charter)
    return federation.home(custodian) / "store.db"


@contextmanager
def open_data_custodian(
    federation: Federation,
    directory: Directory,
    charter: Charter,
    custodian: str,
    is_writable: bool = False,
) -> Iterator[DataCustodian]:
    """Open the server's or the escrow's store, by default as a read-only snapshot.

    Raises:
        StoreError: The store cannot be opened. The server's is not writable during its run.
    """
    path = get_store_path(federation, charter, custodian)
    is_server = directory.parties[custodian][0].role is Role.SERVER
    if is_server:
        store = federation.run(custodian, path, "owner" if is_writable else "reader")
    else:
        # The escrow caches no row in memory, so its service can keep running.
        store = federation.party(custodian, "shared" if is_writable else "reader")
    with store as means:
        party = Server(means, directory) if is_server else Escrow(means, directory)
        with closing(SqliteStore(path, "reader")) as database:
            party.is_purge_pending = database.is_purge_pending
        yield party


def list_pending_tombstones(
    federation: Federation, directory: Directory, charter: Charter, custodian: str
) -> list[int]:
    """Return the log positions of the run's tombstones that `custodian` has not carried out.

    Raises:
        StoreError: The store cannot be read.
    """
    positions = list_tombstones(directory, charter.experiment)
    if not positions:
        return []
    with open_data_custodian(federation, directory, charter, custodian) as party:
        if party.is_purge_pending:
            return list(positions)
        return sorted(party.list_pending_tombstones(charter.experiment))


def has_local_store(federation: Federation, charter: Charter, custodian: str) -> bool:
    """Return whether `custodian`'s store for the run is in the federation directory."""
    return get_store_path(federation, charter, custodian).exists()


def get_pending_by_custodian(
    federation: Federation, directory: Directory, charter: Charter
) -> dict[str, list[int] | None]:
    """Return each custodian's pending tombstones, or `None` if its store is not local.

    The result is empty if no tombstone applies to the run.

    Raises:
        StoreError: A local store cannot be read.
    """
    if not list_tombstones(directory, charter.experiment):
        return {}
    return {
        custodian: list_pending_tombstones(federation, directory, charter, custodian)
        if has_local_store(federation, charter, custodian)
        else None
        for custodian in list_data_custodians(charter)
    }


def carry_out_tombstones(
    federation: Federation, directory: Directory, charter: Charter, custodian: str
) -> int:
    """Delete what tombstones cover, and rebuild the store. Return the number of models deleted.

    Raises:
        StoreError: The store is in use or unwritable. Calling this again is safe.
    """
    path = get_store_path(federation, charter, custodian)
    with (
        open_data_custodian(federation, directory, charter, custodian, is_writable=True) as party,
        closing(SqliteStore(path, "shared")) as database,
        database.purge_after(),
    ):
        return party.obey_tombstones()
