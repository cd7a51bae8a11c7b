"""The paper's two networks (section 4.1), how a user names another, and their weights."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from flforensics.errors import InputError
from flforensics.wire.model import Model, loaded, numeric
from flforensics.wire.model import Tensor as Array
from flforensics_flower.training.own_code import own_function


class _PooledTanh(nn.Module):
    """`Tanh`, then `AvgPool2d(2)`. On a CPU those take 40% of a step, and this a third of that."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.halves: Tensor
        halves = torch.eye(width // 2).repeat_interleave(2, 0).repeat(2, 1) / 2
        self.register_buffer("halves", halves, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        count, channels, height, width = features.shape
        row_pairs = torch.sigmoid_(2 * features).reshape(-1, 2 * width)  # tanh x = 2 s(2x) - 1
        return (row_pairs @ self.halves - 1).view(count, channels, height // 2, width // 2)


def lenet(classes: int = 10) -> nn.Module:
    """For 1x28x28 images."""
    return nn.Sequential(
        nn.Conv2d(1, 6, 5),
        _PooledTanh(24),
        nn.Conv2d(6, 16, 5),
        _PooledTanh(8),
        nn.Flatten(),
        nn.Linear(256, 256),
        nn.Tanh(),
        nn.Linear(256, 128),
        nn.Tanh(),
        nn.Linear(128, classes),
    )


class _Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        change: Tensor = super().forward(features)  # type: ignore[no-untyped-call]
        return features + change


def _unit(inputs: int, outputs: int, pool: bool = False) -> nn.Module:
    """Pooling comes first, which leaves a quarter of the work for the layers after it."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def resnet(classes: int = 100) -> nn.Module:
    """For colour images of 16x16 or more."""
    layers = nn.Sequential(
        _unit(3, 32, pool=True),
        _unit(32, 64, pool=True),
        _Residual(_unit(64, 64), _unit(64, 64)),
        _unit(64, 128, pool=True),
        _Residual(_unit(128, 128), _unit(128, 128)),
        _unit(128, 256),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(256, classes),
    )
    return layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


NETWORKS: dict[str, Callable[[int], nn.Module]] = {"lenet": lenet, "resnet": resnet}


def build_network(name: str, classes: int) -> nn.Module:
    """`name` is one of ours, or `FILE.py:FUNCTION`. Never take the latter from evidence."""
    build = NETWORKS.get(name) or own_function(name, NETWORKS)
    try:
        network = build(classes)
    except Exception as error:
        raise InputError(f"{name}({classes}) failed: {type(error).__name__}: {error}") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, not {type(network).__name__}")
    return network


def weights_of(network: nn.Module) -> dict[str, Array]:
    state = network.state_dict().items()
    return {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in state}


def load_weights(network: nn.Module, model: Model) -> None:
    """Counters may be left out: they do not change what a network computes."""
    state = {name: torch.tensor(numeric(tensor)) for name, tensor in loaded(model).items()}
    own = network.state_dict()
    needed = {name for name, tensor in own.items() if tensor.is_floating_point()}
    odd = (needed - state.keys()) | {
        n for n in state if n not in own or own[n].shape != state[n].shape
    }
    if odd:
        raise InputError(f"the model does not fit the network: see its tensor {min(odd)!r}")
    network.load_state_dict(state, strict=False)
