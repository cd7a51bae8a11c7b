"""The MNIST preset's training as a plain torch loop: no Flower, evidence, detector or scoring."""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import torch
from torch import Tensor, nn

from flforensics_flower.experiment.settings import read_settings
from flforensics_flower.experiment.trial import Trial
from flforensics_flower.training.datasets import load_data

State = dict[str, Tensor]


@cache
def prepared(data: Path | None) -> tuple[Trial, nn.Module]:
    trial = Trial(read_settings("mnist"), load_data("mnist", data))
    return trial, trial.network()


def local(data: Path | None, client: int, base: State) -> State:
    trial, network = prepared(data)
    samples, training = trial.samples(trial.shares[client]), trial.settings.training
    network.load_state_dict(base)
    optimiser = torch.optim.SGD(
        network.parameters(), training.rate, momentum=0.9, weight_decay=5e-4, nesterov=True
    )
    for _ in range(training.epochs):
        for rows in torch.randperm(len(samples.labels)).split(training.batch):
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(network(samples.inputs[rows]), samples.labels[rows])
            loss.backward()
            optimiser.step()
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument(
        "--processes", type=int, help="with a thread each. Default: torch's threads"
    )
    given, start = parser.parse_args(), time.perf_counter()
    trial, network = prepared(given.data)
    sizes = [len(rows) for rows in trial.shares]
    model, clients = {n: t.clone() for n, t in network.state_dict().items()}, range(len(sizes))
    spawn = get_context("spawn")
    with ProcessPoolExecutor(given.processes, spawn, torch.set_num_threads, (1,)) as pool:
        each = pool.map if given.processes else map
        for _ in range(trial.settings.rounds):
            states = each(local, [given.data] * len(sizes), clients, [model] * len(sizes))
            weighted = list(zip(sizes, states, strict=True))
            model = {n: sum(size * s[n] for size, s in weighted) / sum(sizes) for n in model}
    print(f"{time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
