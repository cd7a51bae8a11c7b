"""`flf conformance`, with commands that go wrong in every way."""

import json
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from flforensics_conformance import runner
from flforensics_conformance.generate.writer import write_level
from flforensics_conformance.suite import load
from flforensics_conformance.vector import Repeated, Vector

# It answers as it should, after whatever a test has it do first.
SCRIPT = """
import json, os, subprocess, sys, time
for line in sys.stdin:
    request = json.loads(line)
    n = request["n"]
    answer = {{"refused": "malformed"}} if n % 2 else {{"valid": True}}
    {}
    print(json.dumps(answer), flush=True)
"""


def script(line="pass"):
    return [sys.executable, "-S", "-c", SCRIPT.format(line)]


def always(answer):
    code = f"import sys\nfor _ in sys.stdin: print({json.dumps(answer)!r}, flush=True)"
    return [sys.executable, "-S", "-c", code]


def flf(*arguments):
    command = [sys.executable, "-m", "flforensics", "conformance", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture
def folder(tmp_path):
    """Ten vectors. The odd ones are negative, and the first does not fit in a pipe."""

    def vector(n):
        request = {"op": "any", "n": n, "bytes": Repeated(b"\x00", 0 if n else 1 << 20)}
        expected = {"refused": "malformed"} if n % 2 else {"valid": True}
        return Vector(f"case-{n}", ("ENC-1",), bool(n % 2), request, expected, {"hint": n})

    write_level(tmp_path, "encoding", [vector(n) for n in range(8)])
    write_level(tmp_path, "merkle", [vector(n) for n in range(8, 10)])
    return tmp_path


def problems(folder, command, timeout_s=30, excused=()):
    results = runner.run(load(folder), command, timeout_s, excused)
    return {n: r.problem for n, r in enumerate(results) if r.status is runner.Status.FAILED}


def test_the_reference_passes_every_vector():
    done = flf("run", "--json", "--timeout", 60)
    result = json.loads(done.stdout)
    assert (result["failures"], result["failed"], done.returncode) == ([], 0, 0)
    assert result["passed"] == len(load()) >= 400


@pytest.mark.parametrize(
    "command",
    [
        always({"valid": True, "opened": True, "verdict": "verified", "findings": []}),
        always({"valid": False, "opened": False}),
        always({"refused": "malformed"}),
        always({}),
        ["cat"],
        ["true"],
    ],
    ids=["accepts", "denies", "refuses", "says nothing", "echoes", "prints nothing"],
)
def test_a_command_that_does_not_judge_fails_every_level(command):
    done = flf("run", "--json", "--", *command)
    assert done.returncode == 1
    assert all(counts["failed"] for counts in json.loads(done.stdout)["levels"].values())


def test_a_command_sees_only_the_request(folder):
    assert problems(folder, script("assert list(request) == ['op', 'n', 'bytes']")) == {}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("answer = {'refused': 'mismatch'}", 'got "mismatch"'),
        ("sys.exit(0)", "exited with status 0"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("os.close(1); time.sleep(60)", "closed its input or output"),
        ("print(json.dumps(answer), end=''); sys.exit(1)", "exited with status 1"),
        ("print('hello', flush=True)", "not a JSON object: 'hello'"),
        ("answer = [answer]", "not a JSON object"),
        ("os.write(1, b'\\xff\\n')", "not a JSON object"),
        ("print('[' * 10**5, flush=True)", "not a JSON object"),
        ("os.write(1, 2 * (json.dumps(answer) + '\\n').encode())", "more than one line"),
        ("[os.write(1, b' ' * 10**6) for _ in iter(int, 1)]", "endless output"),
    ],
)
def test_one_fault_fails_one_vector_and_is_no_refusal(folder, line, said):
    found = problems(folder, script(f"if n == 3: {line}"))
    assert list(found) == [3]
    assert said in found[3]


def test_a_hang_fails_one_vector_and_ends_what_the_command_started(folder):
    child = "subprocess.Popen(['sleep', '60'])"
    hang = f"if n == 3: print({child}.pid, file=sys.stderr, flush=True); time.sleep(60)"
    (failed,) = (r for r in runner.run(load(folder), script(hang), 3) if r.problem)
    assert (failed.case.name, failed.problem) == ("case-3", "hang: no answer within 3 s")
    state = subprocess.run(["ps", "-o", "stat=", "-p", failed.stderr.strip()], capture_output=True)
    assert state.stdout.strip()[:1] in (b"", b"Z")


