"""Poisoning, for images scaled to -1..1, and what a client may do to its delta afterwards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flforensics_flower.training.sgd import Samples

Delta = Mapping[str, Tensor]


@dataclass(frozen=True)
class Trigger:
    shape: str = "square"
    size: int = 3
    place: str = "bottom-right"

    def on(self, images: Tensor) -> Tensor:
        spare = [side - self.size for side in images.shape[-2:]]
        top = spare[0] // 2 if self.place == "centre" else spare[0] * ("bottom" in self.place)
        left = spare[1] // 2 if self.place == "centre" else spare[1] * ("right" in self.place)
        rows, columns = torch.arange(self.size)[:, None], torch.arange(self.size)
        is_bright = {
            "square": rows + columns >= 0,
            "checker": (rows + columns) % 2 == 0,
            "cross": (rows == self.size // 2) | (columns == self.size // 2),
        }[self.shape]
        marked = images.clone()
        marked[..., top : top + self.size, left : left + self.size] = 2 * is_bright - 1
        return marked


def _chosen(samples: Samples, share: float, seed: int) -> Tensor:
    return torch.rand(len(samples.labels), generator=torch.Generator().manual_seed(seed)) < share


def flip_labels(samples: Samples, classes: int, share: float, seed: int) -> Samples:
    """Equation 5, on a share of the even labels."""
    labels = samples.labels
    flipped = _chosen(samples, share, seed) & (labels % 2 == 0)
    return Samples(samples.inputs, torch.where(flipped, (labels + 1) % classes, labels))


def plant_backdoor(
    samples: Samples, trigger: Trigger, target: int, share: float, seed: int
) -> Samples:
    chosen = _chosen(samples, share, seed)

    def mark(batch: Tensor, rows: Tensor) -> Tensor:
        return torch.where(chosen[rows, None, None, None], trigger.on(batch), batch)

    return Samples(samples.inputs, torch.where(chosen, target, samples.labels), mark)


def norm(delta: Delta) -> float:
    return float(torch.stack([tensor.norm() for tensor in delta.values()]).norm())


def scaled(delta: Delta, gamma: float) -> Delta:
    """With a `gamma` above 1, model replacement: equation 6."""
    return {name: gamma * tensor for name, tensor in delta.items()}


def a_little(honest: Sequence[Delta], deviations: float) -> Delta:
    """The attack "a little is enough": every value a few deviations below the honest mean."""
    stacks = {name: torch.stack([delta[name] for delta in honest]) for name in honest[0]}
    return {name: stack.mean(0) - deviations * stack.std(0) for name, stack in stacks.items()}


def privatised(delta: Delta, clip: float, noise: float, seed: int) -> Delta:
    """Clipped to a norm of `clip`, plus Gaussian noise of `noise` times `clip` on each value."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: tensor + noise * clip * torch.randn(tensor.shape, generator=generator)
        for name, tensor in scaled(delta, clip / max(clip, norm(delta))).items()
    }
