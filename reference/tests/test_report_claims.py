"""The text report, the page and the follow-up commands claim only what the evidence shows."""

import json
import os
import stat
from datetime import UTC, datetime

import numpy as np
import pytest
from test_investigate import evidence, flf, simulated
from world import World, initial_model, shifted

from flforensics import investigate
from flforensics.errors import ForensicsError
from flforensics.records.registry import Plan
from flforensics.report import answers, text
from flforensics.report.page import render_page, write_page
from flforensics.stores.keys import public_pem
from flforensics.wire.model import model_digest

NOT_CHECKED = "The model's computation was not checked."


def write_bundle(directory, world, without=()):
    for name, data in world.export().items():
        if name not in without:
            (directory / f"{name}.flf").write_bytes(data)
    (directory / "trust.pub").write_bytes(public_pem(world.authority.public_key))
    return directory, "--trust", directory / "trust.pub"


def save_model(directory, model):
    np.savez(directory / "model.npz", **model)
    return "--model", directory / "model.npz"


def join_lines(lines):
    return " ".join(" ".join(lines).split())


def render_reports(world, without=()):
    """Return the text report and the page, with white space collapsed."""
    inquiry = investigate.inquire(*evidence(world, without))
    page = render_page(inquiry).replace("&#39;", "'")
    return join_lines(text.audit_lines(inquiry.audit)), join_lines([page])


def train_all_rounds(world):
    world.train()
    world.train()
    return world.finish()


def run_empty_round(world):
    world.open([])
    world.conclude([])


@pytest.mark.parametrize("without", [(), ("server",)])
def test_every_first_line_says_that_the_computation_was_not_checked(world, tmp_path, without):
    bundle = write_bundle(tmp_path, train_all_rounds(world), without)
    exit_code = 3 if without else 0
    outputs = [
        flf("audit", *bundle, expect=exit_code),
        flf("trace", *bundle, expect=exit_code),
        flf("trace", *bundle, "--client", "client-0", expect=exit_code),
        flf("recover", *bundle, "--out", tmp_path / "out"),
    ]
    for output in outputs:
        assert output.splitlines()[0].endswith(NOT_CHECKED)
        assert "at fault" not in output
        assert "As of         2027-01-15T08:00:10Z" in output
    assert f"{NOT_CHECKED}</p>" in render_reports(world, without)[1]


def test_trace_and_recover_replay_on_request(tmp_path):
    bundle = simulated(tmp_path, "honest", "--replay", "--clients", 3, "--rounds", 2)
    commands = [("trace",), ("trace", "--client", "client-0"), ("recover", "--out", tmp_path / "a")]
    for name, *options in commands:
        first_line = flf(name, *bundle, *options, "--replay").splitlines()[0]
        assert "(scope: computation)" in first_line and "not checked" not in first_line


@pytest.mark.parametrize(("deviation", "expected"), [(1.5e-7, "1.5e-07"), (None, "infinite")])
def test_a_partial_replay_and_its_largest_deviation_are_stated(world, deviation, expected):
    inquiry = investigate.inquire(*evidence(train_all_rounds(world)))
    coverage = inquiry.audit.coverage
    coverage.replayed = [2]
    coverage.largest_deviation = {"round": 2, "tensor": "w\n", "deviation": deviation, "bound": 0.5}
    for report in (join_lines(text.audit_lines(inquiry.audit)), render_page(inquiry)):
        assert "computation was checked in only 1 of 2 rounds." in report
        assert f"the largest is {expected}, in tensor w\\n of round 2, where" in report


def test_absent_validators_and_the_smallest_round_are_stated(world):
    world.train()
    world.open(["client-0"])
    world.conclude([world.reply("client-0")])
    for report in render_reports(world.finish(), ["validator-2"]):
        assert "no usable file from validator-2" in report
        assert "ound 2, with 1 update used" in report
        assert "2027-01-15T08:00:10Z, when the oldest file was exported" in report


