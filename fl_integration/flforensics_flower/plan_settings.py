"""The settings that a plan declares for a strategy, and a check that they still hold."""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.server import ClientManager, SimpleClientManager

from flforensics.aggregation.replayer import (
    NOT_REPLAYABLE_SETTING,
    RANDOM_SETTING,
    REPLAYER_SETTING,
)
from flforensics.errors import InputError
from flforensics.records.private import Disclosure, clip
from flforensics.records.registry import MIN_INVITED_SETTING, Setting
from flforensics_flower.replayable import replay_settings
from flforensics_flower.replies import API_SETTING, LEGACY, LOSS_SETTING, WEIGHT_SETTING
from flforensics_flower.wrapped import AnyStrategy, Wrapped, list_layers

DIGEST_PREFIX = "private:"
_MINIMUM_ARGUMENTS = ("min_train_nodes", "min_fit_clients")
_SAMPLING_METHODS = ("configure_train", "_construct_messages", "configure_fit", "num_fit_clients")
# A replay does not depend on these, and `Hooks` replaces the last two.
_UNCHECKED_ATTRIBUTES = re.compile(
    r"fraction_(train|fit|evaluate)|min_(train|fit|evaluate|available)_(nodes|clients)"
    r"|proximal_mu|eta_l|configure_train|aggregate_train"
)
_STATE_ATTRIBUTES = ("m_t", "v_t", "momentum_vector", "current_arrays", "current_weights")
_DRIFT_HINT = (
    "A plan holds for a whole run, so an audit would find the server at fault. "
    "Pass replayable=False to declare a run whose settings may change"
)


class PlanSettings:
    """The settings of `wrapped` at the start of a run."""

    def __init__(
        self,
        wrapped: Wrapped,
        is_replayable: bool,
        get_salt: Callable[[str], bytes],
        client_manager: ClientManager | None,
    ) -> None:
        self._strategy, self._client_manager = wrapped.layers[0], client_manager
        self._min_invited = self._get_min_invited() if is_replayable else None
        pairs = [(WEIGHT_SETTING, wrapped.weight_key)]
        pairs += [(API_SETTING, LEGACY)] if wrapped.is_legacy else []
        pairs += [(LOSS_SETTING, wrapped.loss_key)] if wrapped.loss_key else []
        if self._min_invited is not None:
            pairs.append((MIN_INVITED_SETTING, str(self._min_invited)))
        if wrapped.is_random:
            pairs.append((RANDOM_SETTING, "DP noise"))
        elif getattr(wrapped.core, "train_loss_key", wrapped.loss_key) != wrapped.loss_key:
            pairs.append((NOT_REPLAYABLE_SETTING, "loss_key is not the strategy's train_loss_key"))
        elif is_replayable:
            pairs += replay_settings(self._strategy)
        else:
            pairs.append((NOT_REPLAYABLE_SETTING, "the app declared that its settings may change"))
        self._has_replayer = any(name == REPLAYER_SETTING for name, _ in pairs)
        self.disclosures: list[Disclosure] = []
        for layer in wrapped.layers:
            for argument, text, is_public in _iter_arguments(layer):
                if argument in _MINIMUM_ARGUMENTS and self._min_invited is None:
                    continue  # an auditor would take it for a commitment (AUD-40)
                name = clip(f"{type(layer).__name__}.{argument}")
                if not is_public:
                    self.disclosures.append(Disclosure(name, get_salt(name), text=clip(text)))
                    text = DIGEST_PREFIX + self.disclosures[-1].digest.hex()
                pairs.append((name, text))
        self.settings = tuple(Setting(clip(name), clip(text)) for name, text in pairs)
        self._attributes = _read_attributes(self._strategy)
        self.save_state()

    def _get_min_invited(self) -> int | None:
        """Return the strategy's minimum sample size, or `None` if sampling is the app's own."""
        layers, manager = list_layers(self._strategy), self._client_manager
        if manager is not None and not _is_default_manager(manager):
            return None
        if any(_is_overridden(layer, name) for layer in layers for name in _SAMPLING_METHODS):
            return None
        minimums = (getattr(layers[-1], name, None) for name in _MINIMUM_ARGUMENTS)
        return next((int(n) for n in minimums if isinstance(n, Integral) and int(n) >= 0), None)

    def check_settings(self) -> None:
        """Raise `InputError` if the strategy departs from a setting that an audit checks."""
        name = type(self._strategy).__name__
        if self._min_invited is not None and self._get_min_invited() != self._min_invited:
            raise InputError(
                f"the minimum sample size of {name} ({' or '.join(_MINIMUM_ARGUMENTS)}) is "
                f"{self._get_min_invited()}, expected {self._min_invited} as in the plan. "
                f"{_DRIFT_HINT}"
            )
        attributes = _read_attributes(self._strategy) if self._has_replayer else self._attributes
        for key in sorted(attributes.keys() | self._attributes.keys()):
            actual, expected = attributes.get(key), self._attributes.get(key)
            if actual != expected:
                is_flowers = _is_flower_class(type(self._strategy))
                values = f": it is {actual}, expected {expected}" if is_flowers else ""
                raise InputError(f"{name}.{key} changed during the run{values}. {_DRIFT_HINT}")

    def check_resumable(self) -> None:
        """Raise `InputError` if a replay would expect optimiser state from the earlier process."""
        strategy = self._strategy
        if self._has_replayer and any(hasattr(strategy, key) for key in ("m_t", "momentum_vector")):
            raise InputError(
                f"a replayable run of {type(strategy).__name__} cannot be resumed, because its "
                "optimiser state is not retained; start a new run"
            )

    def save_state(self) -> None:
        """Remember the optimiser state, after the strategy's own code has updated it."""
        self._state_digests = self._hash_state()

    def check_state(self) -> None:
        """Raise `InputError` if the optimiser state has changed since `save_state`."""
        for key, digest in self._hash_state().items():
            if digest != self._state_digests[key]:
                name = type(self._strategy).__name__
                raise InputError(f"the app changed {name}.{key} during the run. {_DRIFT_HINT}")

    def _hash_state(self) -> dict[str, bytes]:
        digests = {}
        for key in _STATE_ATTRIBUTES if self._has_replayer else ():
            state = getattr(self._strategy, key, None) or ()
            if isinstance(state, ArrayRecord):
                state = state.to_numpy_ndarrays()
            digest = hashlib.sha256()
            for tensor in state.values() if isinstance(state, dict) else state:
                digest.update(np.ascontiguousarray(tensor).data)
            digests[key] = digest.digest()
        return digests


