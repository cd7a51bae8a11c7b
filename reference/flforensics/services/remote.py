"""What a party that keeps no copy of the log does over the network."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from flforensics.errors import ForensicsError, InputError
from flforensics.records import api
from flforensics.records.base import Level
from flforensics.records.directory import Directory
from flforensics.records.registry import Charter
from flforensics.roles.exchange import Call
from flforensics.roles.party import Party
from flforensics.roles.storage import MemoryStore
from flforensics.services.transport import HttpTransport
from flforensics.stores.export import choose_run, custodians
from flforensics.stores.federation import Federation
from flforensics.stores.files import write_bundle


@contextmanager
def connected(federation: Federation, caller: str) -> Iterator[tuple[HttpTransport, Directory]]:
    """A transport that signs as `caller`, and the registry's log as it stands."""
    reader = Party(federation.means(caller, MemoryStore()), Directory(federation.authority))
    with closing(HttpTransport(federation, caller)) as transport:
        transport.run(reader.sync())
        yield transport, reader.directory


def fetch_run(
    federation: Federation,
    caller: str,
    out: Path,
    run: str | None,
    only: Sequence[str],
    level: Level = Level.AUDITOR,
) -> tuple[Charter, dict[str, Path | ForensicsError]]:
    """Ask each service for its own file. One that fails does not stop the others."""
    results: dict[str, Path | ForensicsError] = {}
    with connected(federation, caller) as (transport, directory):
        charter = choose_run(directory, run)
        services = [name for name in custodians(charter, level) if name != charter.terms.server]
        if unknown := set(only) - set(services):
            raise InputError(f"{', '.join(unknown)}: this run's services are {', '.join(services)}")
        query = api.EvidenceQuery(charter.experiment, level).encode()
        for name in (name for name in services if not only or name in only):
            download = partial(transport.download, Call(name, api.EVIDENCE, query))
            try:
                writers = [(name, download)]
                [results[name]] = write_bundle(out, federation.authority, writers, level.is_private)
            except ForensicsError as error:
                results[name] = error
    return charter, results
