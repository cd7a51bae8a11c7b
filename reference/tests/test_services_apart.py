"""Each service in its own process: quorum, catching up, TLS, monitoring, fetching, a full disk."""

import json
import resource
import shutil
import ssl
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from deployment import (
    LOSS,
    SAMPLES,
    Services,
    audited,
    configure,
    federate,
    flf,
    need,
    open_round,
    plan,
    reply,
    train,
)
from world import initial_model

from flforensics.errors import InputError, UnreachableError
from flforensics.records import api
from flforensics.records.base import Reason, Role
from flforensics.records.rounds import Witnessed
from flforensics.roles.archive import Archive
from flforensics.roles.exchange import ask
from flforensics.services import serve
from flforensics.services.remote import connected, fetch_run
from flforensics.services.run import start_run
from flforensics.stores.config import Serve
from flforensics.stores.export import export_run, find_run
from flforensics.stores.federation import Federation

NAMES = ["Hôpital Necker", "St Olav's"]


def with_tls(federation):
    need("openssl")
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=flf -keyout tls.key -out tls.pem"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=federation.folder, check=True, capture_output=True)
    services = {n: url.replace("http", "https") for n, url in federation.config.services.items()}
    tls = Serve(tls_cert="tls.pem", tls_key="tls.key")
    return configure(federation, services=services, ca_file="tls.pem", serve=tls)


def folder_of(federation, party, folder):
    """What that party has on its own machine."""
    shutil.copytree(federation.home(party), folder / "parties" / party)
    for path in federation.folder.glob("*.*"):
        if path.name in ("flf.toml", "trust.pub", "tls.pem"):
            shutil.copy(path, folder)
    return folder


def await_final(federation, experiment, number, validator="validator-0"):
    query, deadline = api.RoundQuery(experiment, number), time.monotonic() + 60
    with connected(federation, "server") as (transport, _):
        while not (held := transport.run(ask(validator, api.FINALITY, query)).certificate):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    return held


@pytest.fixture(scope="module")
def seven(tmp_path_factory):
    """With TLS, after a run. One validator missed its start and one its end."""
    federation = with_tls(federate(tmp_path_factory.mktemp("seven"), NAMES, validators=4))
    with Services(federation, validators=4) as services:
        assert services.stop("validator-3") == {0}
        with start_run(federation, plan(2)) as run:
            model = train(federation, run, 1, initial_model())
            assert len(await_final(federation, run.server.experiment, 1).votes) == 3
            services.start("validator-3")
            assert services.stop("validator-2") == {0}
            train(federation, run, 2, model)
        assert run.sealed
        services.start("validator-2")
        await_final(federation, run.server.experiment, 3, "validator-2")
        yield federation, services


@pytest.mark.parametrize("name", ["validator-2", "validator-3"])
def test_a_validator_that_was_down_holds_every_certificate(seven, name):
    federation, _ = seven
    experiment = find_run(federation, None).experiment
    with connected(federation, "server") as (transport, _):
        for number in (1, 2, 3):
            query = api.RoundQuery(experiment, number)
            assert transport.run(ask(name, api.FINALITY, query)).certificate


def test_files_from_each_custodian_verify(seven, tmp_path):
    federation, out = seven[0], tmp_path / "out"
    flf("fetch", folder_of(federation, "authority", tmp_path / "a"), "--out", out)
    server = folder_of(federation, "server", tmp_path / "s")
    # What a server leaves if it is killed as it starts a run.
    (server / "parties/server/runs/00.db").touch()
    flf("export", server, "--out", out)
    result = audited(federation, out)
    assert (result.verdict, len(result.coverage.files)) == ("verified", 7)
    client = folder_of(federation, federation.config.clients[0], tmp_path / "c")
    flf("export", client, "--out", out)
    result = audited(federation, out)
    assert (result.verdict, len(result.coverage.files)) == ("verified", 8)


