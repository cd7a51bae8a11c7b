"""An operator's mistake or a missing file gives a message that names the cause."""

import os
import pty
import re
import subprocess
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from deployment import FLF, configure, flf, plan
from test_keys import new, refused, run
from typer.testing import CliRunner

from flforensics.cli.main import PLUGINS, app
from flforensics.errors import InputError, StoreError, UnreachableError
from flforensics.services.process import serving
from flforensics.services.run import start_run
from flforensics.stores.config import read_config
from flforensics.stores.federation import Federation


@pytest.fixture
def federation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FLF_PASSPHRASE", raising=False)
    run("init", "hq", "--clients", 1, "--validators", 1, "--shortest-window", 0.001)
    return configure(Federation(tmp_path / "hq"), patience_s=0.1)


def create_run_store(federation, nonce):
    with federation.run("server", federation.run_path("server", nonce)) as context:
        context.store.put(b"key", b"value")


def test_help_names_every_plugin_command():
    output, names = run("--help"), entry_points(group=PLUGINS).names
    assert "sim" in names
    assert [name for name in names if not re.search(rf"(?m)^\W{{1,2}}{name}  ", output)] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('format = "1"', "format must be of type int, not '1'.* without quotes"),
        ("format = 1.0", "format must be of type int, not 1.0"),
        ("format = true", "format must be of type int, not True"),
        ("format = 2\nnew_key = 1", "format is 2, but this version reads format 1"),
        ('patience_s = "60"', "patience_s must be of type float.* without quotes"),
        ('[serve]\nrate_per_s = "9"', "rate_per_s must be of type float.* without quotes"),
        ('clients = "client-0"', r'as in \["client-0"\]'),
        ('[services]\nca_file = "ca.pem"', r"ca_file is under \[services\]; move it above"),
        ("[serve]\npatience_s = 5", r"patience_s is under \[serve\]"),
        ('[services]\ntls_key = "tls.key"', r"tls_key belongs under \[serve\]"),
        ('listen = "127.0.0.1:1"', r"listen belongs under \[serve\]"),
    ],
)
def test_config_error_names_key_and_correction(tmp_path, text, message):
    (tmp_path / "flf.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "flf.toml")


def test_quoted_version_in_request_is_type_error(federation):
    path = Path(new("a", "client"))
    path.write_text(path.read_text().replace("key_request = 1", 'key_request = "1"'))
    refused("key_request must be of type int", "keys", "enroll", "hq", path)


def test_second_key_needs_passphrase_of_first(federation, monkeypatch):
    monkeypatch.setenv("FLF_PASSPHRASE", "correct horse")
    new("a", "client", "--passphrase")
    monkeypatch.setenv("FLF_PASSPHRASE", "correct hrose")
    for options in ([], ["--passphrase"]):
        with pytest.raises(InputError, match="does not open the existing key"):
            new("a", "client", *options)
    monkeypatch.setenv("FLF_PASSPHRASE", "correct horse")
    new("a", "client")
    keys = Federation(Path("a")).keys("a")
    assert [keys.get(key_id) is not None for key_id in keys.ids()] == [True, True]


def test_lost_master_key_is_named_and_not_replaced_while_runs_exist(federation):
    create_run_store(federation, bytes(16))
    key_path = federation.storage_key_path("server")
    key_path.unlink()
    for nonce in (bytes(16), os.urandom(16)):
        with pytest.raises(StoreError, match=r"storage\.key is missing.*restore it"):
            create_run_store(federation, nonce)
    for command in (["new", "hq", "--role", "server"], ["rotate", "hq", "--party", "server"]):
        with pytest.raises(StoreError, match="a new one would not decrypt"):
            run("keys", *command)
    assert len(list(key_path.parent.iterdir())) == 1
    (federation.home("server") / "runs").rename("lost-runs")
    run("keys", "new", "hq", "--role", "server")
    with serving(federation.folder), start_run(federation, plan(0)) as training:
        pass
    assert training.sealed


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "it has 0 bytes"), (bytes(32), "does not open any run")]
)
def test_no_run_starts_under_damaged_or_substituted_master_key(federation, content, message):
    create_run_store(federation, bytes(16))
    federation.storage_key_path("server").write_bytes(content)
    with pytest.raises((InputError, StoreError), match=message):
        create_run_store(federation, os.urandom(16))
    assert len(list(federation.home("server").glob("runs/*.key"))) == 1


def test_missing_files_are_reported_without_errno(federation):
    output = flf("keys", "enroll", "hq", "--roster", "absent.csv", expect=2)
    assert output == "flf: absent.csv: No such file or directory\n"
    Path("hq/trust.pub").unlink()
    refused("cannot read the authority's public key", "keys", "list", "hq")


def test_seal_reports_what_it_waits_for(federation, monkeypatch):
    monkeypatch.setattr("flforensics.services.run.GRACE_S", 0.3)
    monkeypatch.setattr("flforensics.services.run.FIRST_REPORT_S", 0.2)
    with serving(federation.folder) as services, start_run(federation, plan(0)):
        services.kill()
        services.wait()
    result = CliRunner().invoke(app, ["seal", "hq"])
    assert isinstance(result.exception, UnreachableError)
    assert result.stderr.startswith("Waiting up to 0.1 s for the registry: the registry at")
    with serving(federation.folder, "registry"):
        result = CliRunner().invoke(app, ["seal", "hq"])
    assert re.match(r"Waiting up to 1 s to anchor run \w+: the time at .* unreach", result.stderr)
    assert result.exit_code == 1


def test_seal_outside_server_directory_is_rejected(federation):
    new("a", "client")
    refused("only the server seals", "seal", "a")


@pytest.mark.usefixtures("federation")
def test_undecodable_passphrase_at_the_prompt_is_an_input_error():
    controller, terminal = pty.openpty()
    command = [*FLF, "keys", "new", "hq", "--role", "auditor", "--passphrase"]
    environment = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    # Without a controlling terminal, `getpass` reads stdin and writes its prompt to stderr.
    with subprocess.Popen(
        command, stdin=terminal, stderr=subprocess.PIPE, env=environment, start_new_session=True
    ) as process:
        output = b""
        while not output.endswith(b" ") or b"key:" not in output:
            chunk = process.stderr.read1()
            assert chunk, output
            output += chunk
        os.write(controller, "Zürich\n".encode("latin-1"))
        output = process.communicate(timeout=60)[1]
    os.close(controller)
    os.close(terminal)
    assert (process.returncode, b"is not valid utf-8" in output) == (2, True), output
