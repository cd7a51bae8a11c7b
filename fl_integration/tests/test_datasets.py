"""Finding, checking and downloading data."""

import gzip
import hashlib
import lzma
import os
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from flforensics.errors import InputError
from flforensics_flower.training import datasets
from flforensics_flower.training.datasets import SOURCES, load_data

IMAGES, LABELS = bytes(16) + bytes(range(196)) * 8, bytes(8) + b"\x03\x07"
FILES = {name: IMAGES if "images" in name else LABELS for name in SOURCES["mnist"].files}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder served on loopback, which stands in for every data set's home."""
    (folder := tmp_path / "site").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as http:
        url = f"http://127.0.0.1:{http.server_port}/"
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
        monkeypatch.setitem(SOURCES, "mnist", datasets.Source(url, digests))
        monkeypatch.setitem(SOURCES, "cifar100", replace(SOURCES["cifar100"], url=url))
        monkeypatch.setattr(datasets, "DEBIAN_FOLDER", tmp_path / "debian")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield folder
        http.shutdown()


def publish(folder, suffix=".gz", pack=gzip.compress):
    for name, content in FILES.items():
        (folder / f"{name}{suffix}").write_bytes(pack(content))


def test_a_download_is_cached(site):
    publish(site)
    assert load_data("mnist").x_train.shape == (2, 1, 28, 28)
    for path in site.iterdir():
        path.unlink()
    assert load_data("mnist").y_test.tolist() == [3, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "name their folder with --data"), (gzip.compress(b"x"), "damaged"), (b"x", "unpacked")],
    ids=["absent", "other", "not-gzip"],
)
def test_a_bad_download_is_an_error_and_stays_out_of_the_cache(site, tmp_path, content, message):
    if content:
        (site / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_data("mnist")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".xz", lzma.compress)])
def test_a_folder_packed_or_not(site, suffix, pack):
    with pytest.raises(InputError, match=r"has no train-images.*Get "):
        load_data("mnist", site)
    publish(site, suffix, pack)
    assert load_data("mnist", site).x_test.tobytes() == IMAGES[16:]


def test_cifars_archive(site, tmp_path, monkeypatch):
    archive = site / "cifar-100-binary.tar.gz"
    (tmp_path / "rows").write_bytes(bytes([19, 99]) + b"r" * 1024 + b"g" * 1024 + b"b" * 1024)
    with tarfile.open(archive, "w:gz") as tar:
        for name in ("train.bin", "test.bin"):
            tar.add(tmp_path / "rows", f"cifar-100-binary/{name}")
    with pytest.raises(InputError, match="does not hold 50000 rows"):
        load_data("cifar100", site)
    monkeypatch.setattr(datasets, "_CIFAR_ROWS", {"train.bin": 1, "test.bin": 1})
    with pytest.raises(InputError, match="wrong checksum"):
        load_data("cifar100")
    monkeypatch.setattr(datasets, "_CIFAR_SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
    data = load_data("cifar100")
    assert (data.y_train.tolist(), data.x_train[0, :, 5, 5].tobytes()) == ([99], b"rgb")


def test_the_real_mnist():
    folder = Path(os.getenv("FLF_TEST_DATA", "/nowhere"), "data")
    if not folder.is_dir():
        pytest.skip("FLF_TEST_DATA is not set")
    data = load_data("mnist", folder)
    assert (len(data.x_train), len(data.x_test)) == (60_000, 10_000)
    assert data.y_train[:5].tolist() == [5, 0, 4, 1, 9]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_test": None}, "has no array y_test"),
        ({"y_train": [0, 1, 2]}, "there are 2 inputs"),
        ({"y_train": [0, -1]}, "class numbers"),
        ({"y_train": ["cat", "dog"]}, "class numbers"),
        ({"x_train": [[np.nan], [0]]}, "finite"),
        ({"x_test": [[0, 0], [0, 0]]}, "differ in shape"),
        ({"x_test": np.array([{}, {}])}, "plain arrays"),
    ],
)
def test_bad_arrays(tmp_path, change, message):
    arrays = {"x_train": [[0], [1]], "y_train": [0, 1], "x_test": [[0], [1]], "y_test": [0, 1]}
    np.savez(tmp_path / "d.npz", **{k: v for k, v in (arrays | change).items() if v is not None})
    with pytest.raises(InputError, match=message):
        load_data(str(tmp_path / "d.npz"))
