"""What the audit says in the scenarios whose verdict is easy to get wrong in either direction."""

from dataclasses import replace

import pytest

from flforensics.audit import audit
from flforensics.audit.result import format_time
from flforensics_sim.scenario import named
from flforensics_sim.simulation import scan, simulate


def list_findings(simulation):
    findings = simulation.audit.findings
    return {(f.code, f.strength, f.party) for f in findings if f.strength != "statistical"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("name-later-token", {("clock_disputed", "disputed", "server")}),
        ("registry-restore", {("admission_improper", "disputed", "witness")}),
        ("complain-uninvited", set()),
        ("false-vote-time", set()),
        ("fractional-count", set()),
        ("send-expired-admission", set()),
        ("delete-before-signed+later-key-compromise", {("receipt_omitted", "proven", "server")}),
        ("invite-too-few", {("plan_broken", "proven", "server")}),
        ("declare-random", {("replay_unavailable", "missing", None)}),
        ("erasure", {("replay_unavailable", "missing", None)}),
    ],
)
def test_scenario_has_exactly_these_findings(name, expected):
    simulation = simulate(named(name), 0)
    assert all(actor.has_acted for actor in simulation.world.actors)
    assert list_findings(simulation) == expected


def test_substitution_beside_a_huge_entry_is_proven():
    pytest.importorskip("flwr")
    simulation = simulate(named("hide-behind-huge-entry"), 0)
    assert list_findings(simulation) == {("aggregation_false", "proven", "server")}


@pytest.mark.parametrize(("validator_count", "absent_indices"), [(4, [2, 3]), (7, [4, 5, 6])])
def test_absent_validators_are_named(validator_count, absent_indices):
    simulation = simulate(replace(named("withhold-validator-files"), validators=validator_count), 0)
    assert simulation.audit.verdict == "unresolved"
    assert simulation.audit.coverage.absent_validators == [f"validator-{i}" for i in absent_indices]


def test_stale_witness_file_sets_as_of_and_fails_not_before():
    simulation = simulate(named("stale-witness-file"), 0)
    files = scan(simulation.world.truth.files)
    [witness_file] = [file for file in files if file.header.custodian == "witness"]
    assert list_findings(simulation) == {("file_missing", "missing", "witness")}
    report = audit(files, simulation.world.authority.public_key).to_json()
    assert report["as_of"] == format_time(witness_file.trailer.record.time_us)


def test_client_refuses_an_expired_admission():
    timeline = simulate(named("send-expired-admission"), 0).world.truth.timeline
    assert any("gives up: the admission of round" in text for _, text in timeline)
