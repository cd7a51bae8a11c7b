"""`flf erase` and `flf retention` on real stores, with an escrow."""

import itertools
import json
import re
import shutil
from contextlib import closing
from unittest.mock import Mock

import pytest
from deployment import flf, train
from world import initial_model, shifted

from flforensics.aggregation import fedavg
from flforensics.cli.erase import erase
from flforensics.records import api
from flforensics.records.registry import Plan
from flforensics.records.retention import Owner, Tombstone
from flforensics.records.rounds import Admission
from flforensics.roles import exchange
from flforensics.services.process import serving
from flforensics.services.registrar import as_authority, read_log
from flforensics.services.run import start_run
from flforensics.stores import erasure
from flforensics.stores.export import choose_run
from flforensics.stores.federation import Federation
from flforensics.stores.sqlite import SqliteStore
from flforensics.wire.model import model_digest

DEPOSIT_CONTENT = b"the content of an escrow deposit"


def open_store(directory, custodian):
    federation = Federation(directory)
    log = read_log(federation)
    return erasure.open_data_custodian(federation, log, choose_run(log, None), custodian, True)


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    names = "Ada Hospital,Ben Hospital"
    flf(
        "init",
        directory,
        "--names",
        names,
        "--validators",
        1,
        "--escrow",
        "--shortest-window",
        0.001,
    )
    federation = Federation(directory)
    plan = Plan(fedavg.NAME, (), 2, model_digest(initial_model()), None, False)
    # With equal updates, each would be the round's output, and so dominate it.
    offsets = itertools.count(1)
    with (
        pytest.MonkeyPatch.context() as patch,
        serving(directory),
        start_run(federation, plan) as run,
    ):
        patch.setattr("deployment.shifted", lambda model, _: shifted(model, next(offsets)))
        train(federation, run, 2, train(federation, run, 1, initial_model()))
    with open_store(directory, "server") as server, open_store(directory, "escrow") as escrow:
        admission = server.archive.kept(Admission, server.experiment, 1)
        for client in federation.config.clients:
            request = api.Deposit(admission, client, 0, api.Part(DEPOSIT_CONTENT, True))
            exchange.run(escrow.deposit(request), lambda calls: pytest.fail(f"{calls}"))
    return directory


