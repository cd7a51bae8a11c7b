"""One organisation's own federation folder, and the keys that it makes there."""

import shutil
from pathlib import Path

from flforensics.errors import InputError
from flforensics.records.base import Role
from flforensics.records.registry import Possession
from flforensics.stores.config import CONFIG_FILE, FORMAT_VERSION, edited_config
from flforensics.stores.federation import Federation
from flforensics.stores.files import TRUST_FILE
from flforensics.stores.keys import KeyFolder, Protection, public_pem, read_public_key, write_secret
from flforensics.stores.master_key import MasterKey
from flforensics.stores.requests import check_party
from flforensics.wire import cose
from flforensics.wire.cose import Signed

STARTER_CONFIG = f"""\
format = {FORMAT_VERSION}

# The certificate that the services' TLS certificates chain to, unless it is a public one.
# ca_file = "ca.pem"

# Where each trust service answers. An address beyond loopback needs https.
# [services]
# registry = "https://registry.example.org:8443"
# time = "https://time.example.org:8443"
# witness = "https://witness.example.org:8443"
# validator-0 = "https://validator-0.example.org:8443"

# Only if this folder runs a service.
# [serve]
# listen = "0.0.0.0:8443"
# tls_cert = "tls.pem"
# tls_key = "tls.key"
"""


def make_private_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "parties").mkdir(mode=0o700, exist_ok=True)
    # Git and Flower's bundler both honour this.
    ignore = folder / ".gitignore"
    lines = ignore.read_bytes().splitlines() if ignore.exists() else []
    if b"parties/" not in lines:
        ignore.write_bytes(b"\n".join([*lines, b"parties/\n"]))


def _furnish(folder: Path, authority: bytes) -> None:
    if not (folder / TRUST_FILE).exists():
        (folder / TRUST_FILE).write_bytes(public_pem(authority))
    if not (folder / CONFIG_FILE).exists():
        (folder / CONFIG_FILE).write_text(STARTER_CONFIG)


def make_authority(folder: Path, protection: Protection) -> bytes:
    keys = KeyFolder(folder / "parties" / Role.AUTHORITY / "keys")
    if (folder / TRUST_FILE).exists() or keys.ids():
        raise InputError(f"{folder} has an authority already; keys are never overwritten")
    make_private_folder(folder)
    authority = keys.generate(protection).public_key
    _furnish(folder, authority)
    return authority


def join(folder: Path, trust: Path | None) -> Federation:
    """Add to the folder whatever it lacks."""
    own = folder / TRUST_FILE
    if trust is None and not own.exists():
        raise InputError(f"{folder} is new, so give the authority's public key with --trust")
    authority = read_public_key(trust or own)
    if own.exists() and read_public_key(own) != authority:
        raise InputError(f"{folder} belongs to another authority than the one in {trust}")
    make_private_folder(folder)
    _furnish(folder, authority)
    return Federation(folder)


def make_key(
    federation: Federation, party: str, role: Role, protection: Protection
) -> Signed[Possession]:
    check_party(party, role)
    config = _config_with(federation, party, role)
    if role is Role.SERVER:
        master_key = MasterKey(federation.storage_key_path(party))
        master_key.create_if_missing(federation.home(party) / "runs")
    signer = federation.keys(party).generate(protection)
    if config is not None:
        replace_file_content((federation.folder / CONFIG_FILE).resolve(), config.encode())
    return cose.sign(Possession(federation.authority, party, role, signer.public_key), signer)


def replace_file_content(path: Path, content: bytes) -> None:
    """Replace the file atomically, since running clients read the config, and keep its mode."""
    temporary_path = path.with_name(f"{path.name}.partial")
    temporary_path.unlink(missing_ok=True)
    write_secret(temporary_path, content)
    shutil.copymode(path, temporary_path)
    temporary_path.replace(path)


def _config_with(federation: Federation, party: str, role: Role) -> str | None:
    """The config's new text, if it has to name this party and does not yet."""
    config, path = federation.config, federation.folder / CONFIG_FILE
    text = path.read_text(encoding="utf-8-sig")
    if role is Role.CLIENT and party not in config.clients:
        return edited_config(path, text, "clients", [*config.clients, party])
    if role is Role.SERVER and config.server not in (party, *federation.local_parties()):
        return edited_config(path, text, "server", party)
    return None
