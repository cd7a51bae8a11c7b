"""`flf experiment` and `flf traceback`, as a user runs them."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import pytest
from flower_world import LocalGrid, changing, flf, set_tensor
from flwr.serverapp.strategy import FedAvg
from torch_world import FASHION, NETWORK, blobs, fashion_arrays, same

from flforensics.errors import ForensicsError, InputError
from flforensics_flower import ForensicStrategy
from flforensics_flower.experiment import client, server
from flforensics_flower.experiment.run import run_experiment
from flforensics_flower.experiment.settings import Settings, read_settings
from flforensics_flower.experiment.trial import Trial
from flforensics_flower.training.datasets import Data, load_data

SMALL = f"""
data = '{FASHION}'
network = "lenet"
clients = 6
rounds = 4
alpha = 5
root_samples = 200
aggregation = "fedavg"
attackers = {{ 2 = "backdoor" }}
backdoor = {{ size = 8, gamma = 4 }}
"""


def rows(path):
    with path.open() as stream:
        return list(csv.DictReader(stream))


def kill_in_round_3(*arguments):
    command = [sys.executable, "-u", "-m", "flforensics", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        seen = any(line.startswith("round  2") for line in process.stdout)
        process.kill()
    assert seen


def check_outputs(out, printed):
    result = json.loads((out / "result.json").read_text())
    assert (result["verdict"], result["scope"]) == ("verified", "computation")
    assert {result[key] for key in ("lcr", "hcir_local", "hcir_external", "bcs", "eas")} == {1}
    assert result["accuracy"] > 0.6 and result["asr"] > 0.2 and result["art_ms"] > 0
    assert result["fco"] == pytest.approx(result["training_s"] / result["baseline_s"] - 1)
    assert [each["client"] for each in result["accused"]] == ["client-2"]
    assert "client-2 was flagged" in printed
    updates = rows(out / "detectors.csv")
    assert len(updates) == 24 and len(rows(out / "rounds.csv")) == 4
    for name, scored in result["detectors"].items():
        assert scored["tp"] == sum(r[name] == "1" for r in updates if r["client"] == "client-2")
    assert len(list(out.glob("figures/*.png"))) == 5
    ablation = result["ablation"]["profiles"]
    assert ablation["complete"]["detection"] == 1 > ablation["local only"]["detection"]


def check_traceback(out):
    private_directory = Path(f"{out}.private")
    evidence = (private_directory, "--trust", private_directory / "trust.pub")
    found = json.loads(
        flf("traceback", *evidence, "--inputs", out / "triggered.npz", "--json").stdout
    )
    first, second = found["clients"][:2]
    assert first["client"] == "client-2" and first["effect"] > 3 * second["effect"]
    assert len(first["updates"]) == 4
    np.savez(out / "flat.npz", x=np.zeros((2, 5)), y=[0, 1])
    refused = flf("traceback", *evidence, "--inputs", out / "flat.npz")
    assert (refused.returncode, "cannot take inputs of 5" in refused.stderr) == (2, True)


def check_shareable(output_directory):
    """No key or store is in `output_directory`, and it audits without a key."""
    suffixes = {path.suffix for path in output_directory.rglob("*") if path.is_file()}
    assert suffixes <= {".csv", ".flf", ".html", ".json", ".log", ".npz", ".png", ".pub", ".toml"}
    audit = flf("audit", output_directory, "--trust", output_directory / "trust.pub")
    assert audit.returncode == 0, audit.stderr
    assert "Flagged" in audit.stdout and "Accused" not in audit.stdout


def test_an_experiment_whole_and_resumed(tmp_path):
    (file := tmp_path / "small.toml").write_text(SMALL)
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    done = flf("experiment", file, "--out", whole, "--fco")
    assert done.returncode == 0, done.stderr
    check_outputs(whole, done.stdout)
    check_traceback(whole)
    check_shareable(whole)

    kill_in_round_3("experiment", file, "--out", resumed)
    done = flf("experiment", file, "--out", resumed)
    assert done.returncode == 0, done.stderr
    assert "round  2" not in done.stdout and "round  4" in done.stdout
    assert same(*(dict(np.load(out / "model.npz")) for out in (whole, resumed)))
    assert rows(whole / "detectors.csv") == rows(resumed / "detectors.csv")

    with pytest.raises(InputError, match="another seed"):
        run_experiment(read_settings(str(file), seed=1), resumed)
    with pytest.raises(InputError, match="not empty"):
        run_experiment(read_settings(str(file)), tmp_path / "whole.private")


def example(page, language, index=0):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return re.findall(f"```{language}\n(.*?)```", text, re.S)[index]


def test_the_manuals_own_model_and_data(tmp_path):
    (tmp_path / "mine.toml").write_text(example("experiments.md", "toml"))
    (tmp_path / "mine.py").write_text(example("experiments.md", "python"))
    np.savez(tmp_path / "digits.npz", **dict(zip(Data._fields, fashion_arrays(), strict=True)))
    done = flf("experiment", tmp_path / "mine.toml", "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert "verified (scope: computation)" in done.stdout


def test_the_manuals_detector(world):
    exec(example("detectors.md", "python", 1), names := {})
    boosted = changing(set_tensor("weight", lambda weight: 9 * weight))
    strategy = ForensicStrategy(FedAvg(), detector=names["LongDelta"]())
    audit = world.run(strategy, 3, mods=[boosted]).audit
    assert [each["client"] for each in audit.coverage.uncalibrated_flags] == ["client-0"]
    assert audit.coverage.accused == []


@pytest.fixture
def points(tmp_path, monkeypatch):
    """Makes a trial on data that are no images, with a network of the user's."""

    def points(*changes):
        train, test = blobs(0, 900), blobs(1)
        arrays = {"x_train": train.inputs, "y_train": train.labels}
        np.savez(tmp_path / "points.npz", **arrays, x_test=test.inputs, y_test=test.labels)
        own = [f"data={tmp_path}/points.npz", f"network={NETWORK}", 'attackers={0="flip"}']
        sizes = ["clients=7", "rounds=3", "root_samples=90", "split=iid", "training.batch=16"]
        settings = read_settings("mnist", changes=[*own, *sizes, *changes])
        trial = Trial(settings, load_data(settings.data))
        trial.check()
        trial.save(tmp_path)
        monkeypatch.setenv(client.TRIAL_VARIABLE, str(tmp_path))
        client._workshop.cache_clear()
        return trial

    return points


@pytest.mark.parametrize("name", get_args(get_type_hints(Settings)["aggregation"]))
def test_each_aggregation_learns(points, name):
    accuracies, grid = {}, LocalGrid(client.client_app(False), 7)
    server.without_evidence(points(f"aggregation={name}"), grid, accuracies.__setitem__)
    assert accuracies[3] > 0.85


def test_a_client_that_fails_stops_the_run(points, tmp_path):
    trial = points()
    (tmp_path / "x_train.npy").unlink()
    with pytest.raises(ForensicsError, match=r"a client failed in round 1: .*No such file"):
        server.without_evidence(trial, LocalGrid(client.client_app(False), 7), print)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ('attackers={0="backdoor"}', "need images"),
        ("backdoor.target=3", "from 0 to 2"),
        ("network=lenet", "cannot take inputs of 3"),
        ("network=nowhere.py:net", "cannot be run"),
        (f"network={NETWORK}s", "defines no function"),
        ("clients=100", "cannot give each"),
    ],
)
def test_settings_that_do_not_fit_the_data(points, change, message):
    with pytest.raises(InputError, match=message):
        points(change)
