"""Settings with their data: all that follows from the seed."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import nn

from flforensics.errors import InputError
from flforensics_flower.experiment.settings import Settings, read_settings
from flforensics_flower.training.attacks import Trigger
from flforensics_flower.training.datasets import Data, inputs_of
from flforensics_flower.training.networks import build_network
from flforensics_flower.training.root_set import MAX_CLASSES, RootSet, require_classifier
from flforensics_flower.training.sgd import Samples
from flforensics_flower.training.split import Rows, dirichlet_split, iid_split, root_rows

SETTINGS_FILE = "experiment.toml"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def pseudonym(client: int | str) -> str:
    return f"client-{client}"


class Trial:
    def __init__(self, settings: Settings, data: Data) -> None:
        self.settings, self.data, self.classes = settings, data, data.classes
        backdoor = settings.backdoor
        self.trigger = Trigger(backdoor.shape, backdoor.size, backdoor.place)
        self.has_images = data.x_train.ndim == 4

    def save(self, folder: Path) -> None:
        (folder / SETTINGS_FILE).write_text(self.settings.dumps(), encoding="utf-8")
        for name, array in self.data._asdict().items():
            np.save(folder / name, array)

    @classmethod
    def load(cls, folder: Path) -> "Trial":
        arrays = (np.load(folder / f"{name}.npy", mmap_mode="r") for name in Data._fields)
        return cls(read_settings(str(folder / SETTINGS_FILE)), Data(*arrays))

    def check(self) -> None:
        """What can be wrong only once the data are known."""
        settings, shape = self.settings, self.data.x_train.shape
        if not 2 <= self.classes <= MAX_CLASSES:
            raise InputError(f"the labels must name 2 to {MAX_CLASSES} classes")
        if settings.backdoor.target >= self.classes:
            raise InputError(f"backdoor.target must be a class, from 0 to {self.classes - 1}")
        needs_images = settings.training.augment or "backdoor" in settings.attackers.values()
        if needs_images and not self.has_images:
            raise InputError("a backdoor and `augment` need images: N x channels x height x width")
        if self.has_images and min(shape[2:]) < max(
            settings.backdoor.size, 5 * settings.training.augment
        ):
            raise InputError(
                f"images of {shape[2]}x{shape[3]} are too small; do channels come first?"
            )
        require_classifier(self.network(), self.samples(self.shares[0]))

    def seed(self, *purpose: int) -> int:
        return int(np.random.SeedSequence([self.settings.seed, *purpose]).generate_state(1)[0])

    def network(self) -> nn.Module:
        """With the run's initial weights."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.settings.seed)
            return build_network(self.settings.network, self.classes)

    @cached_property
    def _root_rows(self) -> Rows:
        return root_rows(self.data.y_train, self.settings.root_samples, self.seed(1))

    @cached_property
    def shares(self) -> list[Rows]:
        """Each client's rows."""
        settings, labels = self.settings, self.data.y_train
        rest = np.setdiff1d(np.arange(len(labels)), self._root_rows)
        if settings.split == "iid":
            return [rest[rows] for rows in iid_split(len(rest), settings.clients, self.seed(2))]
        parts = dirichlet_split(labels[rest], settings.clients, settings.alpha, self.seed(2))
        return [rest[rows] for rows in parts]

    def samples(self, rows: Rows) -> Samples:
        inputs = inputs_of(self.data.x_train[rows])
        return Samples(torch.from_numpy(inputs), torch.from_numpy(self.data.y_train[rows]))

    @cached_property
    def root_set(self) -> RootSet:
        samples = self.samples(self._root_rows)
        return RootSet(
            self.network(), samples.inputs.numpy(), samples.labels.numpy(), self.settings.network
        )

    @cached_property
    def attacking(self) -> dict[int, set[int]]:
        """The rounds in which each attacker attacks. Colluders act together."""
        settings, rounds = self.settings, {}
        count = round(settings.evasion.activity * settings.rounds)
        for client in map(int, settings.attackers) if count else ():
            leader = settings.colluders[0] if client in settings.colluders else client
            order = np.random.default_rng(self.seed(3, leader)).permutation(settings.rounds)
            rounds[client] = {int(number) + 1 for number in order[:count]}
        return rounds
