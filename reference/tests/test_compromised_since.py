"""`flf keys revoke --compromised-since`: the position that it signs, judged by real audits."""

import os
import pty
import shutil
import subprocess
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from deployment import FLF, audited, federate, open_round, plan, train
from test_keys import run
from typer.testing import CliRunner
from world import initial_model

from flforensics.cli.main import app
from flforensics.errors import InputError
from flforensics.services.compromise import survey_rounds
from flforensics.services.process import serving
from flforensics.services.registrar import read_log
from flforensics.services.run import start_run
from flforensics.stores.export import export_run
from flforensics.stores.federation import Federation

SKEW_S = 1


def get_time_after_finality():
    time.sleep(2 * SKEW_S + 0.05)
    return datetime.now(UTC).isoformat()


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Run `first` ends. Run `long` opens, `inner` runs whole, and then `long` continues."""
    directory = tmp_path_factory.mktemp("compromise") / "federation"
    federation = federate(directory, skew_us=SKEW_S * 1_000_000)
    model, result = initial_model(), SimpleNamespace(directory=directory)
    with serving(directory):
        with start_run(federation, plan(1)) as first:
            train(federation, first, 1, model)
        result.between_runs = get_time_after_finality()
        with start_run(federation, plan(2)) as long:
            opened_model = train(federation, long, 1, model)
            with start_run(federation, plan(1)) as inner:
                train(federation, inner, 1, model)
            result.during_long_run = get_time_after_finality()
            open_round(federation, long, 2, opened_model)
            run("keys", "rotate", directory, "--party", "auditor")
            result.during_open_round = datetime.now(UTC).isoformat()
            train(federation, long, 2, opened_model)
    result.after_all_runs = get_time_after_finality()
    runs = {"first": first, "long": long, "inner": inner}
    result.run_ids = {name: each.server.experiment.hex()[:12] for name, each in runs.items()}
    return result


@pytest.fixture
def federation(history, tmp_path):
    return Federation(shutil.copytree(history.directory, tmp_path / "federation"))


def revoke(federation, since, *options, party="client-0"):
    command = ["keys", "revoke", str(federation.folder), party, "--compromised-since", since]
    return CliRunner().invoke(app, [*command, *options])


def get_disputed_rounds(federation, history):
    """Audit each run, and return the rounds that have AUD-7 by run name."""
    disputed_rounds = {}
    for name, run_id in history.run_ids.items():
        output_directory = federation.folder.parent / name
        export_run(federation, output_directory, run_id)
        findings = audited(federation, output_directory).findings
        assert {finding.code for finding in findings} <= {"key_compromised"}
        if findings:
            disputed_rounds[name] = sorted({finding.round for finding in findings})
    return disputed_rounds


@pytest.mark.parametrize("party", ["client-0", "server", "validator-0"])
def test_compromise_since_now_leaves_finished_runs_verified(federation, history, party):
    result = revoke(federation, "NOW", party=party)
    assert (result.exit_code, result.stderr.count("not affected")) == (0, 3)
    assert get_disputed_rounds(federation, history) == {}
    assert "no change" in revoke(federation, history.after_all_runs, party=party).stdout


def test_time_between_runs_covers_only_later_runs(federation, history):
    result = revoke(federation, history.between_runs)
    assert f"Run {history.run_ids['first']}: not affected" in result.stderr
    assert f"{history.run_ids['long']}: its records become disputed in rounds 1-2." in result.stderr
    assert get_disputed_rounds(federation, history) == {"long": [1, 2], "inner": [1]}


@pytest.mark.parametrize("time_name", ["during_long_run", "during_open_round"])
def test_inseparable_run_is_reported_and_open_round_is_covered(federation, history, time_name):
    since, length = getattr(history, time_name), read_log(federation).length
    result = revoke(federation, since)
    assert isinstance(result.exception, InputError)
    assert read_log(federation).length == length
    assert f"in run {history.run_ids['inner']}, round 1 became final before" in result.stderr
    assert f"cannot separate this from round 2 of run {history.run_ids['long']}" in result.stderr
    assert revoke(federation, since, "--yes").exit_code == 0
    assert get_disputed_rounds(federation, history) == {"long": [2], "inner": [1]}


def test_finality_within_clock_tolerance_counts_as_open(federation, history):
    directory = read_log(federation)
    rounds, _ = survey_rounds(federation, directory, directory.parties["server"][0])
    since_s = max(status.final_by_us for status in rounds) / 1e6 - SKEW_S
    since = datetime.fromtimestamp(since_s, UTC).isoformat()
    result = revoke(federation, since, "--yes", party="server")
    assert "became final less than 2 s before that time" in result.stderr
    assert 3 in get_disputed_rounds(federation, history)["long"]


def test_remote_validator_is_asked_and_outage_counts_as_open(federation, history):
    shutil.rmtree(federation.home("validator-0"))
    result = revoke(federation, "now")
    assert isinstance(result.exception, InputError)
    assert "No certificates from validator-0" in result.stderr
    assert result.stderr.count("so it counts as open") == 3
    with serving(history.directory):
        assert revoke(federation, "now").stderr.count("not affected") == 3


@pytest.mark.parametrize(("answer", "is_signed"), [(b"n\n", False), (b"y\n", True)])
def test_terminal_shows_time_zone_and_asks_before_signing(federation, answer, is_signed):
    controller, terminal = pty.openpty()
    os.write(controller, answer)
    command = ["keys", "revoke", federation.folder, "client-0"]
    result = subprocess.run(
        [*FLF, *command, "--compromised-since", "14 March 2020 09:30"],
        stdin=terminal,
        capture_output=True,
        text=True,
        env=os.environ | {"TZ": "JST-9"},
        timeout=60,
    )
    os.close(controller)
    os.close(terminal)
    assert "2020-03-14 09:30:00+09:00 (JST), which is 2020-03-14T00:30:00Z" in result.stderr
    assert "from log position 0" in result.stderr
    assert (read_log(federation).parties["client-0"][0].until is not None) == is_signed
