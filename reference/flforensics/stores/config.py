"""`flf.toml`: where the services answer, and who this folder's parties are."""

import ipaddress
import re
import tomllib
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tomli_w

from flforensics.errors import InputError
from flforensics.records import rfc3161
from flforensics.records.base import PARTY_PATTERN
from flforensics.stores.toml import build, check_format_version, parse_toml

CONFIG_FILE = "flf.toml"
FORMAT_VERSION = 1
MAX_PATIENCE_S = 7 * 86_400


@dataclass(frozen=True)
class Serve:
    """How a service in this folder listens. Paths are relative to the folder."""

    listen: str = ""  # HOST:PORT; by default the service's own address, if that is loopback
    tls_cert: str = ""
    tls_key: str = ""
    rate_per_s: float = 2000

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InputError("give both tls_cert and tls_key, or neither")
        if not self.rate_per_s >= 1:
            raise InputError("rate_per_s must be at least 1")
        if self.listen and not _endpoint(f"//{self.listen}")[1]:
            raise InputError("listen must look like HOST:PORT")


@dataclass(frozen=True)
class Config:
    format: int = FORMAT_VERSION
    server: str = "server"
    patience_s: float = 60.0
    ca_file: str = ""
    clients: list[str] = field(default_factory=list)
    services: dict[str, str] = field(default_factory=dict)
    serve: Serve = Serve()

    def __post_init__(self) -> None:
        if not 0 <= self.patience_s <= MAX_PATIENCE_S:
            raise InputError(f"patience_s must be from 0 to {MAX_PATIENCE_S} seconds")
        for name in (self.server, *self.clients, *self.services):
            if not is_party(name):
                raise InputError(f"{name!r} is not one of the pseudonyms, which look like client-0")
        if len(set(self.clients)) < len(self.clients):
            raise InputError("a client is listed twice, so two partitions would share its key")
        for name, url in self.services.items():
            _check_url(name, url)

    def url(self, party: str) -> str:
        if party not in self.services:
            raise InputError(f"{CONFIG_FILE} has no address for {party} under [services]")
        return self.services[party]

    def dumps(self) -> str:
        return tomli_w.dumps(_without_blanks(asdict(self)))


def _without_blanks(table: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in table.items() if value != ""}
    return {k: _without_blanks(v) if isinstance(v, dict) else v for k, v in kept.items()}


def read_config(path: Path) -> Config:
    return _parsed(path, path.read_bytes())


@lru_cache(maxsize=4)
def _parsed(path: Path, content: bytes) -> Config:
    """The mod reads the config for each message, and it has a line for each client."""
    table = parse_toml(path, content)
    check_format_version(path, "format", table.get("format", FORMAT_VERSION), FORMAT_VERSION)
    _check_key_sections(path, table)
    return build(Config, str(path), table)


def _check_key_sections(path: Path, table: dict[str, Any]) -> None:
    """In TOML, a line appended to the file belongs to the last section."""
    top_level_keys = {each.name for each in fields(Config)}
    serve_keys = {each.name for each in fields(Serve)}
    for section in ("", "services", "serve"):
        entries = table.get(section) if section else table
        for key, value in entries.items() if isinstance(entries, dict) else ():
            if section == "services" and is_party(key) and "://" in str(value):
                continue  # a service may be named like a setting
            if section and key in top_level_keys:
                raise InputError(f"{path}: {key} is under [{section}]; move it above all sections")
            if section != "serve" and key in serve_keys:
                raise InputError(f"{path}: {key} belongs under [serve]")


def edited_config(path: Path, text: str, name: str, value: str | list[str]) -> str:
    """`text` with one top-level setting changed, and the operator's comments left in place."""
    wanted = tomllib.loads(text) | {name: value}
    line = tomli_w.dumps({name: value}).rstrip()
    pattern = rf"""(?m)^[ \t]*{name}\s*=\s*(\[[^]]*]|"[^"]*"|'[^']*')"""
    edited, count = re.subn(pattern, line, text, count=1)
    edited = edited if count else f"{line}\n{text}"
    with suppress(ValueError):
        if tomllib.loads(edited) == wanted:
            return edited
    raise InputError(f"cannot edit {path}; set {name} = {value} there, and try again")


def is_party(name: str) -> bool:
    return len(name) <= 64 and re.fullmatch(PARTY_PATTERN, name) is not None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _endpoint(url: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(url)
        return parts.hostname or "", parts.port
    except ValueError:
        return "", None


def host_and_port(url: str) -> tuple[str, int]:
    host, port = _endpoint(url)
    return host, port or (443 if url.lower().startswith("https") else 80)


def _check_url(name: str, url: str) -> None:
    host = _endpoint(url)[0]
    if not host or not re.fullmatch(r"(?ai)https?://[\w.:\[\]-]+(/[\w./~-]*)?", url):
        raise InputError(f"the address of {name} must look like https://HOST:PORT")
    # An RFC 3161 request is a bare hash, and its answer is signed.
    if not (url.lower().startswith("https") or is_loopback(host) or name == rfc3161.PEER):
        raise InputError(f"{name} is not on loopback, so its address must start with https://")
