"""Keys that are made on a PKCS#11 token and never leave it."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from flforensics.errors import InputError, missing_extra
from flforensics.stores.keys import EXCLUSIVE_TOKEN_USE
from flforensics.stores.toml import build, check_format_version, read_toml
from flforensics.wire import ed25519

try:
    import pkcs11
    from pkcs11 import Attribute, KeyType, Mechanism, MechanismFlag, ObjectClass, _pkcs11
except ImportError as error:
    raise missing_extra("a key on a token", "pkcs11") from error

T = TypeVar("T")

FORMAT_VERSION = 1
PIN = "FLF_PKCS11_PIN"
_ED25519_OID = bytes.fromhex("06032b6570")
_BAD_PIN = (pkcs11.PinIncorrect, pkcs11.PinInvalid, pkcs11.PinLenRange)

# A login belongs to the whole process, and a session takes one operation at a time.
_lock = threading.Lock()
_sessions: dict[tuple[str, str], Any] = {}
_attached_libraries: dict[str, Any] = {}
_refused_pins: set[tuple[str, str, str]] = set()


@dataclass(frozen=True)
class Pointer:
    """Stands in a key folder for a key on a token. It holds no secret."""

    module: str
    token: str
    object_id: str
    public_key: str
    format: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        try:
            bytes.fromhex(self.object_id), bytes.fromhex(self.public_key)
        except ValueError:
            raise InputError("object_id and public_key must be hexadecimal") from None

    def dumps(self) -> str:
        return tomli_w.dumps(asdict(self))


def read_pointer(path: Path) -> Pointer:
    table = read_toml(path)
    check_format_version(path, "format", table.get("format", FORMAT_VERSION), FORMAT_VERSION)
    return build(Pointer, str(path), table)


def _load_library(module: str) -> Any:
    """Return the library at the path `module`, whether or not this process has initialized it."""
    try:
        return pkcs11.lib(module)
    except pkcs11.PKCS11Error as error:
        # CKR_CRYPTOKI_ALREADY_INITIALIZED has no exception class.
        if "already initialized" not in str(error):
            raise
    # python-pkcs11 caches libraries by path string, so a symlink or another binding makes it
    # call C_Initialize twice. `__new__` alone loads the function table, and never finalizes.
    if module not in _attached_libraries:
        library_type: Any = _pkcs11.lib
        _attached_libraries[module] = library_type.__new__(library_type, module)
    return _attached_libraries[module]


def _open_session(module: str, label: str) -> Any:
    """Open an authenticated session. Closing it logs out only if opening it logged in."""
    token = _load_library(module).get_token(token_label=label)
    with ExitStack() as stack:
        session = stack.enter_context(token.open(rw=True))
        # Private objects are visible only while the process is logged in.
        if list(session.get_objects({Attribute.PRIVATE: True})):
            stack.pop_all()
            return session
    if not (pin := os.environ.get(PIN)):
        raise InputError(f"set {PIN} to the PIN of the token {label!r}")
    # A service tries again every few seconds, which would soon lock the token.
    attempt = (os.path.realpath(module), label, pin)
    if attempt not in _refused_pins:
        try:
            return token.open(rw=True, user_pin=pin)
        except pkcs11.UserAlreadyLoggedIn:  # the token has no private object yet
            return token.open(rw=True)
        except _BAD_PIN:
            _refused_pins.add(attempt)
    raise InputError(f"the token {label!r} refuses the PIN in {PIN}")


def _use(module: str, label: str, operation: Callable[[Any], T]) -> T:
    """Run `operation`, and restore the login state: a login of ours would fail the app's own."""
    with _lock:
        session = _sessions.pop((module, label), None)
        try:
            session = session or _open_session(module, label)
            result = operation(session)
            if EXCLUSIVE_TOKEN_USE.is_set():
                _sessions[module, label], session = session, None
            return result
        except RuntimeError as error:  # which every error of the library is
            cause = f"{type(error).__name__} {error}".strip()
            raise InputError(f"cannot use the token {label!r} through {module}: {cause}") from error
        finally:
            # After an error the next call logs in again, in case the token has been reinserted.
            if session is not None:
                with suppress(RuntimeError):
                    session.close()


class TokenSigner:
    def __init__(self, pointer: Pointer) -> None:
        self._pointer = pointer
        self.public_key = bytes.fromhex(pointer.public_key)
        _use(pointer.module, pointer.token, self._find)

    def _find(self, session: Any) -> Any:
        return session.get_key(ObjectClass.PRIVATE_KEY, id=bytes.fromhex(self._pointer.object_id))

    def sign(self, message: bytes) -> bytes:
        signature: bytes = _use(
            self._pointer.module,
            self._pointer.token,
            lambda session: self._find(session).sign(message, mechanism=Mechanism.EDDSA),
        )
        # What is signed is stored and sent again for ever, so it must be right the first time.
        if not ed25519.verify(self.public_key, message, signature):
            raise InputError(f"the token {self._pointer.token!r} signed with another key")
        return signature


def generate(module: str, label: str) -> tuple[TokenSigner, Pointer]:
    object_id = os.urandom(16)

    def make(session: Any) -> bytes:
        curve = session.create_domain_parameters(
            KeyType.EC_EDWARDS, {Attribute.EC_PARAMS: _ED25519_OID}, local=True
        )
        public, _ = curve.generate_keypair(
            id=object_id,
            label=f"flf-{object_id.hex()[:12]}",
            store=True,
            mechanism=Mechanism.EC_EDWARDS_KEY_PAIR_GEN,
            capabilities=MechanismFlag.SIGN | MechanismFlag.VERIFY,
            private_template={Attribute.SENSITIVE: True, Attribute.EXTRACTABLE: False},
        )
        # Some tokens wrap the point in a DER octet string.
        return bytes(public[Attribute.EC_POINT][-32:])

    pointer = Pointer(module, label, object_id.hex(), _use(module, label, make).hex())
    return TokenSigner(pointer), pointer
