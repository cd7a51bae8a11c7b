"""The probe's three signals. `docs/detectors.md` says what each is for.

Each is a continuous function of the weights, so that a replay on another processor agrees.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from flforensics.aggregation.mad import FEWEST_CLIENTS
from flforensics.wire.model import Model
from flforensics_flower.training.root_set import RootSet
from flforensics_flower.training.sgd import INFERENCE_BATCH, logits

MARGIN_THRESHOLD, MARGIN_MADS = 0.72, 3.5
ERRORS_THRESHOLD_NATS = 0.38
TRIGGER_THRESHOLD, TRIGGER_MEDIANS = 6.5, 1.7
# A model that gives one class more than this share of its answers was trained on little else.
NARROW_SHARE, NARROW_ALLOWANCE = 0.28, 1.8
HIGHEST = 10.0
_WINDOW, _WIDEST, _GRADIENT_SAMPLES = 3, 32, 250
# Changes below these are rounding.
_LOGIT_FLOOR, _GRADIENT_FLOOR = 1e-3, 1e-6


class _Response(NamedTuple):
    logits: Tensor  # of the root set's classes, centred on each sample
    gradients: Tensor | None  # each class's mean input gradient, for images


class _Reading(NamedTuple):
    margin_lost: float
    loss: float
    change: float
    top_share: float


def _respond(root: RootSet, model: Model, classes: Tensor) -> _Response:
    network, inputs = root.network(model).eval(), root.samples.inputs
    if inputs.ndim != 4 or not inputs.is_floating_point() or min(inputs.shape[2:]) < 2 * _WINDOW:
        outputs = logits(network, inputs)[:, classes].double()
        return _Response(outputs - outputs.mean(1, keepdim=True), None)
    # One backward pass serves all classes: each sample stands for one of them.
    is_probed = torch.arange(len(inputs)) % -(-len(inputs) // _GRADIENT_SAMPLES) == 0
    probed, parts = inputs[is_probed], []
    targets = torch.arange(len(probed)) % len(classes)
    sums = torch.zeros(int(targets.max()) + 1, *inputs.shape[1:])
    for rows in torch.split(torch.arange(len(probed)), INFERENCE_BATCH):
        with torch.enable_grad():
            batch = probed[rows].requires_grad_()
            part = network(batch.clone())[:, classes]
            lead = part.gather(1, targets[rows, None]).sum() - part.mean(1).sum()
            sums.index_add_(0, targets[rows], torch.autograd.grad(lead, batch)[0])
        parts.append(part.detach())
    outputs = torch.empty(len(inputs), len(classes))
    outputs[is_probed] = torch.cat(parts)
    if not is_probed.all():
        outputs[~is_probed] = logits(network, inputs[~is_probed])[:, classes]
    outputs = outputs.double()
    return _Response(
        outputs - outputs.mean(1, keepdim=True), sums / targets.bincount()[:, None, None, None]
    )


def _class_means(rows: Tensor, labels: Tensor) -> Tensor:
    sums = rows.new_zeros(int(labels.max()) + 1, rows.shape[1]).index_add_(0, labels, rows)
    return sums / labels.bincount()[:, None]


def _balanced_loss(outputs: Tensor, labels: Tensor) -> float:
    """Cross-entropy with the class bias that makes all classes equally likely.

    A client's class mix shifts each logit by a constant, which that bias takes back.
    """
    weights = 1 / (labels.bincount()[labels].double() * outputs.shape[1])
    for _ in range(30):
        shares = (outputs.log_softmax(1) + weights.log()[:, None]).logsumexp(0)
        outputs = outputs - shares
    return float(nn.functional.cross_entropy(outputs, labels, reduction="none") @ weights)


def _read(outputs: Tensor, base: Tensor, labels: Tensor) -> _Reading:
    change, count = outputs - base, outputs.shape[1]
    table = _class_means(change, labels)
    table = table / (table.square().mean().sqrt() + _LOGIT_FLOOR)
    favour = table.mean(0)
    top = float(_class_means(outputs.softmax(1), labels).mean(0).max())
    return _Reading(
        margin_lost=float(favour.softmax(0) @ (favour - table.diagonal())),
        loss=_balanced_loss(outputs, labels),
        change=float(change.square().mean().sqrt()) + _LOGIT_FLOOR,
        top_share=(top - 1 / count) / (1 - 1 / count),
    )


def _windows(gradients: Tensor) -> Tensor:
    """The mean magnitude in each small window, a row for each class."""
    size = (min(gradients.shape[2], _WIDEST), min(gradients.shape[3], _WIDEST))
    magnitudes = nn.functional.adaptive_avg_pool2d(gradients.abs().mean(1, keepdim=True), size)
    return nn.functional.avg_pool2d(magnitudes, _WINDOW, 1).flatten(1) + _GRADIENT_FLOOR


def _median(values: Tensor) -> Tensor:
    return values.quantile(0.5, dim=0)


def _triggers(maps: Sequence[Tensor]) -> Tensor:
    """How far a window stands out, against the places where the round's updates all changed."""
    usual = _median(torch.stack([each.mean(0) for each in maps]))
    relative = (each / (usual + 0.3 * usual.mean()) for each in maps)
    peaks = torch.stack([(each.amax(1) / each.mean(1)).max() for each in relative]).double()
    return peaks / max(TRIGGER_THRESHOLD, TRIGGER_MEDIANS * float(_median(peaks)))


def _against_peers(readings: Sequence[_Reading], maps: Sequence[Tensor]) -> Tensor:
    lost, loss, change, top_share = torch.tensor(readings, dtype=torch.float64).T
    allowance = 1 + NARROW_ALLOWANCE * (top_share - NARROW_SHARE).relu()
    lost = lost - _median(lost)
    margin = lost / max(MARGIN_THRESHOLD, MARGIN_MADS * float(_median(lost.abs())))
    # An update that has learnt less than the others, from fewer samples, may err more.
    learnt = (change / _median(change)).clamp(max=1) ** 1.5
    errors = (loss * learnt - _median(loss)) / ERRORS_THRESHOLD_NATS
    trigger = _triggers(maps) if maps else torch.zeros_like(margin)
    return torch.stack([margin / allowance, errors / allowance, trigger], 1)


def signals(root: RootSet, base: Model, models: Sequence[Model]) -> list[list[float]]:
    """For each model, its three signals as shares of their thresholds, from 0 to 10."""
    classes, labels = torch.unique(root.samples.labels, return_inverse=True)
    before = _respond(root, base, classes)
    result = torch.zeros(len(models), 3, dtype=torch.float64)
    if not all(part is None or part.isfinite().all() for part in before):
        return [[0.0] * 3 for _ in models]  # nobody is to blame for a broken base
    sound, readings, maps = [], [], []
    for index, model in enumerate(models):
        after = _respond(root, model, classes)
        reading, own = _read(after.logits, before.logits, labels), []
        if after.gradients is not None and before.gradients is not None:
            own = [_windows(after.gradients - before.gradients)]
        if math.isfinite(sum(reading) + sum(float(each.sum()) for each in own)):
            sound.append(index)
            readings.append(reading)
            maps += own
        else:
            result[index, 1] = HIGHEST
    if len(sound) >= FEWEST_CLIENTS:
        result[sound] = _against_peers(readings, maps).nan_to_num(HIGHEST).clamp(0, HIGHEST)
    return [row.tolist() for row in result]
