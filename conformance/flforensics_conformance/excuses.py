"""The expected-failures file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from flforensics.errors import InputError
from flforensics_conformance.suite import Case


class Excuses(NamedTuple):
    ids: frozenset[str] = frozenset()
    stale: tuple[str, ...] = ()  # entries that name no vector


def read_excuses(path: Path, cases: Sequence[Case]) -> Excuses:
    """`cases` is the whole suite, so that one file serves any selection."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as that") from error
    ids, stale = set[str](), []
    for line in lines:
        if entry := " ".join(line.partition("#")[0].split()):
            named = {case.id for case in cases if case.matches(entry)}
            ids |= named
            stale += [] if named else [entry]
    return Excuses(frozenset(ids), tuple(stale))
