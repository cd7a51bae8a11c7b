"""FCO, the paper's equation 21: the MNIST preset with evidence and retention, and without."""

import tempfile
from pathlib import Path

import layer
from rich.console import Console

from flforensics_flower.arrays import record_of
from flforensics_flower.experiment.directories import open_experiment
from flforensics_flower.experiment.run import timed_training
from flforensics_flower.experiment.settings import read_settings
from flforensics_flower.experiment.trial import Trial
from flforensics_flower.isolation import cores
from flforensics_flower.training.datasets import load_data
from flforensics_flower.training.networks import weights_of


class Preset:
    def __init__(self, data: Path | None) -> None:
        self._trial = Trial(read_settings("mnist"), load_data("mnist", data))

    def seconds(self, evidence: bool) -> float:
        """Both sides run the same detector, and screen by it."""
        with tempfile.TemporaryDirectory() as directory:
            output_directory, private_directory = Path(directory, "out"), Path(directory, "private")
            with open_experiment(output_directory, private_directory, self._trial.settings):
                federation_directory = private_directory if evidence else None
                console = Console(quiet=True)
                return timed_training(self._trial, output_directory, federation_directory, console)

    def layer_seconds(self) -> float:
        """What the layer adds to the same rounds, with a client at work on each core."""
        settings, arrays = self._trial.settings, record_of(weights_of(self._trial.network()))
        on, off = (
            layer.run(arrays, settings.clients, settings.rounds, evidence, detector=None)
            for evidence in (True, False)
        )
        return on.server_s - off.server_s + (on.clients_s - off.clients_s) / cores()
