"""The CBOR profile (ENC-1 to ENC-3): each value has exactly one encoding."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import cbor2

from flforensics.errors import DecodeError, LimitError

T = TypeVar("T")

MAX_BYTES = 64 << 20
MAX_DEPTH = 16
# The largest summary has 2,097,152 items in its arrays, and each tensor is a map and an array.
MAX_ITEMS = 2**21 + 2**18
MAX_CONTAINERS = 2**19

_BYTES, _ARRAY, _MAP, _TAG = 2, 4, 5, 6  # major types
_FALSE, _TRUE = 0xF4, 0xF5
# By a head's additional information: the argument's width, and the least value that needs it.
_LONG_ARGUMENTS = {24: (1, 24), 25: (2, 1 << 8), 26: (4, 1 << 16), 27: (8, 1 << 32)}
# By initial byte: whether that byte is a whole integer or boolean.
_IS_ONE_BYTE_SCALAR = bytes(
    byte in (_FALSE, _TRUE) or (byte >> 5 < _BYTES and byte & 31 < 24) for byte in range(256)
)


def _refuse_tag(*_: object) -> NoReturn:
    raise DecodeError("tags are not allowed")


class _EveryTag(Mapping[int, Any]):
    """Answers every tag, so that none of cbor2's own tag decoders runs."""

    def __getitem__(self, tag: int) -> Any:
        return _refuse_tag

    def __iter__(self) -> Iterator[int]:
        return iter(())

    def __len__(self) -> int:
        return 0


_NO_TAGS = _EveryTag()


def encode(value: object) -> bytes:
    return cbor2.dumps(value, canonical=True)


def encode_ordered(value: object) -> bytes:
    """For values whose maps are in key order already: the same bytes, at a quarter of the cost."""
    return cbor2.dumps(value)


def check_keys(keys: list[Any]) -> None:
    """Python finds the key 1 under `true` and 1.0 as well, so types are checked too."""
    if not {int}.issuperset(map(type, keys)) or (keys and keys[0] < 0):
        raise DecodeError("map keys must be unsigned integers")
    if keys != sorted(keys):
        raise DecodeError("not canonical CBOR: map keys are out of order")


def any_value(value: object) -> object:
    """The type check that admits the whole profile."""
    if type(value) is list:
        for element in value:
            any_value(element)
    elif type(value) is dict:
        check_keys(list(value))
        for element in value.values():
            any_value(element)
    elif type(value) not in (int, bytes, str, bool):
        raise DecodeError(f"{type(value).__name__} is not allowed")
    return value


def check_heads(data: bytes, max_items: int = MAX_ITEMS) -> None:
    """Check the heads of the value in `data` without allocating any of its items.

    An array or map is counted by its declared length, so an oversized one fails at its head.

    Raises:
        LimitError: The value has over `max_items` data items or `MAX_CONTAINERS` containers.
        DecodeError: A head is not canonical, or `data` is not exactly one value.
    """
    offset, read_count, item_count, container_count = 0, 0, 1, 0
    try:
        while read_count < item_count:
            initial_byte = data[offset]
            offset += 1
            read_count += 1
            if _IS_ONE_BYTE_SCALAR[initial_byte]:
                continue
            major_type, argument = initial_byte >> 5, initial_byte & 31
            if major_type >= _TAG or argument > 27:
                raise DecodeError(f"not valid CBOR: initial byte {initial_byte:#x} is not allowed")
            if argument >= 24:
                width, minimum = _LONG_ARGUMENTS[argument]
                end = offset + width
                argument = data[offset] if width == 1 else int.from_bytes(data[offset:end])
                offset = end
                if argument < minimum:
                    raise DecodeError("not canonical CBOR: a head is not the shortest")
            if major_type >= _ARRAY:
                item_count += 2 * argument if major_type == _MAP else argument
                container_count += 1
                if item_count > max_items:
                    raise LimitError(
                        f"a value has {item_count} or more data items; the limit is {max_items}"
                    )
                if container_count > MAX_CONTAINERS:
                    raise LimitError(f"a value has more than {MAX_CONTAINERS} arrays and maps")
            elif major_type >= _BYTES:
                offset += argument
    except IndexError:
        raise DecodeError("not valid CBOR: the value is truncated") from None
    if offset != len(data):
        raise DecodeError(f"not valid CBOR: the value has {offset} bytes, the input {len(data)}")


def decode(data: bytes, read: Callable[[Any], T], max_items: int = MAX_ITEMS) -> T:
    """Parse `data`, type-check it with `read`, and refuse it unless it is canonical.

    `read` must call `check_keys` on the keys of each map that it accepts. `max_items` is the most
    data items that a value accepted by `read` can have.

    Raises:
        DecodeError: `data` is not the canonical encoding of such a value, or exceeds a limit.
    """
    # Each data item takes at least one byte, so a shorter input cannot exceed the limits.
    is_large = len(data) > MAX_CONTAINERS
    if is_large:
        if len(data) > MAX_BYTES:
            raise LimitError(f"{len(data)} bytes is over the limit of {MAX_BYTES}")
        check_heads(data, min(max_items, MAX_ITEMS))
    try:
        value = cbor2.loads(
            data,
            semantic_decoders=_NO_TAGS,
            max_depth=MAX_DEPTH,
            allow_indefinite=False,
            allow_duplicate_keys=False,
            value_sharing=False,
        )
    except cbor2.CBORDecodeError as error:
        raise DecodeError(f"not valid CBOR: {error}") from error
    result = read(value)
    # Encoding again is faster than `check_heads`, but would copy a large value.
    if not is_large and cbor2.dumps(value) != data:
        raise DecodeError("not canonical CBOR")
    return result
