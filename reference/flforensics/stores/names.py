"""Real names. The log holds at most a salted digest; the text is in the authority's store."""

import os
import re
import unicodedata
from contextlib import closing
from pathlib import Path

from flforensics.errors import InputError
from flforensics.records.base import Role
from flforensics.records.directory import Directory
from flforensics.records.names import ASSIGNED_NAME_PREFIX, resolve_names
from flforensics.records.private import Disclosure, clip, hide_text
from flforensics.records.registry import KeyStatement
from flforensics.roles.storage import Store, Table
from flforensics.stores.federation import Federation
from flforensics.stores.sqlite import SqliteStore

# U+3000, the ideographic space, is part of a Japanese name's spelling.
_COLLAPSIBLE_WHITESPACE = re.compile(r"[^\S\u3000]+")


def name_table(store: Store) -> Table[Disclosure]:
    """By party."""
    return Table(store, "name", Disclosure)


def get_name_store_path(federation: Federation) -> Path:
    """Return the path of the authority's store, which exists only in the authority's directory."""
    return federation.home(Role.AUTHORITY) / "store.db"


def normalize_name(name: str) -> str:
    """Return the form of `name` that is stored: NFC, with whitespace collapsed."""
    return _COLLAPSIBLE_WHITESPACE.sub(" ", unicodedata.normalize("NFC", name)).strip()


def fold_name(name: str) -> str:
    """Return a comparison key that ignores case, width, composition and invisible characters."""
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).casefold())
    visible = "".join(character for character in folded if not _is_invisible(character))
    return " ".join(visible.split())


def _is_invisible(character: str) -> bool:
    is_variation_selector = "VARIATION SELECTOR" in unicodedata.name(character, "")
    return is_variation_selector or unicodedata.category(character) == "Cf"


def check_name(name: str) -> None:
    """Check that `name` can be stored.

    Raises:
        InputError: `name` is blank, is not valid Unicode, or exceeds 1024 bytes in UTF-8.
    """
    if clip(name) != name:
        raise InputError("a real name must be valid Unicode text of at most 1024 bytes in UTF-8")
    if not fold_name(name):
        raise InputError("a real name must contain a visible character")


def name_digests(directory: Directory) -> dict[str, bytes]:
    records = (event.record.statement.record for event in directory.events)
    return {r.party: r.name for r in records if isinstance(r, KeyStatement) and r.name}


def real_names(federation: Federation, directory: Directory) -> dict[str, str]:
    """Return real names by party. There are none outside the authority's directory."""
    path = get_name_store_path(federation)
    if not path.exists():
        return {}
    with closing(SqliteStore(path, "reader")) as store:
        return resolve_names(directory, name_table(store).scan(), is_authenticated=True)


def assign_name(store: Store, party: str, name: str) -> None:
    """Add or replace the real name of the enrolled `party` in the authority's `store`.

    Raises:
        InputError: `name` cannot be stored.
    """
    name = normalize_name(name)
    check_name(name)
    table = name_table(store)
    stored_name = table.get(party)
    if stored_name is None or stored_name.text != name:
        table.put(hide_text(ASSIGNED_NAME_PREFIX + party, os.urandom, name), party)
