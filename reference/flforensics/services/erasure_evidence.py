"""The evidence from which `flf erase` replays a run before it signs a tombstone."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flforensics.errors import ForensicsError, UnreachableError
from flforensics.records.base import REGISTRY, Level, Role
from flforensics.records.directory import Directory
from flforensics.records.evidence import EvidenceFile
from flforensics.records.registry import Charter
from flforensics.services.remote import fetch_run
from flforensics.stores.erasure import has_local_store
from flforensics.stores.federation import Federation
from flforensics.stores.files import open_evidence
from flforensics.stores.handover import open_custodian
from flforensics.wire.ed25519 import SeedSigner
from flforensics.wire.sealed import sealing


@contextmanager
def collect_evidence(
    federation: Federation, directory: Directory, charter: Charter
) -> Iterator[list[EvidenceFile]]:
    """Yield the registry's, the witness's and, if its store is local, the server's file.

    A file from a local store goes to no recipient, so no access decision is logged, and it
    is encrypted under a key that exists only in memory. Other files are fetched by the authority.

    Raises:
        ForensicsError: A store cannot be read, or a required service does not give its file.
    """
    terms, local_parties = charter.terms, federation.local_parties()
    local = [
        name
        for name in (terms.server, terms.witness, REGISTRY)
        if name in local_parties and has_local_store(federation, charter, name)
    ]
    # The server's file has every record that the replay needs.
    required = [REGISTRY] if terms.server in local else [terms.witness, REGISTRY]
    key, files = SeedSigner(os.urandom(32)), []
    with tempfile.TemporaryDirectory(prefix="flf-erase-") as temporary_directory:
        for name in local:
            path = Path(temporary_directory, f"{name}.flf")
            level = Level.INVESTIGATOR if name == terms.server else Level.AUDITOR
            with (
                open_custodian(federation, directory, charter, name) as party,
                path.open("wb") as sink,
                sealing(sink, [key.public_key], os.urandom) as stream,
            ):
                party.export(charter.experiment, stream, level=level)
            files += open_evidence([path], lambda _: key)
        if remote := [name for name in required if name not in local]:
            _, results = fetch_run(
                federation,
                Role.AUTHORITY,
                Path(temporary_directory),
                charter.experiment.hex(),
                remote,
            )
            for name, result in results.items():
                if isinstance(result, ForensicsError):
                    raise UnreachableError(f"cannot fetch the file of {name}: {result}")
                files += open_evidence([result])
        yield files
