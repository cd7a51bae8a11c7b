"""Every scenario has its required outcome, and the checker notices when it does not."""

from dataclasses import replace
from functools import cache

import pytest

from flforensics.audit import Audit
from flforensics.audit.findings import Rule
from flforensics.records.base import Role
from flforensics_sim.actors import CATALOGUE, Adversary
from flforensics_sim.campaign import run_seeds
from flforensics_sim.checker import judge
from flforensics_sim.network import Conditions
from flforensics_sim.scenario import PLAIN, Scenario, draw, make_actor, named
from flforensics_sim.simulation import simulate
from flforensics_sim.truth import Outcome

SEEDS = range(3)
ADVERSARIES = [name for name, (cls, _) in CATALOGUE.items() if issubclass(cls, Adversary)]


@cache
def run(name, seed=0):
    return simulate(named(name), seed)


def rejudge(simulation, findings):
    audit = Audit(findings=findings, coverage=simulation.audit.coverage).to_json()
    world = simulation.world
    return judge(world.truth, world.stage.terms, audit, simulation.recovered)


def strengths(simulation):
    return {(f.strength, f.party) for f in simulation.audit.findings if f.strength != "statistical"}


@pytest.mark.parametrize("name", [*PLAIN, *CATALOGUE])
def test_scenario_has_its_required_outcome(name):
    assert [run(name, seed).judgement.problems for seed in SEEDS] == [[]] * len(SEEDS)


@pytest.mark.parametrize("name", ADVERSARIES)
def test_adversary_really_acts(name):
    required = make_actor(name, {}).required()
    scores = (score for seed in SEEDS for score in run(name, seed).judgement.scores)
    assert any(s.observed and (s.deed.actor, s.deed.outcome) == (name, required) for s in scores)


@pytest.mark.parametrize("name", ADVERSARIES)
def test_adversary_holds_only_its_own_keys(name):
    world = run(name).world
    adversary = world.adversaries[0]
    enrolled = world.nodes["registry"].party.directory.keys
    owners = {enrolled[id_].party for node in adversary.nodes for id_ in node.keys}
    assert owners == {adversary.party, *adversary.accomplices()}
    assert len(owners) == 1 or adversary.boundary


@pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.code)
def test_some_scenario_fails_without_this_rule(rule):
    def fails(simulation):
        rest = [finding for finding in simulation.audit.findings if finding.rule != rule.id]
        return len(rest) < len(simulation.audit.findings) and rejudge(simulation, rest).missed

    assert any(fails(run(name, seed)) for seed in SEEDS for name in CATALOGUE)


@pytest.mark.parametrize("strength", ["proven", "altered", "disputed", "missing"])
def test_checker_refuses_a_finding_with_no_cause(strength):
    invented = replace(run("suppress").audit.findings[0], strength=strength, party="server")
    judgement = rejudge(run("honest"), [*run("honest").audit.findings, invented])
    assert judgement.honest_proven if strength == "proven" else judgement.missed


def test_checker_refuses_a_contradiction_that_is_only_disputed():
    simulation = run("delete-before-signed")
    softened = [replace(finding, strength="disputed") for finding in simulation.audit.findings]
    assert any("must be proven" in miss for miss in rejudge(simulation, softened).missed)


def test_checker_sees_two_finalized_anchors_and_a_lost_commitment():
    simulation = simulate(named("honest"), 0)
    truth, terms = simulation.world.truth, simulation.world.stage.terms
    truth.votes[1][b"other"] = dict.fromkeys(terms.validators[:3], 0)
    judgement = judge(truth, terms, simulation.audit.to_json(), set())
    assert judgement.forks == [1]
    assert len(judgement.unrecovered) == 15


@pytest.mark.parametrize("seed", range(10))
def test_faults_that_lose_nothing_audit_as_verified(seed):
    actors = [(name, {"seconds": 3}) for name in ("crash", "partition", "quorum-down", "crash")]
    actors += [("key-rotation", {}), ("key-loss", {})]
    network = Conditions("pareto", 30, duplication=0.2, reordering=0.1)
    simulation = simulate(Scenario(skew_s=2, network=network, actors=tuple(actors)), seed)
    assert (simulation.audit.verdict, simulation.judgement.problems) == ("verified", [])


@pytest.mark.parametrize("validators", [1, 4, 7, 10])
def test_finality_stalls_with_too_few_validators_and_catches_up(validators):
    outage = ("quorum-down", {"round": 1, "seconds": 500})
    simulation = simulate(Scenario(validators=validators, actors=(outage,)), 0)
    assert {f.code for f in simulation.audit.findings} - {"client_flagged"} == {"anchor_late"}
    assert simulation.audit.metrics.values()["bcs"] == 1


