"""Structures whose encoder, decoder and CDDL all follow from their annotations.

A `Struct` is a CBOR map. Its n-th field has the key n, counted from 1, and a field that is `None`
is left out. A choice between structures is the pair `[tag, map]`.
"""

import dataclasses
import functools
import re
import types
import typing
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any, NamedTuple, Self, dataclass_transform

from flforensics.errors import DecodeError
from flforensics.wire import cbor

INT_MAX = 2**63 - 1
T = typing.TypeVar("T")
_new, _set = object.__new__, object.__setattr__  # structures are frozen


def cache(build: Callable[[type[Any]], T]) -> Callable[[type[Any]], T]:
    """`functools.cache`, typed so that mypy sees that a class is hashable."""
    return typing.cast(Callable[[type[Any]], T], functools.cache(build))


class Limit(NamedTuple):
    """Bounds an integer's value, or the length of bytes, UTF-8 text or an array."""

    low: int
    high: int
    pattern: str | None = None


class Codec(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any], Any]
    cddl: str
    max_items: int = 1  # CBOR data items in the largest value; a byte string counts as one


class Field(NamedTuple):
    key: int
    name: str
    optional: bool
    codec: Codec


Uint = Annotated[int, Limit(0, INT_MAX)]
Int = Annotated[int, Limit(-INT_MAX, INT_MAX)]
Digest = Annotated[bytes, Limit(32, 32)]
Id = Annotated[bytes, Limit(16, 16)]
Text = Annotated[str, Limit(0, 1024)]


@dataclass_transform(frozen_default=True)
class Struct:
    tag: typing.ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.tag = re.sub(r"(?<!^)(?=[A-Z])", "-", cls.__name__).lower()
        # Each method or docstring that `dataclass` writes for each class slows every start.
        cls.__doc__ = cls.__doc__ or cls.tag
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.__dict__ == self.__dict__

    def __hash__(self) -> int:
        return hash(tuple(self.__dict__.values()))

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({values})"

    def check(self) -> None:
        """Raise `DecodeError` if the fields, each well-typed, do not fit together."""

    def replace(self, **changes: Any) -> Self:
        return type(self)(**(vars(self) | changes))

    def encode(self) -> bytes:
        return cbor.encode_ordered(_struct(type(self)).write(self))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        codec = _struct(cls)
        struct: Self = cbor.decode(data, codec.read, codec.max_items)
        return struct


