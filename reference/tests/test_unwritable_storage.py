"""Exports from a read-only or full file system, mounted in a private mount namespace."""

import json
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
from deployment import flf, train
from world import initial_model

from flforensics.aggregation import fedavg
from flforensics.records.registry import Plan
from flforensics.services.process import serving
from flforensics.services.run import start_run
from flforensics.stores.federation import Federation
from flforensics.stores.sqlite import SqliteStore
from flforensics.wire.model import model_digest

UNSHARE = ["unshare", "--map-root-user", "--mount"]
# Each shows the content of $SOURCE at $MOUNT.
MOUNT_SCRIPTS = {
    "read_only": 'mount --bind "$SOURCE" "$MOUNT"; mount -o remount,bind,ro "$MOUNT"',
    "full": 'mount -t tmpfs -o size=4m tmpfs "$MOUNT"; cp -a "$SOURCE/." "$MOUNT"; '
    'if cat /dev/zero > "$MOUNT/filler" 2> /dev/null; then exit 1; fi',
}


@pytest.fixture
def run_mounted(tmp_path):
    """Return a function that runs a shell script in `tmp_path`, with `source` at `mount`."""
    (tmp_path / "mount").mkdir()
    probe = [*UNSHARE, "mount", "-t", "tmpfs", "tmpfs", tmp_path / "mount"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this user may not mount in a private namespace with unshare")

    def run_script(mount_kind, script):
        prelude = 'SOURCE=source MOUNT=mount PYTHON=$0; flf() { "$PYTHON" -m flforensics "$@"; }'
        program = "\n".join([prelude, MOUNT_SCRIPTS[mount_kind], script])
        command = [*UNSHARE, "sh", "-ec", program, sys.executable]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout + process.stderr

    return run_script


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    flf("init", directory, "--names", "Ada,Ben", "--shortest-window", 0.001)
    federation = Federation(directory)
    plan = Plan(fedavg.NAME, (), 1, model_digest(initial_model()), None, False)
    with serving(directory), start_run(federation, plan) as run:
        train(federation, run, 1, initial_model())
    return directory


@pytest.mark.parametrize("mount_kind", MOUNT_SCRIPTS)
def test_export_defers_its_access_decisions(trained_directory, tmp_path, run_mounted, mount_kind):
    source = shutil.copytree(trained_directory, tmp_path / "source")
    flf("export", source, "--custodian", "server", "--out", tmp_path / "earlier")
    output = run_mounted(
        mount_kind,
        """
        flf retention mount
        flf export mount --role investigator --out export
        flf audit export --trust mount/trust.pub --replay
        flf access mount || test $? = 1
        """,
    )
    for expected in ("4 models", "VERIFIED", "flf access mount --merge export", "granted auditor"):
        assert expected in output
    evidence_paths = list(tmp_path.glob("export/evidence/*"))
    assert {path.stat().st_mode & 0o777 for path in evidence_paths} == {0o600}
    # This takes the log position of the witness's deferred decision.
    flf("export", source, "--custodian", "witness", "--out", tmp_path / "later")
    for expected_count in (len(evidence_paths), 0):
        output = flf("access", source, "--merge", tmp_path / "export")
        assert f"access logs: {expected_count}" in output
    rows = json.loads(flf("access", source, "--json"))
    assert [row["level"] for row in rows].count("investigator") == len(evidence_paths)
    assert all(row["countersigned"] for row in rows)


READER_SCRIPT = """
"$PYTHON" - <<'END'
from pathlib import Path
from flforensics.stores.sqlite import SqliteStore, StoreBusyError
store = SqliteStore(Path("mount/store.db"), "reader")
print("value:", store.get(b"key"))
%s
END
"""


@pytest.mark.parametrize("mount_kind", MOUNT_SCRIPTS)
def test_reader_sees_commits_that_are_only_in_the_wal(tmp_path, run_mounted, mount_kind):
    with closing(SqliteStore(tmp_path / "live/store.db")) as store:
        store.put(b"key", b"in the WAL")
        shutil.copytree(tmp_path / "live", tmp_path / "source", ignore=lambda *_: ["store.db-shm"])
    script = READER_SCRIPT % "store.close()" + "cmp source/store.db-wal mount/store.db-wal"
    assert "value: b'in the WAL'" in run_mounted(mount_kind, script)


def test_reader_without_locks_detects_a_writer(tmp_path, run_mounted):
    SqliteStore(tmp_path / "source/store.db").close()
    statements = """
SqliteStore(Path("source/store.db")).put(b"key", b"value")
try:
    store.get(b"key")
except StoreBusyError as error:
    print(error)
"""
    assert "another process changed" in run_mounted("read_only", READER_SCRIPT % statements)


def test_export_names_absent_validators(trained_directory, tmp_path):
    source = shutil.copytree(trained_directory, tmp_path / "source")
    assert "Absent" not in flf("export", source, "--out", tmp_path / "four")
    shutil.rmtree(source / "parties/validator-3")
    output = flf("export", source, "--out", tmp_path / "three")
    assert ("Absent validator files: validator-3." in output, "Warning" in output) == (True, False)
    shutil.rmtree(source / "parties/validator-2")
    output = flf("export", source, "--out", tmp_path / "two")
    assert "files of 2 validators, and an audit needs 3" in output


@pytest.mark.parametrize("mount_kind", MOUNT_SCRIPTS)
def test_failed_write_names_its_cause_and_leaves_no_key_file(tmp_path, run_mounted, mount_kind):
    flf("init", tmp_path / "source", "--clients", 1, "--validators", 1)
    output = run_mounted(
        mount_kind,
        """
        flf keys name mount client-0 Ada || test $? = 2
        flf keys new mount --role client --party client-0 || test $? = 2
        diff -r source/parties/client-0/keys mount/parties/client-0/keys >&2
        """,
    )
    assert "check for a read-only or full file system" in output


def test_store_files_are_private(tmp_path):
    with closing(SqliteStore(tmp_path / "store.db", "shared")) as store:
        store.put(b"name", b"Ada")
        modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["store.db", "store.db-wal", "store.db-shm"], 0o600)
