"""The values that a run has produced, indexed so that a mutation can reuse them."""

import typing
from collections import defaultdict
from collections.abc import Iterable
from random import Random
from typing import Any

from flforensics.wire.cose import Signed
from flforensics.wire.hashing import sha256
from flforensics.wire.schema import Struct, cache, fields

_SAMPLED_MESSAGE_COUNT = 12


@cache
def get_field_hints(struct_type: type[Any]) -> dict[str, Any]:
    """Return the annotation of each encoded field of `struct_type`, by name."""
    hints = typing.get_type_hints(struct_type, include_extras=True)
    return {field.name: hints[field.name] for field in fields(struct_type)}


class ValuePool:
    """Every record and message of a run so far. An adversary may use all of them."""

    def __init__(self, future_records: Iterable[Signed[Any]] = ()) -> None:
        """`future_records` are those that the same seed signs without an adversary."""
        self.records: list[Signed[Any]] = []
        self.messages: list[tuple[type[Struct], bytes]] = []
        self._future_records = list(future_records)
        self._indexed_count = 0
        self._by_field = defaultdict[str, dict[Any, None]](dict)
        self._by_type = defaultdict[type, dict[Any, None]](dict)

    def list_scalars(self, value_type: type, field_name: str | None = None) -> list[Any]:
        """Return the signed values of `value_type`; with `field_name`, only of such fields."""
        for signed in self.records[self._indexed_count :]:
            self._by_type[bytes].update({signed.id: None, sha256(signed.raw): None})
            self._index_value(signed.record, "")
        self._indexed_count = len(self.records)
        if field_name is None:
            return list(self._by_type[value_type])
        return [value for value in self._by_field[field_name] if type(value) is value_type]

    def list_records(self, record_types: tuple[type, ...]) -> list[Signed[Any]]:
        """Return the records so far that have one of `record_types`."""
        return [signed for signed in self.records if isinstance(signed.record, record_types)]

    def list_future_ids(self) -> list[bytes]:
        """Return the ids of predicted records that have not been signed yet."""
        past_ids = {signed.id for signed in self.records}
        return [signed.id for signed in self._future_records if signed.id not in past_ids]

    def list_structs(self, struct_type: type[Struct], rng: Random) -> list[Any]:
        """Return instances of `struct_type` from the records and from a sample of the messages."""
        sample = rng.sample(self.messages, min(len(self.messages), _SAMPLED_MESSAGE_COUNT))
        pending: list[Any] = [message_type.decode(data) for message_type, data in sample]
        pending += [signed.record for signed in self.records]
        structs = []
        while pending:
            value = pending.pop()
            if isinstance(value, struct_type):
                structs.append(value)
            elif isinstance(value, Struct):
                pending += vars(value).values()
            elif isinstance(value, tuple):
                pending += value
        return structs

    def _index_value(self, value: Any, field_name: str) -> None:
        if type(value) in (bytes, int, str):
            self._by_type[type(value)][value] = self._by_field[field_name][value] = None
        elif isinstance(value, Struct):
            for name, child in vars(value).items():
                self._index_value(child, name)
        elif isinstance(value, tuple):
            for child in value:
                self._index_value(child, field_name)
