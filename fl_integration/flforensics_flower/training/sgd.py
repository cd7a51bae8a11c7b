"""The paper's local optimiser, and running a network on many inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

# Few enough that a batch's activations stay in cache.
INFERENCE_BATCH = 125
_SHIFT = 4


@dataclass(frozen=True)
class Samples:
    inputs: Tensor
    labels: Tensor
    # Given a batch and its rows. It comes after augmentation, which would move a trigger.
    mark: Callable[[Tensor, Tensor], Tensor] = lambda batch, _: batch


def _augmented(images: Tensor, generator: torch.Generator) -> Tensor:
    """Each image shifted by up to 4 pixels, and half of them mirrored."""
    height, width = images.shape[2:]
    padded = nn.functional.pad(images, (_SHIFT,) * 4, "reflect")
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * _SHIFT + 1, (2, len(images)), generator=generator)
    shifted = windows[torch.arange(len(images)), :, top, left]
    mirrored = torch.rand(len(images), 1, 1, 1, generator=generator) < 0.5
    return torch.where(mirrored, shifted.flip(3), shifted)


def _step(
    trained: list[Tensor], gradients: Sequence[Tensor], momenta: list[Tensor | None], rate: float
) -> None:
    """Making a `torch.optim.SGD` would cost each process two seconds of imports."""
    with torch.no_grad():
        sgd(
            trained,
            list(gradients),
            momenta,
            foreach=True,
            lr=rate,
            momentum=0.9,
            nesterov=True,
            weight_decay=5e-4,
            dampening=0,
            maximize=False,
        )


def train(
    network: nn.Module,
    samples: Samples,
    *,
    epochs: int,
    rate: float,
    batch: int,
    seed: int,
    augment: bool = False,
    bfloat16: bool = False,
) -> float:
    """Returns the mean loss over all steps' samples."""
    device, count = next(network.parameters()).device, len(samples.labels)
    trained: list[Tensor] = [each for each in network.parameters() if each.requires_grad]
    momenta: list[Tensor | None] = [torch.zeros_like(parameter) for parameter in trained]
    generator, total = torch.Generator().manual_seed(seed), torch.zeros((), device=device)
    network.train()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)  # for dropout
        for _ in range(epochs):
            # Batches of one size: a last one of a few samples would jolt the update.
            for rows in torch.randperm(count, generator=generator).tensor_split(-(-count // batch)):
                inputs = samples.inputs[rows]
                inputs = samples.mark(_augmented(inputs, generator) if augment else inputs, rows)
                with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
                    outputs = network(inputs.to(device))
                    loss = nn.functional.cross_entropy(outputs, samples.labels[rows].to(device))
                gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
                _step(trained, gradients, momenta, rate)
                total += loss.detach() * len(rows)
    return float(total) / (epochs * count)


def logits(network: nn.Module, inputs: Tensor) -> Tensor:
    device = next(network.parameters()).device
    network.eval()
    with torch.no_grad():
        parts = torch.split(inputs, INFERENCE_BATCH)
        return torch.cat([network(part.to(device)).cpu() for part in parts])


def accuracy(network: nn.Module, inputs: Tensor, labels: Tensor) -> float:
    return int((logits(network, inputs).argmax(1) == labels).sum()) / len(labels)
