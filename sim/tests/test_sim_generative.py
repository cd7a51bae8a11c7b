"""The generative adversary reaches every field, and each oracle fails when it should."""

import json
from collections import Counter
from dataclasses import replace
from random import Random

import pytest
from typer.testing import CliRunner

from flforensics.audit import audit
from flforensics.records.base import SECOND_US, Role
from flforensics.records.evidence import Trailer
from flforensics.roles.witness import Witness
from flforensics.wire import cose
from flforensics.wire.ed25519 import SeedSigner
from flforensics.wire.schema import INT_MAX
from flforensics_sim import strategies
from flforensics_sim.command import app
from flforensics_sim.generative.adversary import Site
from flforensics_sim.generative.mutator import Mutator
from flforensics_sim.generative.oracles import find_framed_parties, find_model_mismatch
from flforensics_sim.generative.runner import run_seed, run_seeds
from flforensics_sim.generative.values import get_field_hints
from flforensics_sim.generative.world import GenerativeWorld
from flforensics_sim.scenario import Scenario
from flforensics_sim.simulation import scan
from flforensics_sim.stage import START_US

SCENARIO = Scenario(clients=3, rounds=2, replay=True, screening=False)


def run_world(party=None, targets=(), seed=0, is_exact=True):
    world = GenerativeWorld(SCENARIO, seed)
    if not is_exact:
        strategies.use_flower_fedavg(world.app)
    if party is not None:
        world.add_adversary(party, targets)
    world.run()
    return world


def find_mismatch(world):
    return find_model_mismatch(world.get_history(), world.truth.files["server"])


def test_generated_runs_satisfy_both_oracles():
    result = run_seeds(range(120)).to_json()
    assert result["failures"] == []
    assert {"verified", "unresolved", "violated"} <= set(result["verdicts"])
    assert set(result["roles"]) == {"server", "witness", "client", "validator", "time", "custodian"}
    assert result["recomputed"] == result["verdicts"]["verified"]
    assert min(result["future_ids"], result["substituted"]) > 0
    assert len(result["proven_rules"]) >= 10


def test_mutator_changes_each_field_of_each_record_to_a_decodable_value():
    pool, signer = run_world().pool, SeedSigner(bytes(32))
    mutator = Mutator(Random(0), pool, lambda record: cose.sign(record, signer), lambda _: False)
    records = {type(signed.record): signed.record for signed in pool.records}
    assert Trailer in records
    for record_type, record in records.items():
        changed_names = Counter()
        for _ in range(150):
            mutated, _ = mutator.mutate(record, is_consistent=False)
            assert record_type.decode(mutated.encode()) == mutated
            [name] = [n for n, value in vars(mutated).items() if value != getattr(record, n)]
            changed_names[name] += 1
        assert set(changed_names) == set(get_field_hints(record_type))


def test_predicted_token_is_issued_later_and_authentic():
    world = run_world("witness", [(Site("future", "time-token"), 1)])
    [token_id] = world.adversaries[0].mutator.future_ids
    [token] = [signed for signed in world.pool.records if signed.id == token_id]
    assert world.nodes["registry"].party.directory.signer(token).role is Role.TIME
    assert token.raw in world.truth.files["witness"]


def test_fairness_oracle_reports_only_a_proven_honest_party():
    world = run_world("server", [(Site("model", "output"), 1)])
    report = audit(scan(world.truth.files), world.authority.public_key, replay=True).to_json()
    assert list(find_framed_parties(report, {"server"})) == []
    assert len(list(find_framed_parties(report, {"witness"}))) == 1


@pytest.mark.parametrize("is_exact", [True, False])
def test_recomputation_matches_an_honest_server(is_exact):
    assert find_mismatch(run_world(is_exact=is_exact)) is None


@pytest.mark.parametrize("seed", range(6))
def test_recomputation_differs_from_a_substituted_model(seed):
    world = run_world("server", [(Site("model", "output"), 1)], seed)
    assert "the final model is" in find_mismatch(world)


def test_recomputation_requires_each_update_that_has_a_receipt():
    world = run_world()
    history = replace(world.get_history(), receipt_holders={1: ["client-0"]})
    assert "expected ['client-0']" in find_model_mismatch(history, world.truth.files["server"])


def test_run_without_updates_must_end_with_the_plans_model_and_report_none():
    world = GenerativeWorld(SCENARIO, 0)
    world.app.plan = world.app.plan.replace(rounds=0, initial_model=bytes(32))
    world.run()
    history, server_file = world.get_history(), world.truth.files["server"]
    assert find_model_mismatch(history, server_file) is None
    assert "no update was aggregated" in find_model_mismatch(history, server_file, "00" * 32)
    other_history = replace(history, declared_initial_digest=b"\1" * 32)
    assert "the final model is" in find_model_mismatch(other_history, server_file)


def test_exception_in_an_honest_role_fails_the_run(monkeypatch):
    truths = ((seed, run_seed(seed).world.truth) for seed in range(20))
    seed = next(seed for seed, truth in truths if truth.opened and "witness" not in truth.dishonest)
    monkeypatch.setattr(Witness, "admit", lambda *_: 1 / 0)
    result = run_seed(seed)
    assert result.verdict == "crashed"
    assert "ZeroDivisionError" in result.problems[0]


def test_witness_refuses_a_trusted_time_that_leaves_no_valid_deadline():
    world = GenerativeWorld(SCENARIO, 0)
    world.nodes["time"].offset_us = INT_MAX - START_US - 5 * SECOND_US
    world.nodes["time"].drift = -1  # a constant clock, which stays within the range
    world.run()
    assert any("the round's deadline_us is" in text for _, text in world.truth.timeline)


def test_seed_reproduces_a_generated_run():
    first, second = (run_seed(3).world.truth for _ in range(2))
    assert (first.files, first.timeline) == (second.files, second.timeline)


def test_command_gives_the_same_statistics_in_a_worker_process():
    arguments = ["generate", "--first-seed", "5", "--runs", "8", "--workers", "1", "--json"]
    result = CliRunner().invoke(app, arguments)
    actual, expected = json.loads(result.stdout), run_seeds(range(5, 13)).to_json()
    assert result.exit_code == 0
    assert actual | {"cpu_s": 0} == expected | {"cpu_s": 0}


def test_command_shows_one_seed_and_writes_its_evidence(tmp_path):
    result = CliRunner().invoke(app, ["generate", "--seed", "3", "--out", str(tmp_path / "run")])
    assert result.exit_code == 0
    assert "What the audit found" in result.stdout
    assert (tmp_path / "run" / "evidence" / "registry.flf").is_file()


def test_record_lost_in_a_crash_is_not_available_to_an_adversary():
    assert run_seeds(range(14364, 14365)).to_json()["failures"] == []