def test_a_seed_reproduces_a_run_byte_for_byte():
    first, again, other = (simulate(draw(seed), seed).world.truth for seed in (7, 7, 8))
    assert (first.files, first.timeline) == (again.files, again.timeline)
    assert first.files != other.files


def test_a_few_hundred_random_runs():
    totals = run_seeds(range(300))
    assert totals.failures == []
    assert set(totals.verdicts) == {"verified", "unresolved", "violated"}


def test_simulation_ends_while_a_fault_retries_a_crashed_registry():
    assert run_seeds(range(2975, 2976)).failures == []


def test_random_runs_with_replay():
    totals = run_seeds(range(100), replay=True)
    assert totals.failures == []
    assert totals.actors["nudge"]["proven"] > 0


def test_a_large_run():
    assert run_seeds(range(1), clients=100, rounds=20).failures == []


@pytest.mark.parametrize(
    ("name", "clients_files", "party"),
    [
        # A round that could not be audited made the validators' files look incomplete.
        ("key-rotation+corrupt-registry", False, "registry"),
        ("key-rotation+stale-registry", False, None),
        # A revoked client can only sign its file with the key that ended.
        ("key-revocation", True, None),
    ],
)
def test_honest_custodians_are_not_named(name, clients_files, party):
    for seed in range(12):
        simulation = simulate(replace(named(name), client_files=clients_files), seed)
        assert {who for _, who in strengths(simulation)} <= {party, None, "server"}
        assert simulation.judgement.problems == []


def simulate_with_actors(seed, names, **changes):
    """A seed draws other actors whenever the catalogue grows, so regression tests name theirs."""
    return simulate(replace(draw(seed), actors=named(names).actors, **changes), seed)


@pytest.mark.parametrize(
    ("seed", "names", "client_checks"),
    [
        (115, "crash+crash+key-rotation+reorder-before-unsigned+duplicate-after-signed", False),
        (152, "abort+crash+crash+omit-receipt", True),
        (325, "key-rotation+key-revocation", True),
        (1832, "key-rotation+quorum-down+key-rotation+withhold-file", False),
        (6629, "cut-off-signed+anchor-selectively+reorder-after-signed+withhold", True),
        (7792, "corrupt-vote+conflicting-anchors+false-summary-time", False),
        (
            12344,
            "quorum-down+crash+clock-jump+conflicting-anchors+cut-off-unsigned"
            "+alter-timestamp-before-unsigned",
            True,
        ),
        (14394, "crash+not-a-number+anchor-selectively", False),
        (15118, "quorum-down+key-loss+key-rotation+conflicting-anchors", False),
        (22200, "key-loss+key-rotation+misdate-receipt+vote-garbage", False),
        (
            22700,
            "quorum-down+duplicate-after-signed+not-a-number+unlinked-anchor+vote-garbage",
            False,
        ),
        (23191, "abort+key-loss+key-rotation+poison+anchor-selectively", False),
    ],
)
def test_seeds_that_once_failed(seed, names, client_checks):
    assert simulate_with_actors(seed, names, client_checks=client_checks).judgement.problems == []


def test_a_false_flag_among_close_cosines_is_proven():
    names = "false-flag+reorganise+rewrite-after-unsigned"
    simulation = simulate_with_actors(206595, names, replay=True, client_checks=False)
    assert "flag_false" in {finding.code for finding in simulation.audit.findings}
    assert simulation.judgement.problems == []


def test_collusion_shows_only_in_the_victims_own_file():
    scenario = named("collusion-before-close")
    assert simulate(scenario, 0).audit.verdict == "verified"
    assert strengths(simulate(replace(scenario, client_files=True), 0)) == {("proven", "witness")}


def test_a_stolen_key_convicts_its_owner_until_it_is_reported():
    assert {strength for strength, _ in strengths(run("stolen-key"))} == {"proven"}
    assert {strength for strength, _ in strengths(run("stolen-key-reported"))} == {"disputed"}


def test_a_campaign_stays_within_the_assumptions():
    for seed in range(2000):
        cast = [CATALOGUE[name][0] for name, _ in draw(seed).actors]
        plotters = [cls for cls in cast if issubclass(cls, Adversary)]
        assert not any(cls.boundary for cls in plotters)
        assert not {Role.SERVER, Role.WITNESS} <= {cls.role for cls in plotters}


def test_every_outcome_is_required_by_some_deed():
    deeds = (score.deed for name in CATALOGUE for score in run(name).judgement.scores)
    assert {deed.outcome for deed in deeds} == set(Outcome)


@pytest.mark.parametrize("name", ["honest", "lost-key+delete-before-signed"])
def test_many_clients_share_one_copy_of_the_log(name):
    simulation = simulate(replace(named(name), clients=101, rounds=2), 0)
    assert simulation.judgement.problems == []
    nodes = simulation.world.nodes
    assert nodes["client-0"].party.directory is nodes["client-100"].party.directory
