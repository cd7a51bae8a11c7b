import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from flforensics.errors import InputError
from flforensics_sim import scores
from flforensics_sim.ablation import ablate
from flforensics_sim.actors import CATALOGUE
from flforensics_sim.campaign import replay_command
from flforensics_sim.scenario import PLAIN, from_toml

DOCS = Path(__file__).parents[2] / "docs"


def flf(*arguments, **environment):
    command = [sys.executable, "-m", "flforensics", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def example(language):
    return re.search(f"```{language}\n(.*?)```", (DOCS / "simulator.md").read_text(), re.S)[1]


def test_list():
    names = [entry["name"] for entry in json.loads(flf("sim", "list", "--json").stdout)]
    assert {"honest", "random", *PLAIN, *CATALOGUE} == set(names)


@pytest.mark.parametrize(("name", "code"), [("honest", 0), ("suppress", 3), ("equivocate", 1)])
def test_run_writes_evidence_for_the_audit_command(tmp_path, name, code):
    run = flf("sim", "run", "--scenario", name, "--clients", 4, "--rounds", 2, "--out", tmp_path)
    assert run.returncode == 0
    assert "round 2 opens for 4 clients" in run.stdout
    assert flf("audit", tmp_path / "evidence", "--trust", tmp_path / "trust.pub").returncode == code


def test_a_seed_gives_the_same_bytes_in_any_process(tmp_path):
    for out in "12":
        flf(
            *replay_command(41, None, None).split()[1:], "--out", tmp_path / out, PYTHONHASHSEED=out
        )
    first, second = ([f.read_bytes() for f in sorted(tmp_path.glob(f"{o}/*/*"))] for o in "12")
    assert first == second != []


def test_campaign():
    result = json.loads(flf("sim", "campaign", "--first-seed", 5000, "--runs", 20, "--json").stdout)
    assert (result["runs"], result["missed"], result["honest_proven"]) == (20, 0, 0)
    assert result["finality_s"]["p50"] <= result["finality_s"]["p99"]


def test_the_manuals_scenario_file(tmp_path):
    (tmp_path / "s.toml").write_text(example("toml"))
    result = json.loads(flf("sim", "run", "--scenario", tmp_path / "s.toml", "--json").stdout)
    assert (result["audit"]["verdict"], result["problems"]) == ("violated", [])


def test_the_manuals_adversary(tmp_path):
    (tmp_path / "mine.py").write_text(example("python"))
    run = flf("sim", "run", "--load", tmp_path / "mine.py", "--scenario", "other-strategy")
    assert "other-strategy must be proven: it is" in run.stdout


def test_a_wrong_outcome_fails_the_run(tmp_path):
    (tmp_path / "mine.py").write_text(example("python").replace("PROVEN", "DISPUTED"))
    run = flf("sim", "run", "--load", tmp_path / "mine.py", "--scenario", "other-strategy")
    assert run.returncode == 1
    assert "FAILED: server is honest" in run.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client = 3", "did you mean 'clients'"),
        ("clients = 'three'", "clients must be of type int"),
        ("validators = 5", r"3f\+1"),
        ("[network]\nloss = 5", "shares from 0"),
        ("[network]\nlatency = 'fast'", "one of fixed"),
        ("[[actors]]\nname = 'equivocat'", "did you mean 'equivocate'"),
        ("[[actors]]\nround = 1", "needs a name"),
        ("clients = ", "not TOML"),
    ],
)
def test_bad_scenario_files(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        from_toml(tmp_path / "s.toml")


def test_ablation(tmp_path):
    flf("sim", "run", "--scenario", "poison", "--rounds", 1, "--out", tmp_path)
    with pytest.raises(InputError, match="attackers"):
        ablate([0], tmp_path)
    scores.write_truth(tmp_path, {"client-0": [1]})
    run = flf("sim", "ablation", tmp_path, "--runs", 1, "--out", tmp_path / "out", "--json")
    rows = json.loads(run.stdout)["profiles"]
    complete = rows["complete"]
    assert (complete["detection"], complete["recovery"], complete["privacy"]) == (1, 1, 1)
    assert "delete-before-signed" in rows["no witness"]["undetected"]
    assert "anchor-selectively" in rows["no anchoring"]["undetected"]
    assert rows["no trusted time"]["undetected"] == ["delay-anchor"]
    assert (rows["no signatures"]["attribution"], rows["no encryption/RBAC"]["privacy"]) == (0, 0)
    assert rows["local only"]["fqi"] < complete["fqi"]
    assert (tmp_path / "out" / "ablation.png").read_bytes().startswith(b"\x89PNG")


def test_scores_follow_the_papers_equations():
    flagged = {"bad": {1, 2, 3}, "good": {1}, "noisy": {2, 3, 4}, "hidden": set()}
    seen = [(client, n, n in flags) for client, flags in flagged.items() for n in (1, 2, 3, 4)]
    detection = scores.score(seen, {"bad": [1, 2, 3, 4], "hidden": [2]})
    assert detection == scores.Detection(tp=3, fp=4, fn=2, tn=7, aa=0.5, far=0.5)
    assert detection.f1 == 0.5
    # The paper's MNIST row.
    perfect, mnist = {"eas": 1, "hcir_external": 1, "bcs": 1}, (56, 3, 4, 337, 1, 0.118)
    assert scores.Detection(*mnist).fqi(perfect) == pytest.approx(0.956, abs=5e-4)
    assert scores.Detection(*mnist).to_json()["ems"] == pytest.approx(0.882)


def test_the_threat_table_names_only_real_scenarios_and_all_adversaries():
    rows = [line.split("|") for line in (DOCS / "threats.md").read_text().splitlines()]
    patterns = [p for row in rows if len(row) > 4 for p in re.findall("`(.+?)`", row[2])]
    matches = {p: {n for n in CATALOGUE if re.fullmatch(p.replace("*", ".*"), n)} for p in patterns}
    assert all(matches.values())
    assert set().union(*matches.values()) == set(CATALOGUE)
