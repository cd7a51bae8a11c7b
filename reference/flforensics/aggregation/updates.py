"""An update, and whether it can be aggregated into a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from flforensics.records.base import Reason
from flforensics.records.private import fixed_point
from flforensics.wire.model import Model, Tensor, dtype_name, numeric, values
from flforensics.wire.schema import INT_MAX

# Elements of all updates that are held as float64 at once. Small enough to stay in cache.
BLOCK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Update:
    client: str
    model: Model
    samples: float
    loss: float | None


def dtypes(model: Model) -> dict[str, str]:
    return {name: dtype_name(tensor) for name, tensor in model.items()}


def countable(samples: float) -> bool:
    return 0 < fixed_point(samples) < INT_MAX


def parameters(model: Model, initial_dtypes: Mapping[str, str]) -> Model:
    """Counters and masks are not parameters, even after an average has made floats of them."""
    floats = ("float16", "bfloat16", "float32", "float64")
    return {name: tensor for name, tensor in model.items() if initial_dtypes.get(name) in floats}


def is_finite(model: Model) -> bool:
    return all(
        np.isfinite(numeric(values(tensor, start, start + BLOCK_ELEMENTS))).all()
        for tensor in model.values()
        for start in range(0, tensor.size, BLOCK_ELEMENTS)
    )


def defect(update: Model, base: Model, initial_dtypes: Mapping[str, str]) -> Reason | None:
    """Aggregation may widen a dtype, so the initial one stays as good as the current (SRV-4)."""
    if update.keys() != base.keys():
        return Reason.WRONG_NAMES
    if any(update[name].shape != base[name].shape for name in base):
        return Reason.WRONG_SHAPE
    for name, dtype in dtypes(update).items():
        if dtype not in (dtype_name(base[name]), initial_dtypes.get(name)):
            return Reason.WRONG_DTYPE
    return None if is_finite(update) else Reason.NON_FINITE


def delta_blocks(name: str, base: Model, updates: Sequence[Update]) -> Iterator[tuple[int, Tensor]]:
    """One tensor's float64 deltas, a row for each update, in blocks with their first index."""
    width = max(256, BLOCK_ELEMENTS // len(updates))
    for start in range(0, base[name].size, width):
        rows = [numeric(values(update.model[name], start, start + width)) for update in updates]
        block = np.array(rows, dtype=np.float64)
        block -= numeric(values(base[name], start, start + width))
        yield start, block
