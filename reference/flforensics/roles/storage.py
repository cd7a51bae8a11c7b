"""What a role needs of durable storage, and typed tables on top of it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any, Generic, Protocol, TypeVar

from flforensics.wire.schema import Struct

S = TypeVar("S", bound=Struct)
KeyPart = bytes | str | int
_RECENT_BYTES = 4096


class Store(Protocol):
    """An ordered map. A write is durable when it, or the outermost transaction, returns."""

    def get(self, key: bytes) -> bytes | None: ...

    def put(self, key: bytes, value: bytes) -> None: ...

    def delete(self, key: bytes) -> None: ...

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]: ...

    def transaction(self) -> AbstractContextManager[None]: ...


def key(*parts: KeyPart) -> bytes:
    """Sorts as its parts do. Byte strings in the same place must have the same length."""
    joined = b""
    for part in parts:
        if isinstance(part, bytes):
            joined += part
        elif isinstance(part, int):
            joined += part.to_bytes(8)
        else:
            joined += part.encode() + b"\0"
    return joined


def _decode(row: Any, value: bytes) -> Any:
    return row.decode(value)


# Roles read the same few rows again and again, and structures never change.
_decode_recent: Callable[[Any, bytes], Any] = lru_cache(maxsize=1024)(_decode)


class Table(Generic[S]):
    def __init__(self, store: Store, name: str, row: type[S]) -> None:
        self._store, self._name, self._row = store, key(name), row

    def get(self, *parts: KeyPart) -> S | None:
        value = self._store.get(self._name + key(*parts))
        if value is None:
            return None
        row: S = (_decode_recent if len(value) <= _RECENT_BYTES else _decode)(self._row, value)
        return row

    def __getitem__(self, parts: tuple[KeyPart, ...]) -> S:
        row = self.get(*parts)
        if row is None:
            raise KeyError(parts)
        return row

    def put(self, row: S, *parts: KeyPart) -> None:
        self._store.put(self._name + key(*parts), row.encode())

    def delete(self, *parts: KeyPart) -> None:
        self._store.delete(self._name + key(*parts))

    def clear(self, *parts: KeyPart) -> None:
        for found in [found for found, _ in self._store.scan(self._name + key(*parts))]:
            self._store.delete(found)

    def scan(self, *parts: KeyPart) -> Iterator[S]:
        return map(self._row.decode, self.scan_encoded(*parts))

    def scan_encoded(self, *parts: KeyPart) -> Iterator[bytes]:
        return (value for _, value in self._store.scan(self._name + key(*parts)))


class MemoryStore:
    """For simulations: it outlives the role that uses it, as a disk does."""

    def __init__(self) -> None:
        self.rows: dict[bytes, bytes] = {}
        self._undo: list[tuple[bytes, bytes | None]] | None = None

    def get(self, key: bytes) -> bytes | None:
        return self.rows.get(key)

    def put(self, key: bytes, value: bytes | None) -> None:
        if self._undo is not None:
            self._undo.append((key, self.rows.get(key)))
        if value is None:
            self.rows.pop(key, None)
        else:
            self.rows[key] = value

    def delete(self, key: bytes) -> None:
        self.put(key, None)

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        return iter(sorted([row for row in self.rows.items() if row[0].startswith(prefix)]))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._undo is not None:
            yield
            return
        undo = self._undo = []
        try:
            yield
        except BaseException:
            self._undo = None
            for undone, value in reversed(undo):
                self.put(undone, value)
            raise
        self._undo = None
