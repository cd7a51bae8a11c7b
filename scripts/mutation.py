"""Mutation testing of the wire, record, role and audit code.

The tests are collected once. Each mutant then gets a fork of that process, and the tests that
reach its statement. `mutmut run` would start pytest afresh for each of thousands of mutants.
"""

import argparse
import functools
import gc
import json
import os
import resource
import signal
import sys
import time
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable
from ctypes import c_int
from itertools import accumulate, zip_longest
from multiprocessing import RawValue
from pathlib import Path

import coverage
import hypothesis
import pytest
from _pytest.runner import runtestprotocol
from mutants import Mutant, living_functions, mutants_of

from flforensics.wire import cose

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "reference/flforensics"
PACKAGES = ("audit", "records", "roles", "wire")
# Those that run the code in their own process, where a mutant lives.
SUBJECTS = """access_log aggregation anchoring cddl client decoding escrow proof registry
    replay replayers report rfc3161 server standing store_layout validator vault wire witness"""
TESTS = [
    *(f"reference/tests/test_{subject}.py" for subject in SUBJECTS.split()),
    "sim/tests/test_sim_oddities.py",
    "sim/tests/test_sim_scenarios.py::test_scenario_has_its_required_outcome",
    "conformance/tests/test_reference.py",
]
HANG_S = 15  # of CPU time, in one test
SURVIVED, KILLED = 10, 11


def passes(item: pytest.Item, following: pytest.Item | None) -> bool:
    return not any(report.failed for report in runtestprotocol(item, False, following))


def fork(work: Callable[[], int]) -> int:
    if child := os.fork():
        return child
    try:
        os._exit(work())
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def varied(reached: dict[int, list[str]], function: range, took_s: list[float]) -> list[int]:
    """The tests of a file: the quickest for each path through the function, then for each
    path through the file, then the rest."""
    lines = defaultdict(list)
    for line, contexts in sorted(reached.items()):
        for context in filter(None, contexts):
            lines[int(context)].append(line)
    seen, rank = Counter[object](), {}
    for index in sorted(lines, key=took_s.__getitem__):
        near = ("near", *(line for line in lines[index] if line in function))
        far = tuple(lines[index])
        rank[index] = (seen[near] > 0, seen[far] > 0, took_s[index])
        seen.update((near, far))
    return sorted(rank, key=rank.__getitem__)