def members(hint: Any) -> tuple[Any, ...]:
    """The alternatives of a union; any other type is its own only alternative."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


@cache
def fields(cls: type[Any]) -> tuple[Field, ...]:
    hints = typing.get_type_hints(cls, include_extras=True)
    declared = []
    for key, field in enumerate(dataclasses.fields(cls), start=1):
        every = members(hints[field.name])
        present = [hint for hint in every if hint is not type(None)]
        codec = _codec(present[0]) if len(present) == 1 else _choice(present)
        declared.append(Field(key, field.name, len(present) < len(every), codec))
    return tuple(declared)


def _same(value: Any) -> Any:
    return value


def _codec(hint: Any) -> Codec:
    limit = Limit(0, cbor.MAX_BYTES)
    if typing.get_origin(hint) is Annotated:
        hint, limit = typing.get_args(hint)
    origin = typing.get_origin(hint)
    if origin is tuple:
        return _array(_codec(typing.get_args(hint)[0]), limit)
    if origin is not None:
        return typing.cast(Codec, origin.codec(*typing.get_args(hint)))
    if issubclass(hint, Struct):
        return _struct(hint)
    if issubclass(hint, StrEnum):
        return _enum(hint)
    return {int: _integer, bytes: _bytes, str: _text, bool: _boolean}[hint](limit)


def _integer(limit: Limit) -> Codec:
    low, high, _ = limit

    def read(value: Any) -> int:
        if type(value) is int and low <= value <= high:
            return value
        raise DecodeError(f"expected an integer from {low} to {high}")

    return Codec(read, _same, f"{low}..{high}")


def _boolean(_: Limit) -> Codec:
    def read(value: Any) -> bool:
        if type(value) is bool:
            return value
        raise DecodeError("expected true or false")

    return Codec(read, _same, "bool")


def _size(limit: Limit) -> str:
    return str(limit.low) if limit.low == limit.high else f"({limit.low}..{limit.high})"


def _bytes(limit: Limit) -> Codec:
    low, high, _ = limit

    def read(value: Any) -> bytes:
        if type(value) is bytes and low <= len(value) <= high:
            return value
        raise DecodeError(f"expected {_size(limit)} bytes")

    return Codec(read, _same, f"bstr .size {_size(limit)}")


def _text(limit: Limit) -> Codec:
    low, high, pattern = limit
    matches = re.compile(pattern or "(?s).*").fullmatch

    def read(value: Any) -> str:
        if type(value) is str and low <= len(value.encode()) <= high and matches(value):
            return value
        shape = f" matching {pattern}" if pattern else ""
        raise DecodeError(f"expected {_size(limit)} bytes of text{shape}")

    cddl = f"tstr .size {_size(limit)}"
    return Codec(read, _same, f'({cddl}) .regexp "{pattern}"' if pattern else cddl)


def _enum(cls: type[StrEnum]) -> Codec:
    known = {member.value: member for member in cls}

    def read(value: Any) -> StrEnum:
        if type(value) is str and value in known:
            return known[value]
        raise DecodeError(f"expected one of {', '.join(known)}")

    return Codec(read, str, cls.__name__.lower())


def _array(element: Codec, limit: Limit) -> Codec:
    def read(value: Any) -> tuple[Any, ...]:
        if type(value) is list and limit.low <= len(value) <= limit.high:
            return tuple(map(element.read, value))
        raise DecodeError(f"expected an array of {_size(limit)} elements")

    cddl = f"[{limit.low}*{limit.high} {element.cddl}]"
    max_items = 1 + limit.high * element.max_items
    return Codec(read, lambda value: list(map(element.write, value)), cddl, max_items)


def _choice(classes: list[type[Struct]]) -> Codec:
    codecs = {cls.tag: _struct(cls) for cls in classes}

    def read(value: Any) -> Any:
        if type(value) is list and len(value) == 2 and type(value[0]) is str and value[0] in codecs:
            return codecs[value[0]].read(value[1])
        raise DecodeError(f"expected one of {', '.join(codecs)}")

    cddl = " / ".join(f'["{tag}", {tag}]' for tag in codecs)
    max_items = 2 + max(codec.max_items for codec in codecs.values())
    return Codec(read, lambda value: [value.tag, codecs[value.tag].write(value)], cddl, max_items)


@cache
def _struct(cls: type[Any]) -> Codec:
    writers = [(key, name, codec.write) for key, name, _, codec in fields(cls)]
    blank = dict.fromkeys(field.name for field in fields(cls))
    field_count = len(blank)
    check = None if cls.check is Struct.check else cls.check

    # A structure has few sets of keys that are right, so each is judged once.
    @functools.lru_cache(maxsize=None, typed=True)
    def readers(*keys: Any) -> list[tuple[int, str, Callable[[Any], Any]]]:
        present = [(key, name, codec.read) for key, name, _, codec in fields(cls) if key in keys]
        for field in fields(cls):
            if not field.optional and field.key not in keys:
                raise DecodeError(f"{cls.tag}.{field.name} is missing")
        if len(present) < len(keys):
            raise DecodeError(f"{cls.tag}: unknown field")
        cbor.check_keys(list(keys))
        return present

    def read(value: Any) -> Any:
        if type(value) is not dict:
            raise DecodeError(f"{cls.tag}: expected a map")
        if len(value) > field_count:
            raise DecodeError(f"{cls.tag}: unknown field")
        struct, values, present = _new(cls), blank.copy(), readers(*value)
        try:
            for key, name, read_field in present:
                values[name] = read_field(value[key])
        except DecodeError as error:
            raise DecodeError(f"{cls.tag}.{name}: {error}") from None
        _set(struct, "__dict__", values)
        if check is not None:
            check(struct)
        return struct

    def write(struct: Struct) -> dict[int, Any]:
        values = struct.__dict__
        return {
            key: value if put is _same else put(value)
            for key, name, put in writers
            if (value := values[name]) is not None
        }

    return Codec(read, write, cls.tag, 1 + sum(1 + field.codec.max_items for field in fields(cls)))
