"""A role's store in one SQLite file, synced to disk at every commit."""

import errno
import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from flforensics.errors import StoreError

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"FLFs")
_SCAN_PAGE = 256
_PURGE_KEY = b"purge-pending\0"
_UNWRITABLE_ERRNOS = {errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EACCES}
_UNWRITABLE_SQLITE_ERRORS = (
    "SQLITE_READONLY",
    "SQLITE_FULL",
    "SQLITE_CANTOPEN",
    "SQLITE_IOERR_SHM",
    "SQLITE_IOERR_WRITE",
)

# "owner" is the only writer. "shared" writers take turns. A "reader" sees one snapshot.
Access = Literal["owner", "shared", "reader"]


class StoreBusyError(StoreError):
    pass


class StoreEmptyError(StoreError):
    """Its owner was stopped while making it, and would finish that when it next opens it."""


class StoreUnwritableError(StoreError):
    """SQLite had to write, and the file system is read-only, full or denies permission."""


class SqliteStore:
    """Its user lets one thread in at a time."""

    def __init__(self, path: Path, access: Access = "owner") -> None:
        self.path = path
        self._lock: int | None = None
        # Set only for a reader without locks, which must detect a concurrent writer itself.
        self._file_versions: list[tuple[int, int]] | None = None
        try:
            self._open(access, "mode=ro" if access == "reader" else "mode=rwc")
        except StoreUnwritableError:
            if access != "reader":
                raise
            self._open_without_locks()

    def _open_without_locks(self) -> None:
        """Read without the `-shm` file, which even a reader in WAL mode otherwise creates.

        `immutable` ignores the WAL, so it is used only if that is empty. Otherwise exclusive
        locking mode keeps the WAL index in memory (https://sqlite.org/wal.html, sections 5 and 8).
        """
        self._file_versions = _get_file_versions(self.path)
        wal_bytes = self._file_versions[1][0]
        self._open("reader", "mode=ro&vfs=unix-none" if wal_bytes else "mode=ro&immutable=1")

    def _open(self, access: Access, uri_query: str) -> None:
        try:
            if access != "reader":
                self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            if access == "owner":
                self._lock = _lock(self.path)
            uri = f"{self.path.resolve().as_uri()}?{uri_query}"
            self._db = sqlite3.connect(
                uri, uri=True, isolation_level=None, check_same_thread=False, timeout=60
            )
        except (OSError, sqlite3.Error) as error:
            self._unlock()
            raise _convert_error(f"cannot open the store {self.path}", error) from error
        try:
            if self._file_versions is not None:
                self._run("PRAGMA locking_mode=EXCLUSIVE")
            self._prepare(access)
        except BaseException:
            self.close()
            raise

    def _prepare(self, access: Access) -> None:
        if access == "reader":
            self._run("BEGIN")
            if not self._run("SELECT 1 FROM sqlite_schema"):
                raise StoreEmptyError(f"{self.path} is not a store yet: it is empty")
        else:
            self._run("PRAGMA synchronous=FULL")
            if not self._run("SELECT 1 FROM sqlite_schema"):
                self._create()
        found = self._run("PRAGMA application_id") + self._run("PRAGMA user_version")
        if found != [(APPLICATION_ID,), (FORMAT_VERSION,)]:
            raise StoreError(f"{self.path} is not a store in format {FORMAT_VERSION}")

    def _create(self) -> None:
        # The file is still empty, and SQLite copies its mode to the `-wal` and `-shm` files.
        with suppress(PermissionError):  # a file system without modes
            self.path.chmod(0o600)
        # If two processes switch to WAL at once, SQLite fails one of them without waiting.
        with turn(self.path.parent):
            self._run("PRAGMA journal_mode=WAL")
        with self.transaction():
            self._run("CREATE TABLE IF NOT EXISTS kv(key BLOB PRIMARY KEY, value BLOB)")
            self._run(f"PRAGMA application_id={APPLICATION_ID}")
            self._run(f"PRAGMA user_version={FORMAT_VERSION}")

    def _run(self, sql: str, *parameters: bytes) -> list[Any]:
        try:
            rows = self._db.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise _convert_error(f"the store {self.path} failed", error) from error
        if self._file_versions and self._file_versions != _get_file_versions(self.path):
            raise StoreBusyError(f"another process changed the store {self.path}; try again")
        return rows

    def get(self, key: bytes) -> bytes | None:
        rows = self._run("SELECT value FROM kv WHERE key = ?", key)
        return rows[0][0] if rows else None

    def put(self, key: bytes, value: bytes) -> None:
        self._run("INSERT OR REPLACE INTO kv VALUES (?, ?)", key, value)

    def delete(self, key: bytes) -> None:
        self._run("DELETE FROM kv WHERE key = ?", key)

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        start, stem = prefix, prefix.rstrip(b"\xff")
        # With no stem, every later key has the prefix.
        below, stop = ("AND key < ?", [stem[:-1] + bytes([stem[-1] + 1])]) if stem else ("", [])
        query = f"SELECT * FROM kv WHERE key >= ? {below} ORDER BY key LIMIT {_SCAN_PAGE}"
        while True:
            rows = self._run(query, start, *stop)
            yield from rows
            if len(rows) < _SCAN_PAGE:
                return
            start = rows[-1][0] + b"\0"

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._db.in_transaction:
            yield
            return
        self._run("BEGIN IMMEDIATE")
        try:
            yield
            self._run("COMMIT")
        finally:
            if self._db.in_transaction:
                self._run("ROLLBACK")

    def scrub(self) -> None:
        """Leave no copy of a deleted row in free pages, in gaps within pages, or in the WAL."""
        self._run("VACUUM")
        if self._run("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            raise StoreBusyError(f"another process is reading the store {self.path}")

    @property
    def is_purge_pending(self) -> bool:
        """Whether a `purge_after` block has started, and its scrub has not finished."""
        return self.get(_PURGE_KEY) is not None

    @contextmanager
    def purge_after(self) -> Iterator[None]:
        """Scrub after the block's deletions. After a crash, `is_purge_pending` stays true.

        Raises:
            StoreError: The store cannot be rewritten, or another process is reading it.
        """
        token = os.urandom(16)  # another process may start its own block before we finish
        self.put(_PURGE_KEY, token)
        yield
        self.scrub()
        self._run("DELETE FROM kv WHERE key = ? AND value = ?", _PURGE_KEY, token)

    def close(self) -> None:
        self._db.close()
        self._unlock()

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _convert_error(context: str, error: OSError | sqlite3.Error) -> StoreError:
    if isinstance(error, OSError):
        is_unwritable = error.errno in _UNWRITABLE_ERRNOS
    else:
        is_unwritable = getattr(error, "sqlite_errorname", "").startswith(_UNWRITABLE_SQLITE_ERRORS)
    if not is_unwritable:
        return StoreError(f"{context}: {error}")
    # SQLite reports these causes as "unable to open database file" or "disk I/O error".
    hint = "check for a read-only or full file system, and the file's permissions"
    return StoreUnwritableError(f"{context}: {error}; {hint}")


def _get_file_versions(path: Path) -> list[tuple[int, int]]:
    """Return the size and modification time of the database and of its WAL; zeros if empty."""
    versions = []
    for file_path in (path, Path(f"{path.resolve()}-wal")):
        try:
            status = file_path.stat()
        except OSError:
            versions.append((0, 0))
        else:
            versions.append((status.st_size, status.st_mtime_ns if status.st_size else 0))
    return versions


@contextmanager
def turn(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _lock(path: Path) -> int:
    descriptor = os.open(path.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise StoreBusyError(f"another process is using the store {path}") from None
    return descriptor
