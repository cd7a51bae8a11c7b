"""Real names: parsing, normalization, display, correction and erasure."""

import unicodedata
from pathlib import Path

import pytest
from deployment import plan
from test_keys import listed, new, refused, run
from typer.testing import CliRunner

from flforensics.audit import audit
from flforensics.cli.federation import split_names
from flforensics.cli.main import app
from flforensics.errors import InputError
from flforensics.records.evidence import Item, write_evidence
from flforensics.report.text import printable
from flforensics.services.process import serving
from flforensics.services.run import start_run
from flforensics.stores.federation import Federation
from flforensics.stores.files import open_evidence
from flforensics.stores.founding import pseudonyms
from flforensics.wire import cose

JAPANESE_NAME = "山田\u3000太郎"
PERSIAN_NAME = "\u062f\u0627\u0646\u0634\u200c\u0622\u0645\u0648\u0632"


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hq():
    run("init", "hq", "--clients", 3)
    return Federation(Path("hq"))


def get_names():
    return {key["party"]: key["name"] for key in listed("hq") if key["name"]}


def find_files_containing(text):
    paths = (path for path in Path("hq").rglob("*") if path.is_file())
    return {path.name for path in paths if text.encode() in path.read_bytes()}


@pytest.mark.parametrize("separator", [",", ";", "; ", "\t", "|", "\r\n", "\u3001", "\u060c"])
def test_split_names_accepts_one_kind_of_separator(separator):
    names = ["A", '"Mercy, Oslo; Norway"', "C"]
    assert split_names(separator.join(names)) == ["A", "Mercy, Oslo; Norway", "C"]


@pytest.mark.parametrize("text", ["Mercy, Oslo; St Olav", "Mercy, Oslo\nSt Olav", '"A,B'])
def test_split_names_rejects_ambiguous_list(text):
    with pytest.raises(InputError, match="--names"):
        split_names(text)


@pytest.mark.parametrize(
    "spelling",
    ["Ho\u0302pital Nord", "HÔPITAL  NORD", "\uff28ôpital\u3000Nord", "Hôpi\u00adtal Nord\u200e"],
)
def test_second_spelling_of_name_is_rejected(spelling):
    with pytest.raises(InputError, match="names 1 and 3 are equal"):
        pseudonyms(["Hôpital Nord", "Hopital Nord", spelling])


def test_init_stores_and_prints_names_without_escapes():
    output = run("init", "hq", "--names", f"{JAPANESE_NAME};{PERSIAN_NAME};Ho\u0302pital")
    expected_names = [JAPANESE_NAME, PERSIAN_NAME, "Hôpital"]
    assert list(get_names().values()) == expected_names
    for text in (output, run("keys", "list", "hq")):
        assert all(f" {name}\n" in text for name in expected_names)


@pytest.mark.parametrize("character", "\x1b\x85\u2028\u202a\u202d\u202e\u2066\u2069\U000e0041")
def test_printable_escapes_controls_and_overrides_next_to_any_script(character):
    assert printable(f"山{character}田") == f"山{ascii(character)[1:-1]}田"


def test_printable_escapes_invisible_characters_in_ascii_text():
    assert printable("Fed\u200c\u200dAvg") == r"Fed\u200c\u200dAvg"


@pytest.mark.parametrize(
    "option", ["--shortest-window", "--longest-window", "--anchor-deadline", "--skew"]
)
def test_zero_duration_is_rejected(hq, option):
    for command in (["init", "other", "--clients", "1"], ["policy", "hq"]):
        for value in ("0", "1e-9"):
            result = CliRunner().invoke(app, [*command, option, value])
            assert (result.exit_code, "0.001" in result.output) == (2, True)
    assert not Path("other").exists()


def test_name_is_added_corrected_and_kept_across_key_changes(hq):
    run("keys", "name", "hq", "client-0", "Mercy")
    run("keys", "enroll", "hq", new("a", "client"), "--name", "St Olaf")
    refused("flf keys name", "keys", "enroll", "hq", "a.request", "--name", "St Olav")
    run("keys", "name", "hq", "a", "St Olav")
    run("keys", "rotate", "hq", new("a", "client"))
    run("keys", "lost", "hq", "client-0")
    run("keys", "enroll", "hq", "--party", "client-0", "--role", "client")
    assert get_names() == {"client-0": "Mercy", "a": "St Olav"}
    result = CliRunner().invoke(app, ["keys", "name", "hq", "client-1", "MERCY"])
    assert "client-0, client-1 have the same name" in result.stderr
    refused("did you mean client-", "keys", "name", "hq", "client0", "Mercy")
    refused("visible character", "keys", "name", "hq", "a", " \u200b")
    refused("either REAL_NAME or --erase", "keys", "name", "hq", "a")


