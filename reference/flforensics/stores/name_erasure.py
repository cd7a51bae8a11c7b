"""Erasing a party's real name from the authority's federation directory."""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from flforensics.errors import InputError
from flforensics.records.directory import Directory
from flforensics.stores.config import CONFIG_FILE
from flforensics.stores.federation import Federation
from flforensics.stores.joining import replace_file_content
from flforensics.stores.names import fold_name, get_name_store_path, name_table
from flforensics.stores.roster import redact_roster
from flforensics.stores.sqlite import SqliteStore
from flforensics.stores.toml import parse_toml

MAX_SEARCHED_BYTES = 16 << 20
_ROSTER_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class NameErasure:
    """The result of `erase_real_name`."""

    was_stored: bool
    redacted_paths: list[Path]
    remaining_paths: list[Path]  # files that still contain the name, for the operator to edit

    def describe(self, party: str) -> list[str]:
        """Return the lines that a command prints. They are not escaped for a terminal."""
        if self.was_stored:
            lines = [f"Erased the real name of {party} from the authority's store."]
        else:
            lines = [f"The authority's store holds no real name of {party}."]
        lines += [f"Removed the name from {path}." for path in self.redacted_paths]
        lines += [
            f"{path} still contains the name: edit or delete it." for path in self.remaining_paths
        ]
        if self.was_stored:
            lines.append("Earlier exports, backups and files in other directories are unchanged.")
        return lines


def erase_real_name(federation: Federation, directory: Directory, party: str) -> NameErasure:
    """Erase the real name of `party`, and its salt. Idempotent.

    The name is removed from the authority's store, including free pages and the write-ahead log,
    and from rosters and from comments in `flf.toml` and request files under the federation
    directory. Other files there that contain it are reported and left unchanged.

    Raises:
        InputError: A legal hold is active in `directory`, the registry's log.
        StoreError: The store cannot be purged, for example because an export is reading it.
    """
    if directory.is_held(None):
        raise InputError("nothing may be erased under a legal hold; `flf retention` shows holds")
    store_path = get_name_store_path(federation)
    if not store_path.exists():
        return NameErasure(False, [], [])
    with closing(SqliteStore(store_path, "shared")) as store:
        disclosure = name_table(store).get(party)
        name = disclosure.text if disclosure else None
        # Files come first: after an interruption, a retry still needs the name to search for.
        redacted_paths, remaining_paths = _redact_files(federation, party, name)
        name_table(store).delete(party)
        store.scrub()
    return NameErasure(name is not None, redacted_paths, remaining_paths)


def _redact_files(
    federation: Federation, party: str, name: str | None
) -> tuple[list[Path], list[Path]]:
    redacted_paths, remaining_paths = [], []
    for path in _find_operator_files(federation.folder):
        original = path.read_bytes()
        content = original
        if path.suffix.lower() in _ROSTER_SUFFIXES:
            content = redact_roster(path, original, federation.authority, party)
        elif name and (path.name == CONFIG_FILE or path.suffix == ".request"):
            content = _redact_comments(path, original, name)
        if content != original and os.access(path.parent, os.W_OK):
            replace_file_content(path, content)
            redacted_paths.append(path)
        if name and _contains_name(path.read_bytes(), name):
            remaining_paths.append(path)
    return redacted_paths, remaining_paths


def _find_operator_files(federation_directory: Path) -> Iterator[Path]:
    """Yield readable regular files, apart from `parties/` and hidden directories."""
    for parent, subdirectories, file_names in os.walk(federation_directory):
        subdirectories[:] = sorted(
            name for name in subdirectories if name != "parties" and not name.startswith(".")
        )
        for path in (Path(parent, file_name) for file_name in sorted(file_names)):
            is_readable = path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)
            if is_readable and path.stat().st_size <= MAX_SEARCHED_BYTES:
                yield path


def _contains_name(content: bytes, name: str) -> bool:
    text = unicodedata.normalize("NFKD", content.decode(errors="ignore")).casefold()
    spellings = {fold_name(name), unicodedata.normalize("NFKD", name).casefold()}
    # Only ASCII delimits a match, since some scripts put no space between words.
    pattern = rf"(?<![a-z0-9])({'|'.join(map(re.escape, spellings))})(?![a-z0-9])"
    return re.search(pattern, text) is not None


def _redact_comments(path: Path, content: bytes, name: str) -> bytes:
    """Return TOML `content` without the comments that contain `name`, and with equal values."""
    redacted = re.sub(
        rb"#[^\r\n]*", lambda match: b"" if _contains_name(match[0], name) else match[0], content
    )
    try:
        return redacted if parse_toml(path, redacted) == parse_toml(path, content) else content
    except InputError:
        return content
