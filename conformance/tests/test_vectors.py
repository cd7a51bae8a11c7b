"""The stored vectors against their generator."""

import importlib
import json
import re

import pytest

from flforensics_conformance.adapter.dispatch import OPERATIONS, answer
from flforensics_conformance.generate.plain import cddl
from flforensics_conformance.generate.plain.cbor import cbor
from flforensics_conformance.generate.plain.records import names, struct
from flforensics_conformance.generate.writer import write_level
from flforensics_conformance.suite import VECTORS, load
from flforensics_conformance.vector import LEVELS

CASES = load()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("level", LEVELS)
def test_the_stored_vectors_are_what_the_generator_gives(level, tmp_path):
    module = importlib.import_module(f"flforensics_conformance.generate.{level}")
    write_level(tmp_path, level, list(module.vectors()))
    stored = contents(VECTORS)
    changed = [name for name, data in contents(tmp_path).items() if stored.get(name) != data]
    assert changed == [], "run `make vectors`"


def test_nothing_else_is_stored():
    levels = {f"{level}.json" for level in LEVELS}
    used = set(re.findall(r'"(files/[^"]+)"', json.dumps([case.stored for case in CASES])))
    assert set(contents(VECTORS)) == levels | used


def test_each_operation_has_vectors_and_is_documented():
    pages = "".join(page.read_text(encoding="utf-8") for page in VECTORS.parent.glob("*.md"))
    assert {case.stored["request"]["op"] for case in CASES} == set(OPERATIONS)
    assert [op for op in OPERATIONS if f"`{op}`" not in pages] == []


def test_each_map_and_envelope_has_positive_and_negative_vectors():
    text = cddl.PATH.read_text(encoding="utf-8")
    rules = set(re.findall(r"^([\w-]+) =\s+(?:\{|sign1<|signed-)", text, re.M))
    for negative in (False, True):
        cases = (case for case in CASES if case.level == "record" and case.negative == negative)
        assert {case.stored["request"]["rule"] for case in cases} == rules


@pytest.mark.parametrize(("count", "key"), [(65_536, "valid"), (65_537, "refused")])
def test_the_limit_on_the_invited(count, key):
    """So many different names would make a vector as large as all the others of its level."""
    opening = cbor(struct("opening", invited=names(count)))
    assert key in answer({"op": "record_check", "rule": "opening", "runs": [[opening.hex(), 1]]})
