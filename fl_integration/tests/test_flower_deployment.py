"""Flower's deployment runtime: the guide's script, and which bundles reach a client."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from deployment import need
from flwr.cli.build import build_fab_from_disk

from flforensics.errors import InputError
from flforensics.stores.founding import free_ports
from flforensics_flower.bundles.approval import approve, read_approval
from flforensics_flower.bundles.bundle import read_bundle
from flforensics_flower.bundles.hub import Hub

EXAMPLES = Path(__file__).parents[2] / "examples"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
PEM = "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n"
PROJECT = """
[project]
name = "probe"
version = "1.0.0"
[tool.flwr.app]
publisher = "test"
components = { serverapp = "server:app", clientapp = "client:app" }
"""
SERVER = """
import time
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.1)
    [reply] = grid.send_and_receive([Message(RecordDict(), nodes[0], "query")], timeout=120)
    print("reply:", reply.error.reason if reply.has_error() else "answered", flush=True)
"""
CLIENT = """
from pathlib import Path
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

Path({mark!r}).touch()
app = ClientApp()

@app.query()
def query(message, context):
    return Message(RecordDict(), reply_to=message)
"""


def run(*command, timeout=300, **env):
    environment = os.environ | {"PATH": PATH} | env
    return subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=timeout
    )


def build(app):
    fab = app.with_suffix(".fab")
    fab.write_bytes(build_fab_from_disk(app))
    return fab


def probe(app):
    """An app that leaves a mark as soon as a client imports it."""
    app.mkdir()
    (app / "pyproject.toml").write_text(PROJECT)
    (app / "server.py").write_text(SERVER)
    (app / "client.py").write_text(CLIENT.format(mark=str(app.with_suffix(".ran"))))
    return app


@contextmanager
def background(*command, **options):
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()  # first, so that a SuperLink ends its detached child
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def serving(bundle, approvals):
    with Hub(bundle, approvals, 0) as hub:
        threading.Thread(target=hub.serve_forever).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def wait_for_port(port):
    for _ in range(600):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    pytest.fail(f"nothing listens on port {port}")


def working_in(folder):
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if link.readlink().is_relative_to(folder):
                found.append((link.parent / "cmdline").read_text())
    return found


@contextmanager
def deploying(work):
    need("openssl", "curl", "jq", "pgrep", "setsid")
    command = [EXAMPLES / "deploy.sh", work, str(free_ports(12)[0])]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"PATH": PATH}, **options) as script:
        try:
            yield script
        finally:
            script.terminate()  # not kill: it has its own processes to end


def test_the_guides_script(tmp_path):
    with deploying(tmp_path) as script:
        output, _ = script.communicate(timeout=900)
    assert script.returncode == 0, output
    assert working_in(tmp_path) == []
    report = json.loads((tmp_path / "auditor/report.json").read_text())
    assert report["verdict"] == "verified"
    assert len(report["coverage"]["files"]) == 7
    keys = [path for path in tmp_path.rglob("*") if path.suffix in (".pem", ".key")]
    secrets = [data for path in keys if b"PRIVATE KEY" in (data := path.read_bytes())]
    assert len(set(secrets)) == len(secrets) >= 14 + 9  # signing and TLS keys, none copied


def test_a_stopped_script_leaves_no_process(tmp_path):
    with deploying(tmp_path) as script:
        assert any("Enrol" in line for line in script.stdout)
        assert any("flf" in command and "serve" in command for command in working_in(tmp_path))
    assert script.returncode != 0
    assert working_in(tmp_path) == []


def test_only_the_approved_bundle_runs_on_a_client(tmp_path):
    good, bad = probe(tmp_path / "good"), probe(tmp_path / "bad")
    reviewed, changed = read_bundle(build(good)), read_bundle(build(bad))
    trusted, out = tmp_path / "trusted.yaml", tmp_path / "approval.json"
    done = run("flf", "bundle", "approve", build(good), "--trusted", trusted, "--out", out)
    assert done.returncode == 0, done.stderr
    approval, (link, node) = read_approval(out, reviewed), free_ports(2)
    address, own = f"127.0.0.1:{link}", approve(changed)
    (tmp_path / "link").mkdir()
    (tmp_path / "link/config.toml").write_text(
        f'[superlink.test]\naddress = "{address}"\ninsecure = true\n'
    )

    def start(home, command, *arguments):
        env = {"PATH": PATH, "FLWR_HOME": str(tmp_path / home), "FLWR_SUPERGRID_API_URL": hub.url}
        command = (command, "--insecure", *arguments)
        stack.enter_context(background(*command, env=os.environ | env, cwd=tmp_path))

    def reply_to(app):
        done = run("flwr", "run", app, "test", "--stream", FLWR_HOME=str(tmp_path / "link"))
        return done.stdout + done.stderr

    with serving(changed, []) as hub, ExitStack() as stack:
        start("link", "flower-superlink", "--port", link)
        wait_for_port(link)
        options = ("--superlink", address, "--port", node, "--trusted-entities", trusted)
        start("node", "flower-supernode", *options)

        refused = "reply: The FAB could not be verified."
        assert refused in reply_to(bad)  # uploaded, so with no signature
        hub.approvals = [approval, own]  # the other bundle's signature, and the server's own
        assert refused in reply_to(changed.spec)
        assert not list(tmp_path.glob("node/apps/*"))

        hub.bundle, hub.approvals = reviewed, [approval]
        assert "reply: answered" in reply_to(reviewed.spec)
        assert good.with_suffix(".ran").exists()

        hub.bundle = changed  # the same name and version, after the node has accepted them
        assert refused in reply_to(changed.spec)
    assert not bad.with_suffix(".ran").exists()


def test_the_example_packs_no_key_that_is_kept_beside_it(tmp_path):
    app = shutil.copytree(EXAMPLES / "flower-app", tmp_path / "app")
    assert run("flf", "init", app / "federation", "--clients", 1).returncode == 0
    (app / "key.json").write_text(json.dumps({"key": PEM}))
    packed = set(read_bundle(build(app)).sizes) - {"pyproject.toml", ".info/CONTENT"}
    assert packed == {f"linear/{path.name}" for path in app.glob("linear/*.py")}


def test_no_command_takes_a_bundle_with_a_key(tmp_path):
    app, trusted, out = probe(tmp_path / "app"), tmp_path / "trusted.yaml", tmp_path / "out"
    (app / "key.json").write_text(json.dumps({"key": PEM}))
    for command, *rest in (
        ["check"],
        ["approve", "--trusted", trusted, "--out", out],
        ["serve", out],
    ):
        done = run("flf", "bundle", command, build(app), *rest)
        assert done.returncode == 2
        assert "key.json holds a private key" in done.stderr
    assert not trusted.exists()


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("parties/server/keys/storage.key", "private key"),
        ("__pycache__/client.cpython-311.pyc", "not a kind of file"),
        ("client.py", "two files of one name"),
        ("./client.py", "not a plain path"),
        ("../client.py", "not a plain path"),
    ],
)
def test_a_bundle_that_could_mislead_a_review_is_refused(tmp_path, name, why):
    fab = build(probe(tmp_path / "app"))
    with zipfile.ZipFile(fab, "a") as archive:
        archive.writestr(name, "")
    with pytest.raises(InputError, match=why):
        read_bundle(fab)


def test_mixed_up_files_are_refused(tmp_path):
    one, other = (read_bundle(build(probe(tmp_path / name))) for name in ("one", "other"))
    path = tmp_path / "approval.json"
    path.write_text(approve(one).dumps())
    with pytest.raises(InputError, match="approves another bundle"):
        read_approval(path, other)
    with pytest.raises(InputError, match="not a bundle"):
        read_bundle(path)
    with pytest.raises(InputError, match="not an approval"):
        read_approval(tmp_path / "one.fab", one)


def test_the_hub_serves_only_its_bundle(tmp_path):
    bundle = read_bundle(build(probe(tmp_path / "app")))
    with serving(bundle, []) as hub, httpx.Client(base_url=hub.url, trust_env=False) as client:
        for body in (b'{"app_id": "@test/probe", "app_version": "2.0.0"}', b"[]", b"\xff", b""):
            answer = client.post("/hub/fetch-fab", content=body)
            assert answer.status_code == 404
            assert bundle.spec in answer.json()["detail"]
        assert client.get("/pyproject.toml").status_code == 404
