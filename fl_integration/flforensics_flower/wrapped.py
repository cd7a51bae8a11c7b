"""What we must know of the wrapped strategy: its structure, and what would break it."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from flwr.app import MetricRecord
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.fedopt import FedOpt

from flforensics.aggregation.updates import Update
from flforensics.errors import InputError
from flforensics.records.base import Reason, RefusedError
from flforensics.records.checks import require
from flforensics.records.private import clip
from flforensics.wire.model import Model, Tensor
from flforensics_flower.replies import LEGACY, LEGACY_WEIGHT_KEY

AnyStrategy = flower.Strategy | legacy.Strategy
_LARGEST = {name: float(np.finfo(name).max) for name in ("float16", "float32")}
_NORM_BITS = {
    flower.DifferentialPrivacyClientSideAdaptiveClipping: "norm_bit",
    legacy.DifferentialPrivacyClientSideAdaptiveClipping: "norm_bit",
    legacy.DPFedAvgAdaptive: "dpfedavg_norm_bit",
}
_CLIPS_ON_SERVER = (
    flower.DifferentialPrivacyServerSideFixedClipping,
    flower.DifferentialPrivacyServerSideAdaptiveClipping,
    legacy.DifferentialPrivacyServerSideFixedClipping,
    legacy.DifferentialPrivacyServerSideAdaptiveClipping,
)
_ADDS_NOISE = (
    *_CLIPS_ON_SERVER,
    flower.DifferentialPrivacyClientSideFixedClipping,
    flower.DifferentialPrivacyClientSideAdaptiveClipping,
    legacy.DifferentialPrivacyClientSideFixedClipping,
    legacy.DifferentialPrivacyClientSideAdaptiveClipping,
)
_SQUARES_DELTAS = (flower.QFedAvg, FedOpt, legacy.QFedAvg, legacy.FedOpt)
_MATCHES_BY_NAME = (
    flower.FedAvg,
    flower.FedProx,
    flower.FedAdagrad,
    flower.FedAdam,
    flower.FedYogi,
    flower.FedMedian,
    flower.FedTrimmedAvg,
)
_TREES = (
    flower.FedXgbBagging,
    flower.FedXgbCyclic,
    legacy.FedXgbBagging,
    legacy.FedXgbCyclic,
    legacy.FedXgbNnAvg,
)


def list_layers(strategy: AnyStrategy) -> list[AnyStrategy]:
    """Return `strategy` and the strategies that it wraps, outermost first."""
    layers = [strategy]
    while isinstance(inner := getattr(layers[-1], "strategy", None), AnyStrategy):
        layers.append(inner)
    return layers


class Wrapped:
    def __init__(self, strategy: AnyStrategy, loss_key: str | None) -> None:
        self.layers = list_layers(strategy)
        self.core = self.layers[-1]
        if isinstance(self.core, _TREES):
            raise InputError(f"{type(self.core).__name__} exchanges trees, not tensors")
        self.is_legacy = isinstance(strategy, legacy.Strategy)
        self.weight_key: str = (
            LEGACY_WEIGHT_KEY
            if self.is_legacy
            else getattr(self.core, "weighted_by_key", "num-examples")
        )
        self.loss_key = loss_key or getattr(self.core, "train_loss_key", None)

    @property
    def is_built_in(self) -> bool:
        """Whether every layer is an instance of one of Flower's own classes, not of a subclass."""
        return all(type(layer).__module__.startswith("flwr.") for layer in self.layers)

    @property
    def matches_tensors_by_position(self) -> bool:
        """Whether the model may depend on the order of the tensors in a reply."""
        return not self.is_legacy and type(self.core) not in _MATCHES_BY_NAME

    @property
    def name(self) -> str:
        """The two APIs' namesakes round differently, so a replay must not confuse them."""
        prefix = f"{LEGACY}." if self.is_legacy else ""
        return clip("/".join(prefix + type(layer).__name__ for layer in self.layers))

    @property
    def is_random(self) -> bool:
        """Whether a layer adds noise, which no replay can repeat."""
        return any(isinstance(s, (*_ADDS_NOISE, legacy.DPFedAvgFixed)) for s in self.layers)

    @contextmanager
    def noise_for_fewer(self, left_out: int) -> Iterator[None]:
        """DP noise is scaled by the number averaged, so screening must not weaken it.

        With an accountant, Flower releases nothing from a short round anyway.
        """
        layers = [layer for layer in self.layers if left_out and isinstance(layer, _ADDS_NOISE)]
        sampled = [
            (dp, dp.num_sampled_clients) for dp in layers if getattr(dp, "accountant", None) is None
        ]
        for layer, count in sampled:
            layer.num_sampled_clients = max(1, count - left_out)
        try:
            yield
        finally:
            for layer, count in sampled:
                layer.num_sampled_clients = count

    def check(
        self, update: Update, metrics: MetricRecord, base: Model, initial_dtypes: Mapping[str, str]
    ) -> None:
        """Refuse a well-formed update on which this strategy would raise or compute NaN."""
        for cls, key in _NORM_BITS.items():
            if any(isinstance(layer, cls) for layer in self.layers):
                has_bit = isinstance(metrics.get(key), int | float)
                require(has_bit, f"the reply has no metric {key!r}", Reason.UNUSABLE)
        if self.is_legacy:  # it multiplies each tensor by the count, in the tensor's own type
            integers = (t.dtype for t in update.model.values() if t.dtype.kind in "iu")
            fits = all(update.samples <= np.iinfo(dtype).max for dtype in integers)
            needed = (
                not getattr(self.core, "inplace", False) or type(self.core) is not legacy.FedAvg
            )
            require(fits or not needed, "the count overflows an integer tensor", Reason.UNUSABLE)
        with np.errstate(all="ignore"):
            if isinstance(self.core, _SQUARES_DELTAS):
                gain = _gain(self.core, metrics)
                fits = _squares_fit(_deltas(update.model, base), gain, initial_dtypes)
                require(fits, "the strategy would overflow on this delta", Reason.UNUSABLE)
            for layer in self.layers:
                if isinstance(layer, _CLIPS_ON_SERVER):
                    _check_clippable(_deltas(update.model, base), layer.clipping_norm)