def test_a_command_that_reads_nothing_is_given_up(folder):
    started = time.monotonic()
    found = problems(folder, ["sleep", "60"], timeout_s=0.2)
    assert time.monotonic() - started < 20
    assert "did not read the request" in found[0]
    assert [n for n, problem in found.items() if "hung 3 times" in problem] == [*range(3, 10)]


def test_expected_failures_do_not_excuse_vectors_that_were_never_asked(folder):
    found = problems(folder, ["true"], excused={case.id for case in load(folder)})
    assert list(found) == [*range(5, 10)]
    assert "never answered" in found[5]


def test_a_flood_of_errors_blocks_nothing(folder):
    assert problems(folder, script("sys.stderr.write('x' * 10**6)")) == {}


def test_a_crash_shows_its_last_words_as_text(folder):
    crash = script("if n == 3: sys.exit('x\\n' * 9999 + '\\x1b[2J\\x00<last & words>')")
    done = flf("run", "--vectors", folder, "--junit", folder / "out/junit.xml", "--", *crash)
    words = r"\x1b[2J\x00<last & words>"
    assert done.returncode == 1
    assert done.stdout.startswith("FAIL encoding/case-3 (ENC-1)\n  crash: it exited with status 1")
    assert f"stderr| {words}\n" in done.stdout
    assert done.stdout.endswith("total        9 passed, 1 failed\n")
    assert len(done.stdout) < 1000
    root = ElementTree.parse(folder / "out/junit.xml").getroot()
    assert root.attrib == {"tests": "10", "failures": "1", "skipped": "0"}
    assert [len(suite) for suite in root] == [8, 2]
    assert root.find("*/testcase[@name='case-3']/failure").text.endswith(words)


@pytest.mark.parametrize(
    ("listed", "passed", "failed", "excused"),
    [
        ("encoding/case-3\nmerkle/*\n", 7, 0, 3),
        ("\ufeff Encoding/CASE-3\t# why\r\n\r\n# a note\r\n\u00a0case-[89] ", 7, 0, 3),
        ("merkle/*\n", 7, 1, 2),
        ("encoding/case-[23]\nmerkle/*\n", 6, 1, 3),
        ("encoding/case-3\nmerkle/*\nmerkle/case-3\n", 7, 1, 3),
    ],
    ids=["exact", "untidy", "one unlisted", "one passes", "one names nothing"],
)
def test_expected_failures(folder, listed, passed, failed, excused):
    (folder / "known").write_bytes(listed.encode())
    options = ["--expected-failures", folder / "known", "--junit", folder / "junit.xml", "--json"]
    done = flf(
        "run", "--vectors", folder, *options, "--", *script("if n in (3, 8, 9): answer = {}")
    )
    result = json.loads(done.stdout)
    counts = [result[key] for key in ("passed", "failed", "expected_failures")]
    assert (counts, done.returncode) == ([passed, failed, excused], failed)
    root = ElementTree.parse(folder / "junit.xml").getroot()
    assert [len(root.findall(f".//{kind}")) for kind in ("failure", "skipped")] == counts[1:]


def test_a_selection_runs_what_it_lists_and_ignores_the_other_expected_failures(folder):
    (folder / "known").write_text("merkle/*")
    chosen = ["--vectors", folder, "--level", "encoding", "--only", "case-[6-9]", "--json"]
    assert [each["name"] for each in json.loads(flf("list", *chosen).stdout)] == [
        "case-6",
        "case-7",
    ]
    done = flf("run", *chosen, "--expected-failures", folder / "known", "--", *script())
    assert (json.loads(done.stdout)["passed"], done.returncode) == (2, 0)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--only", "nothing"], "no vector is selected"),
        (["--level", "other"], "there is no level other"),
        (["--level", "merkle", "--level", "digest"], "no digest.json"),
        (["--timeout", "0"], "above 0"),
        (["--", "/no/such/command"], "cannot start /no/such/command"),
    ],
)
def test_wrong_usage_exits_2(folder, arguments, said):
    done = flf("run", "--vectors", folder, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 2}', '{"format": 1, "vectors": [{}]}'])
def test_a_damaged_level_exits_2(folder, text):
    (folder / "merkle.json").write_text(text)
    done = flf("run", "--vectors", folder)
    assert done.returncode == 2
    assert "merkle.json" in done.stderr
