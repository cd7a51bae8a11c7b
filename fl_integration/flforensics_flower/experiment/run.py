"""An experiment from settings to results. Started again, it goes on where it stopped."""

import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from rich.console import Console

from flforensics.records.base import Level
from flforensics.stores.export import export_run
from flforensics.stores.federation import Federation
from flforensics.stores.files import EVIDENCE_FOLDER
from flforensics_flower.experiment.directories import open_experiment, resolve_private_directory
from flforensics_flower.experiment.figures import draw
from flforensics_flower.experiment.outputs import RESULT_FILE, assess, write_json
from flforensics_flower.experiment.retrieval import retrieval_ms
from flforensics_flower.experiment.settings import Settings
from flforensics_flower.experiment.trial import Trial, pseudonym
from flforensics_flower.progress import follow
from flforensics_flower.training.datasets import load_data
from flforensics_flower.training.root_set import NETWORK_VARIABLE
from flforensics_sim.run_ablation import ablate_run
from flforensics_sim.scores import TRUTH_FILE, write_truth

TRAINED_FILE, LOG_FILE = "trained.json", "flower.log"


def timed_training(
    trial: Trial, out: Path, federation_directory: Path | None, console: Console
) -> float | None:
    """Return the seconds from the first process's start to the last anchor; `None` if resumed.

    Without `federation_directory`, no evidence is recorded.
    """
    is_resumed = federation_directory is not None and (out / LOG_FILE).exists()
    with tempfile.TemporaryDirectory() as folder:
        trial.save(Path(folder))
        start = time.perf_counter()
        follow(
            "flforensics_flower.experiment.simulate",
            Path(folder),
            *([federation_directory] if federation_directory else []),
            rounds=trial.settings.rounds,
            measure="root-set accuracy",
            log=out / LOG_FILE,
            console=console,
        )
        return None if is_resumed else time.perf_counter() - start


def _timings(
    trial: Trial, out: Path, federation_directory: Path, fco: bool, console: Console
) -> dict[str, Any]:
    path = out / TRAINED_FILE
    if not path.exists():
        training_s = timed_training(trial, out, federation_directory, console)
        write_json(path, {"training_s": training_s, "baseline_s": None})
    times: dict[str, Any] = json.loads(path.read_text())
    if fco and times["training_s"] is None:
        console.print("This run was stopped and resumed, so it has no time to compute FCO from.")
    elif fco and times["baseline_s"] is None:
        console.print("Training again with evidence off, for FCO.")
        times["baseline_s"] = timed_training(trial, out, None, console)
        write_json(path, times)
    return {"fco": times["baseline_s"] and times["training_s"] / times["baseline_s"] - 1} | times


def _export_evidence(trial: Trial, federation: Federation, directory: Path, level: Level) -> None:
    """Export once into `directory`. The truth file marks a complete export."""
    if not (directory / TRUTH_FILE).exists():
        shutil.rmtree(directory / EVIDENCE_FOLDER, ignore_errors=True)
        export_run(federation, directory, level=level)
        write_truth(directory, {pseudonym(client): at for client, at in trial.attacking.items()})


def run_experiment(
    settings: Settings,
    out: Path,
    data: Path | None = None,
    fco: bool = False,
    console: Console | None = None,
    private_directory: Path | None = None,
) -> dict[str, Any]:
    """Run or resume an experiment, and return what `result.json` in `out` holds.

    Keys, stores and retained updates go to `private_directory`, by default `<out>.private`.

    Raises:
        InputError: The settings do not fit the data, or a directory cannot be used.
        ForensicsError: Training failed, or its evidence lacks rounds.
    """
    console, trial = console or Console(quiet=True), Trial(settings, load_data(settings.data, data))
    trial.check()
    private_directory = resolve_private_directory(out, private_directory)
    with open_experiment(out, private_directory, settings) as federation:
        timings = _timings(trial, out, private_directory, fco, console)
        console.print("Auditing with a replay, and scoring.")
        _export_evidence(trial, federation, private_directory, Level.INVESTIGATOR)
        _export_evidence(trial, federation, out, Level.AUDITOR)
        os.environ[NETWORK_VARIABLE] = settings.network
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            # First in a new process, which has not yet decoded any of the records.
            art_ms = pool.submit(retrieval_ms, private_directory)
            ablation = pool.submit(ablate_run, private_directory, settings.seed)
            result, rounds = assess(trial, federation, out)
            result |= timings | {"art_ms": art_ms.result(), "ablation": ablation.result()}
        draw(result, rounds, out / "figures")
        write_json(out / RESULT_FILE, result)
    return result
