"""MNIST, Fashion-MNIST and CIFAR-100 from their official files, and a user's own data."""

import gzip
import hashlib
import lzma
import os
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
from numpy.typing import NDArray

from flforensics.errors import InputError
from flforensics_flower.training.own_code import own_function

_CIFAR_ARCHIVE, _CIFAR_FOLDER = "cifar-100-binary.tar.gz", "cifar-100-binary"
_CIFAR_SHA256 = "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
_CIFAR_ROW, _CIFAR_ROWS = 2 + 3 * 32 * 32, {"train.bin": 50_000, "test.bin": 10_000}
_IDX_FILES = [
    f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
]
_MAX_BYTES = 200 << 20  # more than any of these files, packed or not
_OPENERS: Mapping[str, Callable[[Path, str], Any]] = {"": open, ".gz": gzip.open, ".xz": lzma.open}
_DAMAGE = (EOFError, gzip.BadGzipFile, lzma.LZMAError, tarfile.TarError, zlib.error)


class Data(NamedTuple):
    """Images are N x channels x height x width."""

    x_train: NDArray[Any]
    y_train: NDArray[np.int64]
    x_test: NDArray[Any]
    y_test: NDArray[np.int64]

    @property
    def classes(self) -> int:
        return int(max(self.y_train.max(), self.y_test.max())) + 1


@dataclass(frozen=True)
class Source:
    url: str
    files: Mapping[str, str | None]  # unpacked, with each one's SHA-256 if only one will do
    debian: str | None = None


SOURCES = {
    "mnist": Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        dict(
            zip(
                _IDX_FILES,
                (
                    "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
                    "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
                    "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
                    "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
                ),
                strict=True,
            )
        ),
    ),
    "fashion-mnist": Source(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        dict(
            zip(
                _IDX_FILES,
                (
                    "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
                    "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
                    "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
                    "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
                ),
                strict=True,
            )
        ),
        debian="dataset-fashion-mnist",
    ),
    # Copies with the rows in another order are common, so only a download has a checksum.
    "cifar100": Source("https://www.cs.toronto.edu/~kriz/", dict.fromkeys(_CIFAR_ROWS)),
}
DEBIAN_FOLDER = Path("/usr/share/datasets")


def inputs_of(values: NDArray[Any]) -> NDArray[Any]:
    """As a network takes them: bytes become -1..1, other floats float32, and the rest stay."""
    if values.dtype == np.uint8:
        return values.astype(np.float32) / np.float32(127.5) - 1
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int64, copy=False)


def _read(path: Path, name: str) -> bytes:
    try:
        if path.name.endswith(".tar.gz"):
            with tarfile.open(path) as archive:
                member = archive.extractfile(f"{_CIFAR_FOLDER}/{name}")
                return member.read(_MAX_BYTES) if member else b""
        with _OPENERS[path.name.removeprefix(name)](path, "rb") as stream:
            return bytes(stream.read(_MAX_BYTES))
    except (*_DAMAGE, KeyError) as error:
        raise InputError(f"{path} cannot be unpacked: {error}") from error


def _find(dataset: str, name: str, folders: Sequence[Path]) -> Path | None:
    places = [at for top in folders for at in (top / dataset, top, top / _CIFAR_FOLDER)]
    names = [name + suffix for suffix in _OPENERS] + [_CIFAR_ARCHIVE] * (name in _CIFAR_ROWS)
    return next((at / each for at in places for each in names if (at / each).is_file()), None)


def _checked(dataset: str, name: str, path: Path) -> bytes:
    content, digest = _read(path, name), SOURCES[dataset].files[name]
    if digest is None and len(content) != _CIFAR_ROWS[name] * _CIFAR_ROW:
        raise InputError(f"{path} does not hold {_CIFAR_ROWS[name]} rows of CIFAR-100")
    if digest not in (None, hashlib.sha256(content).hexdigest()):
        raise InputError(f"{path} is not {dataset}'s {name}: it is damaged, or of another data set")
    return content


def _how_to_get(dataset: str) -> str:
    source = SOURCES[dataset]
    names = [_CIFAR_ARCHIVE] if dataset == "cifar100" else [f"{n}.gz" for n in source.files]
    debian = f", or install Debian's {source.debian}" if source.debian else ""
    return f"Get {', '.join(names)} from {source.url} and name their folder with --data{debian}"


