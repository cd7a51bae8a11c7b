"""Encrypted files (FILE-6)."""

import hashlib
from collections.abc import Iterator
from typing import Any

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from nacl.bindings import crypto_box, crypto_scalarmult_base

from flforensics_conformance.generate.plain.cbor import BYTES, cbor, head
from flforensics_conformance.generate.plain.edwards import Key, P, key_of, little
from flforensics_conformance.generate.plain.hashes import flipped, noise, sha256
from flforensics_conformance.vector import Attachment, Vector

MAGIC = cbor(b"FL-Forensics sealed 1")
BLOCK_BYTES = 2**16
READER, OTHER = key_of(noise("reader")), key_of(noise("another reader"))
FILE_KEY, EPHEMERAL = noise("file key"), noise("ephemeral key")
SHORT, LONG = b"some evidence", noise("content", BLOCK_BYTES + 1)


def _box(key: Key) -> dict[str, bytes]:
    """A sealed box, and each step on the way to it."""
    y, sender = key.point[1], crypto_scalarmult_base(EPHEMERAL)
    public = little((1 + y) * pow(1 - y, -1, P) % P)
    nonce = hashlib.blake2b(sender + public, digest_size=24).digest()
    box = sender + crypto_box(FILE_KEY, nonce, public, EPHEMERAL)
    return {"curve25519_key": public, "ephemeral_secret": EPHEMERAL, "nonce": nonce, "box": box}


def _recipient(key: Key) -> dict[int, bytes]:
    return {1: key.id, 2: _box(key)["box"]}


def _start(*recipients: dict[int, bytes]) -> bytes:
    return MAGIC + cbor(cbor({1: list(recipients)}))


def _block(index: int, is_last: bool, content: bytes, key: bytes = FILE_KEY) -> bytes:
    return AESGCM(key).encrypt(index.to_bytes(11) + bytes([is_last]), content, None)


def _vector(name: str, negative: bool, file: bytes, content: bytes | None) -> Vector:
    stored = Attachment("sealed.bin", file) if len(file) > 1024 else file
    request = {"op": "unseal", "seed": READER.seed, "bytes": stored}
    expected: dict[str, Any] = {"opened": content is not None}
    if content is not None:
        expected |= {"length": len(content), "sha256": sha256(content)}
    working = {} if negative else {"file_key": FILE_KEY, **_box(READER)}
    return Vector(name, ("FILE-6",), negative, request, expected, working)


def vectors() -> Iterator[Vector]:
    ours, theirs, full = _recipient(READER), _recipient(OTHER), LONG[:BLOCK_BYTES]
    start, short = _start(ours), _block(0, True, SHORT)
    first, second = _block(0, False, full), _block(1, True, LONG[BLOCK_BYTES:])
    for name, file, content in (
        ("one-short-block", start + short, SHORT),
        ("no-content", start + _block(0, True, b""), b""),
        ("exactly-one-block", start + _block(0, True, full), full),
        ("one-byte-past-a-block", start + first + second, LONG),
        ("second-of-two-recipients", _start(theirs, ours) + short, SHORT),
    ):
        yield _vector(name, False, file, content)
    for name, blocks, content in (
        ("block-changed", flipped(short, 0), b""),
        ("tag-changed", flipped(short), b""),
        ("block-cut-off", short[:-1], b""),
        ("block-shorter-than-a-tag", short[:15], b""),
        ("byte-appended", short + b"\x00", b""),
        ("no-blocks", b"", b""),
        ("last-block-not-marked", _block(0, False, SHORT), b""),
        ("blocks-counted-from-1", _block(1, True, SHORT), b""),
        ("block-under-another-key", _block(0, True, SHORT, noise("another key")), b""),
        ("cut-at-the-end-of-a-block", first, b""),
        ("first-of-two-blocks-changed", flipped(first, 0) + second, b""),
        ("second-of-two-blocks-changed", first + flipped(second, 0), full),
    ):
        yield _vector(name, True, start + blocks, content)
    header = cbor({1: [ours]})
    for name, beginning in {
        "not-a-recipient": _start(theirs),
        "box-changed": _start(ours | {2: flipped(ours[2])}),
        "box-for-another-key": _start(ours | {2: theirs[2]}),
        "first-box-for-the-key-changed": _start(ours | {2: flipped(ours[2])}, ours),
        "ephemeral-key-of-small-order": _start(ours | {2: bytes(32) + ours[2][32:]}),
        "no-recipients": _start(),
        "header-with-an-unknown-key": MAGIC + cbor(cbor({1: [ours], 2: 0})),
        "header-not-in-a-frame": MAGIC + header,
        "frame-length-not-minimal": MAGIC + head(BYTES, len(header), 2) + header,
        "version-2": cbor(b"FL-Forensics sealed 2") + cbor(header),
    }.items():
        yield _vector(name, True, beginning + short, None)
    yield _vector("header-cut-off", True, start[:-1], None)
    yield _vector("no-header", True, MAGIC, None)
