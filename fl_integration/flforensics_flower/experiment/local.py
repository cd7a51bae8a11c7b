"""One client's round: honest training, or an attack."""

from typing import NamedTuple

import torch
from torch import nn

from flforensics.wire.model import Model
from flforensics_flower.experiment.trial import DEVICE, Trial
from flforensics_flower.training import attacks
from flforensics_flower.training.attacks import Delta
from flforensics_flower.training.networks import load_weights, weights_of
from flforensics_flower.training.sgd import Samples, train


class Trained(NamedTuple):
    """Attacks reshape only the `delta` of the parameters: batch statistics must stay sane."""

    model: Model
    delta: Delta
    loss: float


def _has_fast_bfloat16() -> bool:
    if DEVICE == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


class LocalRound:
    def __init__(self, trial: Trial, network: nn.Module, number: int, base: Model) -> None:
        self._trial, self._network, self._number, self._base = trial, network, number, base

    def _train(self, client: int, samples: Samples | None = None) -> Trained:
        trial, network, training = self._trial, self._network, self._trial.settings.training
        load_weights(network, self._base)
        loss = train(
            network,
            samples or trial.samples(trial.shares[client]),
            epochs=training.epochs,
            rate=trial.settings.rate(self._number),
            batch=training.batch,
            seed=trial.seed(4, client, self._number),
            augment=training.augment,
            bfloat16=training.bfloat16 and _has_fast_bfloat16(),
        )
        model = weights_of(network)
        delta = {
            name: torch.tensor(model[name] - self._base[name])
            for name, _ in network.named_parameters(remove_duplicate=False)
        }
        return Trained(model, delta, loss)

    def _attack(self, client: int) -> Trained:
        trial, settings = self._trial, self._trial.settings
        kind, seed = settings.attackers[str(client)], trial.seed(5, client)
        if kind == "little":
            honest = {each: self._train(each) for each in settings.colluders}
            deltas = [each.delta for each in honest.values()]
            return honest[client]._replace(
                delta=attacks.a_little(deltas, settings.little.deviations)
            )
        samples, backdoor = trial.samples(trial.shares[client]), settings.backdoor
        if kind == "flip":
            samples = attacks.flip_labels(samples, trial.classes, settings.flip.share, seed)
        else:
            samples = attacks.plant_backdoor(
                samples, trial.trigger, backdoor.target, backdoor.share, seed
            )
        model, delta, loss = self._train(client, samples)
        delta = attacks.scaled(delta, settings.flip.gamma if kind == "flip" else backdoor.gamma)
        if settings.evasion.lying or settings.evasion.stealth:
            cover = self._train(client)
            loss = cover.loss if settings.evasion.lying else loss
            if settings.evasion.stealth and (length := attacks.norm(delta)):
                delta = attacks.scaled(delta, attacks.norm(cover.delta) / length)
        return Trained(model, delta, loss)

    def update(self, client: int) -> tuple[Model, float]:
        """The model that the client sends, and the loss that it reports."""
        trial, privacy = self._trial, self._trial.settings.privacy
        is_attacking = self._number in trial.attacking.get(client, ())
        model, delta, loss = self._attack(client) if is_attacking else self._train(client)
        if privacy.clip:
            seed = trial.seed(6, client, self._number)
            delta = attacks.privatised(delta, privacy.clip, privacy.noise, seed)
        if is_attacking or privacy.clip:
            moved = {
                name: (torch.tensor(self._base[name]) + step).numpy()
                for name, step in delta.items()
            }
            model = {**model, **moved}
        return model, loss
