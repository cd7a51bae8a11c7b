"""`flf demo` as a user runs it."""

import json
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from flower_world import flf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="watches processes in /proc")


def living():
    """Each process's parent."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = path.read_text(errors="replace").rpartition(")")[2].split()[:2]
            if state != "Z":
                parents[int(path.parent.name)] = int(parent)
    return parents


def run_demo(out, stop_when=lambda family: False):
    """Its exit code and output, and the processes that it started."""
    command = [sys.executable, "-m", "flforensics", "demo", "--out", str(out / "demo")]
    with (out / "output").open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    family = {process.pid}
    try:
        while process.poll() is None and not stop_when(family):
            family |= {pid for pid, parent in living().items() if parent in family}
            time.sleep(0.2)
    finally:
        process.terminate()
    return process.wait(), (out / "output").read_text(), family


def survivors(family):
    for _ in range(50):  # a killed process takes a moment to go
        if not family & living().keys():
            break
        time.sleep(0.1)
    return family & living().keys()


def audited(folder):
    done = flf("audit", folder / "evidence", "--trust", folder / "trust.pub", "--json")
    return done.returncode, json.loads(done.stdout)


def test_demo(tmp_path):
    code, output, family = run_demo(tmp_path)
    assert code == 0, output
    assert len(family) > 3
    assert not survivors(family)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) >= 70
    assert re.search(r"Verdict\W+verified\W+violated", output)

    code, honest = audited(tmp_path / "demo" / "honest")
    assert (code, honest["verdict"], set(honest["metrics"].values())) == (0, "verified", {1.0})

    code, tampered = audited(tmp_path / "demo" / "tampered")
    assert (code, tampered["verdict"]) == (1, "violated")
    assert tampered["metrics"]["hcir_local"] == 1 > tampered["metrics"]["hcir_external"]
    client, number = re.search(r"dropped (\S+)'s\s+record\s+from\s+round\s+(\d+)", output).groups()
    proven = [finding for finding in tampered["findings"] if finding["strength"] == "proven"]
    assert {finding["party"] for finding in proven} == {"server"}
    omitted = [(f["round"], f["client"]) for f in proven if f["code"] == "receipt_omitted"]
    assert omitted == [(int(number), client)]

    again = flf("demo", "--out", tmp_path / "demo")
    assert (again.returncode, "already holds" in again.stderr) == (2, True)


def test_terminated_demo_leaves_no_process(tmp_path):
    code, _, family = run_demo(tmp_path, stop_when=lambda family: len(family) >= 3)
    assert code == 128 + signal.SIGTERM
    assert not survivors(family)
