"""Reading a Flower App Bundle, and refusing one that holds a key or cannot be reviewed."""

import hashlib
import io
import re
import tomllib
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from flforensics.errors import InputError

MAX_BYTES, MAX_UNPACKED_BYTES = 10 << 20, 100 << 20  # the first is Flower's own limit
# What `flwr build` packs. Anything else, such as bytecode, could run in place of the source.
_SUFFIXES = {".py", ".toml", ".md", ".yaml", ".yml", ".json", ".jsonl"}
_NAMES = {"LICENSE", ".info/CONTENT"}
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY")
_PARTY_FILE = re.compile(r"(^|/)parties/[^/]+/keys/")


@dataclass(frozen=True)
class Bundle:
    content: bytes
    app_id: str  # @publisher/name
    version: str
    sizes: dict[str, int]

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.content).digest()

    @property
    def spec(self) -> str:
        """What `flwr run` calls it."""
        return f"{self.app_id}=={self.version}"


def read_bundle(path: Path) -> Bundle:
    with path.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    try:
        files = _unpack(content)
        for name, data in files.items():
            _check_file(name, data)
        return Bundle(content, *_identity(files), {name: len(data) for name, data in files.items()})
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _unpack(content: bytes) -> dict[str, bytes]:
    if len(content) > MAX_BYTES:
        raise InputError("it is larger than the 10 MiB that Flower accepts")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
                raise InputError("it unpacks to more than 100 MiB")
            if len({entry.filename.casefold() for entry in entries}) < len(entries):
                raise InputError("it holds two files of one name, so a review could miss one")
            return {entry.filename: archive.read(entry) for entry in entries}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(f"it is not a bundle from `flwr build`: {error}") from error


def _check_file(name: str, data: bytes) -> None:
    if _PRIVATE_KEY.search(data) or _PARTY_FILE.search(name):
        raise InputError(f"{name} holds a private key; move it out of the app, and build again")
    path = PurePosixPath(name)
    if str(path) != name or path.is_absolute() or ".." in path.parts or "\\" in name:
        raise InputError(f"{name} is not a plain path inside the app")
    if path.suffix not in _SUFFIXES and name not in _NAMES:
        raise InputError(f"{name} is not a kind of file that `flwr build` packs")


def _identity(files: dict[str, bytes]) -> tuple[str, str]:
    try:
        config = tomllib.loads(files["pyproject.toml"].decode())
        app_id = f"@{config['tool']['flwr']['app']['publisher']}/{config['project']['name']}"
        version = str(config["project"]["version"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError("its pyproject.toml gives no publisher, name and version") from error
    if not re.fullmatch(r"(?a)@[\w.-]+/[\w.-]+==\d+\.\d+\.\d+", f"{app_id}=={version}"):
        raise InputError(f"`flwr run` needs @publisher/name==x.y.z, not {app_id}=={version}")
    return app_id, version
