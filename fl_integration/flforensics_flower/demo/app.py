"""An ordinary Flower app. The two lines marked `evidence` are all that it adds."""

from functools import cache
from importlib.resources import files

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import Tensor

from flforensics.aggregation.mad import MadDetector
from flforensics_flower import ForensicStrategy, forensic_mod
from flforensics_flower.demo.setup import BACKDOOR, CLIENTS, LABEL_FLIPPER, ROUNDS
from flforensics_flower.isolation import report_round
from flforensics_flower.training import attacks, sgd
from flforensics_flower.training.networks import lenet
from flforensics_flower.training.split import dirichlet_split

SEED = 0

client_app = ClientApp(mods=[forensic_mod])  # evidence
server_app = ServerApp()


@cache
def load(part: str) -> tuple[Tensor, Tensor]:
    with (files(__package__) / "data" / "fashion-mnist.npz").open("rb") as file:
        data = np.load(file)
        images, labels = data[f"{part}_images"], data[f"{part}_labels"]
    return torch.tensor(images)[:, None] / 127.5 - 1, torch.tensor(labels).long()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    torch.set_num_threads(1)
    client = int(context.node_config["partition-id"])
    images, labels = load("train")
    rows = dirichlet_split(labels.numpy(), CLIENTS, alpha=0.5, seed=SEED)[client]
    samples = sgd.Samples(images[rows], labels[rows])
    if client == LABEL_FLIPPER:
        samples = attacks.flip_labels(samples, classes=10, share=1, seed=SEED)
    if client == BACKDOOR:
        samples = attacks.plant_backdoor(samples, attacks.Trigger(), 0, share=0.3, seed=SEED)
    base = message.content.array_records["arrays"].to_torch_state_dict()
    net = lenet()
    net.load_state_dict(base)
    seed = hash((client, message.content.config_records["config"]["server-round"]))
    loss = sgd.train(net, samples, epochs=3, rate=0.02, batch=32, seed=seed)
    state = net.state_dict()
    if client == BACKDOOR:
        state = {name: base[name] + 3 * (tensor - base[name]) for name, tensor in state.items()}
    metrics = MetricRecord({"num-examples": len(rows), "train_loss": loss})
    return Message(RecordDict({"arrays": ArrayRecord(state), "metrics": metrics}), reply_to=message)


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    net = lenet()
    net.load_state_dict(arrays.to_torch_state_dict())
    accuracy = sgd.accuracy(net, *load("test"))
    report_round(server_round, accuracy)
    return MetricRecord({"accuracy": accuracy})


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(SEED)
    fedavg = FedAvg(fraction_evaluate=0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
    strategy = ForensicStrategy(fedavg, screening=True, detector=MadDetector())  # evidence
    strategy.start(grid, ArrayRecord(lenet().state_dict()), ROUNDS, evaluate_fn=evaluate)