def _check_clippable(deltas: Iterable[tuple[str, Tensor]], limit: float) -> None:
    """Flower divides by the norm, then scales in place, which integer arrays do not allow."""
    squares, integer_dtypes = [], {}
    for name, delta in deltas:
        squares.append(np.linalg.norm(delta.ravel()) ** 2)
        if delta.ndim > 0 and delta.dtype.kind in "iu":
            integer_dtypes[name] = delta.dtype
    norm = float(np.sqrt(sum(squares)))
    require(norm > 0, "Flower cannot clip a delta of norm 0 or NaN", Reason.UNUSABLE)
    for name, dtype in integer_dtypes.items():
        message = f"Flower cannot clip tensor {name!r}: it is {dtype}, expected a float dtype"
        require(limit / norm >= 1, message, Reason.UNUSABLE)


def _deltas(update: Model, base: Model) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in base.items():
        if name in update and update[name].shape == tensor.shape and update[name].dtype.kind != "b":
            yield name, np.subtract(update[name], tensor)


def _gain(strategy: AnyStrategy, metrics: MetricRecord) -> float:
    """The most by which the strategy multiplies this client's delta."""
    if isinstance(strategy, legacy.QFedAvg):  # its loss is the server's own
        return 1 / strategy.learning_rate
    if not isinstance(strategy, flower.QFedAvg):
        return 1.0
    loss = metrics.get(strategy.train_loss_key)
    if not isinstance(loss, int | float):
        raise RefusedError(Reason.UNUSABLE, "QFedAvg needs the training loss")
    require(0 <= loss < np.inf, "QFedAvg cannot take this loss", Reason.UNUSABLE)
    return max(1.0, float(np.float_power(loss, strategy.q))) / strategy.client_learning_rate


def _squares_fit(
    deltas: Iterable[tuple[str, Tensor]], gain: float, initial_dtypes: Mapping[str, str]
) -> bool:
    """In the initial dtypes: Flower sums in the first reply's, which may not have been widened."""
    share = 0.0
    for name, delta in deltas:
        largest = _LARGEST.get(initial_dtypes.get(name, ""), sys.float_info.max)
        length = np.linalg.norm(delta.astype(np.promote_types(delta.dtype, np.float64)).ravel())
        share += float(np.square(length * gain) / largest)
    return share < 1
