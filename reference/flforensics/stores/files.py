"""Evidence files on disk."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from flforensics.errors import InputError
from flforensics.records.evidence import EvidenceFile
from flforensics.stores.keys import public_pem
from flforensics.wire.ed25519 import Signer
from flforensics.wire.sealed import unsealed

TRUST_FILE = "trust.pub"
EVIDENCE_FOLDER = "evidence"


Keyring = Callable[[bytes], Signer | None]


def _read(path: Path, keyring: Keyring) -> IO[bytes]:
    return unsealed(str(path), path.open("rb"), keyring)


def open_evidence(paths: Iterable[Path], keyring: Keyring = lambda _: None) -> list[EvidenceFile]:
    """A folder stands for the `*.flf` files in it and in its `evidence` folder.

    `keyring` finds, by its id, the key that a private export is encrypted to.
    """
    found = []
    for path in paths:
        if path.is_dir():
            files = sorted([*path.glob("*.flf"), *path.glob(f"{EVIDENCE_FOLDER}/*.flf")])
            if not files:
                raise InputError(f"{path} holds no evidence (*.flf) files")
            found += files
        else:
            found.append(path)
    for path in found:
        if not path.is_file():
            raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    return [EvidenceFile.scan(str(path), partial(_read, path, keyring)) for path in found]


@contextmanager
def _whole_or_nothing(path: Path, mode: int) -> Iterator[IO[bytes]]:
    partial_path = path.with_suffix(".partial")
    try:
        partial_path.unlink(missing_ok=True)
        with open(partial_path, "xb", opener=partial(os.open, mode=mode)) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_private_file(path: Path, content: bytes) -> None:
    """Write `content` atomically, with mode 0600."""
    with _whole_or_nothing(path, 0o600) as stream:
        stream.write(content)


def write_bundle(
    out: Path,
    authority: bytes,
    writers: Iterable[tuple[str, Callable[[IO[bytes]], object]]],
    is_private: bool = False,
) -> list[Path]:
    """Write `evidence/*.flf` and the trust file beside it. Nothing is ever overwritten.

    With `is_private`, only their owner can read the evidence files.
    """
    mode = 0o600 if is_private else 0o666
    folder, trust = out / EVIDENCE_FOLDER, out / TRUST_FILE
    writers = list(writers)
    for custodian, _ in writers:
        if (folder / f"{custodian}.flf").exists():
            raise InputError(f"{folder} already holds {custodian}.flf; choose another folder")
    if trust.exists() and trust.read_bytes() != public_pem(authority):
        raise InputError(f"{trust} holds another authority's key; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    try:
        for custodian, write in writers:
            with _whole_or_nothing(folder / f"{custodian}.flf", mode) as stream:
                write(stream)
            written.append(folder / f"{custodian}.flf")
    except BaseException:
        for path in written:
            path.unlink()
        raise
    trust.write_bytes(public_pem(authority))
    return written
