"""A stream encrypted to some Ed25519 keys, readable from any offset (FILE-6)."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Annotated, Any, cast

from nacl import bindings
from nacl.exceptions import CryptoError

from flforensics.errors import DecodeError, InputError
from flforensics.wire import cbor
from flforensics.wire.ed25519 import SeedSigner, Signer, key_id
from flforensics.wire.frames import read_frames
from flforensics.wire.schema import Id, Limit, Struct

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

SIGNATURE = cbor.encode(b"FL-Forensics sealed 1")
BLOCK_BYTES, TAG_BYTES = 1 << 16, 16
_MAX_HEADER_BYTES = 1 << 15  # more than 256 recipients need


class Recipient(Struct):
    key_id: Id
    box: Annotated[bytes, Limit(80, 80)]  # the file's key, in a libsodium sealed box


class SealedHeader(Struct):
    recipients: Annotated[tuple[Recipient, ...], Limit(1, 256)]


def _cipher(secret: bytes) -> "AESGCM":
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(secret)


def _nonce(index: int, is_last: bool) -> bytes:
    """The flag makes a stream that is cut at a block's end fail too."""
    return index.to_bytes(11) + bytes([is_last])


class _Writer:
    def __init__(self, sink: IO[bytes], secret: bytes) -> None:
        self._sink, self._cipher = sink, _cipher(secret)
        self._pending, self._index = bytearray(), 0

    def write(self, data: bytes) -> int:
        self._pending += data
        while len(self._pending) > BLOCK_BYTES:
            self.emit(is_last=False)
        return len(data)

    def emit(self, is_last: bool) -> None:
        block = self._pending[:BLOCK_BYTES]
        self._sink.write(self._cipher.encrypt(_nonce(self._index, is_last), block, None))
        del self._pending[:BLOCK_BYTES]
        self._index += 1


@contextmanager
def sealing(
    sink: IO[bytes], public_keys: Sequence[bytes], random: Callable[[int], bytes]
) -> Iterator[IO[bytes]]:
    secret, to_curve = random(32), bindings.crypto_sign_ed25519_pk_to_curve25519
    boxes = (
        Recipient(key_id(k), bindings.crypto_box_seal(secret, to_curve(k))) for k in public_keys
    )
    sink.write(SIGNATURE + cbor.encode(SealedHeader(tuple(boxes)).encode()))
    writer = _Writer(sink, secret)
    yield cast(IO[bytes], writer)
    writer.emit(is_last=True)


class _Reader(io.RawIOBase):
    """A damaged block ends the stream, so that the file reads as one that was cut off there."""

    def __init__(self, source: IO[bytes], secret: bytes) -> None:
        self._source, self._cipher, self._position = source, _cipher(secret), 0
        self._start = source.tell()
        self._blocks = -(-(source.seek(0, io.SEEK_END) - self._start) // (BLOCK_BYTES + TAG_BYTES))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        from cryptography.exceptions import InvalidTag

        index, within = divmod(self._position, BLOCK_BYTES)
        if index >= self._blocks:
            return 0
        self._source.seek(self._start + index * (BLOCK_BYTES + TAG_BYTES))
        sealed = self._source.read(BLOCK_BYTES + TAG_BYTES)
        try:
            block = self._cipher.decrypt(_nonce(index, index == self._blocks - 1), sealed, None)
        except InvalidTag:
            return 0
        part = memoryview(block)[within : within + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def close(self) -> None:
        self._source.close()
        super().close()


def unsealed(name: str, source: IO[bytes], keyring: Callable[[bytes], Signer | None]) -> IO[bytes]:
    """The content of `source`: itself, from its start, if it is not sealed."""
    try:
        if source.read(len(SIGNATURE)) != SIGNATURE:
            source.seek(0)
            return source
        _, header = next(read_frames(source, _MAX_HEADER_BYTES), (b"", b""))
        recipients = SealedHeader.decode(header).recipients
        for recipient in recipients:
            if isinstance(key := keyring(recipient.key_id), SeedSigner):
                return io.BufferedReader(_Reader(source, key.unseal(recipient.box)), BLOCK_BYTES)
        raise InputError(
            f"{name} is encrypted to the key {recipients[0].key_id.hex()}; "
            "name the folder that holds its key file with --federation"
        )
    except (DecodeError, CryptoError) as error:
        source.close()
        raise InputError(f"{name} is encrypted, and its header is damaged") from error
    except BaseException:
        source.close()
        raise