def _download(dataset: str, name: str, folder: Path) -> Path:
    """Only a whole file with the right checksum enters the cache."""
    file = _CIFAR_ARCHIVE if name in _CIFAR_ROWS else f"{name}.gz"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        path, digest, url = Path(draft, file), hashlib.sha256(), SOURCES[dataset].url + file
        try:
            with httpx.stream("GET", url, follow_redirects=True) as reply, path.open("wb") as out:
                for part in reply.raise_for_status().iter_bytes():
                    digest.update(part)
                    if out.write(part) and out.tell() > _MAX_BYTES:
                        break
        except httpx.HTTPError as error:
            raise InputError(f"cannot download {url}: {error}. {_how_to_get(dataset)}") from error
        if file == _CIFAR_ARCHIVE and digest.hexdigest() != _CIFAR_SHA256:
            raise InputError(f"{url} has the wrong checksum. {_how_to_get(dataset)}")
        _checked(dataset, name, path)
        return path.replace(folder / file)


def _contents(dataset: str, folder: Path | None) -> list[NDArray[np.uint8]]:
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "fl-forensics"
    contents = []
    for name in SOURCES[dataset].files:
        path = _find(dataset, name, [folder] if folder else [cache, DEBIAN_FOLDER])
        if path is None and folder is not None:
            raise InputError(f"{folder} has no {name}, packed or not. {_how_to_get(dataset)}")
        path = path or _download(dataset, name, cache / dataset)
        contents.append(np.frombuffer(_checked(dataset, name, path), np.uint8))
    return contents


def _official(dataset: str, folder: Path | None) -> list[NDArray[Any]]:
    contents = _contents(dataset, folder)
    if dataset == "cifar100":
        tables = [content.reshape(-1, _CIFAR_ROW) for content in contents]
        return [a for rows in tables for a in (rows[:, 2:].reshape(-1, 3, 32, 32), rows[:, 1])]
    pairs = (contents[:2], contents[2:])
    return [a for images, labels in pairs for a in (images[16:].reshape(-1, 1, 28, 28), labels[8:])]


def read_arrays(path: Path, names: Sequence[str]) -> list[NDArray[Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            if absent := [name for name in names if name not in arrays]:
                raise InputError(f"{path} has no array {absent[0]}; it needs {', '.join(names)}")
            return [arrays[name] for name in names]
    except (ValueError, zipfile.BadZipFile, *_DAMAGE) as error:
        raise InputError(f"{path} is not an npz file of plain arrays: {error}") from error


def labelled_inputs(where: object, inputs: Any, labels: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Checked, and with a channel axis added to grey images of bytes."""
    inputs, labels = np.asarray(inputs), np.asarray(labels)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if inputs.dtype.kind not in "biuf" or inputs.ndim < 2 or not np.isfinite(inputs).all():
        raise InputError(f"{where}: the inputs must be finite numbers, a row for each sample")
    if labels.shape != inputs.shape[:1] or not len(labels):
        raise InputError(f"{where}: there are {len(inputs)} inputs, and labels of {labels.shape}")
    if labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels % 1 == 0)).all():
        raise InputError(f"{where}: labels must be class numbers, from 0")
    is_grey = inputs.ndim == 3 and inputs.dtype == np.uint8
    return inputs[:, None] if is_grey else inputs, labels.astype(np.int64)


def load_data(name: str, folder: Path | None = None) -> Data:
    """`name` is an official data set, `FILE.npz` or `FILE.py:FUNCTION`."""
    if name in SOURCES:
        arrays = _official(name, folder)
    elif name.lower().endswith(".npz"):
        arrays = read_arrays(Path(name), Data._fields)
    else:
        function = own_function(name, [*SOURCES, "FILE.npz"])
        try:
            x_train, y_train, x_test, y_test = function()
        except Exception as error:
            wanted = ", ".join(Data._fields)
            raise InputError(f"{name} must return {wanted}: {error!r}") from error
        arrays = [x_train, y_train, x_test, y_test]
    data = Data(*labelled_inputs(name, *arrays[:2]), *labelled_inputs(name, *arrays[2:]))
    if data.x_train.shape[1:] != data.x_test.shape[1:]:
        raise InputError(f"{name}: training and test inputs differ in shape")
    return data
