"""The ablation on a finished run's own evidence: its server rewrites an anchored round."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from random import Random
from typing import Any

from flforensics.records.base import Role
from flforensics.records.evidence import EvidenceFile
from flforensics.roles.server import Server
from flforensics.stores.export import find_run
from flforensics.stores.federation import Federation
from flforensics.stores.files import open_evidence
from flforensics_sim import forgery, scores
from flforensics_sim.ablation import Ablation, Capture
from flforensics_sim.changes import CHANGES
from flforensics_sim.simulation import scan


@dataclass(frozen=True)
class _Scene:
    server: Server
    rng: Random
    clients: Sequence[str]


def _capture(server: Server, others: Sequence[EvidenceFile], witnessed: set[bytes]) -> Capture:
    server.export(server.experiment, stream := BytesIO())
    files = [*scan({server.name: stream.getvalue()}), *others]
    return Capture(files, server.means.authority, server.name, witnessed)


def _tampered(server: Server, clients: Sequence[str], rng: Random) -> Iterator[tuple[str, Server]]:
    for name, change in CHANGES.items():
        copy = Server(replace(server.means, store=forgery.copy_of_store(server.store)))
        pages = forgery.read_ledger(copy)
        page = rng.choice([page for page in pages if page.used][-len(pages) // 2 :] or [None])
        if page and change(_Scene(copy, rng, clients), page, rng.choice(page.used)) is not False:
            page.retell()
            forgery.write_ledger(copy, pages, resign=True)
            yield name, copy


def ablate_run(folder: Path, seed: int) -> dict[str, Any]:
    """`folder` is a federation's, and also holds its latest run's export and `truth.json`."""
    federation = Federation(folder)
    server = forgery.copy_of_server(federation, find_run(federation, None))
    paths = [path for path in sorted(folder.glob("evidence/*.flf")) if path.stem != server.name]
    others = [
        f for f in open_evidence(paths, federation.any_key) if f.header.role != Role.AUTHORITY
    ]
    entries = (entry for page in forgery.read_ledger(server) for entry in page.disposed)
    witnessed = {entry.witnessed.commitment.raw for entry in entries}
    ablation, honest = Ablation(), _capture(server, others, witnessed)
    ablation.honest(honest, server)
    ablation.trained(honest.files, honest.authority, scores.read_truth(folder))
    for name, forger in _tampered(server, federation.config.clients, Random(seed)):
        ablation.manipulated(name, _capture(forger, others, witnessed))
    return ablation.to_json()
