"""The reference against each vector, and what it tells its users beyond what the specification
fixes: messages, the records that a finding cites, coverage, and the metrics of every audit.

Unlike the vectors, `reports.txt` is the reference's own output. After a change that is meant,
write it again with `make vectors`, and read the difference.
"""

import json
import re
from functools import cache
from pathlib import Path

import pytest

from flforensics_conformance.adapter.dispatch import answer
from flforensics_conformance.compare import difference
from flforensics_conformance.suite import load

PATH = Path(__file__).with_name("reports.txt")
CASES = load()


def lines(given):
    for step in given.get("steps", [given]):
        if "refused" in step:
            yield re.sub("(not valid CBOR).*", r"\1", step["message"])  # the rest is cbor2's
    for finding in given.get("findings", ()):
        cited = (finding["rule"], finding["client"], *finding["evidence"])
        yield f"{' '.join(filter(None, cited))}: {finding['message']}"
    for key, value in (given.get("coverage", {}) | given.get("metrics", {})).items():
        if key == "files":  # their hashes differ in every vector
            value = [file | {"content": len(file["content"])} for file in value]
        yield f"{key} = {json.dumps(value)}"


def told(given):
    shortened = (re.sub(r"\b([0-9a-f]{6})[0-9a-f]{26,}", r"\1", line) for line in lines(given))
    return [line.encode("unicode_escape").decode() for line in shortened]


@cache
def stored():
    blocks = (block.split("\n  ") for block in re.split(r"\n(?! )", PATH.read_text().strip()))
    return {name: rest for name, *rest in blocks}


def with_usual(own, usual):
    """Coverage is stored only where it differs from that of an honest run."""
    keys = {line.partition(" = ")[0] for line in own}
    return sorted([*own, *(line for line in usual if line.partition(" = ")[0] not in keys)])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_the_reference_gives_the_expected_answer_and_its_stored_report(case):
    given = json.loads(json.dumps(answer(case.request)))
    assert difference(case.expected, given) is None
    usual = stored()["usual"] if "verdict" in case.expected else []
    assert sorted(told(given)) == with_usual(stored().get(case.id, []), usual)


if __name__ == "__main__":
    said = {case.id: told(answer(case.request)) for case in CASES}
    usual = next(own for name, own in said.items() if name.startswith("audit/"))
    blocks = {"usual": usual} | {k: [s for s in own if s not in usual] for k, own in said.items()}
    PATH.write_text("".join("\n  ".join([k, *v]) + "\n" for k, v in blocks.items() if v))
