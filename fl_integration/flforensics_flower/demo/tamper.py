"""A copy of the evidence in which the server has made one update disappear."""

import shutil
from pathlib import Path

from flforensics.stores.export import find_run
from flforensics.stores.federation import Federation
from flforensics.stores.files import EVIDENCE_FOLDER
from flforensics_sim import forgery


def drop_one_update(federation: Federation, honest: Path, tampered: Path) -> tuple[int, str]:
    """Drop a record in mid-run, then rehash and re-sign. Returns its round and client."""
    charter = find_run(federation, None)
    server = forgery.copy_of_server(federation, charter)
    pages = forgery.read_ledger(server)
    page = pages[len(pages) // 2]
    victim = page.used[len(page.used) // 2]
    page.swap(victim)
    page.retell()
    forgery.write_ledger(server, pages, resign=True)
    shutil.copytree(honest, tampered)
    with (tampered / EVIDENCE_FOLDER / f"{server.name}.flf").open("wb") as stream:
        server.export(charter.experiment, stream)
    return page.record.round, victim.disposition.client
