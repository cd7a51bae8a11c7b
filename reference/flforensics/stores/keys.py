"""Key files: PKCS#8 and SubjectPublicKeyInfo, in PEM."""

import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from flforensics.errors import InputError
from flforensics.wire.ed25519 import SeedSigner, Signer, key_id

PASSPHRASE = "FLF_PASSPHRASE"
_IN_FILE, _ON_TOKEN = ".pem", ".pkcs11"
_KEY_FILE = re.compile(r"[0-9a-f]{32}\.(pem|pkcs11)")
_ENCRYPTED = b"BEGIN ENCRYPTED PRIVATE KEY"

# Set in a process that runs no application code, which may therefore stay logged in to a token.
EXCLUSIVE_TOKEN_USE = threading.Event()


def write_secret(path: Path, secret: bytes) -> None:
    """Readable by its owner alone, on disk when we return, and never over another file."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            file.write(secret)
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            path.unlink()  # a truncated file would count as the party's newest key
            raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def public_pem(public_key: bytes) -> bytes:
    key = Ed25519PublicKey.from_public_bytes(public_key)
    return key.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)


def read_public_key(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            key = pem.load_pem_public_key(file.read(1 << 16))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    except OSError as error:
        raise InputError(
            f"cannot read the authority's public key {path}: {error.strerror}; "
            "the authority hands it out as trust.pub"
        ) from error
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(f"{path} is not an Ed25519 public key in PEM form")
    return key.public_bytes_raw()


@dataclass(frozen=True)
class Token:
    """A PKCS#11 token, and the library that speaks to it."""

    module: str
    label: str


# How a new key is kept: on a token, in a file under a passphrase, or in a plain file.
Protection = Token | str | None
AskPassphrase = Callable[[Path], str | None]  # given the folder of keys


class KeyFolder:
    """One party's private keys, each in a file named by its key id."""

    def __init__(self, folder: Path, ask: AskPassphrase | None = None) -> None:
        self.folder, self._ask = folder, ask
        self._signers: dict[bytes, Signer] = {}

    def generate(self, protection: Protection = None) -> Signer:
        signer: Signer
        if isinstance(protection, Token):
            from flforensics.stores import hsm

            signer, pointer = hsm.generate(protection.module, protection.label)
            suffix, content = _ON_TOKEN, pointer.dumps().encode()
        else:
            if protection is not None:
                self._check_passphrase(protection)
            key = Ed25519PrivateKey.generate()
            signer = SeedSigner(key.private_bytes_raw())
            cipher = (
                pem.NoEncryption()
                if protection is None
                else pem.BestAvailableEncryption(os.fsencode(protection))
            )
            suffix = _IN_FILE
            content = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, cipher)
        write_secret(self.folder / f"{key_id(signer.public_key).hex()}{suffix}", content)
        return signer

    def find_encrypted_key(self) -> Path | None:
        """Return the newest key file that has a passphrase, if any."""
        return next((path for path in self._paths() if _ENCRYPTED in path.read_bytes()), None)

    def _check_passphrase(self, passphrase: str) -> None:
        """A process has one passphrase, and needs the old key until its last round is anchored."""
        if (path := self.find_encrypted_key()) is None:
            return
        try:
            pem.load_pem_private_key(path.read_bytes(), os.fsencode(passphrase))
        except ValueError:
            raise InputError(
                f"the passphrase does not open the existing key {path}, and a party's keys share "
                "one passphrase. To use another, first move its encrypted key files elsewhere"
            ) from None

    def _paths(self) -> list[Path]:
        paths = (path for path in self.folder.glob("*") if _KEY_FILE.fullmatch(path.name))
        return sorted(paths, key=lambda path: -path.stat().st_mtime_ns)

    def ids(self) -> list[bytes]:
        """Newest first."""
        return [bytes.fromhex(path.stem) for path in self._paths()]

    def newest_protection(self) -> Token | bool:
        """The newest key's token, or else whether that key has a passphrase."""
        for path in self._paths()[:1]:
            if path.suffix == _IN_FILE:
                return _ENCRYPTED in path.read_bytes()
            from flforensics.stores import hsm

            pointer = hsm.read_pointer(path)
            return Token(pointer.module, pointer.token)
        return False

    def get(self, id_: bytes) -> Signer | None:
        for suffix in (_IN_FILE, _ON_TOKEN):
            if id_ not in self._signers and (path := self.folder / (id_.hex() + suffix)).exists():
                signer = self._open(path)
                if key_id(signer.public_key) != id_:
                    raise InputError(f"{path} holds another key than the one that it is named for")
                self._signers[id_] = signer
        return self._signers.get(id_)

    def _open(self, path: Path) -> Signer:
        if path.suffix == _ON_TOKEN:
            from flforensics.stores import hsm

            return hsm.TokenSigner(hsm.read_pointer(path))
        content = path.read_bytes()
        passphrase = self._passphrase(path) if _ENCRYPTED in content else None
        try:
            key = pem.load_pem_private_key(content, passphrase)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            if passphrase:
                raise InputError(f"wrong passphrase for {path}; check {PASSPHRASE}") from None
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise InputError(f"{path} is not an Ed25519 private key in PEM form")
        return SeedSigner(key.private_bytes_raw())

    def _passphrase(self, path: Path) -> bytes:
        passphrase = os.environ.get(PASSPHRASE) or (self._ask and self._ask(self.folder))
        if not passphrase:
            raise InputError(f"{path} is under a passphrase; set {PASSPHRASE}")
        return os.fsencode(passphrase)
