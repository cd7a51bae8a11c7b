"""CBOR (RFC 8949), written by hand so that it can be written wrongly too."""

from dataclasses import dataclass
from typing import Any

UNSIGNED, NEGATIVE, BYTES, TEXT, ARRAY, MAP, TAG = range(7)
_ADDITIONAL = {1: 24, 2: 25, 4: 26, 8: 27}


@dataclass(frozen=True)
class Raw:
    """Bytes that stand for an item as they are."""

    data: bytes


def head(major: int, argument: int, width: int | None = None) -> bytes:
    """The shortest head, unless `width` says how many bytes hold the argument."""
    if width is None and argument < 24:
        return bytes([major << 5 | argument])
    width = width or next(width for width in _ADDITIONAL if argument < 256**width)
    return bytes([major << 5 | _ADDITIONAL[width]]) + argument.to_bytes(width)


def pairs(*entries: tuple[Any, Any]) -> Raw:
    """A map with its entries in the order given."""
    return Raw(head(MAP, len(entries)) + b"".join(cbor(k) + cbor(v) for k, v in entries))


def cbor(value: Any) -> bytes:
    match value:
        case Raw(data):
            return data
        case bool():
            return b"\xf5" if value else b"\xf4"
        case None:
            return b"\xf6"
        case int():
            return head(UNSIGNED, value) if value >= 0 else head(NEGATIVE, -1 - value)
        case bytes():
            return head(BYTES, len(value)) + value
        case str():
            return head(TEXT, len(value.encode())) + value.encode()
        case list():
            return head(ARRAY, len(value)) + b"".join(map(cbor, value))
    return pairs(*sorted(value.items(), key=lambda entry: cbor(entry[0]))).data


def runs(data: bytes, unit: bytes = b"") -> list[tuple[bytes, int]]:
    """`data` as pieces with how often each repeats, so that a long run of `unit` stays short."""
    start = data.find(unit * 16) if unit else -1
    if start < 0:
        return [(data, 1)]
    end = start
    for step in (unit * 4096, unit):
        while data.startswith(step, end):
            end += len(step)
    pieces = ((data[:start], 1), (unit, (end - start) // len(unit)), (data[end:], 1))
    return [piece for piece in pieces if piece[0]]
