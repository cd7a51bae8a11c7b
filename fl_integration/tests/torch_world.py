"""Small real classifiers for the tests: on the demo's images, and on three blobs of points."""

from functools import cache
from importlib.resources import files

import numpy as np
import torch
from flower_world import partition, record, round_of, tensors
from flwr.app import Message, MetricRecord, RecordDict
from torch import nn

from flforensics_flower.training.datasets import load_data
from flforensics_flower.training.networks import load_weights, weights_of
from flforensics_flower.training.root_set import RootSet
from flforensics_flower.training.sgd import Samples, train

torch.set_num_threads(1)
FASHION, NETWORK = f"{__file__}:fashion_arrays", f"{__file__}:network"


def fashion_arrays():
    with np.load(str(files("flforensics_flower.demo") / "data" / "fashion-mnist.npz")) as data:
        return [
            data[f"{part}_{kind}"] for part in ("train", "test") for kind in ("images", "labels")
        ]


@cache
def fashion():
    return load_data(FASHION)


def network(classes=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, classes))


def blobs(seed, count=90):
    labels = torch.arange(count) % 3
    noise = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return Samples(3 * torch.eye(3)[labels] + noise, labels)


def root_set():
    return RootSet(network(), blobs(99).inputs, blobs(99).labels)


def initial():
    return record(weights_of(network()))


def training(flippers=(0,)):
    def step(message, context):
        client, net = partition(context), network()
        load_weights(net, tensors(message.content["arrays"]))
        samples = blobs(client)
        if client in flippers:
            samples = Samples(samples.inputs, (samples.labels + 1) % 3)
        train(net, samples, epochs=2, rate=0.05, batch=16, seed=round_of(message))
        metrics = MetricRecord({"num-examples": 90, "train_loss": 0.1})
        content = RecordDict({"arrays": record(weights_of(net)), "metrics": metrics})
        return Message(content, reply_to=message)

    return step


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[n], second[n]) for n in first)
