"""The way to the registry's log: through its store if that is here and free, else over HTTP."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from flforensics.errors import InputError
from flforensics.records import api
from flforensics.records.base import REGISTRY, RefusedError, Role
from flforensics.records.directory import Directory
from flforensics.records.registry import KeyStatement, Policy
from flforensics.records.retention import Hold, Tombstone
from flforensics.roles.exchange import ask
from flforensics.roles.party import Party
from flforensics.roles.registry import Registry
from flforensics.roles.storage import MemoryStore, Store
from flforensics.services.remote import connected
from flforensics.services.transport import HttpTransport
from flforensics.stores.federation import Federation
from flforensics.stores.sqlite import StoreBusyError
from flforensics.wire import cose, ed25519

Decree = KeyStatement | Policy | Hold | Tombstone
PATIENCE_S = 5  # enough for a registry that is restarting, and a person is waiting


@dataclass(frozen=True)
class Registrar:
    """The authority at work."""

    directory: Directory
    store: Store  # the authority's own
    submit: Callable[[Decree], int]  # signs and sends; gives the log position


@contextmanager
def as_authority(federation: Federation) -> Iterator[Registrar]:
    signer = federation.keys(Role.AUTHORITY).get(ed25519.key_id(federation.authority))
    if signer is None:
        raise InputError(f"only the authority does this, and its key is not in {federation.folder}")
    with ExitStack() as stack:
        own = stack.enter_context(federation.party(Role.AUTHORITY, "shared"))
        directory, register = _local(federation, stack) or _remote(federation, stack)

        def submit(record: Decree) -> int:
            return register(api.Register(cose.sign(record, signer))).event.record.position

        yield Registrar(directory, own.store, submit)


_Way = tuple[Directory, Callable[[api.Register], api.Registered]]


def _local(federation: Federation, stack: ExitStack) -> _Way | None:
    if REGISTRY in federation.local_parties():
        with suppress(StoreBusyError):
            registry = Registry(stack.enter_context(federation.party(REGISTRY)))
            return registry.directory, registry.register
    return None


def _remote(federation: Federation, stack: ExitStack) -> _Way:
    federation.config.url(REGISTRY)  # no use in waiting for a registry that has no address
    transport = stack.enter_context(closing(HttpTransport(federation, Role.AUTHORITY)))
    transport.patience_s = min(transport.patience_s, PATIENCE_S)
    reader = Party(federation.means(Role.AUTHORITY, MemoryStore()), Directory(federation.authority))
    transport.insist(reader.sync)

    def register(request: api.Register) -> api.Registered:
        registered = transport.insist(lambda: ask(REGISTRY, api.REGISTER, request))
        transport.insist(reader.sync)
        return registered

    return reader.directory, register


def read_log(federation: Federation) -> Directory:
    """As whichever party of this folder the registry answers."""
    local = federation.local_parties()
    if REGISTRY in local:
        if not (federation.home(REGISTRY) / "store.db").exists():
            return Directory(federation.authority)
        with federation.party(REGISTRY, "reader") as means:
            return Party(means).directory
    failure: Exception = InputError(f"{federation.folder} holds no keys")
    for party in sorted(local, key=lambda party: party != Role.AUTHORITY):
        try:
            with connected(federation, party) as (_, directory):
                return directory
        except RefusedError as error:
            failure = error
    raise failure
