"""Exporting a run: the file of each custodian in this folder, from its own store and key."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from flforensics.errors import InputError
from flforensics.records.base import REGISTRY, Level, Role
from flforensics.records.directory import Directory
from flforensics.records.registry import Charter
from flforensics.roles.party import Means, Party
from flforensics.stores.access_log import DEFERRED_DIRECTORY
from flforensics.stores.config import is_party
from flforensics.stores.federation import Federation
from flforensics.stores.files import EVIDENCE_FOLDER, write_bundle
from flforensics.stores.handover import Handover, default_recipient
from flforensics.stores.sqlite import StoreEmptyError


def _stores(federation: Federation) -> Iterator[AbstractContextManager[Means]]:
    """The registry's if it is here; otherwise every local copy of its log."""
    local = [p for p in federation.local_parties() if (federation.home(p) / "store.db").exists()]
    for party in [REGISTRY] if REGISTRY in local else local:
        yield federation.party(party, "reader")
    runs = federation.home(federation.config.server).glob("runs/*.db")
    if REGISTRY not in local:
        for path in sorted(runs, key=lambda path: path.stat().st_mtime)[-3:]:
            yield federation.run(federation.config.server, path, "reader")


def local_directory(federation: Federation) -> Directory:
    longest = Directory(federation.authority)
    for store in _stores(federation):
        with suppress(StoreEmptyError), store as means:
            longest = max(longest, Party(means).directory, key=lambda directory: directory.length)
    return longest


def choose_run(directory: Directory, run: str | None) -> Charter:
    """The run whose id starts with `run`, or else the latest."""
    charters = list(directory.charters.values())
    if not charters:
        raise InputError("the federation has no run yet")
    if run is None:
        return charters[-1]
    matches = [c for c in charters if c.experiment.hex().startswith(run.lower())]
    if len(matches) != 1:
        known = ", ".join(charter.experiment.hex()[:12] for charter in charters[-20:])
        raise InputError(f"{run!r} matches {len(matches)} runs; the latest are {known}")
    return matches[0]


def find_run(federation: Federation, run: str | None) -> Charter:
    return choose_run(local_directory(federation), run)


def custodians(charter: Charter, level: Level = Level.AUDITOR) -> list[str]:
    """Each file relies only on those after it, in case the run is still going."""
    private = [] if level is Level.PUBLIC else [charter.terms.server, charter.terms.witness]
    escrow = [charter.terms.escrow] if charter.terms.escrow and level.is_private else []
    return [*charter.terms.validators, *escrow, *private, REGISTRY]


def list_absent_validators(charter: Charter, output_directory: Path) -> list[str]:
    """Return the run's validators that have no file in `output_directory`'s `evidence`."""
    evidence_directory = output_directory / EVIDENCE_FOLDER
    validators = charter.terms.validators
    return [name for name in validators if not (evidence_directory / f"{name}.flf").exists()]


def export_run(
    federation: Federation,
    out: Path,
    run: str | None = None,
    only: Sequence[str] = (),
    directory: Directory | None = None,
    level: Level = Level.AUDITOR,
    to: str | None = None,
) -> list[Path]:
    """`only` may also name clients. They keep no copy of the log, so they need a `directory`."""
    directory = directory or local_directory(federation)
    charter = choose_run(directory, run)
    if to is not None and not is_party(to):
        raise InputError(f"{to!r} is no party's name; `flf keys list` shows them")
    recipient = to or default_recipient(directory, level)
    handover = Handover(federation, directory, charter, level, recipient, out / DEFERRED_DIRECTORY)
    usual = [*[Role.AUTHORITY.value] * level.is_private, *custodians(charter, level)]
    known = (n for n in only or usual if n in directory.parties or n == Role.AUTHORITY)
    names = [name for name in known if handover.store_of(name).exists()]
    if not names or len(names) < len(only):
        absent = ", ".join(name for name in only if name not in names) or "any custodian"
        raise InputError(f"{federation.folder} holds no store of {absent} for this run and level")
    writers = [(name, partial(handover.write, name)) for name in names]
    return write_bundle(out, federation.authority, writers, level.is_private)
