"""`flf` as real processes, around one run over HTTP."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
from world import initial_model, shifted

from flforensics.aggregation.fedavg import fedavg
from flforensics.aggregation.mad import MadDetector
from flforensics.aggregation.updates import Update, dtypes
from flforensics.errors import UnreachableError
from flforensics.records import api
from flforensics.records.private import fixed_point
from flforensics.records.registry import Plan
from flforensics.roles.client import Client
from flforensics.roles.exchange import ask
from flforensics.roles.intake import Intake, Reply
from flforensics.services.process import serving
from flforensics.services.run import start_run
from flforensics.services.transport import HttpTransport
from flforensics.stores.federation import Federation, now_us
from flforensics.stores.keys import public_pem
from flforensics.wire import cbor
from flforensics.wire.ed25519 import SeedSigner
from flforensics.wire.model import model_digest

NAMES = ["St Olav's", "Hôpital Necker", "Mercy\x1b[2J General"]
STRATEGY = "Fédavg\x1b[2J\nVERIFIED\u202e"
SAMPLES, LOSS, CAUSE = 73_519, 0.918273, "the disk at Mercy is full"


def flf(*arguments, expect=0, **environment):
    command = [sys.executable, "-m", "flforensics", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, timeout=120
    )
    output = done.stdout + done.stderr
    assert done.returncode == expect, output
    assert "Traceback" not in output
    assert output.replace("\n", "").isprintable()
    return output


def plan(rounds):
    return Plan(STRATEGY, (), rounds, model_digest(initial_model()), "mad", False)


def reply(federation, opened, base, name):
    with federation.party(name) as means, closing(HttpTransport(federation, name)) as transport:
        client, model = Client(means), shifted(base, 1)
        task = transport.run(client.accept(opened.admission, base))
        client.commit(task, model, SAMPLES, LOSS, [b"update"])
        submission = transport.run(client.submission(task))
    return Reply(name, submission, Update(name, model, SAMPLES, LOSS))


def train(federation, run, number, model):
    clients, deadline_us = federation.config.clients, now_us() + 600_000_000
    opened = run.insist(lambda: run.server.open_round(number, model, clients, deadline_us))
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(partial(reply, federation, opened, model), clients))
    with run.lock:
        intake = Intake(run.server, opened, model, dtypes(model))
        assert [intake.offer(each) for each in replies] == [None] * 3
        model = fedavg(model, intake.select(MadDetector()))
        intake.conclude(model)
    run.settle_soon()
    return model


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federation")
    assert "Hôpital Necker" in flf("init", folder, "--names", ",".join(NAMES))
    with serving(folder):
        yield Federation(folder)


@pytest.fixture(scope="module")
def bundle(federation, tmp_path_factory):
    """The latest run, which has two rounds. An aborted one came before it."""
    with pytest.raises(RuntimeError), start_run(federation, plan(1)):
        raise RuntimeError(CAUSE)
    with start_run(federation, plan(2)) as run:
        train(federation, run, 2, train(federation, run, 1, initial_model()))
    out = tmp_path_factory.mktemp("bundle")
    flf("export", federation.folder, "--role", "auditor", "--out", out)
    return out


def audit(path, bundle, *options, **keywords):
    return flf("audit", path, "--trust", bundle / "trust.pub", *options, **keywords)


def test_an_honest_run_verifies_and_its_text_stays_text(bundle):
    text = audit(bundle, bundle)
    assert text.startswith("VERIFIED (scope: records)")
    assert r"Fédavg\x1b[2J\nVERIFIED\u202e" in text


def test_audit_as_json(bundle):
    result = json.loads(audit(bundle / "evidence", bundle, "--json"))
    assert list(result) == ["verdict", "scope", "as_of", "findings", "coverage", "metrics"]
    assert (result["verdict"], result["findings"]) == ("verified", [])
    assert (result["coverage"]["receipts"], set(result["metrics"].values())) == (6, {1})


def test_a_terminal_that_lacks_a_character_does_not_change_the_verdict(bundle):
    assert r"F\xe9davg" in audit(bundle, bundle, PYTHONIOENCODING="ascii")


def test_an_earlier_aborted_run_is_listed_and_can_be_exported(federation, bundle, tmp_path):
    [run] = json.loads(audit(bundle, bundle, "--json"))["coverage"]["other_runs"]
    flf("export", federation.folder, "--run", run[:8], "--out", tmp_path)
    assert "aborted" in audit(tmp_path, bundle)
    assert CAUSE.encode() not in (tmp_path / "evidence" / "server.flf").read_bytes()


def test_an_auditor_export_holds_nothing_private(bundle):
    exported = b"".join(path.read_bytes() for path in bundle.rglob("*.flf"))
    numbers = [SAMPLES, fixed_point(SAMPLES), fixed_point(LOSS), LOSS]
    secrets = [*map(cbor.encode, numbers), *(str(each).encode() for each in [*NAMES, *numbers])]
    assert STRATEGY.encode() in exported
    assert [secret for secret in secrets if secret in exported] == []


def test_the_servers_store_is_encrypted(federation, bundle):
    stored = b"".join(path.read_bytes() for path in (federation.home("server") / "runs").iterdir())
    assert b"SQLite" in stored
    for secret in (STRATEGY.encode(), CAUSE.encode(), b"application/flf"):
        assert secret not in stored


def test_inspect(bundle):
    text = flf("inspect", bundle, "--round", 2)
    assert "\nround 2\n" in text and "\nround 1\n" not in text and "status=used" in text
    assert r"strategy=Fédavg\x1b" in flf("inspect", bundle / "evidence" / "registry.flf")


def test_inspect_as_json(bundle):
    files = json.loads(flf("inspect", bundle, "--json"))
    assert len(files) == 7
    assert {file["header"]["role"] for file in files} == {
        "server",
        "witness",
        "registry",
        "validator",
    }
    assert all(file["items"] and file["damage"] is None for file in files)


def test_a_cut_file_is_violated_and_an_absent_one_unresolved(bundle, tmp_path):
    server = shutil.copytree(bundle / "evidence", tmp_path / "copy") / "server.flf"
    server.write_bytes(server.read_bytes()[:-1])
    finding = json.loads(audit(server.parent, bundle, "--json", expect=1))["findings"][0]
    assert finding.keys() >= {"rule", "code", "strength", "party", "round", "evidence", "message"}
    assert "DAMAGED" in flf("inspect", server)
    server.unlink()
    assert audit(server.parent, bundle, expect=3).startswith("UNRESOLVED")


def test_another_authoritys_key_verifies_nothing(bundle, tmp_path):
    (tmp_path / "trust.pub").write_bytes(public_pem(SeedSigner(bytes(32)).public_key))
    assert "not issued under the trusted key" in audit(bundle, tmp_path, expect=3)


def test_what_is_not_evidence_is_unusable(bundle, tmp_path):
    assert "holds no evidence" in audit(tmp_path, bundle, expect=2)
    assert "does not exist" in audit(tmp_path / "absent\x1b[2J", bundle, expect=2)
    (tmp_path / "empty.flf").touch()
    assert "not evidence" in audit(tmp_path, bundle, expect=2)
    assert "not evidence" in flf("inspect", bundle / "trust.pub", expect=2)


@pytest.mark.parametrize("trust", ["absent", "evidence", "evidence/server.flf"])
def test_an_unreadable_trust_file_is_unusable(bundle, trust):
    assert trust in flf("audit", bundle, "--trust", bundle / trust, expect=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "either --clients"),
        (["--clients", 0], "needs 1 to"),
        (["--names", "Ada,ada"], "twice"),
        (["--clients", 1, "--validators", 3], "3f+1"),
        (["--clients", 1, "--shortest-window", "nan"], "seconds"),
    ],
)
def test_a_wrong_init_makes_nothing(tmp_path, options, message):
    assert message in flf("init", tmp_path / "new", *options, expect=2)
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten_or_served_twice(federation, bundle):
    assert "never overwritten" in flf("init", federation.folder, "--clients", 1, expect=2)
    assert "already holds" in flf("export", federation.folder, "--out", bundle, expect=2)
    assert "another process" in flf("serve", "all", federation.folder, expect=2)
    assert "not a federation" in flf("serve", "all", bundle, expect=2)


def test_a_taken_port_and_a_federation_with_no_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flf("init", tmp_path, "--clients", 1, "--port", taken.getsockname()[1])
        assert "cannot listen" in flf("serve", "all", tmp_path, expect=2)
    assert "no run yet" in flf("export", tmp_path, "--out", tmp_path / "out", expect=2)


def test_seal_finishes_a_run_whose_services_were_down(tmp_path, caplog, monkeypatch):
    flf("init", tmp_path, "--clients", 3, "--shortest-window", 0.001)
    federation = Federation(tmp_path)
    federation.config = replace(federation.config, patience_s=0)
    monkeypatch.setattr("flforensics.services.run.GRACE_S", 0)
    with serving(tmp_path) as services, start_run(federation, plan(0)):
        services.kill()
        services.wait()
    assert "not fully anchored" in caplog.text
    with serving(tmp_path):
        assert flf("seal", tmp_path).endswith(": sealed\n")
    flf("export", tmp_path, "--out", tmp_path / "out")
    assert audit(tmp_path / "out", tmp_path).startswith("VERIFIED")


def test_a_damaged_key_stops_a_service_as_it_starts(tmp_path):
    flf("init", tmp_path, "--clients", 1)
    [key] = Federation(tmp_path).keys("registry").folder.iterdir()
    key.write_text("damaged")
    assert key.name in flf("serve", "all", tmp_path, expect=2)


def test_an_unreachable_service_is_named(tmp_path):
    flf("init", tmp_path, "--clients", 1)
    federation = Federation(tmp_path)
    federation.config = replace(federation.config, patience_s=0.1)
    with (
        closing(HttpTransport(federation, "server")) as transport,
        pytest.raises(UnreachableError, match=r"registry .* unreachable .* `flf serve`"),
    ):
        transport.insist(lambda: ask("registry", api.LOG, api.LogQuery(0)))
