"""`flf keys` and `flf policy`, against real services, stores and a software token."""

import base64
import json
import os
import shutil
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest
from test_cli import flf, plan, train
from typer.testing import CliRunner
from world import initial_model

from flforensics.cli.main import app
from flforensics.cli.moments import read_time
from flforensics.errors import InputError
from flforensics.records.base import SECOND_US, RefusedError
from flforensics.services.process import serving
from flforensics.services.registrar import read_log
from flforensics.services.run import start_run
from flforensics.stores.federation import Federation
from flforensics.stores.founding import free_ports
from flforensics.stores.roster import read_roster
from flforensics.wire import ed25519

SOFTHSM = Path("/usr/lib/softhsm/libsofthsm2.so")


def run(*arguments):
    """In this process, to spare an interpreter's start."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def refused(message, *arguments):
    with pytest.raises(InputError, match=message):
        run(*arguments)


def new(party, role, *options):
    trust = ["--trust", "hq/trust.pub", "--out", f"{party}.request"]
    run("keys", "new", party, "--role", role, "--party", party, *trust, *options)
    return f"{party}.request"


def listed(folder):
    return json.loads(run("keys", "list", folder, "--json"))


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FLF_PASSPHRASE", raising=False)


@pytest.fixture
def hq():
    run("init", "hq", "--clients", 3)
    return Federation(Path("hq").resolve())


def test_the_list_of_keys_is_in_columns(hq):
    lines = run("keys", "list", "hq").splitlines()
    assert len({line.index("valid from") for line in lines}) == 1


def test_organisations_set_up_with_public_halves_only():
    run("keys", "new", "hq", "--role", "authority")
    roles = {"a": "client", "v": "validator", "hub": "server", "w": "witness", "t": "time"}
    rows = [f"{new(p, r)},Hôpital {p},{p},{r}" for p, r in roles.items()]
    Path("roster.csv").write_text("\n".join([*rows, new("registry", "registry")]), "utf-8")
    [port] = free_ports(1)
    for folder in ("hq", "registry", "a"):
        with Path(folder, "flf.toml").open("a") as config:
            config.write(f"[services]\nregistry = 'http://127.0.0.1:{port}'\n")
    with serving(Path("registry"), "registry"):
        refused("registry signs every event", "keys", "enroll", "hq", "a.request")
        run("keys", "enroll", "hq", "--roster", "roster.csv")
        assert run("keys", "enroll", "hq", "--roster", "roster.csv").count("no change") == 6
        assert "Policy 1 is" in run("policy", "hq", "--skew", 2)
        assert "Policy 2 is" in run("policy", "hq", "--readers", "Auditor, client")
        assert "already" in run("policy", "hq")
        terms = read_log(Federation(Path("a"))).policy.terms
        assert (terms.server, terms.validators, terms.skew_us) == ("hub", ("v",), 2 * SECOND_US)
        assert [key["name"] for key in listed("hq")[:2]] == [None, "Hôpital a"]
        run("keys", "rotate", "hq", new("registry", "registry"))
        run("keys", "rotate", "hq", new("a", "client"))
        assert {key["name"] for key in listed("a")} == {None}
        refused("only the authority", "keys", "revoke", "a", "w")
        run("keys", "revoke", "hq", "a")
        with pytest.raises(RefusedError, match="has ended"):
            listed("a")
    assert (Federation(Path("a")).config.clients, Federation(Path("hub")).config.server) == (
        ["a"],
        "hub",
    )
    assert {path.stat().st_mode & 0o777 for path in Path().glob("*/parties/*/keys/*")} == {0o600}
    assert Path("hub/parties/hub/keys/storage.key").exists()
    stored = b"".join(path.read_bytes() for path in Path("registry").rglob("store.db*"))
    assert "Hôpital".encode() not in stored


def test_records_outlive_their_keys_and_only_a_compromise_casts_doubt(hq):
    def audit(out, expect):
        run("export", "hq", "--out", out)
        return flf("audit", out, "--trust", "hq/trust.pub", expect=expect)

    with serving(hq.folder):
        with start_run(hq, plan(2)) as training:
            model = train(hq, training, 1, initial_model())
            for party in ("client-0", "witness", "validator-1", "time"):
                run("keys", "rotate", "hq", "--party", party)
            train(hq, training, 2, model)
        run("keys", "revoke", "hq", "client-1")
        assert audit("first", 0).startswith("VERIFIED")
        run("keys", "revoke", "hq", "client-1", "--compromised-since", "14 March 2020")
        assert "compromised" in audit("second", 3)


def test_nothing_is_backdated(hq):
    length = read_log(hq).length
    revoke = ("keys", "revoke", "hq", "client-0", "--compromised-since")
    refused("log ends", *revoke, length + 1)
    refused("future", *revoke, "2999-01-01")
    run(*revoke, 2)
    refused("marked already", *revoke, 1)
    [key] = read_log(hq).parties["client-0"]
    assert (key.until, key.compromised_since, key.is_valid_at(length)) == (length + 1, 2, True)


def test_a_lost_key_is_replaced_by_enrolment(hq):
    run("keys", "lost", "hq", "client-0")
    refused("no valid key", "keys", "rotate", "hq", "--party", "client-0")
    for _ in range(2):
        run("keys", "enroll", "hq", "--party", "client-0", "--role", "client")
    assert [k["status"] for k in listed("hq") if k["party"] == "client-0"] == ["lost", "valid"]
    assert len(hq.keys("client-0").ids()) == 2
    refused("did you mean witness", "keys", "lost", "hq", "witnes")


def test_one_bad_request_stops_them_all(hq):
    good, length = new("a", "client"), read_log(hq).length
    text = Path(new("b", "client")).read_text()
    proof = tomllib.loads(text)["possession"]
    forged = base64.b64encode(base64.b64decode(proof)[:-64] + bytes(64)).decode()
    run("keys", "new", "other", "--role", "authority")
    run("keys", "new", "other", "--role", "client", "--party", "c")
    for message, content in {
        "not signed by the key": text.replace(proof, forged),
        "was edited": text.replace('"client"', '"witness"'),
        "another authority": Path("other/c.request").read_text(),
        "valid key already": Path(new("witness", "witness")).read_text(),
        "is also that of": Path(good).read_text(),
        "not a key request": "hello",
    }.items():
        Path("bad.request").write_text(content)
        refused(message, "keys", "enroll", "hq", good, "bad.request")
    assert read_log(hq).length == length


def test_no_key_is_overwritten(hq):
    refused("never overwritten", "keys", "new", "hq", "--role", "authority")
    refused("--trust", "keys", "new", "fresh", "--role", "witness")
    [key] = hq.keys("witness").folder.iterdir()
    refused("another --out", "keys", "new", "hq", "--role", "witness", "--out", key)


@pytest.mark.parametrize(
    "text",
    [
        'a.request,"Mercy, Oslo"',
        'request,name,remarks\na.request,"Mercy, Oslo",paid',
        "\ufeffRequest file;Real name\r\n;\r\na.request; Mercy, Oslo \r\n",
        "Our members\n\nRole\tName\tRequest\nCLIENT\tMercy, Oslo\ta.request\n",
    ],
)
def test_rosters_as_people_save_them(hq, text):
    new("a", "client")
    Path("roster.csv").write_text(text, "utf-8")
    [applicant] = read_roster(Path("roster.csv"), hq.authority)
    assert (applicant.request.party, applicant.name) == ("a", "Mercy, Oslo")


def test_a_roster_in_doubt_is_refused(hq):
    new("a", "client")
    for message, text in {
        "did you mean 'name'": "request,nmae\na.request,Mercy",
        "in no column": "request,name\na.request,Mercy, Oslo",
        "role is client": "request,role\na.request,witness",
        "UTF-8": "request,name\na.request,Hôpital",
    }.items():
        Path("roster.csv").write_text(text, "latin-1")
        refused(message, "keys", "enroll", "hq", "--roster", "roster.csv")


@pytest.mark.parametrize(
    "text",
    ["2026-03-14T09:30Z", "14/03/2026 10:30 +01:00", "March 14th, 2026 at 9:30 am UTC"],
)
def test_times_as_people_type_them(text):
    assert read_time(text) == datetime(2026, 3, 14, 9, 30, tzinfo=UTC)


@pytest.mark.parametrize("text", ["01/02/2026", "14/03/26", "2026-03-14 09:30 CST", "-1", ""])
def test_a_time_in_doubt_is_refused(text):
    with pytest.raises(InputError):
        read_time(text)


def test_time_maps_to_log_length_then_if_there_is_no_run(hq):
    length, then = read_log(hq).length, datetime.now(UTC).isoformat()
    for party, text, expected in (("client-0", "2020-01-01", 0), ("client-1", then, length)):
        run("keys", "revoke", "hq", party, "--compromised-since", text)
        assert read_log(hq).parties[party][0].compromised_since == expected


def test_a_passphrase_is_needed_and_survives_rotation(hq, monkeypatch):
    refused("set FLF_PASSPHRASE", "keys", "rotate", "hq", "--party", "time", "--passphrase")
    with monkeypatch.context() as patch:
        patch.setenv("FLF_PASSPHRASE", "blåbær")
        run("keys", "rotate", "hq", "--party", "time", "--passphrase")
        run("keys", "rotate", "hq", "--party", "time")
        with serving(hq.folder, "time"):
            pass
    assert "set FLF_PASSPHRASE" in flf("serve", "time", "hq", expect=2)
    assert "wrong passphrase" in flf("serve", "time", "hq", expect=2, FLF_PASSPHRASE="no")


@pytest.mark.skipif(
    not (SOFTHSM.exists() and shutil.which("softhsm2-util")), reason="softhsm2 is not installed"
)
def test_a_key_on_a_token_signs_a_run_and_stays_there(hq, tmp_path, monkeypatch):
    pkcs11 = pytest.importorskip("pkcs11")
    Path("tokens").mkdir()
    Path("hsm.conf").write_text(f"directories.tokendir = {tmp_path / 'tokens'}\n")
    monkeypatch.setenv("SOFTHSM2_CONF", str(tmp_path / "hsm.conf"))
    monkeypatch.setenv("FLF_PKCS11_PIN", "4711")
    make = "softhsm2-util --init-token --free --label flf --pin 4711 --so-pin 0815"
    subprocess.run(make.split(), check=True, capture_output=True)
    token = ("--pkcs11-module", SOFTHSM, "--pkcs11-token", "flf")
    for party in ("witness", "client-0"):
        run("keys", "rotate", "hq", "--party", party, *token)
    assert "refuses the PIN" in flf("serve", "witness", "hq", expect=2, FLF_PKCS11_PIN="1234")
    assert "set FLF_PKCS11_PIN" in flf("serve", "witness", "hq", expect=2, FLF_PKCS11_PIN="")
    with serving(hq.folder), start_run(hq, plan(1)) as training:
        train(hq, training, 1, initial_model())
    run("export", "hq", "--out", "out")
    assert flf("audit", "out", "--trust", "hq/trust.pub").startswith("VERIFIED")
    keys, messages = hq.keys("witness"), [os.urandom(40) for _ in range(64)]
    signer = keys.get(keys.ids()[0])
    with ThreadPoolExecutor(8) as pool:
        for message, signature in zip(messages, pool.map(signer.sign, messages), strict=True):
            assert ed25519.verify(signer.public_key, message, signature)
    with pkcs11.lib(str(SOFTHSM)).get_token(token_label="flf").open(user_pin="4711") as session:
        private = list(
            session.get_objects({pkcs11.Attribute.CLASS: pkcs11.ObjectClass.PRIVATE_KEY})
        )
        assert [key[pkcs11.Attribute.NEVER_EXTRACTABLE] for key in private] == [True, True]
