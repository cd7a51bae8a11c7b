"""The samples that a server trusts, with the network that it runs on them."""

import copy
import os
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from flforensics.aggregation.replayer import NoReplayerError, RootSource
from flforensics.errors import InputError
from flforensics.records.registry import Plan, Setting
from flforensics.records.retention import ROOT_SET_SETTING
from flforensics.wire.model import Model, model_digest
from flforensics_flower.training.networks import NETWORKS, build_network, load_weights
from flforensics_flower.training.sgd import Samples, logits

NETWORK_SETTING, CLASSES_SETTING, OWN = "flf.network", "flf.classes", "own"
NETWORK_VARIABLE = "FLF_NETWORK"
MAX_CLASSES = 100_000


def require_classifier(network: nn.Module, samples: Samples) -> int:
    """Returns how many classes it has."""
    try:
        shape = logits(network, samples.inputs[:2]).shape
    except Exception as error:
        size = "x".join(map(str, samples.inputs.shape[1:]))
        raise InputError(f"the network cannot take inputs of {size}: {error}") from error
    if (
        len(shape) != 2
        or not 0 <= int(samples.labels.min()) <= int(samples.labels.max()) < shape[1]
    ):
        raise InputError(f"the network must give one logit for each class, not {tuple(shape[1:])}")
    return shape[1]


class RootSet:
    """`network` is a classifier whose state dict is the model; a copy is kept, on the CPU.

    `inputs` are as it takes them, and `labels` are their true classes.
    """

    def __init__(
        self, network: nn.Module, inputs: ArrayLike, labels: ArrayLike, name: str = OWN
    ) -> None:
        values, classes = np.asarray(inputs), np.asarray(labels)
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        if classes.dtype.kind not in "iu" or classes.shape != values.shape[:1]:
            raise InputError("a root set needs one whole number as the label of each input")
        if len(np.unique(classes)) < 2 or not np.isfinite(values).all():
            raise InputError("a root set needs finite inputs, of two classes or more")
        self.tensors = {"inputs": values, "labels": classes.astype(np.int64)}
        self.samples = Samples(torch.tensor(values), torch.tensor(self.tensors["labels"]))
        self._network = copy.deepcopy(network).to("cpu", torch.float32)
        self.settings = (
            Setting(ROOT_SET_SETTING, model_digest(self.tensors).hex()),
            Setting(NETWORK_SETTING, name if name in NETWORKS else OWN),
            Setting(CLASSES_SETTING, str(require_classifier(self._network, self.samples))),
        )

    def network(self, model: Model) -> nn.Module:
        """Always the same object: it holds one model at a time."""
        load_weights(self._network, model)
        return self._network


def network_of(plan: Plan, own: str | None = None, classes: int = 0) -> nn.Module:
    """Evidence is not trusted, so code other than ours runs only if the auditor names it."""
    named, text = plan.setting(NETWORK_SETTING), plan.setting(CLASSES_SETTING) or ""
    classes = int(text) if text.isdecimal() else classes
    name = named if named in NETWORKS else own or os.getenv(NETWORK_VARIABLE)
    if not name:
        raise InputError(f"the run has its own network; set {NETWORK_VARIABLE} to FILE.py:FUNCTION")
    if not 2 <= classes <= MAX_CLASSES:
        raise InputError("the charter does not say how many classes the network has")
    return build_network(name, classes)


def retained_root_set(plan: Plan, source: RootSource) -> Callable[[], RootSet]:
    """For a replay, which finds the samples only with the first round."""
    try:
        network = network_of(plan)
    except InputError as error:
        raise NoReplayerError(str(error)) from error
    return lambda: RootSet(network, (tensors := source())["inputs"], tensors["labels"])
