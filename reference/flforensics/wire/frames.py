"""A CBOR sequence (RFC 8742) of byte strings, read without holding more than one (FILE-1)."""

from collections.abc import Iterator
from typing import IO

from flforensics.errors import DecodeError
from flforensics.wire import cbor

_BYTE_STRING = 0x40
# Initial byte: how many bytes hold the length, and the least length that needs them.
_LONG_HEADS = {0x58: (1, 24), 0x59: (2, 1 << 8), 0x5A: (4, 1 << 16)}


def frame_head(size: int) -> bytes:
    """A byte string's head is its length as an integer, under another major type."""
    length = cbor.encode(size)
    return bytes([length[0] | _BYTE_STRING]) + length[1:]


def read_frames(
    stream: IO[bytes], max_bytes: int = cbor.MAX_BYTES
) -> Iterator[tuple[bytes, bytes]]:
    """Yield each byte string's head and content.

    Raises:
        DecodeError: A frame is not a whole byte string with the shortest head, or has more than
            `max_bytes` bytes.
    """
    while head := stream.read(1):
        size = head[0] - _BYTE_STRING
        if head[0] in _LONG_HEADS:
            width, least = _LONG_HEADS[head[0]]
            head += stream.read(width)
            size = int.from_bytes(head[1:])
            if len(head) <= width or not least <= size <= max_bytes:
                raise DecodeError("a frame's length is cut off, not minimal or over the limit")
        elif not 0 <= size < 24:
            raise DecodeError("a frame is not a byte string")
        # No local variable holds the content, so that the caller can free a large frame.
        yield head, _read_exactly(stream, size)


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    content = stream.read(size)
    if len(content) < size:
        raise DecodeError("the last frame is cut off")
    return content
