"""A request file: all that a party hands the authority, a public key with proof of possession."""

import base64
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path

import tomli_w

from flforensics.errors import DecodeError, InputError
from flforensics.records import rfc3161
from flforensics.records.base import REGISTRY, Role
from flforensics.records.registry import Possession
from flforensics.stores.config import is_party
from flforensics.stores.toml import build, check_format_version, read_toml
from flforensics.wire import cose, ed25519
from flforensics.wire.cose import Signed

FORMAT_VERSION = 1
MAX_BYTES = 8192
_HEADING = "# An FL-Forensics key request, for the authority. It holds no secret.\n"


@dataclass(frozen=True)
class _File:
    """Party, role and key id repeat what `possession` says, for a person to read."""

    key_request: int
    party: str
    role: str
    key: str
    possession: str


def check_party(party: str, role: Role) -> None:
    if not is_party(party):
        raise InputError(f"{party!r} is no party name: use up to 64 of a-z, 0-9 and -")
    if (party == REGISTRY) != (role is Role.REGISTRY):
        raise InputError(f"the registry, and no other party, is named {REGISTRY!r}")
    if Role.AUTHORITY in (party, role):
        raise InputError("the authority is not enrolled: its key is the trust root")
    if party == rfc3161.PEER:
        raise InputError(f"the name {party!r} is kept for an RFC 3161 authority's address")


def _describe(record: Possession) -> tuple[str, str, str]:
    return record.party, record.role.value, ed25519.key_id(record.public_key).hex()


def request_text(signed: Signed[Possession]) -> str:
    # Short lines survive e-mail.
    proof = textwrap.fill(base64.b64encode(signed.raw).decode(), 64) + "\n"
    file = _File(FORMAT_VERSION, *_describe(signed.record), proof)
    return _HEADING + tomli_w.dumps(asdict(file), multiline_strings=True)


def read_request(path: Path, authority: bytes) -> Possession:
    """The record, once its proof holds and it is meant for this authority."""
    if not path.is_file():
        raise InputError(f"there is no request file {path}")
    unreadable = InputError(f"{path} is not a key request; `flf keys new` writes one")
    try:
        table = read_toml(path) if path.stat().st_size <= MAX_BYTES else {}
    except InputError as error:
        raise unreadable from error
    if "key_request" not in table:
        raise unreadable
    check_format_version(path, "key_request", table["key_request"], FORMAT_VERSION)
    file = build(_File, str(path), table)
    try:
        raw = base64.b64decode("".join(file.possession.split()), validate=True)
        signed = cose.parse(raw, Possession)
    except (ValueError, DecodeError) as error:
        raise InputError(f"{path}: the proof of possession is damaged: {error}") from error
    record = signed.record
    if not (ed25519.is_valid_key(record.public_key) and signed.is_signed_by(record.public_key)):
        raise InputError(f"{path}: the proof of possession is not signed by the key that it names")
    if (file.party, file.role, file.key) != _describe(record):
        raise InputError(f"{path} was edited: it is signed for {', '.join(_describe(record))}")
    if record.authority != authority:
        raise InputError(f"{path} was made for another authority; check its maker's trust.pub")
    check_party(record.party, record.role)
    return record
