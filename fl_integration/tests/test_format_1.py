"""Evidence, stores, keys and config of format 1 open, audit, replay and continue."""

import json
import re
import tarfile
from itertools import count
from pathlib import Path

import pytest
from flower_world import World, flf
from flwr.serverapp.strategy import FedAvg

from flforensics.audit import audit
from flforensics.services.process import serving
from flforensics.services.remote import connected
from flforensics.stores.client_store import open_client
from flforensics.stores.config import CONFIG_FILE
from flforensics.stores.federation import Federation
from flforensics.stores.files import open_evidence
from flforensics.stores.founding import free_ports
from flforensics_flower.locate import ENVIRONMENT

ARCHIVE_PATH = Path(__file__).parent / "fixtures/format-1.tar.xz"
FEDAVG_RUN = "712d9b7070808b891ccaa6696a1f21ca"
FEDADAM_RUN = "c9a3a67016f2e2d1d178d043325729a6"
UNFINISHED_RUN = "183d9b7442ea3929467fe3c7a2388fd3"
SERVICE_COUNT = 8


@pytest.fixture
def fixture_directory(tmp_path):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path, filter="tar")
    config_path, ports = tmp_path / "federation" / CONFIG_FILE, count(free_ports(SERVICE_COUNT)[0])
    config = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda _: str(next(ports)), config_path.read_text())
    config_path.write_text(config)
    return tmp_path


def audit_export(fixture_directory, name, replay=False):
    federation = Federation(fixture_directory / "federation")
    files = open_evidence([fixture_directory / "exports" / name], federation.any_key)
    return audit(files, federation.authority, replay)


@pytest.mark.parametrize(
    ("name", "replay", "scope"),
    [
        ("public", False, "anchors"),
        ("auditor", False, "records"),
        ("investigator", True, "computation"),
        ("admin", True, "computation"),
        ("fedadam", True, "computation"),
    ],
)
def test_export_of_a_finished_run_is_verified(fixture_directory, name, replay, scope):
    result = audit_export(fixture_directory, name, replay)
    assert (result.verdict, result.scope, result.findings) == ("verified", scope, [])
    assert result.coverage.receipts == 10
    expected_names = [f"Hospital {letter}" for letter in "ABCDE"] if replay else []
    assert sorted(result.coverage.names.values()) == expected_names


def test_export_of_an_unfinished_run_is_unresolved(fixture_directory):
    result = audit_export(fixture_directory, "unfinished")
    codes = {finding.code for finding in result.findings}
    assert codes == {"end_missing", "anchor_missing", "record_missing"}


def test_model_file_matches_the_anchored_output(fixture_directory):
    export_directory = fixture_directory / "exports/auditor"
    arguments = ("--trust", export_directory / "trust.pub", "--json")
    process = flf("audit", export_directory, *arguments, "--model", fixture_directory / "model.npz")
    assert (process.returncode, json.loads(process.stdout)["model"]["match"]) == (0, "anchored")


def test_federation_seals_its_unfinished_run_and_records_another(fixture_directory, monkeypatch):
    federation = Federation(fixture_directory / "federation")
    monkeypatch.setenv(ENVIRONMENT, str(federation.folder))
    world = World(federation, fixture_directory)
    with serving(federation.folder):
        assert flf("seal", federation.folder).returncode == 0
        new_run = world.run(FedAvg(), rounds=2, nodes=5).audit.coverage.experiment
        for run_id in (FEDAVG_RUN, FEDADAM_RUN, new_run):
            result = world.replay(run_id)
            assert (result.verdict, result.scope) == ("verified", "computation")
            assert result.coverage.dispositions == {"used": 10}
        sealed = world.replay(UNFINISHED_RUN)
    assert (sealed.coverage.status, sealed.coverage.completed_rounds) == ("aborted", 1)
    # Round 2 closed at its deadline, which may be long before this test anchors it.
    assert {finding.code for finding in sealed.findings} <= {"anchor_late"}


def test_plaintext_updates_of_a_client_are_encrypted_and_purged(fixture_directory):
    federation = Federation(fixture_directory / "federation")
    name, npy_magic = federation.config.clients[0], b"\x93NUMPY"

    def read_store_files():
        return b"".join(path.read_bytes() for path in federation.home(name).glob("store.db*"))

    assert npy_magic in read_store_files()
    with (
        serving(federation.folder),
        connected(federation, name) as (_, directory),
        open_client(federation, name, directory) as client,
    ):
        cache = client.update_cache
        expected_updates = list(map(cache.get_update, cache.list_cached()))
        client.encrypt_plaintext_updates()
        assert list(map(cache.get_update, cache.list_cached())) == expected_updates != []
    assert npy_magic not in read_store_files()
