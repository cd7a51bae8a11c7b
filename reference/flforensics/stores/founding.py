"""A whole federation in one folder, for `flf init`."""

import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from flforensics.errors import InputError
from flforensics.records import api
from flforensics.records.base import MAX_CLIENTS, REGISTRY, Role
from flforensics.records.names import ENROLLED_NAME_FIELD
from flforensics.records.private import hide_text
from flforensics.records.registry import Terms
from flforensics.roles.authority import READERS, founding_statements, service_roles
from flforensics.roles.registry import Registry
from flforensics.stores.config import CONFIG_FILE, Config
from flforensics.stores.federation import Federation
from flforensics.stores.files import TRUST_FILE
from flforensics.stores.joining import make_private_folder
from flforensics.stores.keys import KeyFolder, public_pem, write_secret
from flforensics.stores.names import check_name, fold_name, name_table, normalize_name


def free_ports(count: int) -> range:
    """Below the range that the kernel hands to outgoing connections, so they stay free."""
    for _ in range(100):
        first = 20_000 + secrets.randbelow(12_000)
        with suppress(OSError), ExitStack() as taken:
            for port in range(first, first + count):
                taken.enter_context(socket.create_server(("127.0.0.1", port)))
            return range(first, first + count)
    raise InputError("found no free ports on 127.0.0.1; choose the first with --port")


def pseudonyms(clients: int | Sequence[str]) -> dict[str, str | None]:
    """Named clients get random pseudonyms, since a roster's order can give names away."""
    count = clients if isinstance(clients, int) else len(clients)
    if not 1 <= count <= MAX_CLIENTS:
        raise InputError(f"a federation needs 1 to {MAX_CLIENTS} clients")
    if isinstance(clients, int):
        return dict.fromkeys(f"client-{index}" for index in range(clients))
    names = [normalize_name(name) for name in clients]
    first_index_by_name: dict[str, int] = {}
    for index, name in enumerate(names):
        check_name(name)
        first_index = first_index_by_name.setdefault(fold_name(name), index)
        if first_index != index:
            raise InputError(
                f"a name is given twice: names {first_index + 1} and {index + 1} are equal, "
                "apart from case, spacing or Unicode form"
            )
    numbers = secrets.SystemRandom().sample(range(16**6), count)
    return {f"client-{number:06x}": name for number, name in zip(numbers, names, strict=True)}


def found(
    folder: Path, clients: dict[str, str | None], terms: Terms, port: int | None = None
) -> Federation:
    """`clients` maps pseudonyms to real names. The folder appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; keys are never overwritten")
    folder.mkdir(parents=True, exist_ok=True)
    names = service_roles(terms)
    ports = range(port, port + len(names)) if port else free_ports(len(names))
    services = {name: f"http://127.0.0.1:{n}" for name, n in zip(names, ports, strict=True)}
    config = Config(clients=list(clients), services=services)
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder))
    try:
        _populate(draft, config, clients, terms)
        # The config makes it a federation folder, so it comes last.
        for path in sorted(draft.iterdir(), key=lambda path: path.name == CONFIG_FILE):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(draft)
    return Federation(folder)


def _populate(folder: Path, config: Config, clients: dict[str, str | None], terms: Terms) -> None:
    make_private_folder(folder)
    authority = KeyFolder(folder / "parties" / Role.AUTHORITY / "keys").generate()
    (folder / TRUST_FILE).write_bytes(public_pem(authority.public_key))
    (folder / CONFIG_FILE).write_text(config.dumps())
    federation = Federation(folder)
    parties = [*service_roles(terms), terms.server, *clients, *READERS]
    public_keys = {party: federation.keys(party).generate().public_key for party in parties}
    write_secret(federation.storage_key_path(terms.server), os.urandom(32))
    names = {
        party: hide_text(ENROLLED_NAME_FIELD, os.urandom, name)
        for party, name in clients.items()
        if name
    }
    with ExitStack() as stack:
        registry = Registry(stack.enter_context(federation.party(REGISTRY)))
        own = stack.enter_context(federation.party(Role.AUTHORITY)).store
        stack.enter_context(registry.store.transaction())
        stack.enter_context(own.transaction())
        for party, name in names.items():
            name_table(own).put(name, party)
        digests = {party: name.digest for party, name in names.items()}
        for statement in founding_statements(authority, terms, public_keys, digests):
            registry.register(api.Register(statement))
