"""The server's master key. It wraps one key for each run, so a rotation rewrites no store."""

import os
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap

from flforensics.errors import InputError, StoreError
from flforensics.stores.keys import write_secret
from flforensics.stores.sqlite import turn

SUFFIX = ".key"
_FORMAT = b"FLFk\x01"
_RECOVERY = (
    "Stored runs cannot be decrypted without the original: restore it from a backup, or mount its "
    "volume. If it is lost, move the server's `runs` directory aside and run `flf keys new DIR "
    "--role server --party NAME`, which creates a missing master key; `flf recover` rebuilds the "
    "ledger of an earlier run from the witness's evidence"
)


class MasterKey:
    def __init__(self, path: Path) -> None:
        # While a rotation is under way, or was cut short, a run's key is under one of the two.
        self._path, self._next = path, path.with_suffix(".next")

    def _read(self, path: Path) -> bytes:
        try:
            secret = path.read_bytes()
        except FileNotFoundError:
            raise StoreError(f"the server's master key {path} is missing. {_RECOVERY}") from None
        except OSError as error:
            message = f"cannot read the server's master key {path}: {error.strerror}"
            raise StoreError(message) from error
        if len(secret) != 32:
            raise InputError(
                f"{path} is not a 32-byte key: it has {len(secret)} bytes. {_RECOVERY}"
            )
        return secret

    def create_if_missing(self, runs_directory: Path) -> None:
        """Generate the master key, unless it exists.

        Raises:
            StoreError: It is missing although `runs_directory` holds runs, which need the old key.
        """
        if self._path.exists():
            return
        if any(path.suffix in (SUFFIX, ".db") for path in runs_directory.glob("*")):
            raise StoreError(
                f"the server's master key {self._path} is missing, and a new one would not decrypt "
                f"the runs in {runs_directory}. {_RECOVERY}"
            )
        write_secret(self._path, os.urandom(32))

    def _check_against_existing_runs(self, runs_directory: Path) -> None:
        """Under a substituted key, a new run would be lost once the right key is restored."""
        self._read(self._path)
        wrapped_paths = list(runs_directory.glob(f"*{SUFFIX}"))
        for wrapped_path in wrapped_paths:
            with suppress(StoreError):
                self._unwrap(wrapped_path)
                return
        if wrapped_paths:
            raise StoreError(
                f"{self._path} does not open any run in {runs_directory}: it is another server's "
                f"key, or an old one. {_RECOVERY}"
            )

    def _unwrap(self, wrapped: Path) -> bytes:
        content = wrapped.read_bytes()
        for path in (self._path, *filter(Path.exists, [self._next])):
            with suppress(InvalidUnwrap, ValueError):
                return aes_key_unwrap(self._read(path), content.removeprefix(_FORMAT))
        raise StoreError(
            f"{self._path} does not open {wrapped}: it is another server's key, or an old one"
        )

    def run_key(self, store: Path) -> bytes:
        """Made, and on disk, before the run's store exists."""
        wrapped = store.with_suffix(SUFFIX)
        with turn(self._path.parent):
            if not store.exists() and not wrapped.exists():
                self._check_against_existing_runs(store.parent)
                _replace(wrapped, _FORMAT + aes_key_wrap(self._read(self._path), os.urandom(32)))
            if not wrapped.exists():
                raise StoreError(f"{wrapped} is gone, and {store.name} cannot be read without it")
            return self._unwrap(wrapped)

    def rotate(self, runs: Path) -> int:
        """Safe to run again after a crash. Returns how many runs' keys it wrapped anew."""
        with turn(self._path.parent):
            secrets = {path: self._unwrap(path) for path in runs.glob(f"*{SUFFIX}")}
            if not secrets:
                # If they are only out of sight, destroying the old key would lose every run.
                raise InputError(
                    f"{runs} holds no run; if it is on another volume, mount that first"
                )
            if not self._next.exists():
                _replace(self._next, os.urandom(32))
            for path, secret in secrets.items():
                _replace(path, _FORMAT + aes_key_wrap(self._read(self._next), secret))
            self._next.replace(self._path)
            _sync(self._path.parent)
        return len(secrets)


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.unlink(missing_ok=True)
    write_secret(draft, content)
    draft.replace(path)
    _sync(path.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
