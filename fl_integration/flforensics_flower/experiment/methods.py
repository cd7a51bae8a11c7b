"""The aggregations and detectors that an experiment can name."""

from typing import Any

from flwr.serverapp.strategy import FedAvg, FedTrimmedAvg, Krum

from flforensics.aggregation.detector import Detector
from flforensics.aggregation.mad import MadDetector
from flforensics_flower.experiment.trial import Trial
from flforensics_flower.probe import ProbeDetector
from flforensics_flower.training.root_strategies import FLTG, FLTrust


def detector(trial: Trial, name: str) -> Detector:
    return ProbeDetector(trial.root_set) if name == "probe" else MadDetector()


def _everyone(trial: Trial) -> dict[str, Any]:
    clients = trial.settings.clients
    return {"min_train_nodes": clients, "min_available_nodes": clients}


def root_strategy(trial: Trial, name: str) -> FLTrust:
    cls, training = FLTG if name == "fltg" else FLTrust, trial.settings.training
    schedule: dict[str, Any] = {
        name: getattr(training, name) for name in ("epochs", "rate", "batch")
    }
    return cls(trial.root_set, **schedule, **_everyone(trial))


def strategy(trial: Trial) -> FedAvg:
    settings = trial.settings
    match settings.aggregation:
        case "krum":
            return Krum(num_malicious_nodes=settings.assumed_attackers, **_everyone(trial))
        case "trimmed-mean":
            return FedTrimmedAvg(beta=settings.assumed_share, **_everyone(trial))
        case "fltrust" | "fltg":
            return root_strategy(trial, settings.aggregation)
    return FedAvg(**_everyone(trial))
