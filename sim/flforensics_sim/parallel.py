"""Distributes ranges of seeds over worker processes."""

import gc
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

T = TypeVar("T")
# Several runs' worth of allocations. At the default, most collections find only live objects.
_GC_THRESHOLD = 50_000


def map_seed_ranges(
    run_seeds: Callable[[range], T], seeds: range, chunk_size: int, workers: int | None
) -> Iterator[T]:
    """Yield the result of `run_seeds` for each `chunk_size` of `seeds`, in order."""
    chunks = (seeds[start : start + chunk_size] for start in range(0, len(seeds), chunk_size))
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, gc.set_threshold, (_GC_THRESHOLD,))
    try:
        yield from pool.map(run_seeds, chunks)
    finally:
        pool.shutdown(cancel_futures=True)