def test_erasure_removes_name_bytes_from_store_roster_and_comments(hq):
    name, misspelled_name = "Hôpital Necker", "Hospital Neker"
    for party in "ab":
        Path(new(party, "client")).rename(f"hq/{party}.request")
    roster = f'\ufeffrequest;name\r\na.request;"{misspelled_name}"\r\nb.request; Mercy\r\n'
    Path("hq/roster.csv").write_bytes(roster.encode())
    for path in (Path("hq/flf.toml"), Path("hq/a.request")):
        path.write_text(f"{path.read_text()}# from {unicodedata.normalize('NFD', name)}\n", "utf-8")
    Path("hq/notes.md").write_text(f"Call {name}.", "utf-8")
    # While another connection is open, SQLite does not delete the write-ahead log on close.
    with hq.party("authority", "shared"):
        run("keys", "enroll", "hq", "--roster", "hq/roster.csv")
        run("keys", "name", "hq", "a", name)
        assert "store.db-wal" in find_files_containing(misspelled_name)
        output = run("keys", "name", "hq", "a", "--erase", "--yes")
        assert find_files_containing("Neker") == set()
        assert find_files_containing("Necker") == {"notes.md"}
    assert "notes.md still contains the name" in output
    expected_roster = roster.replace(f'"{misspelled_name}"', "")
    assert Path("hq/roster.csv").read_bytes() == expected_roster.encode()
    assert Federation(Path("hq")).config == hq.config
    run("keys", "enroll", "hq", "hq/a.request", "--name", name)
    assert get_names() == {"b": "Mercy"}
    assert "holds no real name" in run("keys", "name", "hq", "a", "--erase", "--yes")
    run("keys", "lost", "hq", "a")
    run("keys", "enroll", "hq", new("a", "client"), "--name", "Necker")
    assert get_names() == {"a": "Necker", "b": "Mercy"}


def test_erasure_needs_confirmation_and_no_legal_hold(hq):
    run("keys", "name", "hq", "client-0", "Mercy")
    result = CliRunner().invoke(app, ["keys", "name", "hq", "client-0", "--erase"], input="n\n")
    assert result.exit_code == 1
    run("retention", "hq", "--hold")
    refused("legal hold", "keys", "name", "hq", "client-0", "--erase", "--yes")
    assert get_names() == {"client-0": "Mercy"}


def test_audit_shows_assigned_names_only_from_file_signed_by_authority():
    run("init", "hq", "--names", "Ada,Bem", "--validators", 1)
    federation = Federation(Path("hq").resolve())
    ada, ben = federation.config.clients
    with serving(federation.folder), start_run(federation, plan(0)):
        pass
    run("export", "hq", "--role", "investigator", "--out", "before")
    run("keys", "name", "hq", ben, "Ben")
    run("keys", "name", "hq", "witness", "Notary")
    run("keys", "name", "hq", ada, "--erase", "--yes")
    run("export", "hq", "--role", "investigator", "--out", "after")

    def get_audited_names(*paths):
        files = open_evidence(map(Path, paths), federation.any_key)
        return audit(files, federation.authority).coverage.names

    assert get_audited_names("before") == {ada: "Ada", ben: "Bem"}
    assert get_audited_names("after") == {ben: "Ben", "witness": "Notary"}
    authority_path = Path("after/evidence/authority.flf")
    assert get_audited_names(authority_path, "before")[ben] == "Ben"

    [file] = open_evidence([authority_path], federation.any_key)
    server_keys = federation.keys("server")
    server_signer = server_keys.get(server_keys.ids()[0])
    with Path("resigned.flf").open("wb") as stream:
        write_evidence(
            stream,
            file.header,
            map(Item.encode, file.items()),
            lambda content: cose.sign(file.trailer.record.replace(content=content), server_signer),
        )
    assert get_audited_names("resigned.flf", "before") == {ada: "Ada", ben: "Bem"}
