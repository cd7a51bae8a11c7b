"""Changes one field of any structure to another well-typed value, from its annotations alone."""

import typing
from collections.abc import Callable
from enum import StrEnum
from random import Random
from typing import Annotated, Any, TypeVar

from flforensics.errors import DecodeError
from flforensics.records.base import SECOND_US
from flforensics.wire import cbor
from flforensics.wire.cose import RECORD_TYPES, Record, Signed
from flforensics.wire.hashing import sha256
from flforensics.wire.schema import Limit, Struct, members
from flforensics_sim.forgery import with_payload
from flforensics_sim.generative.values import ValuePool, get_field_hints

S = TypeVar("S", bound=Struct)

_MAX_ATTEMPTS = 20
# Substitution could make a dishonest party's own retry loop endless, so it is bounded.
_MAX_SUBSTITUTIONS = 32
# Around the limits of the default terms: skew, shortest window, round timeout, anchor deadline.
_TIME_OFFSETS_US = (1, *(seconds * SECOND_US + 1 for seconds in (1, 5, 10, 60, 300, 86_400)))
_SPECIAL_TEXTS = ("", "0", "5", "flf.random", "flf.min_invited", "flf.replayer", "outsider")


class Mutator:
    """Mutates for one party. `sign` uses that party's key, whose ids `is_own_key` recognises."""

    def __init__(
        self,
        rng: Random,
        pool: ValuePool,
        sign: Callable[[Record], Signed[Any]],
        is_own_key: Callable[[bytes], bool],
    ) -> None:
        self._rng, self._pool, self._sign, self._is_own_key = rng, pool, sign, is_own_key
        self._field_path = ""
        self._changes: dict[Any, Any] = {}
        self._substitutions: dict[Any, Any] = {}
        self._substitution_count = 0
        self.future_ids: list[bytes] = []

    def mutate(self, struct: S, is_consistent: bool) -> tuple[S, str] | None:
        """Return a decodable copy with one change, and the field as `tag.name`; `None` if none.

        With `is_consistent`, the old value is replaced in the rest of `struct` too, and from then
        on in whatever is passed to `substitute`.
        """
        for _ in range(_MAX_ATTEMPTS if get_field_hints(type(struct)) else 0):
            self._changes = {}
            try:
                mutated = self._mutate_field(struct)
                type(struct).decode(mutated.encode())
            except DecodeError:
                continue
            if mutated != struct:
                if is_consistent:
                    self._substitutions |= self._changes
                return self.substitute(mutated), self._field_path
        return None

    def generate(self, struct_type: type[S]) -> S | None:
        """Return a decodable instance of `struct_type`, or `None` if no attempt gives one."""
        for _ in range(_MAX_ATTEMPTS):
            try:
                return struct_type.decode(self._generate_fields(struct_type).encode())
            except DecodeError:
                continue
        return None

    def substitute(self, struct: S) -> S:
        """Return `struct` with the consistent changes so far, and own records signed again."""
        if not self._substitutions or self._substitution_count >= _MAX_SUBSTITUTIONS:
            return struct
        try:
            result: S = self._substitute_value(struct)
            if result != struct:
                self._substitution_count += 1
                type(struct).decode(result.encode())
        except DecodeError:
            return struct
        return result

    def _substitute_value(self, value: Any) -> Any:
        if isinstance(value, Struct):
            return value.replace(**{n: self._substitute_value(v) for n, v in vars(value).items()})
        if isinstance(value, tuple):
            return tuple(map(self._substitute_value, value))
        if isinstance(value, Signed) and self._is_own_key(value.key_id):
            record = self._substitute_value(value.record)
            if value not in self._substitutions and record != value.record:
                self._substitutions |= _map_references(value, self._sign(record))
        return self._substitutions.get(value, value)

    def _mutate_field(self, struct: S) -> S:
        name, hint = self._rng.choice(list(get_field_hints(type(struct)).items()))
        self._field_path = f"{struct.tag}.{name}"
        return struct.replace(**{name: self._mutate_value(hint, getattr(struct, name), name)})

    def _mutate_value(self, hint: Any, value: Any, name: str) -> Any:
        rng, alternatives = self._rng, members(hint)
        if value is None or (len(alternatives) > 1 and rng.random() < 0.2):
            return self._generate_value(hint, name)
        if len(alternatives) > 1:
            matches = (each for each in alternatives if each is type(value))
            hint = next(matches, alternatives[0])
        base_type, limit = _split_hint(hint)
        if isinstance(value, tuple):
            return self._mutate_array(typing.get_args(base_type)[0], value, name)
        if isinstance(value, Struct | Signed):
            is_empty = isinstance(value, Struct) and not vars(value)
            if is_empty or rng.random() < 0.2:
                return self._generate_value(hint, name)
            return (
                self._mutate_signed(value)
                if isinstance(value, Signed)
                else self._mutate_field(value)
            )
        mutated = self._draw_scalar(base_type, limit, name, value)
        # Small numbers and names recur by coincidence; digests and times do not.
        if type(value) is bytes or (type(value) is int and value > SECOND_US):
            self._changes[value] = mutated
        return mutated

    def _mutate_signed(self, signed: Signed[Any]) -> Signed[Any]:
        record = self._mutate_field(signed.record) if vars(signed.record) else signed.record
        if self._rng.random() < (0.95 if self._is_own_key(signed.key_id) else 0.5):
            mutated = self._sign(record)
        else:
            mutated = with_payload(signed, **vars(record))
        self._changes |= _map_references(signed, mutated)
        return mutated

    def _mutate_array(
        self, element_hint: Any, array: tuple[Any, ...], name: str
    ) -> tuple[Any, ...]:
        rng, elements = self._rng, list(array)
        operations = ("insert", "remove", "repeat", "swap", "clear", "edit", "edit", "edit")
        operation = rng.choice(operations) if elements else "insert"
        index, other_index = (rng.randrange(len(elements) or 1) for _ in range(2))
        match operation:
            case "insert":
                elements.insert(index + rng.randrange(2), self._generate_value(element_hint, name))
            case "remove":
                del elements[index]
            case "repeat":
                elements.insert(other_index, elements[index])
            case "swap":
                elements[index], elements[other_index] = elements[other_index], elements[index]
            case "clear":
                elements = []
            case _:
                elements[index] = self._mutate_value(element_hint, elements[index], name)
        return tuple(elements)

    def _generate_fields(self, struct_type: type[S]) -> S:
        hints = get_field_hints(struct_type)
        return struct_type(**{name: self._generate_value(h, name) for name, h in hints.items()})

    def _generate_value(self, hint: Any, name: str) -> Any:
        """Prefer values that the run has used in such a field, which pass more checks."""
        rng = self._rng
        base_type, limit = _split_hint(rng.choice(members(hint)))
        origin = typing.get_origin(base_type)
        if base_type is type(None):
            return None
        if origin is tuple:
            count = limit.low + rng.randrange(3)
            return tuple(
                self._generate_value(typing.get_args(base_type)[0], name) for _ in range(count)
            )
        if origin is Signed:
            return self._generate_signed(members(typing.get_args(base_type)[0]))
        if issubclass(base_type, Struct):
            structs = self._pool.list_structs(base_type, rng)
            return rng.choice(structs) if structs else self._generate_fields(base_type)
        if (values := self._pool.list_scalars(base_type, name)) and rng.random() < 0.9:
            return rng.choice(values)
        return self._draw_scalar(base_type, limit, name, None)

    def _generate_signed(self, record_types: tuple[type, ...]) -> Signed[Any]:
        if records := self._pool.list_records(record_types):
            signed = self._rng.choice(records)
            is_resigned = self._is_own_key(signed.key_id) and self._rng.random() < 0.5
            return self._mutate_signed(signed) if is_resigned else signed
        # Sorted, since the order of registration depends on the order of imports.
        classes = [cls for _, cls in sorted(RECORD_TYPES.items()) if issubclass(cls, record_types)]
        return self._sign(self._generate_fields(self._rng.choice(classes)))

    def _draw_scalar(self, value_type: type, limit: Limit, name: str, current: Any) -> Any:
        rng, pool = self._rng, self._pool
        if value_type is bool:
            return rng.random() < 0.5 if current is None else not current
        if issubclass(value_type, StrEnum):
            return rng.choice(list(value_type))
        future_ids = pool.list_future_ids() if value_type is bytes and limit.low == 32 else []
        if future_ids and rng.random() < 0.7:
            self.future_ids.append(rng.choice(future_ids))
            return self.future_ids[-1]
        groups = [pool.list_scalars(value_type, name), pool.list_scalars(value_type)]
        if value_type is int:
            base = current or 0
            offsets = _TIME_OFFSETS_US if base > SECOND_US else (1, 1, 2)
            neighbours = [base + sign * offset for offset in offsets for sign in (-1, 1)]
            groups += [neighbours, neighbours, [limit.low, 0, 1, 2**32, limit.high - 1, limit.high]]
        elif value_type is bytes:
            size = len(current) if current else max(1, limit.low)
            groups += [[rng.randbytes(size), bytes(size)]]
        else:
            groups += [list(_SPECIAL_TEXTS)]
        groups = [[v for v in group if v != current and _is_within(v, limit)] for group in groups]
        return rng.choice(rng.choice([group for group in groups if group]))


def _split_hint(hint: Any) -> tuple[Any, Limit]:
    if typing.get_origin(hint) is Annotated:
        base_type, limit = typing.get_args(hint)
        return base_type, limit
    return hint, Limit(0, cbor.MAX_BYTES)


def _is_within(value: int | bytes | str, limit: Limit) -> bool:
    return limit.low <= (value if isinstance(value, int) else len(value)) <= limit.high


def _map_references(old: Signed[Any], new: Signed[Any]) -> dict[Any, Any]:
    """Map each way to refer to `old`: by value, by id and by the hash of its envelope."""
    return {old: new, old.id: new.id, sha256(old.raw): sha256(new.raw)}
