"""Every other command and API at a usual size, and at ten times its clients, rounds and model."""

import argparse
import json
import os
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from crowd import random_model, record_run
from process import FLF, measure

from flforensics.aggregation import fedavg
from flforensics.aggregation.mad import MadDetector
from flforensics.aggregation.updates import Update
from flforensics.services.process import serving
from flforensics_flower.isolation import OFFLINE

Timings = Iterator[tuple[str, float]]


class Size(NamedTuple):
    clients: int = 20
    rounds: int = 10
    model_kb: int = 400


SIZES = {
    "usual": Size(),
    "clients": Size(clients=200),
    "rounds": Size(rounds=100),
    "model": Size(model_kb=4000),
    "1k": Size(1000, 1, 4),
    "10k": Size(10_000, 1, 4),
    "100MB": Size(3, 1, 100_000),
    "1GB": Size(3, 1, 1_000_000),
}


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def commands(size: Size, folder: Path) -> Timings:
    fed, run = folder / "fed", folder / "run"
    record_run(fed, size.clients, size.rounds, size.model_kb * 1000)
    evidence = (run, "--trust", fed / "trust.pub")
    one = ("--client", "client-1", "--round", 1)
    lines = {
        "init": ("init", folder / "new", "--clients", size.clients),
        "export": ("export", fed, "--out", folder / "records"),
        "export, investigator": ("export", fed, "--role", "investigator", "--out", run),
        "audit": ("audit", folder / "records", "--trust", fed / "trust.pub"),
        "audit --replay": ("audit", *evidence, "--replay"),
        "audit --html": ("audit", *evidence, "--html", folder / "page.html"),
        "inspect": ("inspect", folder / "records"),
        "trace": ("trace", *evidence),
        "recover": ("recover", *evidence, "--out", folder / "recovered"),
        "proof make": ("proof", "make", *evidence, *one, "--out", folder / "proof"),
        "sim run": ("sim", "run", "--clients", size.clients, "--rounds", size.rounds),
    }
    for name, line in lines.items():
        yield name, measure(*FLF, *line).seconds
    with serving(fed):
        enrol = ("keys", "enroll", fed, "--party", "late", "--role", "client")
        yield "keys enroll", measure(*FLF, *enrol).seconds
        yield "erase", measure(*FLF, "erase", fed, "--client", "client-1", "--yes").seconds


def arithmetic(size: Size, _: Path) -> Timings:
    """One round of each."""
    base = random_model(size.model_kb * 1000)
    updates = [
        Update(f"client-{seed}", random_model(size.model_kb * 1000, seed + 1), 100, 0.5)
        for seed in range(size.clients)
    ]
    yield "mad", _seconds(lambda: MadDetector().assess(base, updates, {}))
    yield "flf.fedavg", _seconds(lambda: fedavg.fedavg(base, updates))


def strategies(size: Size, _: Path) -> Timings:
    """One round of each, on a linear network. Krum's work grows with the square of the clients."""
    import layer
    import torch
    from flwr.serverapp.strategy import FedAvg, FedTrimmedAvg, Krum

    from flforensics_flower.arrays import record_of
    from flforensics_flower.probe import ProbeDetector
    from flforensics_flower.training.networks import weights_of
    from flforensics_flower.training.root_strategies import FLTG, FLTrust

    if size.model_kb > SIZES["model"].model_kb:
        return  # the root set would not fit in memory
    width = size.model_kb * 25
    network, inputs = torch.nn.Linear(width, 10), torch.rand(100, width)
    probe = ProbeDetector.on(network, inputs, torch.arange(100) % 10)
    base = weights_of(network)
    models = (weights_of(torch.nn.Linear(width, 10)) for _ in range(size.clients))
    updates = [Update(str(at), model, 100, 0.5) for at, model in enumerate(models)]
    yield "probe", _seconds(lambda: probe.assess(base, updates, {}))
    rooted = [cls(probe.flf_root_set, epochs=1, rate=0.01, batch=64) for cls in (FLTrust, FLTG)]
    for strategy in (FedAvg(), FedTrimmedAvg(), *rooted, *[Krum()] * (size.clients <= 1000)):
        strategy.base = base
        replies = [layer.reply_with(record_of(update.model)) for update in updates]
        yield type(strategy).__name__, _seconds(partial(strategy.aggregate_train, 1, replies))


def wrapper(size: Size, _: Path) -> Timings:
    import layer

    from flforensics_flower.arrays import record_of

    arrays = record_of(random_model(size.model_kb * 1000))
    cost = layer.run(arrays, size.clients, size.rounds, True)
    yield "wrapper, with mad and FedAvg", cost.server_s
    yield "mod, ms a call", cost.clients_s * 1000 / (size.clients * size.rounds)
    if size.model_kb >= 100_000:
        tracemalloc.start()
        on, off = (layer.run(arrays, size.clients, 2, each).server_bytes for each in (True, False))
        tracemalloc.stop()
        yield "wrapper, model copies added", (on - off) / (size.model_kb * 1000)


def main() -> None:
    parts = {part.__name__: part for part in (commands, arithmetic, strategies, wrapper)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options, table = parser.parse_args(), {}
    os.environ.update(OFFLINE)
    for size in options.sizes:
        for part in options.only:
            with tempfile.TemporaryDirectory() as folder:
                for name, figure in parts[part](SIZES[size], Path(folder)):
                    table.setdefault(name, {})[size] = figure
                    print(json.dumps([size, name, round(figure, 3)]), file=sys.stderr)
    print("Seconds", *options.sizes, sep=" | ")
    for name, row in table.items():
        print(name, *(f"{row[s]:.3g}" if s in row else "" for s in options.sizes), sep=" | ")


if __name__ == "__main__":
    main()
