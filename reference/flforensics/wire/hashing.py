from hashlib import sha256 as _sha256

from flforensics.wire import cbor

ZERO = bytes(32)
CHUNK_BYTES = 1 << 20  # of a tensor, in a digest and in a file


def sha256(data: bytes) -> bytes:
    return _sha256(data).digest()


def labelled(label: str, *values: object) -> bytes:
    """A digest that cannot be taken for one made under another label (ENC-9)."""
    return sha256(cbor.encode([f"flf/1/{label}", *values]))
