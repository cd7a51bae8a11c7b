"""Export levels, the access log, retention and erasure, through the real commands."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from deployment import flf, train
from world import initial_model

from flforensics.aggregation import fedavg
from flforensics.records.registry import Plan
from flforensics.roles.storage import key
from flforensics.services.process import serving
from flforensics.services.run import start_run
from flforensics.stores import retention
from flforensics.stores.export import local_directory
from flforensics.stores.federation import Federation
from flforensics.wire.model import model_digest


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flf("init", folder, "--names", "Ada,Ben", "--validators", 1, "--shortest-window", 0.001)
    federation, plan = (
        Federation(folder),
        Plan(fedavg.NAME, (), 2, model_digest(initial_model()), None, False),
    )
    with serving(folder), start_run(federation, plan) as run:
        train(federation, run, 2, train(federation, run, 1, initial_model()))
    return folder


@pytest.fixture
def fed(trained, tmp_path, monkeypatch):
    monkeypatch.delenv("FLF_FEDERATION", raising=False)
    return shutil.copytree(trained, tmp_path / "fed")


def audited(fed, role, *options, expect=0):
    out = fed.parent / os.urandom(4).hex()
    flf("export", fed, "--role", role, "--out", out)
    command = ["audit", out, "--trust", fed / "trust.pub", "--json", *options]
    return json.loads(flf(*command, expect=expect))


@pytest.mark.parametrize(
    ("role", "scope", "files", "names"),
    [("public", "anchors", 2, 0), ("auditor", "records", 4, 0), ("investigator", "records", 5, 2)],
)
def test_each_export_verifies_at_its_level(fed, role, scope, files, names):
    result = audited(fed, role)
    coverage = result["coverage"]
    assert (result["verdict"], result["scope"], coverage["rounds"]) == ("verified", scope, 2)
    assert (len(coverage["files"]), len(coverage["names"]), coverage["access"]) == (
        files,
        names,
        [],
    )


def test_a_replay_needs_the_investigators_level(fed):
    assert audited(fed, "investigator", "--replay")["scope"] == "computation"
    [finding] = audited(fed, "auditor", "--replay", expect=3)["findings"]
    assert finding["code"] == "replay_unavailable"


def test_a_private_export_opens_only_with_the_recipients_key(fed, tmp_path):
    out = tmp_path / "out"
    flf("export", fed, "--role", "investigator", "--out", out)
    assert not any(b"client-" in path.read_bytes() for path in out.glob("evidence/*"))
    assert "encrypted to the key" in flf("audit", out, "--trust", out / "trust.pub", expect=2)
    flf("audit", out, "--trust", out / "trust.pub", "--federation", fed)
    assert "for investigator" in flf("inspect", out / "evidence/server.flf", "--federation", fed)


def test_roles_belong_to_keys_and_every_decision_is_logged(fed, tmp_path):
    def export(role, *options, expect):
        return flf("export", fed, "--role", role, *options, "--out", tmp_path / role, expect=expect)

    assert "lets no auditor" in export("investigator", "--to", "auditor", expect=1)
    flf("keys", "revoke", fed, "investigator")
    assert "no valid key" in export("investigator", "--to", "investigator", expect=1)
    assert not list(tmp_path.glob("investigator/evidence/*"))
    export("auditor", expect=0)
    rows = json.loads(flf("access", fed, "--json"))
    assert [(row["recipient"], row["granted"]) for row in rows] == [
        ("auditor", False),
        ("investigator", False),
        *[("auditor", True)] * 4,
    ]
    assert all(row["countersigned"] for row in rows)
    assert len(audited(fed, "admin")["coverage"]["access"]) == 6


def test_the_witness_refuses_a_rewritten_access_log(fed, tmp_path):
    flf("export", fed, "--out", tmp_path / "first")
    for path in fed.glob("parties/server/access.db*"):
        path.unlink()
    assert "not countersigned" in flf("export", fed, "--out", tmp_path / "second")
    assert "forks or skips" in flf("access", fed, expect=1)


def test_services_decide_log_and_encrypt_too(fed, tmp_path):
    with serving(fed):
        denied = ["fetch", fed, "--role", "admin", "--as", "auditor", "--out", tmp_path / "no"]
        assert "lets no auditor" in flf(*denied, expect=1)
        flf("fetch", fed, "--role", "investigator", "--out", tmp_path / "out")
        flf(
            "export",
            fed,
            "--role",
            "investigator",
            "--custodian",
            "server",
            "--out",
            tmp_path / "out",
        )
        rows = json.loads(flf("access", fed, "--json"))
    assert [row["granted"] for row in rows] == [False] * 3 + [True] * 4
    assert "computation" in flf("audit", tmp_path / "out", "--trust", fed / "trust.pub", "--replay")


def stored_key(fed, owner, client):
    [store] = fed.glob("parties/server/runs/*.db")
    with closing(sqlite3.connect(store)) as db:
        query = "SELECT value FROM kv WHERE key = ?"
        return db.execute(query, [key("locker", 1, owner, client)]).fetchone()[0]


def test_erasure(fed):
    client, other = Federation(fed).config.clients
    erased = [stored_key(fed, "client", name) for name in (client, other)]
    kept = stored_key(fed, "initial", "")
    flf("retention", fed, "--hold")
    assert "legal hold" in flf("erase", fed, "--client", client, "--yes", expect=2)
    flf("retention", fed, "--release")
    assert "Aborted" in flf("erase", fed, "--client", client, expect=1)  # nobody confirms
    assert "no client's" in flf("erase", fed, "--client", "Ada", "--yes", expect=2)
    assert "6 models and updates erased" in flf("erase", fed, "--client", client, "--yes")
    disk = b"".join(path.read_bytes() for path in fed.glob("parties/server/runs/*"))
    assert kept in disk
    assert not any(row[at : at + 16] in disk for row in erased for at in range(len(row) - 16))
    result = audited(fed, "investigator")
    assert (result["verdict"], result["coverage"]["erased"][-1]["client"]) == ("verified", client)
    flf("export", fed, "--out", fed / "out")
    assert "server: not shown" in flf("audit", fed / "out", "--trust", fed / "trust.pub")


def test_window_and_archive(fed, tmp_path, monkeypatch):
    [row] = json.loads(flf("retention", fed, "--archive", tmp_path / "none", "--json"))
    assert (row["models"], row["bytes"], row["past_window"], row["archive"]) == (
        7,
        7 * 36,
        False,
        None,
    )
    monkeypatch.setattr(retention, "now_us", lambda: row["expires_us"] + 1)
    [holding] = retention.holdings(Federation(fed), local_directory(Federation(fed)))
    assert holding.is_past_window
    flf("retention", fed, "--archive", tmp_path / "archive", "--run", row["run"][:6])
    flf("erase", fed, "--run", row["run"], "--yes")
    assert json.loads(flf("retention", fed, "--json"))[0]["models"] == 0
    archived = [
        "audit",
        tmp_path / "archive" / row["run"],
        "--trust",
        fed / "trust.pub",
        "--replay",
    ]
    assert "computation" in flf(*archived)


def test_master_key_rotation_even_when_cut_short(fed, tmp_path):
    master = fed / "parties/server/keys/storage.key"
    old = master.read_bytes()
    runs = (fed / "parties/server/runs").rename(tmp_path / "unmounted")
    assert "holds no run" in flf("retention", fed, "--rotate-master-key", expect=2)
    runs.rename(fed / "parties/server/runs")
    flf("retention", fed, "--rotate-master-key")
    new = master.read_bytes()
    master.write_bytes(old)
    assert "does not open" in flf("export", fed, "--out", tmp_path / "out", expect=2)
    master.with_suffix(".next").write_bytes(new)  # as if it had stopped before the last step
    assert audited(fed, "investigator", "--replay")["verdict"] == "verified"
    flf("retention", fed, "--rotate-master-key")
    assert (master.read_bytes(), master.with_suffix(".next").exists()) == (new, False)
