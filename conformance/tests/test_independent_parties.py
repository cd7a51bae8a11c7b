"""Tools that others wrote agree with the vectors."""

import json
import re
import subprocess
from pathlib import Path

import cbor2
import pytest
from cddl_verifier import Validator

from flforensics_conformance.adapter.wire import content
from flforensics_conformance.generate.plain import cddl
from flforensics_conformance.suite import load

CWT_PYTHON = Path(__file__).parents[2] / "build/cwt/bin/python"
CASES = load(levels=["record"])


def without_repeats(field):
    if not isinstance(field, list):
        return field
    return list({cbor2.dumps(element): element for element in field}.values())


@pytest.fixture(scope="module")
def conforms():
    whole = Validator(cddl.PATH)
    lengths = Validator(re.sub(r"\[(\d+\*\d+) .*?\]", r"[\1 any]", cddl.PATH.read_text("utf-8")))

    def conforms(case):
        data, rule = content(case.request), case.request["rule"]
        checks = [(whole, data)]
        if len(data) > 10**7:
            # It takes minutes over 65,536 equal elements, so it gets the count and each one apart.
            short = {key: without_repeats(field) for key, field in cbor2.loads(data).items()}
            checks = [(whole, cbor2.dumps(short)), (lengths, data)]
        return all(schema.validate(item, root_type=rule).valid for schema, item in checks)

    return conforms


def test_cddl_verifier_accepts_every_positive_vector(conforms):
    positive = [case for case in CASES if not case.negative]
    assert len(positive) > 300
    assert [case.name for case in positive if not conforms(case)] == []


def test_cddl_verifier_refuses_what_is_absent_unknown_or_past_a_limit(conforms):
    defects = ("-is-absent", "unknown", "-its-limit", "-of-length-", "-of-another-type")
    negative = [c for c in CASES if c.negative and any(defect in c.name for defect in defects)]
    assert len(negative) > 600
    assert [case.name for case in negative if conforms(case)] == []


@pytest.mark.skipif(not CWT_PYTHON.exists(), reason="needs `make cwt`")
def test_cwt_verifies_each_signed_record_and_no_tampered_one():
    tampered = ("signature-changed", "payload-changed", "signed-over-the-payload-alone")
    signed = [case for case in CASES if "id" in case.expected]
    cases = [case for case in signed if not case.negative or case.name.endswith(tampered)]
    asked = [[c.request["public_key"], c.expected["key_id"], c.request["bytes"]] for c in cases]
    command = [CWT_PYTHON, "-I", Path(__file__).with_name("cwt_verify.py")]
    done = subprocess.run(command, input=json.dumps(asked), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [not case.negative for case in cases]
    assert len(cases) > 2 * len(cddl.signed())