def _is_flower_class(cls: type) -> bool:
    return cls.__module__.startswith("flwr.")


def _is_default_manager(manager: ClientManager) -> bool:
    sample: Any = manager.sample
    # A ServerApp wraps `sample` in a closure that first refreshes the list of nodes.
    while inspect.isfunction(sample) and sample.__module__.startswith("flwr."):
        sample = inspect.getclosurevars(sample).nonlocals.get("original_method")
    is_default_method = getattr(sample, "__func__", None) is SimpleClientManager.sample
    return type(manager) is SimpleClientManager and is_default_method


def _is_overridden(layer: AnyStrategy, method_name: str) -> bool:
    if method_name in vars(layer):
        return not getattr(vars(layer)[method_name], "flf_wraps_own_method", False)
    owner = next((cls for cls in type(layer).__mro__ if method_name in vars(cls)), None)
    return owner is not None and not _is_flower_class(owner)


def _read_attributes(strategy: AnyStrategy) -> dict[str, str]:
    """Return the `repr` of each argument and replaced method on which a replay may depend."""
    names = {name for _, name in _iter_parameters(strategy)}
    names.add("server_opt")  # FedAvgM derives it from its arguments
    values = {name: getattr(strategy, name, None) for name in names}
    scalar_types = (int, float, str, np.generic)
    attributes = {name: repr(v) for name, v in values.items() if isinstance(v, scalar_types)}
    for name, value in vars(strategy).items():
        if name == "selection_rule" or callable(getattr(type(strategy), name, None)):
            attributes[name] = repr(value)
    return {n: text for n, text in attributes.items() if not _UNCHECKED_ATTRIBUTES.fullmatch(n)}


def _iter_parameters(layer: AnyStrategy) -> Iterator[tuple[type, str]]:
    for cls in type(layer).__mro__:
        if inspect.isfunction(init := vars(cls).get("__init__")):
            yield from ((cls, name) for name in inspect.signature(init).parameters)


def _iter_arguments(layer: AnyStrategy) -> Iterator[tuple[str, str, bool]]:
    """Yield each argument's name, its value as text, and whether that value may be public.

    Flower's own arguments are public, and so are the numbers in `flf_public_arguments`.
    """
    parameters = list(_iter_parameters(layer))
    flower_names = {name for cls, name in parameters if _is_flower_class(cls)}
    public_names = flower_names.union(getattr(layer, "flf_public_arguments", ()))
    for name in sorted({name for _, name in parameters}):
        value = getattr(layer, name, None)
        if isinstance(value, int | float) or (isinstance(value, str) and name in flower_names):
            yield name, str(value), name in public_names
