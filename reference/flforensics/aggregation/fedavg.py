"""Federated averaging (equation 12), in a fixed order and in float64 (AGG-1)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flforensics.aggregation.updates import Update, delta_blocks, is_finite
from flforensics.errors import InputError
from flforensics.records.private import fixed_point
from flforensics.wire.model import Model, Tensor, numeric

NAME = "flf.fedavg"


def fedavg(base: Model, updates: Sequence[Update]) -> dict[str, Tensor]:
    """The base plus the sample-weighted mean delta. Screened FedAvg passes only the survivors."""
    counts = [fixed_point(update.samples) for update in updates]
    if min(counts, default=0) <= 0:
        raise InputError(f"{NAME} needs at least one update, and positive sample counts")
    total = sum(counts)
    weights = [count / total for count in counts]
    averaged = {}
    for name, tensor in base.items():
        if tensor.dtype.kind == "c":
            raise InputError(f"tensor {name!r} is complex, which {NAME} does not average")
        if not is_finite({name: tensor}):
            raise InputError(f"tensor {name!r} of the base is not finite, so {NAME} has no result")
        with np.errstate(over="ignore"):
            mean = _mean(name, base, updates, weights)
        averaged[name] = _narrow(mean, numeric(tensor).dtype).reshape(tensor.shape)
    return averaged


def _mean(name: str, base: Model, updates: Sequence[Update], weights: Sequence[float]) -> Tensor:
    result = np.array(numeric(base[name]), dtype=np.float64, order="C").reshape(-1)
    for start, block in delta_blocks(name, base, updates):
        mean = np.zeros(block.shape[1])
        for weight, delta in zip(weights, block, strict=True):
            mean += weight * delta
        result[start : start + mean.size] += mean
    # The delta between two finite float64s can overflow. There, average the values themselves.
    if (overflowed := np.flatnonzero(np.isinf(result))).size:
        rows = (numeric(u.model[name]).flat[overflowed].astype(np.float64) for u in updates)
        result[overflowed] = sum(weight * row for weight, row in zip(weights, rows, strict=True))
    return result


def _narrow(mean: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Saturates, since rounding can carry a mean just past what its type holds."""
    if dtype.kind == "f":
        high = float(np.finfo(dtype).max)
        return np.clip(mean, -high, high, out=mean).astype(dtype, copy=False)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if float(high) > high:
        high = math.nextafter(high, 0)
    return np.rint(mean).clip(float(low), float(high)).astype(dtype)
