"""Which strategies a charter may declare replayable, and how closely they repeat."""

from typing import Any

import flwr
import numpy as np
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.multikrum import select_multikrum

from flforensics.aggregation.replayer import NOT_REPLAYABLE_SETTING, REPLAYER_SETTING, Fidelity

NAME, VERSION_SETTING = "flower", "flf.flower_version"
# Present if the server ends the run with an error when a setting of its strategy changes.
FIXED_SETTINGS_SETTING = "flf.fixed_settings"
FIDELITY: dict[type, Fidelity] = {
    **dict.fromkeys((flower.FedAvg, flower.FedProx, flower.FedAvgM), Fidelity.MARGIN),
    **dict.fromkeys((flower.FedAdagrad, flower.FedAdam, flower.FedYogi), Fidelity.MARGIN),
    **dict.fromkeys((flower.FedMedian, flower.FedTrimmedAvg, flower.QFedAvg), Fidelity.MARGIN),
    **dict.fromkeys((legacy.FedAvg, legacy.FedProx), Fidelity.MARGIN),
    **dict.fromkeys((legacy.FedAdagrad, legacy.FedAdam, legacy.FedYogi), Fidelity.MARGIN),
    **dict.fromkeys((legacy.FedMedian, legacy.FedTrimmedAvg), Fidelity.MARGIN),
    # These select updates by distances whose rounding depends on the processor.
    **dict.fromkeys((flower.Krum, flower.MultiKrum, flower.Bulyan, legacy.Krum), Fidelity.ROUGH),
}


def replay_settings(strategy: Any) -> list[tuple[str, str]]:
    """Return the plan's settings that name the replayer of `strategy`, or say why it has none.

    A class that is not Flower's names the entry point of its replayer in `flf_replayer`.
    """
    if (reason := _find_obstacle(strategy)) is not None:
        return [(NOT_REPLAYABLE_SETTING, reason)]
    if type(strategy) not in FIDELITY:
        return [(REPLAYER_SETTING, strategy.flf_replayer)]
    version = flwr.__version__
    return [(REPLAYER_SETTING, NAME), (VERSION_SETTING, version), (FIXED_SETTINGS_SETTING, "True")]


def _find_obstacle(strategy: Any) -> str | None:
    """Return why a replay from the plan's settings could differ for an honest server."""
    cls = type(strategy)
    if cls not in FIDELITY and not vars(cls).get("flf_replayer"):
        is_built_in = cls.__module__.startswith("flwr.")
        return "it has no replayer" if is_built_in else "it is a subclass or a custom strategy"
    for name, value in vars(strategy).items():
        if callable(getattr(cls, name, None)):
            return f"its method {name} is replaced on the object"
        if isinstance(value, np.generic | np.ndarray):  # rounds differently from a Python number
            return f"its attribute {name} is a NumPy value, not a Python number"
    state_names = ["m_t", "v_t"]
    if isinstance(strategy, flower.FedAvgM):
        is_optimising = strategy.server_momentum != 0 or strategy.server_learning_rate != 1
        if strategy.server_opt != is_optimising:
            return "its server_momentum or server_learning_rate was changed after construction"
        # The other strategies overwrite `current_arrays` at the start of each round.
        state_names += ["momentum_vector", "current_arrays"] if is_optimising else []
    for name in state_names:
        if getattr(strategy, name, None) is not None:
            return f"it has state from an earlier start, in {name}; use a new object for each run"
    if getattr(strategy, "selection_rule", select_multikrum) is not select_multikrum:
        return "it has a custom selection_rule"
    if not getattr(strategy, "accept_failures", True):
        return "accept_failures is False, and the evidence does not record every failure"
    return None
