"""Finding the federation folder, and which client a Flower node is."""

import os
from collections.abc import Mapping
from pathlib import Path

from flforensics.errors import InputError
from flforensics.stores.federation import Federation

FEDERATION_KEY, CLIENT_KEY, ENVIRONMENT = "flf-federation", "flf-client", "FLF_FEDERATION"
Folder = str | os.PathLike[str]


def find_federation(argument: Folder | None, *configs: Mapping[str, object]) -> Federation:
    places = [argument, *(config.get(FEDERATION_KEY) for config in configs), os.getenv(ENVIRONMENT)]
    for place in filter(None, places):
        return Federation(Path(str(place)).expanduser())
    raise InputError(
        f"no federation folder is set: pass `federation=`, set {FEDERATION_KEY} in Flower's "
        f"config, or export {ENVIRONMENT}. `flf init` makes one"
    )


def find_client_federation(
    argument: Folder | None, node_config: Mapping[str, object], run_config: Mapping[str, object]
) -> Federation:
    """Return a client's federation. Whoever starts a run sets `run_config`, so that comes last.

    Raises:
        InputError: No directory is set, or it is not a federation's.
    """
    if own_setting := argument or node_config.get(FEDERATION_KEY) or os.getenv(ENVIRONMENT):
        return Federation(Path(str(own_setting)).expanduser())
    if CLIENT_KEY in node_config:
        raise InputError(
            f"a node with {CLIENT_KEY} does not read {FEDERATION_KEY} from the run config: "
            f"set it in the node config, pass `federation=`, or export {ENVIRONMENT}"
        )
    return find_federation(None, run_config)


def find_client(federation: Federation, node_config: Mapping[str, object]) -> str:
    clients = federation.config.clients
    if CLIENT_KEY in node_config:
        if node_config[CLIENT_KEY] not in clients:
            raise InputError(f"{federation.folder} has no client {node_config[CLIENT_KEY]!r}")
        return str(node_config[CLIENT_KEY])
    partition = str(node_config.get("partition-id"))
    if not partition.isdecimal() or int(partition) >= len(clients):
        raise InputError(
            f"partition-id is {partition}, and {federation.folder} has {len(clients)} clients; "
            f"set partition-id or {CLIENT_KEY} in the node's config"
        )
    return clients[int(partition)]