@pytest.fixture
def directory(trained_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("FLF_FEDERATION", raising=False)
    return shutil.copytree(trained_directory, tmp_path / "federation")


def find_files(directory, content):
    return [
        path for path in directory.rglob("*") if path.is_file() and content in path.read_bytes()
    ]


def audit_export(directory, name, expect=0):
    output_directory = directory.parent / name
    flf("export", directory, "--role", "investigator", "--out", output_directory)
    command = ["audit", output_directory, "--trust", directory / "trust.pub", "--json"]
    return json.loads(flf(*command, expect=expect))["coverage"]["erased"]


def list_stored_owners(directory, round_number):
    with open_store(directory, "server") as server:
        return [retained.owner for retained in server.vault.inventory(round_number)]


def get_pending(directory):
    return json.loads(flf("retention", directory, "--json"))[0]["pending_erasures"]


def submit_tombstone(directory):
    with as_authority(Federation(directory)) as registrar:
        experiment = choose_run(registrar.directory, None).experiment
        return registrar.submit(Tombstone(experiment, 1, None, 1))


def test_erase_client_destroys_every_update_of_its_rounds_and_its_name(directory):
    client, other_client = Federation(directory).config.clients
    assert find_files(directory, DEPOSIT_CONTENT)
    assert find_files(directory, b"Ada Hospital")
    output = flf("erase", directory, "--client", client, "--yes")
    assert f"scores of {', '.join(sorted([client, other_client]))} in rounds 1-2" in output
    assert "Replayed now with no mismatch, and never again: rounds 1-2" in output
    assert f"Destroys the real name of {client}" in output
    assert f"{client}: its own private data of 2 rounds erased" in output
    assert find_files(directory, DEPOSIT_CONTENT) == find_files(directory, b"Ada Hospital") == []
    assert find_files(directory, b"Ben Hospital")
    with open_store(directory, "server") as server:
        owners = [retained.owner for n in (1, 2) for retained in server.vault.inventory(n)]
        assert (owners, list(server.vault.disclosures.scan())) == ([Owner.INITIAL], [])
    erased = audit_export(directory, "export")
    assert [(o["round"], o["client"]) for o in erased] == [(1, None), (2, None), (None, client)]
    for order in erased:
        assert order["custodians"] == {"server": "carried_out", "escrow": "carried_out"}
        assert order["derivable_rounds"] == []


def test_repeated_erase_keeps_the_rounds_that_the_first_one_kept(directory):
    command = ["erase", directory, "--client", Federation(directory).config.clients[0]]
    for _ in range(2):
        assert "Destroys the output of round 1." in flf(*command, "--round", 1, "--yes")
    assert list_stored_owners(directory, 2) == [Owner.CLIENT, Owner.CLIENT, Owner.OUTPUT]


def test_interrupted_submission_is_reported_and_completed_without_more_loss(directory, monkeypatch):
    client = Federation(directory).config.clients[0]
    # The first line on standard output follows the submission of the first tombstone.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sys.stdout", Mock(write=Mock(side_effect=KeyboardInterrupt)))
        erase(directory, client, 1, yes=True)
    notice = f"The erasure of {client} is INCOMPLETE"
    assert notice in flf("erase", directory, expect=1)
    options = re.search(r"(--client .*)`", flf("retention", directory))[1].split()
    for _ in range(2):
        assert "Destroys the output of round 1." in flf("erase", directory, *options, "--yes")
    assert notice not in flf("retention", directory)
    assert list_stored_owners(directory, 2) == [Owner.CLIENT, Owner.CLIENT, Owner.OUTPUT]


def test_erase_refuses_a_mismatch_unless_overridden(directory):
    client = Federation(directory).config.clients[0]
    with open_store(directory, "server") as server:
        server.vault.keep(1, Owner.CLIENT, client, shifted(initial_model(), 99))
    assert "MISMATCH in round 1" in flf("erase", directory, "--round", 1, "--yes", expect=1)
    assert read_log(Federation(directory)).tombstones == []
    output = flf("erase", directory, "--round", 1, "--yes", "--override-mismatch")
    assert "at server: 3 models and updates erased" in output


def test_export_completes_a_pending_erasure_or_reports_it(directory):
    position = submit_tombstone(directory)
    assert get_pending(directory) == {"server": [position], "escrow": [position]}
    assert f"complete it with `flf erase {directory}`" in flf("retention", directory)
    with open_store(directory, "server"):  # as during the run
        [order] = audit_export(directory, "during", expect=3)
    assert order["custodians"] == {"server": "pending", "escrow": "carried_out"}
    [order] = audit_export(directory, "after")
    assert order["custodians"]["server"] == "carried_out"
    assert get_pending(directory) == {"server": [], "escrow": []}


def test_erasure_stays_pending_until_the_store_is_rebuilt(directory):
    position = submit_tombstone(directory)
    with (
        pytest.raises(KeyboardInterrupt),
        open_store(directory, "escrow") as escrow,
        closing(SqliteStore(directory / "parties/escrow/store.db", "shared")) as database,
        database.purge_after(),
    ):
        assert escrow.obey_tombstones() == 2
        raise KeyboardInterrupt
    assert get_pending(directory)["escrow"] == [position]
    flf("erase", directory)
    assert get_pending(directory) == {"server": [], "escrow": []}


def test_authority_without_the_servers_store_fetches_or_replays_evidence(directory, tmp_path):
    client = Federation(directory).config.clients[0]
    flf("export", directory, "--role", "investigator", "--out", tmp_path / "export")
    authority_directory = shutil.copytree(directory, tmp_path / "authority")
    for path in authority_directory.glob("parties/*"):
        if path.name not in ("authority", "investigator"):
            shutil.rmtree(path)
    with serving(directory):
        command = ["erase", authority_directory, "--client", client]
        assert "NOT replayed, and cannot be afterwards: rounds 1-2" in flf(*command, expect=1)
        output = flf(*command, "--evidence", tmp_path / "export", "--yes")
        assert "Replayed now with no mismatch, and never again: rounds 1-2" in output
        assert "at server: ordered only" in output
        assert "erasure at escrow is not known here" in flf("retention", authority_directory)
        flf("fetch", authority_directory, "--role", "investigator", "--out", tmp_path / "fetched")
    assert (tmp_path / "fetched/evidence/escrow.flf").stat().st_mode & 0o077 == 0
    assert find_files(directory, DEPOSIT_CONTENT) == []
    assert get_pending(directory)["server"]
