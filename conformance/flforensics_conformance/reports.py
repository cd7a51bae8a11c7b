"""A run's results as text, JSON and JUnit XML."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from flforensics.report.text import printable
from flforensics_conformance.runner import Result, Status

STALE = "this expected failure names no vector"
_STDERR_LINES = 12


def _counts(results: Sequence[Result]) -> dict[str, int]:
    count = Counter(result.status for result in results)
    return {
        "passed": count[Status.PASSED],
        "failed": count[Status.FAILED],
        "expected_failures": count[Status.EXPECTED_FAILURE],
    }


def _in_words(counts: dict[str, int]) -> str:
    shown = ((name, n) for name, n in counts.items() if n or name != "expected_failures")
    return ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in shown)


def _stderr(result: Result) -> list[str]:
    return [printable(line) for line in result.stderr.splitlines()[-_STDERR_LINES:]]


@dataclass(frozen=True)
class Report:
    results: Sequence[Result]
    stale: Sequence[str]

    @property
    def counts(self) -> dict[str, int]:
        counts = _counts(self.results)
        return counts | {"failed": counts["failed"] + len(self.stale)}

    @property
    def levels(self) -> dict[str, list[Result]]:
        return {level: list(each) for level, each in groupby(self.results, lambda r: r.case.level)}

    def lines(self) -> Iterator[str]:
        for result in self.results:
            if result.status is Status.FAILED and result.was_asked:
                yield printable(f"FAIL {result.case.id} ({', '.join(result.case.rules)})")
                yield f"  {printable(result.problem)}"
                yield from (f"  stderr| {line}" for line in _stderr(result))
        for problem, count in Counter(r.problem for r in self.results if not r.was_asked).items():
            yield f"FAIL {count} more, {problem}"
        yield from (f"FAIL {printable(entry)}\n  {STALE}" for entry in self.stale)
        for level, results in self.levels.items():
            yield f"{level:12} {_in_words(_counts(results))}"
        yield f"{'total':12} {_in_words(self.counts)}"

    def to_json(self) -> dict[str, Any]:
        failures = [
            {
                "level": result.case.level,
                "name": result.case.name,
                "rules": result.case.rules,
                "expected": result.status is Status.EXPECTED_FAILURE,
                "problem": result.problem,
                "stderr": result.stderr,
            }
            for result in self.results
            if result.status is not Status.PASSED
        ]
        levels = {level: _counts(results) for level, results in self.levels.items()}
        return {**self.counts, "levels": levels, "failures": failures, "stale": self.stale}

    def junit(self) -> bytes:
        root = Element("testsuites", _totals(self.counts))
        for level, results in self.levels.items():
            suite = SubElement(root, "testsuite", _totals(_counts(results)), name=level)
            for result in results:
                name, took = printable(result.case.name), f"{result.duration_s:.3f}"
                case = SubElement(suite, "testcase", classname=level, name=name, time=took)
                if result.status is not Status.PASSED:
                    kind = "failure" if result.status is Status.FAILED else "skipped"
                    detail = SubElement(case, kind, message=printable(result.problem))
                    detail.text = "\n".join(_stderr(result))
        if self.stale:
            totals, level = _totals({"failed": len(self.stale)}), "expected-failures"
            suite = SubElement(root, "testsuite", totals, name=level)
            for entry in self.stale:
                case = SubElement(suite, "testcase", classname=level, name=printable(entry))
                SubElement(case, "failure", message=STALE)
        indent(root)
        return bytes(tostring(root, encoding="utf-8", xml_declaration=True))


def _totals(counts: dict[str, int]) -> dict[str, str]:
    return {
        "tests": str(sum(counts.values())),
        "failures": str(counts["failed"]),
        "skipped": str(counts.get("expected_failures", 0)),
    }
