"""Each aggregation as a detector, on the same retained updates (section 5.4 of the paper)."""

from collections.abc import Sequence

import numpy as np
from flwr.app import RecordDict
from flwr.serverapp.strategy.multikrum import select_multikrum

from flforensics.wire.model import Model
from flforensics_flower.arrays import record_of
from flforensics_flower.experiment import methods
from flforensics_flower.experiment.trial import Trial


def _krum(models: Sequence[Model], count: int) -> list[bool]:
    """Flags the `count` that Multi-Krum leaves out."""
    contents = [RecordDict({"arrays": record_of(model)}) for model in models]
    kept = select_multikrum(contents, count, len(models) - count)
    return [not any(content is each for each in kept) for content in contents]


def _trimmed_mean(models: Sequence[Model], count: int) -> list[bool]:
    """Flags the `count` whose values are cut most often."""
    cuts = np.zeros(len(models))
    for name in models[0]:
        rows = np.array([model[name].ravel() for model in models])
        ranked = np.sort(rows, axis=0)
        cuts += ((rows < ranked[count]) | (rows > ranked[-1 - count])).sum(1)
    worst = np.argsort(-cuts, kind="stable")[:count]
    return [at in worst for at in range(len(models))]


class Baselines:
    def __init__(self, trial: Trial) -> None:
        self._assumed = trial.settings.assumed_attackers
        self._fltg, self._fltrust = (methods.root_strategy(trial, n) for n in ("fltg", "fltrust"))

    def flags(
        self, number: int, base: Model, trained: Model, models: Sequence[Model]
    ) -> dict[str, list[bool]]:
        """`trained` is the base without counters. FLTrust and FLTG flag what gets no weight."""
        count = min(self._assumed, (len(models) - 1) // 2)
        floats = [{name: model[name] for name in trained} for model in models]
        geometry = self._fltg.geometry(number, base, models)
        return {
            "fedavg": [False] * len(models),
            "krum": _krum(floats, count),
            "trimmed-mean": _trimmed_mean(floats, count),
            "fltrust": [not weight for weight in self._fltrust.trust(*geometry)],
            "fltg": [not weight for weight in self._fltg.trust(*geometry)],
        }
