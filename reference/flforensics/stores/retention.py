"""What the server's runs retain, and for how long."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flforensics.records.base import SECOND_US
from flforensics.records.directory import Directory
from flforensics.records.registry import Charter
from flforensics.records.rounds import Admission
from flforensics.roles.server import Server
from flforensics.stores.federation import Federation, now_us

DAY_US = 86_400 * SECOND_US


@dataclass(frozen=True)
class Holding:
    charter: Charter
    models: int
    size_bytes: int
    expires_us: int  # the window starts when the run's last round opens
    held: bool

    @property
    def is_past_window(self) -> bool:
        return self.models > 0 and self.expires_us < now_us()


def _runs(federation: Federation, directory: Directory) -> Iterator[tuple[Charter, Path]]:
    for charter in directory.charters.values():
        if (path := federation.charter_path(charter)).exists():
            yield charter, path


def holdings(federation: Federation, directory: Directory) -> list[Holding]:
    found = []
    for charter, path in _runs(federation, directory):
        with federation.run(charter.terms.server, path, "reader") as means:
            server = Server(means, directory)
            rounds = range(1, server.progress.opened + 1)
            retained = [each for number in rounds for each in server.vault.inventory(number)]
            admissions = (
                server.archive.kept(Admission, charter.experiment, n) for n in rounds[-2:]
            )
            opened_us = max((signed.record.opened_us for signed in admissions if signed), default=0)
        size_bytes = sum(tensor.size_bytes for each in retained for tensor in each.tensors)
        expires_us = opened_us + charter.terms.retention_days * DAY_US
        held = directory.is_held(charter.experiment)
        found.append(Holding(charter, len(retained), size_bytes, expires_us, held))
    return found
