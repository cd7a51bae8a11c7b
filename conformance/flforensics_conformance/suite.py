"""Read the stored vectors."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from flforensics.errors import InputError
from flforensics_conformance.vector import LEVELS

FORMAT = 1
FILES = "files"

# A wheel has the vectors inside the package, and a checkout has them beside it.
_PACKAGE = Path(__file__).parent
VECTORS = (_PACKAGE if (_PACKAGE / "vectors").is_dir() else _PACKAGE.parent) / "vectors"


def is_stand_in(value: dict[str, Any]) -> bool:
    """Whether this object stands for bytes."""
    is_file = value.keys() == {"file"} and isinstance(value["file"], str)
    return is_file or value.keys() == {"repeat", "length"}


def expand(value: Any, folder: Path) -> Any:
    """With each file and each repeat as hex."""
    if isinstance(value, list):
        return [expand(each, folder) for each in value]
    if not isinstance(value, dict):
        return value
    if not is_stand_in(value):
        return {key: expand(each, folder) for key, each in value.items()}
    if "file" in value:
        if Path(value["file"]).parent != Path(FILES):
            raise InputError(f"a vector names {value['file']}, which is not in {FILES}/")
        return (folder / value["file"]).read_bytes().hex()
    unit, digits = value["repeat"], 2 * value["length"]
    return unit * (digits // len(unit)) + unit[: digits % len(unit)]


@dataclass(frozen=True)
class Case:
    """A stored vector. Its bytes are expanded only when asked for, since some are large."""

    level: str
    name: str
    rules: tuple[str, ...]
    negative: bool
    stored: dict[str, Any]
    folder: Path

    @property
    def id(self) -> str:
        return f"{self.level}/{self.name}"

    @property
    def request(self) -> dict[str, Any]:
        return dict(expand(self.stored["request"], self.folder))

    @property
    def expected(self) -> dict[str, Any]:
        return dict(expand(self.stored["expected"], self.folder))

    def matches(self, glob: str) -> bool:
        """By `level/name` or by name alone, in any letter case."""
        glob = glob.casefold()
        names = (self.id.casefold(), self.name.casefold())
        return any(name == glob or fnmatchcase(name, glob) for name in names)


def _read(path: Path) -> list[Case]:
    try:
        level = json.loads(path.read_bytes())
        if level["format"] != FORMAT:
            raise InputError(f"{path} is in a format that this version cannot read")
        if not all(dict(v["request"]) and dict(v["expected"]) for v in level["vectors"]):
            raise ValueError("a vector asks or expects nothing")
        return [
            Case(path.stem, str(v["name"]), tuple(v["rules"]), v["negative"], v, path.parent)
            for v in level["vectors"]
        ]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} does not hold vectors: {error!r}") from error


def load(folder: Path = VECTORS, levels: Iterable[str] = LEVELS) -> list[Case]:
    """The vectors of those of the levels that the folder has."""
    paths = (folder / f"{level}.json" for level in levels)
    return [case for path in paths if path.is_file() for case in _read(path)]