class Trial:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._out = options, options.out
        self._killers: dict[Path, list[int]] = defaultdict(list)
        self.killed: dict[str, bool] = {}

    def _survey(self, items: list[pytest.Item]) -> int:
        """Run the tests unchanged, and note what each reaches and how long it takes."""
        tracer = coverage.Coverage(str(self._out / "coverage"), include=f"{SOURCE}/*")
        tracer.start()
        took_s = []
        for index, (item, following) in enumerate(zip(items, [*items[1:], None], strict=True)):
            self._forget()
            tracer.switch_context(str(index))
            start_s = time.process_time()
            assert passes(item, following), f"{item.nodeid} fails with no mutant"
            took_s.append(time.process_time() - start_s)
        tracer.stop()
        tracer.save()
        (self._out / "times.json").write_text(json.dumps(took_s))
        return 0

    def _forget(self) -> None:
        """Nothing that unchanged code has computed may stand in for a mutant's work."""
        for cached in self._caches:
            cached.cache_clear()
        cose._SHARED.by_raw.clear()

    def _try(self, mutant: Mutant, items: list[pytest.Item], at: c_int) -> int:
        """`at` tells the parent which test was run last."""
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        try:
            mutant.apply(self._functions[mutant.path])
        except SyntaxError:
            return KILLED
        self._forget()
        reached = self._reached(str(mutant.path))
        indexes = {int(index) for line in mutant.lines for index in reached.get(line, ()) if index}
        ordered = [
            index for index in self._varied(mutant.path, mutant.function_lines) if index in indexes
        ]
        spent_s = list(accumulate(self._took_s[index] for index in ordered))
        likely = [index for index in reversed(self._killers[mutant.path]) if index in indexes]
        chosen = list(dict.fromkeys([*likely, *ordered[: bisect(spent_s, self._options.budget)]]))
        for at.value, following in zip_longest(chosen, [items[index] for index in chosen[1:]]):
            signal.setitimer(signal.ITIMER_PROF, HANG_S)
            if not passes(items[at.value], following):
                return KILLED
        return SURVIVED

    def _collect(self, running: dict[int, tuple[str, Path, c_int]]) -> None:
        child, status = os.wait()
        (key, path, at), code = running.pop(child), os.waitstatus_to_exitcode(status)
        assert code in (SURVIVED, KILLED, -signal.SIGPROF), f"{key} ended with {code}"
        self.killed[key] = code != SURVIVED
        if code == KILLED:
            self._killers[path].append(at.value)
        with (self._out / "results.jsonl").open("a") as log:
            print(json.dumps([key, self.killed[key]]), file=log)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items, log = session.items, self._out / "results.jsonl"
        self._functions = living_functions()
        self._caches = [
            thing
            for thing in gc.get_objects()
            if type(thing) is functools._lru_cache_wrapper
            if thing.__module__.startswith(("flforensics.", "world", "specimens"))
        ]
        assert os.waitpid(fork(lambda: self._survey(items)), 0)[1] == 0
        self._took_s = json.loads((self._out / "times.json").read_text())
        data = coverage.CoverageData(str(self._out / "coverage"))
        data.read()
        self._reached = functools.cache(data.contexts_by_lineno)
        self._varied = functools.cache(
            lambda path, lines: varied(self._reached(str(path)), lines, self._took_s)
        )
        known = dict(map(json.loads, log.read_text().splitlines())) if self._options.resume else {}
        log.write_text("".join(json.dumps(pair) + "\n" for pair in known.items()))
        running: dict[int, tuple[str, Path, c_int]] = {}
        for path in (path for name in PACKAGES for path in sorted((SOURCE / name).glob("*.py"))):
            seen = Counter[str]()
            for mutant in mutants_of(path) if path.match(self._options.only) else ():
                seen[text := str(mutant)] += 1
                key = f"{text} #{seen[text]}"
                if known.get(key):
                    self.killed[key] = True
                    continue
                self._varied(mutant.path, mutant.function_lines)  # once, for all forks
                gc.freeze()
                at = RawValue(c_int)
                running[fork(functools.partial(self._try, mutant, items, at))] = key, path, at
                if len(running) >= self._options.jobs:
                    self._collect(running)
        while running:
            self._collect(running)
        return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*", help="a glob such as wire/*.py")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=ROOT / "build/mutation")
    parser.add_argument("--budget", type=float, default=8, help="seconds of tests for a mutant")
    parser.add_argument("--resume", action="store_true", help="keep the last run's kills")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    hypothesis.settings.register_profile("mutation", phases=["explicit", "generate"], database=None)
    hypothesis.settings.load_profile("mutation")
    trial, tests = Trial(options), [str(ROOT / test) for test in TESTS]
    if pytest.main(
        ["-q", "-s", "--tb=native", "--disable-warnings", "-p", "no:cacheprovider", *tests], [trial]
    ):
        return 2
    alive = sorted(key for key, killed in trial.killed.items() if not killed)
    (options.out / "survivors.txt").write_text("".join(f"{key}\n" for key in alive))
    for prefix in (*PACKAGES, ""):
        if fates := [killed for key, killed in trial.killed.items() if key.startswith(prefix)]:
            share = sum(fates) / len(fates)
            print(f"{prefix or 'all':8} {sum(fates)} of {len(fates)} killed: {share:.1%}")
    return int(len(alive) > 0.05 * len(trial.killed))


if __name__ == "__main__":
    sys.exit(main())