def test_only_the_charters_readers_may_fetch(seven, tmp_path):
    federation, _ = seven
    for party in (federation.config.clients[0], "server", "validator-0"):
        _, results = fetch_run(federation, party, tmp_path, None, ())
        assert [result.reason for result in results.values()] == [Reason.FORBIDDEN] * 6
    told = flf("fetch", federation.folder, "--as", "server", "--out", tmp_path, expect=1)
    assert "lets no server read" in told
    assert list((tmp_path / "evidence").iterdir()) == []


def test_a_certificate_from_another_authority_is_not_trusted(seven):
    federation = Federation(seven[0].folder)
    federation.config = replace(federation.config, ca_file="")
    with pytest.raises(UnreachableError, match="CERTIFICATE"), connected(federation, "server"):
        pytest.fail("it connected")


def test_two_processes_cannot_share_a_store(seven):
    assert "another process" in flf("serve", "witness", seven[0].folder, expect=2)


def test_health_metrics_logs_and_shutdown(seven):
    federation, services = seven
    urls = federation.config.services
    trust = ssl.create_default_context(cafile=federation.folder / "tls.pem")
    with httpx.Client(verify=trust, trust_env=False) as http:
        for name, url in urls.items():
            assert http.get(f"{url}/health").json() == {"parties": {name: "ok"}}
        metrics = http.get(f"{urls['witness']}/metrics").text
    assert 'flf_requests_total{endpoint="commit",outcome="ok",party="witness"} 4.0' in metrics
    assert services.stop(*services.running) == {0}
    events = [line["event"] for line in services.logs]
    assert events.count("started") == events.count("stopped") == 9 and "request" in events
    told = json.dumps(services.logs, ensure_ascii=False)
    assert [each for each in (*NAMES, SAMPLES, LOSS) if str(each) in told] == []


def test_a_wrong_start_is_refused(tmp_path, monkeypatch):
    federation = federate(tmp_path)
    with pytest.raises(InputError, match="cannot be served as a registry"):
        serve.only_service(federation, Role.REGISTRY, "witness")
    monkeypatch.setattr(serve, "_listen", lambda *_: pytest.fail("it tried to listen"))
    federation = configure(federation, serve=Serve(listen="192.0.2.1:8443"))
    with pytest.raises(InputError, match="beyond loopback"):
        serve.serve(federation, {"witness": Role.WITNESS}, print)


def test_a_party_is_not_served_in_another_role(tmp_path):
    services = Services(federate(tmp_path))
    services.roles = {"registry": "registry"}
    with services:
        told = flf("serve", "witness", tmp_path, "--name", "validator-0", expect=2)
    assert "enrolled as validator" in told and "ready" not in told


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_gives_no_receipt_and_the_service_recovers(tmp_path):
    federation, model = federate(tmp_path / "f"), initial_model()
    federation.config = replace(federation.config, patience_s=0)
    with Services(federation) as services, start_run(federation, plan(1)) as run:
        opened = open_round(federation, run, 1, model)
        first = reply(federation, opened, model, "client-0").submission.witnessed
        for name in ("time", "witness"):
            pid = services.running[name].pid
            limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
            # Room for part of a commit, which leaves a torn tail in the write-ahead log.
            size = (federation.home(name) / "store.db-wal").stat().st_size + 1000
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, limits[1]))
            with pytest.raises(UnreachableError, match=f"{name} cannot use its store"):
                reply(federation, opened, model, "client-1")
            with federation.party("witness", "reader") as means:
                stored = Archive(means.store).scan(Witnessed, run.server.experiment, 1)
                assert list(stored) == [first]
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
        train(federation, run, 1, model)
    export_run(federation, tmp_path / "out")
    result = audited(federation, tmp_path / "out")
    assert (result.verdict, result.coverage.receipts) == ("verified", 2)


def test_kills_under_load_break_no_promise():
    script = Path(__file__).parents[2] / "scripts" / "kill_test.py"
    done = subprocess.run(
        [sys.executable, script, "--kills", "12"], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)
    assert sum(counts[f"kills_of_{role}"] for role in ("witness", "validator", "server")) == 12
    assert counts["receipts_held"] and counts["votes"] and counts["runs_aborted"]
