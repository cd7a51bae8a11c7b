"""Make the demo's Fashion-MNIST subset from Debian's package dataset-fashion-mnist."""

import gzip
from pathlib import Path

import numpy as np

SOURCE = Path("/usr/share/datasets/fashion-mnist")
TARGET = Path(__file__).parent.parent / "fl_integration/flforensics_flower/demo/data"
PARTS = {"train": ("train", 5500), "test": ("t10k", 1000)}


def read(name: str, header_bytes: int) -> np.typing.NDArray[np.uint8]:
    return np.frombuffer(
        gzip.decompress((SOURCE / name).read_bytes()), np.uint8, offset=header_bytes
    )


if __name__ == "__main__":
    arrays = {}
    for part, (prefix, count) in PARTS.items():
        images = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        arrays[f"{part}_images"] = images[:count]
        arrays[f"{part}_labels"] = read(f"{prefix}-labels-idx1-ubyte.gz", 8)[:count]
    np.savez_compressed(TARGET / "fashion-mnist.npz", allow_pickle=False, **arrays)
