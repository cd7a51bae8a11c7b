"""Signed records: untagged COSE_Sign1 (RFC 9052) around a `Record` (ENC-4, ENC-5, ENC-7)."""

from collections import deque
from functools import lru_cache
from typing import Any, ClassVar, Generic, TypeVar, cast
from weakref import ref

from flforensics.errors import DecodeError, LimitError
from flforensics.wire import cbor, ed25519
from flforensics.wire.hashing import sha256
from flforensics.wire.schema import Codec, Struct, members

VERSION = 1
ALGORITHM, CONTENT_TYPE, KEY_ID = 1, 3, 4
ED25519 = -19
_DEFAULT_MAX_BYTES = 1 << 20
_ENVELOPE_ITEMS, _PROTECTED_ITEMS = 5, 7  # CBOR data items

RECORD_TYPES: dict[str, type["Record"]] = {}


class Record(Struct):
    """A structure that is signed. `author` is the role that signs it."""

    author: ClassVar[str]
    content_type: ClassVar[str]
    # More than its largest valid envelope. Each level of nesting copies the bytes twice.
    max_bytes: ClassVar[int] = _DEFAULT_MAX_BYTES

    def __init_subclass__(cls, author: str | None = None) -> None:
        super().__init_subclass__()
        if author is not None:
            cls.author = author
            cls.content_type = f"application/flf.{cls.tag}.v{VERSION}"
            RECORD_TYPES[cls.content_type] = cls


R = TypeVar("R", bound=Record)
R_co = TypeVar("R_co", bound=Record, covariant=True)


def to_be_signed(protected: bytes, payload: bytes) -> bytes:
    return cbor.encode_ordered(["Signature1", protected, b"", payload])


class Signed(Generic[R_co]):
    """A well-formed record with a signature that is still to be checked."""

    __slots__ = ("__weakref__", "_message", "_signed_by", "id", "key_id", "raw", "record")

    def __init__(self, raw: bytes, message: bytes, key_id: bytes, record: R_co) -> None:
        self.raw = raw
        self.id = sha256(message)
        self.key_id = key_id
        self.record = record
        self._message = message
        self._signed_by: bytes | None = None

    def is_signed_by(self, public_key: bytes) -> bool:
        if public_key == self._signed_by:
            return True
        named = ed25519.key_id(public_key) == self.key_id
        if named and ed25519.verify(public_key, *self.proof):
            self.confirm(public_key)
            return True
        return False

    @property
    def proof(self) -> tuple[bytes, bytes]:
        """The bytes that were signed, and the signature."""
        return self._message, self.raw[-64:]

    def confirm(self, public_key: bytes) -> None:
        """Only for a caller that has verified `proof` under the key that this record names."""
        self._signed_by = public_key

    def of(self, cls: type[R]) -> "Signed[R] | None":
        """This record, if it is of that type."""
        return cast("Signed[R]", self) if isinstance(self.record, cls) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signed) and other.raw == self.raw

    def __hash__(self) -> int:
        return hash(self.raw)

    def __repr__(self) -> str:
        return f"<{self.record.tag} {self.id.hex()[:12]}>"

    @staticmethod
    def codec(hint: Any) -> Codec:
        """As a field, a signed record is a byte string that holds its envelope."""
        expected = members(hint)

        def read(value: Any) -> Signed[Any]:
            if type(value) is not bytes:
                raise DecodeError("expected a signed record")
            return parse(value, *expected)

        names = [f"signed-{cls.tag}" for cls in expected]
        return Codec(read, lambda signed: signed.raw, " / ".join(f"bstr .cbor {n}" for n in names))


def sign(record: R, signer: ed25519.Signer) -> Signed[R]:
    protected, payload = _protect(record.content_type, signer.public_key), record.encode()
    signature = signer.sign(to_be_signed(protected, payload))
    # Parsing it back ensures that we never hand out what a peer could not read.
    return parse(cbor.encode_ordered([protected, {}, payload, signature]), type(record))


class _Shared:
    """One record reaches a party by several routes. Sharing the object checks its signature once.

    It holds small records only: the latest, and all that are still in use. A `WeakValueDictionary`
    would add a twelfth to an audit's time.
    """

    LATEST, RECORD_BYTES = 4096, 4096

    def __init__(self) -> None:
        self.by_raw: dict[bytes, ref[Signed[Any]]] = {}
        self._latest: deque[Signed[Any]] = deque(maxlen=self.LATEST)
        self._sweep_at = 2 * self.LATEST

    def add(self, signed: Signed[Any]) -> None:
        if len(signed.raw) <= self.RECORD_BYTES:
            self.by_raw[signed.raw] = ref(signed)
            self._latest.append(signed)
            if len(self.by_raw) > self._sweep_at:
                # Of a copy, since another thread may be adding.
                self.by_raw = {raw: to for raw, to in self.by_raw.copy().items() if to()}
                self._sweep_at = 2 * max(self.LATEST, len(self.by_raw))


_SHARED = _Shared()


def parse(raw: bytes, *expected: type[R]) -> Signed[R]:
    known = _SHARED.by_raw.get(raw)
    if known and (signed := known()) is not None and isinstance(signed.record, expected):
        return signed
    if len(raw) > _DEFAULT_MAX_BYTES:
        _check_size(raw, *expected)
    protected, payload = cbor.decode(raw, _read_envelope, _ENVELOPE_ITEMS)
    cls, key_id = _unprotect(protected)
    if not issubclass(cls, expected):
        raise DecodeError(f"expected {' or '.join(c.tag for c in expected)}, found {cls.tag}")
    if len(raw) > _DEFAULT_MAX_BYTES:
        _check_size(raw, cls)
    record = cls.decode(payload)  # first, so that a payload that is refused is not copied
    signed = Signed(raw, to_be_signed(protected, payload), key_id, record)
    _SHARED.add(signed)
    return signed


def _check_size(raw: bytes, *expected: type[Record]) -> None:
    max_bytes = max(cls.max_bytes for cls in RECORD_TYPES.values() if issubclass(cls, expected))
    if len(raw) > max_bytes:
        raise LimitError(f"a signed record has {len(raw)} bytes; the limit here is {max_bytes}")


def _read_envelope(value: Any) -> tuple[bytes, bytes]:
    if type(value) is list and len(value) == 4:
        protected, unprotected, payload, signature = value
        are_bytes = type(protected) is type(payload) is type(signature) is bytes
        if are_bytes and unprotected == {} and len(signature) == 64:
            return protected, payload
    raise DecodeError("not a COSE_Sign1 with no unprotected header and a 64-byte signature")


@lru_cache(maxsize=4096)
def _protect(content_type: str, public_key: bytes) -> bytes:
    key_id = ed25519.key_id(public_key)
    return cbor.encode({ALGORITHM: ED25519, CONTENT_TYPE: content_type, KEY_ID: key_id})


@lru_cache(maxsize=4096)
def _unprotect(protected: bytes) -> tuple[type[Record], bytes]:
    match cbor.decode(protected, cbor.any_value, _PROTECTED_ITEMS):
        case {1: int(algorithm), 3: str(content_type), 4: bytes(key_id), **others} if not others:
            if algorithm != ED25519 or len(key_id) != 16:
                raise DecodeError("the algorithm must be Ed25519 (-19), with a 16-byte key id")
            if content_type not in RECORD_TYPES:
                raise DecodeError(f"unknown record type or version {content_type[:80]!r}")
            return RECORD_TYPES[content_type], key_id
    raise DecodeError("the protected header must hold exactly algorithm, content type and key id")
