"""From a run's audited evidence and the ground truth to a row for each round and each update."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from flforensics.aggregation.updates import Update, parameters
from flforensics.investigate.retained import RetainedRound
from flforensics.records.private import MILLION
from flforensics.wire.model import Model, loaded
from flforensics_flower.experiment import methods
from flforensics_flower.experiment.baselines import Baselines
from flforensics_flower.experiment.trial import DEVICE, Trial, pseudonym
from flforensics_flower.probe import SIGNALS
from flforensics_flower.training.datasets import inputs_of
from flforensics_flower.training.networks import load_weights
from flforensics_flower.training.sgd import accuracy

SCORE_NAMES = {"probe": ("score", *SIGNALS), "mad": ("score", "cosine", "distance", "loss")}
DETECTORS = (*SCORE_NAMES, "fedavg", "krum", "trimmed-mean", "fltrust", "fltg")
# By whether the client attacked, and whether it was flagged.
OUTCOMES = {"tp": (True, True), "fp": (False, True), "fn": (True, False), "tn": (False, False)}
Row = dict[str, Any]


@dataclass
class Tables:
    rounds: list[Row] = field(default_factory=list)
    updates: list[Row] = field(default_factory=list)
    model: Model = field(default_factory=dict)


class Analysis:
    """Call it with each round. The run's own detector's flags are the signed ones."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._baselines, self.tables = trial, Baselines(trial), Tables()
        [self._other] = SCORE_NAMES.keys() - {trial.settings.detector}
        self._other_detector = methods.detector(trial, self._other)
        self._streaks: dict[str, int] = {}
        self._network = trial.network().to(DEVICE)
        self._inputs = torch.from_numpy(inputs_of(np.array(trial.data.x_test)))
        self._labels = torch.tensor(trial.data.y_test)
        self._eligible = self._labels != trial.settings.backdoor.target
        self.triggered = (
            trial.trigger.on(self._inputs[self._eligible]) if trial.has_images else None
        )
        self.true_labels = self._labels[self._eligible]

    def __call__(self, retained: RetainedRound) -> None:
        number, rows = retained.facts.number, self._update_rows(retained)
        self.tables.updates += rows
        self.tables.model = retained.output
        load_weights(self._network, retained.output)
        asr, own = None, self._trial.settings.detector
        if self.triggered is not None and len(self.triggered):
            target = torch.full_like(self.true_labels, self._trial.settings.backdoor.target)
            asr = accuracy(self._network, self.triggered, target)
        outcomes = [(row["attacking"], row[own]) for row in rows]
        self.tables.rounds.append(
            {
                "round": number,
                "accuracy": accuracy(self._network, self._inputs, self._labels),
                "asr": asr,
                "used": sum(row["used"] for row in rows),
                **{name: outcomes.count(pair) for name, pair in OUTCOMES.items()},
            }
        )

    def _update_rows(self, retained: RetainedRound) -> list[Row]:
        trial, number = self._trial, retained.facts.number
        ranked = sorted(retained.updates, key=lambda pair: (len(pair[0].client), pair[0].client))
        updates = [Update(u.client, loaded(u.model), u.samples, u.loss) for _, u in ranked]
        if not updates:
            return []
        trained = parameters(retained.base, retained.initial_dtypes)
        judged = self._other_detector.assess(trained, updates, self._streaks)
        self._streaks = {u.client: a.streak for u, a in zip(updates, judged, strict=True)}
        flags = self._baselines.flags(number, retained.base, trained, [u.model for u in updates])
        attackers = {pseudonym(c) for c, rounds in trial.attacking.items() if number in rounds}
        rows, own = [], trial.settings.detector
        for at, (handled, update) in enumerate(ranked):
            told = handled.disposition
            assert told is not None and told.scores is not None
            signed = [n / MILLION for n in retained.facts.docket.disclosures[told.scores].numbers]
            scores = {own: signed, self._other: [round(each, 6) for each in judged[at].scores]}
            verdicts = {own: told.flagged, self._other: judged[at].flagged}
            rows.append(
                {
                    "round": number,
                    "client": update.client,
                    "samples": update.samples,
                    "loss": update.loss,
                    "attacking": update.client in attackers,
                    "used": handled.is_used,
                    **{
                        name: verdicts[name] if name in verdicts else flags[name][at]
                        for name in DETECTORS
                    },
                    **{
                        f"{detector}_{name}": score
                        for detector, names in SCORE_NAMES.items()
                        for name, score in zip(names, scores[detector], strict=True)
                    },
                }
            )
        return rows
