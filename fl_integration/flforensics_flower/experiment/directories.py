"""An experiment's two directories: the shareable output, and the private one with the keys.

The private directory is a federation directory, and also holds the investigator's export.
Equal trust files tie the two together.
"""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flforensics.errors import InputError
from flforensics.roles.authority import default_terms
from flforensics.stores.config import CONFIG_FILE
from flforensics.stores.federation import Federation
from flforensics.stores.files import EVIDENCE_FOLDER, TRUST_FILE
from flforensics.stores.founding import found, pseudonyms
from flforensics.stores.joining import make_private_folder
from flforensics_flower.experiment.settings import Settings, read_settings
from flforensics_flower.experiment.trial import SETTINGS_FILE
from flforensics_sim.scores import TRUTH_FILE

PRIVATE_SUFFIX = ".private"


def resolve_private_directory(output_directory: Path, private_directory: Path | None) -> Path:
    """Return `private_directory`, or by default the sibling `<output_directory>.private`.

    Raises:
        InputError: One of the two directories contains the other.
    """
    output_directory = output_directory.resolve()
    private_directory = Path(private_directory or f"{output_directory}{PRIVATE_SUFFIX}").resolve()
    if private_directory.is_relative_to(output_directory) or output_directory.is_relative_to(
        private_directory
    ):
        raise InputError(
            f"--private is {private_directory} and --out is {output_directory}; "
            "expected two directories of which neither contains the other"
        )
    return private_directory


@contextmanager
def open_experiment(
    output_directory: Path, private_directory: Path, settings: Settings
) -> Iterator[Federation]:
    """Create or reopen an experiment's directories, and lock them for this process.

    Raises:
        InputError: A directory holds other files or another experiment, the private directory
            of a started experiment is missing, or the experiment is running.
    """
    settings_path = output_directory / SETTINGS_FILE
    if settings_path.is_file():
        _check_settings(settings_path, settings)
    else:
        _require_empty(output_directory, "holds no experiment")
        _require_empty(private_directory, f"is not the private directory of {output_directory}")
        output_directory.mkdir(parents=True, exist_ok=True)
        settings_path.write_text(settings.dumps(), encoding="utf-8")
    with settings_path.open() as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"an experiment is running in {output_directory}") from None
        if (output_directory / CONFIG_FILE).exists():
            _move_federation(output_directory, private_directory)
        yield _open_federation(output_directory, private_directory, settings.clients)


def _check_settings(settings_path: Path, settings: Settings) -> None:
    stored = vars(read_settings(str(settings_path)))
    if changed := [name for name, value in vars(settings).items() if stored[name] != value]:
        raise InputError(
            f"{settings_path.parent} holds an experiment with another {changed[0]}; "
            "choose a new directory"
        )


def _is_empty(directory: Path) -> bool:
    return not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))


def _require_empty(directory: Path, detail: str) -> None:
    if not _is_empty(directory):
        raise InputError(f"{directory} is not empty, and {detail}; delete it or choose another")


def _have_same_authority(output_directory: Path, private_directory: Path) -> bool:
    private_trust_path = private_directory / TRUST_FILE
    return (
        private_trust_path.is_file()
        and private_trust_path.read_bytes() == (output_directory / TRUST_FILE).read_bytes()
    )


def _move_federation(output_directory: Path, private_directory: Path) -> None:
    """Migrate an output directory that holds its own keys. Idempotent: the config moves last."""
    if not _have_same_authority(output_directory, private_directory):
        _require_empty(private_directory, f"is not the private directory of {output_directory}")
        private_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(output_directory / TRUST_FILE, private_directory)
    for name in ("parties", EVIDENCE_FOLDER, TRUTH_FILE, CONFIG_FILE):
        if (output_directory / name).exists():
            shutil.move(output_directory / name, private_directory)
    make_private_folder(private_directory)


def _open_federation(
    output_directory: Path, private_directory: Path, client_count: int
) -> Federation:
    if not (output_directory / TRUST_FILE).exists():
        terms = default_terms()
        # A run may be stopped just before an anchor, and resumed days later.
        terms = terms.replace(anchor_deadline_us=terms.longest_window_us)
        found(private_directory, pseudonyms(client_count), terms)
        shutil.copy(private_directory / TRUST_FILE, output_directory)
    if not _have_same_authority(output_directory, private_directory):
        raise InputError(
            f"{private_directory} does not hold the keys of the experiment in {output_directory}; "
            "pass its private directory with --private"
        )
    return Federation(private_directory)