def test_every_command_that_audits_takes_not_before(world, tmp_path):
    bundle = write_bundle(tmp_path, train_all_rounds(world))
    for offset_s, verdict, exit_code in ((0, "verified", 0), (1, "unresolved", 3)):
        time = datetime.fromtimestamp(world.now_us // 10**6 + offset_s, UTC)
        arguments = (*bundle, "--not-before", f"{time:%Y-%m-%dT%H:%M:%SZ}")
        outputs = [
            flf("audit", *arguments, "--json", expect=exit_code),
            flf("audit", *arguments, "--json", "--html", tmp_path / "a.html", expect=exit_code),
            flf("trace", *arguments, "--json", expect=exit_code),
            flf("trace", *arguments, "--json", "--client", "client-0", expect=exit_code),
            flf("recover", *arguments, "--json", "--out", tmp_path / verdict),
        ]
        for value in map(json.loads, outputs):
            assert (value["verdict"], value["as_of"]) == (verdict, "2027-01-15T08:00:10Z")
        update = ("--client", "client-0", "--round", 1, "--out", tmp_path / f"{verdict}.proof")
        assert verdict.upper() in flf("proof", "make", *arguments, *update)


def test_a_run_with_no_update_has_no_trained_model(world, tmp_path):
    run_empty_round(world)
    run_empty_round(world)
    bundle, model = write_bundle(tmp_path, world.finish()), save_model(tmp_path, initial_model())
    outputs = [
        flf("audit", *bundle, *model, expect=1),
        flf("trace", *bundle, *model, expect=1),
        flf("trace", *bundle, expect=1),
        *render_reports(world),
    ]
    for output in outputs:
        assert "the server's own initial model, which no update changed" in output
        assert "final model" not in output.lower()
    value = json.loads(flf("audit", *bundle, *model, "--json", expect=1))
    assert (value["model"]["match"], value["coverage"]["final_model"]) == ("initial", None)


def test_a_round_that_leaves_the_model_unchanged_did_not_make_it(tmp_path):
    world = World().start(3)
    run_empty_round(world)
    world.train()
    run_empty_round(world)
    inquiry = investigate.inquire(*evidence(world.finish()))
    match = investigate.match_model(inquiry, model_digest(world.model))
    assert (match.match, match.rounds, match.is_final) == ("anchored", [2], True)
    assert investigate.match_model(inquiry, model_digest(initial_model())).match == "initial"
    bundle = write_bundle(tmp_path, world)
    output = flf("trace", *bundle)
    assert "(round 2)" in output and "3 updates by 3 clients, in round 2\n" in output
    assert "no update changed the model in rounds 1, 3" in output
    assert "own initial model" in flf("trace", *bundle, "--round", 1, expect=1)


def test_tracing_the_initial_model_names_it(world):
    with pytest.raises(ForensicsError, match="the server's own initial model"):
        investigate.trace_model(*evidence(train_all_rounds(world)), model_digest(initial_model()))


@pytest.mark.parametrize("is_sealed", [True, False])
def test_a_killed_run_is_not_complete_and_blames_no_client(world, is_sealed):
    world.open()
    world.conclude([world.reply(name) for name in world.clients[:2]])
    world.wait(60)
    world.settle()
    world.open()
    world.reply("client-0")
    world.restart("server")
    if is_sealed:
        world.finish("killed")
    report, page = render_reports(world)
    ending = "aborted in round 2" if is_sealed else "round 2 unfinished, unsealed"
    for output in (report, page):
        assert f"1 of 2 rounds completed, {ending}" in output
        assert "final model" not in output.lower()
    assert report.count("was invited and has no receipt") == 1
    assert "client-2 was invited and has no receipt in round 1" in report
    assert "<td>client-2</td><td>1</td>" in page and "<td>client-1</td><td>2</td>" not in page
    match = investigate.match_model(
        investigate.inquire(*evidence(world)), model_digest(world.model)
    )
    assert (match.match, match.is_final) == ("anchored", False)


def test_the_end_record_is_not_called_a_round(world):
    without = train_all_rounds(world).terms.validators
    findings = investigate.inquire(*evidence(world, without)).audit.findings
    assert 3 in {finding.round for finding in findings}
    for report in render_reports(world, without):
        assert "rounds 1-2 and the end record" in report
        assert "round 3" not in report.lower() and "1-3" not in report


@pytest.mark.parametrize(
    ("strategy", "is_averaging"),
    [("Krum", False), ("MyStrategy", False), ("FedAvg", True), ("legacy.FedAdam", True)],
)
def test_a_trace_does_not_claim_what_a_strategy_selected(strategy, is_averaging):
    world = World()
    world.model = initial_model()
    plan = Plan(strategy, (), 1, model_digest(world.model), None, False)
    world.run(world.server.request_charter(bytes(16), plan))
    world.open()
    world.conclude([world.reply(name, shifted(world.model, 2)) for name in world.clients])
    arguments = evidence(world.finish())
    lineage = join_lines(answers.model_trace_lines(investigate.trace_model(*arguments)))
    history = join_lines(
        answers.client_trace_lines(investigate.trace_client(*arguments, "client-0"))
    )
    assert ("Made from 3 updates" in lineage) == is_averaging
    for output in (lineage, history, render_reports(world)[1]):
        assert ("given to the strategy" in output) != is_averaging


def test_the_recovery_total_counts_updates_from_the_escrow(world, tmp_path):
    recovery = investigate.recover(*evidence(train_all_rounds(world)))
    assert answers.format_recovery_total(recovery, 0, tmp_path) == "Nothing was recovered."
    recovery = investigate.recover(*evidence(world, ["server"]))
    assert answers.format_recovery_total(recovery, 5, tmp_path) == (
        "Recovered the commitment and receipt of 6 updates, and 5 updates from the escrow into "
        f"{tmp_path}. The tensors of 1 update were not recovered."
    )


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("private_part", ["names", "level", None])
def test_a_private_page_is_readable_only_by_its_owner(world, tmp_path, exists, private_part):
    inquiry, path = investigate.inquire(*evidence(world.finish())), tmp_path / "report.html"
    if private_part == "names":
        inquiry.audit.coverage.names["client-0"] = "Hospital A"
    elif private_part == "level":
        inquiry.audit.coverage.files[0]["level"] = "investigator"
    previous_umask = os.umask(0o022)
    try:
        if exists:
            path.write_text("x" * 100_000)
        write_page(path, inquiry)
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(path.stat().st_mode) == (0o600 if private_part else 0o644)
    assert path.read_text(encoding="utf-8") == render_page(inquiry)
