"""Unusual updates from clients, and the models that a dishonest server substitutes."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

import numpy as np

from flforensics.aggregation.fedavg import fedavg
from flforensics.aggregation.updates import Update
from flforensics.wire.model import Model

_ENTRIES = (1e9, 1e9, -1e9, 1e20, 3e38, 1e-40, float("inf"), float("nan"))
_SAMPLE_COUNTS = (0.5, 1.4e-6, 33.3333333, 123.456, 1e12, 1e13, 0, -1)


def create_unusual_update(rng: Random, number: int, update: Update) -> Update:
    """Return `update` with an extreme entry, an unusual sample count, or both; or unchanged."""
    weights = update.model["weights"].copy()
    if rng.random() < 0.6:
        weights[rng.randrange(2)] = rng.choice(_ENTRIES)
    samples = rng.choice(_SAMPLE_COUNTS) if rng.random() < 0.4 else update.samples
    return replace(update, model={"weights": weights}, samples=samples)


def substitute_model(rng: Random, base: Model, used: Sequence[Update]) -> tuple[str, Model]:
    """Return the name of a random deviation, and the model that it makes of the average."""
    weights = fedavg(base, used)["weights"]
    index = rng.randrange(weights.size)
    operation = rng.choice(("randomize", "shift", "nudge", "scale", "base", "omit", "reweight"))
    match operation:
        case "randomize":  # all but the largest entry, which a relative margin would scale with
            noise = np.array([rng.uniform(-5, 5) for _ in weights], np.float32)
            weights = np.where(np.abs(weights) == np.abs(weights).max(), weights, noise)
        case "shift":
            weights[index] += rng.choice((1e-4, 1e-2, 1, 1e9))
        case "nudge":
            weights[index] = np.nextafter(weights[index], np.float32(0))
        case "scale":
            weights *= rng.choice((-1, 0, 0.9))
        case "base":
            weights = base["weights"]
        case "omit":
            weights = fedavg(base, used[1:] or used)["weights"]
        case _:
            weights = fedavg(base, [replace(used[0], samples=1000), *used[1:]])["weights"]
    return operation, {"weights": weights}
