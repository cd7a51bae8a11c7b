"""Each retained update's part in a model's mistakes.

A mistake is the lead of the wrong answer's logit over the right one's. To first order, a round
changes it by its gradient times the round's step, and that step is a weighted sum of the updates.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flforensics.audit import Audit
from flforensics.errors import ForensicsError, InputError
from flforensics.investigate.facts import Handled
from flforensics.investigate.retained import RetainedRound, walk_retained
from flforensics.records.evidence import EvidenceFile
from flforensics.wire.model import Model, loaded, numeric
from flforensics_flower.training.networks import load_weights
from flforensics_flower.training.root_set import network_of, require_classifier
from flforensics_flower.training.sgd import INFERENCE_BATCH, Samples, logits


@dataclass
class Suspect:
    client: str
    updates: list[tuple[float, Handled]] = field(default_factory=list)  # with each one's effect

    @property
    def effect(self) -> float:
        return sum(effect for effect, _ in self.updates)

    def to_json(self) -> dict[str, Any]:
        updates = [{"effect": effect, **handled.to_json()} for effect, handled in self.updates]
        return {"client": self.client, "effect": self.effect, "updates": updates}


@dataclass(frozen=True)
class Traceback:
    audit: Audit
    inputs: int
    wrong: int
    rounds: list[int]  # those that could be examined
    suspects: list[Suspect]  # the most responsible first, and so are each one's updates


@dataclass(frozen=True)
class _Question:
    """A weighted sum of logits: `weights` has a row for each input, and a column for each class."""

    inputs: Tensor
    weights: Tensor

    def gradient(self, network: nn.Module) -> dict[str, Tensor]:
        network.eval().zero_grad()
        parts = zip(
            *(torch.split(t, INFERENCE_BATCH) for t in (self.inputs, self.weights)), strict=True
        )
        for inputs, weights in parts:
            (network(inputs) * weights).sum().backward()
        return {name: p.grad for name, p in network.named_parameters() if p.grad is not None}


def _mistakes(
    network: nn.Module, samples: Samples, root_set: Model | None
) -> tuple[_Question, int]:
    classes = require_classifier(network, samples)
    answers = logits(network, samples.inputs).argmax(1)
    if not (is_wrong := answers != samples.labels).any():
        raise ForensicsError("the final model gets all of these inputs right")
    truth, count = samples.labels[is_wrong], int(is_wrong.sum())
    leads = nn.functional.one_hot(answers[is_wrong], classes) - nn.functional.one_hot(
        truth, classes
    )
    question = _Question(samples.inputs[is_wrong], leads / count)
    if root_set is None:
        return question, count
    # A client with many samples of one class raises its logit everywhere. So take off the same
    # lead on trusted samples of the same true classes: what is left is particular to the inputs.
    root = {name: torch.tensor(tensor) for name, tensor in root_set.items()}
    by_class = torch.zeros(classes, classes).index_add_(0, truth, question.weights)
    usual = by_class[root["labels"]] / root["labels"].bincount()[root["labels"], None]
    inputs = torch.cat([question.inputs, root["inputs"]])
    return _Question(inputs, torch.cat([question.weights, -usual])), count


def _effects(
    question: _Question, network: nn.Module, retained: RetainedRound
) -> list[tuple[float, Handled]]:
    base, used = retained.base, [(h, update) for h, update in retained.updates if h.is_used]
    load_weights(
        network, {n: (numeric(base[n]) + numeric(t)) / 2 for n, t in retained.output.items()}
    )
    gradient, total = question.gradient(network), sum(update.samples for _, update in used)
    effects = []
    for handled, update in used:
        model = loaded({name: update.model[name] for name in gradient})
        steps = ((numeric(model[n]) - numeric(base[n]), g.numpy()) for n, g in gradient.items())
        effect = sum(float(np.sum(step * slope, dtype=np.float64)) for step, slope in steps)
        effects.append((float(np.nan_to_num(effect * update.samples / total)), handled))
    return effects


def trace_back(
    files: Sequence[EvidenceFile],
    authority: bytes,
    samples: Samples,
    network: nn.Module | str | None = None,
    not_before_us: int | None = None,
) -> Traceback:
    """`samples` has the true labels. `network` is needed unless the charter names one of ours."""
    last: list[RetainedRound] = []

    def remember(retained: RetainedRound) -> None:
        last[:] = [retained]

    audit = walk_retained(files, authority, remember, not_before_us=not_before_us).audit
    final = last[0].facts.summary.record.model.hex() if last and last[0].facts.summary else ""
    if final != audit.coverage.final_model:
        raise InputError(f"the run has no retained final model (verdict: {audit.verdict})")
    if not isinstance(network, nn.Module):
        network = network_of(last[0].plan, network, _classes(last[0].output))
    load_weights(network, last[0].output)
    question, wrong = _mistakes(network, samples, last[0].root_set)
    found: dict[str, list[tuple[float, Handled]]] = defaultdict(list)
    rounds = []

    def examine(retained: RetainedRound) -> None:
        rounds.append(retained.facts.number)
        for effect, handled in _effects(question, network, retained):
            found[handled.client].append((effect, handled))

    walk_retained(files, authority, examine)
    suspects = [Suspect(c, sorted(each, key=lambda pair: -pair[0])) for c, each in found.items()]
    suspects.sort(key=lambda suspect: -suspect.effect)
    return Traceback(audit, len(samples.labels), wrong, rounds, suspects)


def _classes(model: Model) -> int:
    """For a charter that does not say: a classifier's last tensor has a row for each class."""
    return int([*list(model.values())[-1].shape, 0][0])
