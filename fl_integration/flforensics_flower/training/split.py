"""Who gets which samples: first the root set, then the clients."""

import numpy as np
from numpy.typing import NDArray

from flforensics.errors import InputError

FEWEST_SAMPLES = 32
_ATTEMPTS = 1000
Labels = NDArray[np.int64]
Rows = NDArray[np.intp]


def root_rows(labels: Labels, count: int, seed: int) -> Rows:
    """As many of each class as can be, in order of class."""
    order = np.random.default_rng(seed).permutation(len(labels))
    turn = np.empty(len(labels), dtype=np.intp)
    for label in np.unique(labels):
        rows = order[labels[order] == label]
        turn[rows] = np.arange(len(rows))
    chosen = np.argsort(turn, kind="stable")[:count]
    return chosen[np.argsort(labels[chosen], kind="stable")]


def _require_enough(count: int, clients: int) -> None:
    if count < clients * FEWEST_SAMPLES:
        raise InputError(f"{count} samples cannot give each of {clients} clients {FEWEST_SAMPLES}")


def iid_split(count: int, clients: int, seed: int) -> list[Rows]:
    _require_enough(count, clients)
    return np.array_split(np.random.default_rng(seed).permutation(count), clients)


def dirichlet_split(labels: Labels, clients: int, alpha: float, seed: int) -> list[Rows]:
    """Each client's rows. Class shares are drawn again until every client has enough."""
    _require_enough(len(labels), clients)
    rng = np.random.default_rng(seed)
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    for _ in range(_ATTEMPTS):
        owners = np.empty(len(labels), dtype=np.intp)
        for rows in classes:
            owners[rows] = rng.choice(clients, len(rows), p=rng.dirichlet([alpha] * clients))
        if np.bincount(owners, minlength=clients).min() >= FEWEST_SAMPLES:
            return [np.flatnonzero(owners == client) for client in range(clients)]
    raise InputError(
        f"no split gives each of {clients} clients {FEWEST_SAMPLES} samples; raise alpha"
    )
