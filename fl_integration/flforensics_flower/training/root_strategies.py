"""FLTrust and FLTG, which Flower lacks. Both compare updates with one trained on the root set."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from flforensics.aggregation.replayer import ErrorEstimate, Fidelity, NoReplayerError, RootSource
from flforensics.aggregation.updates import Update
from flforensics.records.registry import Plan
from flforensics.wire.model import Model, Tensor, loaded
from flforensics_flower.arrays import model_of, record_of
from flforensics_flower.training.networks import weights_of
from flforensics_flower.training.root_set import RootSet, retained_root_set
from flforensics_flower.training.sgd import train

_TINY = 1e-30
# Of a weight, since training on the root set rounds differently on each processor. An estimate.
_WEIGHT_RELATIVE_ERROR = 2**-16


def _cosines(rows: Tensor, other: Tensor) -> Tensor:
    lengths = np.linalg.norm(rows, axis=1) * np.linalg.norm(other)
    cosines: Tensor = rows @ other / np.maximum(lengths, _TINY)
    return cosines


class FLTrust(FedAvg):
    """Weights are the cosines with the root update, cut at 0. Each update gets its length."""

    flf_replayer = "root"
    flf_public_arguments = ("epochs", "rate", "batch")  # the replayer reads them from the plan

    def __init__(
        self, root_set: RootSet, *, epochs: int, rate: float, batch: int, **options: Any
    ) -> None:
        super().__init__(**options)
        self.flf_root_set, self.epochs, self.rate, self.batch = root_set, epochs, rate, batch
        self.base: Model = {}
        self.last_base: Model | None = None  # of the last round that had updates
        self.last_weights: dict[str, Tensor] = {}  # of each update, by tensor name

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.base, self.last_base = model_of(arrays), self.last_base if server_round > 1 else None
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        contents = [reply.content for reply in self._check_and_log_replies(replies, True)[0]]
        if not contents:
            return None, None
        models = [model_of(next(iter(content.array_records.values()))) for content in contents]
        model = self.combine(server_round, self.base, models)
        return record_of(model) if model else None, self.train_metrics_aggr_fn(
            contents, self.weighted_by_key
        )

    def trust(self, deltas: Tensor, root: Tensor, last_step: Tensor | None) -> Tensor:
        trust: Tensor = np.maximum(0, _cosines(deltas, root))
        return trust

    def geometry(
        self, number: int, base: Model, models: Sequence[Model]
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The clients' deltas, the root set's, and the last global one. Call it once a round."""
        network = self.flf_root_set.network(base)
        names = [name for name, _ in network.named_parameters()]
        samples = self.flf_root_set.samples
        train(network, samples, epochs=self.epochs, rate=self.rate, batch=self.batch, seed=number)

        def delta(model: Model, since: Model = base) -> Tensor:
            parts = (np.subtract(model[n], since[n], dtype=np.float64).ravel() for n in names)
            return np.concatenate(list(parts))

        root, deltas = delta(weights_of(network)), np.array([delta(model) for model in models])
        last_step = None if self.last_base is None else delta(base, self.last_base)
        self.last_base = base
        return deltas, root, last_step

    def combine(self, number: int, base: Model, models: Sequence[Model]) -> Model | None:
        deltas, root, last_step = self.geometry(number, base, models)
        with np.errstate(all="ignore"):
            factors = np.linalg.norm(root) / np.maximum(np.linalg.norm(deltas, axis=1), _TINY)
            trust = np.nan_to_num(self.trust(deltas, root, last_step))
        if not trust.any():
            return None
        trained, result = dict(self.flf_root_set.network(base).named_parameters()), {}
        for name, tensor in base.items():
            # Statistics are only averaged: a stretched step could make a variance negative.
            weights = trust / trust.sum() * (factors if name in trained else 1)
            self.last_weights[name] = weights
            steps = (np.subtract(model[name], tensor, dtype=np.float64) for model in models)
            step = sum(weight * each for weight, each in zip(weights, steps, strict=True) if weight)
            result[name] = np.asarray(tensor + step).astype(tensor.dtype)
        return result


class FLTG(FLTrust):
    """Of the updates that FLTrust keeps, the one least like the last step is the reference.

    Each is weighted by 1 less its cosine with that one. Without a last step, this is FLTrust.
    """

    flf_replayer = "root"

    def trust(self, deltas: Tensor, root: Tensor, last_step: Tensor | None) -> Tensor:
        trust = super().trust(deltas, root, last_step)
        if last_step is None or np.count_nonzero(trust) < 2:
            return trust
        reference = np.where(trust > 0, _cosines(deltas, last_step), np.inf).argmin()
        angles: Tensor = (trust > 0) * np.maximum(0, 1 - _cosines(deltas, deltas[reference]))
        angles[reference] = 0
        return angles


class RootReplayer:
    """Training on the root set rounds differently on each processor."""

    fidelity = Fidelity.ROUGH

    def __init__(self, plan: Plan, root_set: RootSource) -> None:
        if (cls := {"FLTrust": FLTrust, "FLTG": FLTG}.get(plan.strategy)) is None:
            raise NoReplayerError(f"{plan.strategy} is neither FLTrust nor FLTG")
        self.has_state, retained = cls is FLTG, retained_root_set(plan, root_set)

        @cache
        def strategy() -> FLTrust:
            texts = {n: plan.setting(f"{plan.strategy}.{n}") for n in ("epochs", "rate", "batch")}
            numbers = {name: ast.literal_eval(text or "") for name, text in texts.items()}
            if not numbers["epochs"] <= 1000:
                raise NoReplayerError("it trains for more than 1,000 epochs a round")
            return cls(retained(), **numbers)

        self._strategy = strategy
        self._base: Model = {}
        self._updates: Sequence[Update] = ()

    def aggregate(self, number: int, base: Model, updates: Sequence[Update]) -> Model | None:
        self._base, self._updates = base, updates
        return self._strategy().combine(number, base, [loaded(u.model) for u in updates])

    def estimate_error(self, output: Model, loss_step_ppm: int) -> ErrorEstimate:
        bounds = {}
        for name, base in self._base.items():
            magnitude = np.zeros(base.shape)
            weights = self._strategy().last_weights[name]
            for weight, update in zip(weights, self._updates, strict=True):
                tensor = loaded({name: update.model[name]})[name]
                magnitude += abs(weight) * np.abs(np.subtract(tensor, base, dtype=np.float64))
            # The result is converted to the base's dtype, which truncates an integer.
            is_float = base.dtype.kind == "f"
            spacing = np.finfo(base.dtype).eps * (np.abs(base) + magnitude) if is_float else 1
            bounds[name] = np.asarray(_WEIGHT_RELATIVE_ERROR * magnitude + spacing)
        caveat = "training on the root set rounds differently on each processor"
        return ErrorEstimate(bounds, caveat=caveat)

    def is_unusable(
        self, update: Update, base: Model, initial_dtypes: Mapping[str, str]
    ) -> bool | None:
        return False
