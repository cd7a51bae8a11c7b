import io
import os
import re
import runpy
from pathlib import Path

import cbor2
import pytest
from cddl_verifier import Validator
from specimens import encoded, specimens
from world import eventful_world

from flforensics.errors import DecodeError
from flforensics.records.rounds import Commitment
from flforensics.wire import cbor, cose, sealed
from flforensics.wire.frames import read_frames

ROOT = Path(__file__).parents[2]
CDDL = ROOT / "spec" / "records.cddl"


@pytest.fixture(scope="module")
def conforms():
    validator = Validator(CDDL)
    return lambda data, rule: validator.validate(data, root_type=rule).valid


def test_the_committed_file_is_what_the_script_gives():
    rules = runpy.run_path(str(ROOT / "scripts/make_cddl.py"))["rules"]
    assert CDDL.read_text() == "\n".join(rules()) + "\n", "run scripts/make_cddl.py"


def test_there_is_a_specimen_of_every_structure_and_envelope():
    assert set(re.findall(r"^([\w-]+) = (?:\{|sign1<)", CDDL.read_text(), re.M)) == set(specimens())


def test_real_values_conform(conforms):
    values = [(rule, value) for rule, both in specimens().items() for value in both]
    assert [rule for rule, value in values if not conforms(encoded(value), rule)] == []


@pytest.mark.parametrize("custodian", ["server", "witness", "registry", "validator-0"])
def test_whole_files_conform(conforms, custodian):
    frames = [frame for _, frame in read_frames(io.BytesIO(eventful_world().export()[custodian]))]
    assert conforms(cbor.encode(frames), "evidence-file")
    assert not conforms(cbor.encode([*frames[:3], frames[1]]), "evidence-file")


def test_proof_files_and_sealed_files_conform(conforms):
    proof = specimens()["inclusion-proof"][0].to_file()
    assert conforms(b"\x82" + proof, "proof-file")
    assert not conforms(b"\x82" + proof.replace(b"proof 1", b"proof 2"), "proof-file")
    stream = io.BytesIO()
    with sealed.sealing(stream, [eventful_world().authority.public_key], os.urandom):
        start = stream.getvalue()
    assert conforms(b"\x82" + start, "sealed-file")
    assert not conforms(b"\x82" + start, "proof-file")


def test_no_structure_takes_an_unknown_field(conforms):
    for rule, (value, _) in specimens().items():
        if not rule.startswith("signed-"):
            assert not conforms(cbor.encode(cbor2.loads(value.encode()) | {99: 0}), rule), rule


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("protected", {1: -8}),
        ("protected", {3: "application/flf.receipt.v1"}),
        ("protected", {3: "application/flf.commitment.v2"}),
        ("protected", {4: bytes(15)}),
        ("protected", {5: 0}),
        ("unprotected", {4: b"key"}),
        ("signature", bytes(63)),
        ("payload", {1: bytes(17)}),
        ("payload", {1: None}),
        ("payload", {2: 0}),
        ("payload", {2: True}),
        ("payload", {3: "Client"}),
        ("payload", {3: "client\n"}),
        ("payload", {3: "c" * 65}),
        ("payload", {10: -1}),
        ("payload", {11: 2**63}),
        ("payload", {11: 1.0}),
    ],
    ids=str,
)
def test_the_cddl_and_the_decoder_refuse_the_same(conforms, part, change):
    raw = specimens()["signed-commitment"][0].raw
    names = ("protected", "unprotected", "payload", "signature")
    parts = dict(zip(names, cbor2.loads(raw), strict=True))
    if part in ("protected", "payload"):
        changed = cbor2.loads(parts[part]) | change
        change = cbor.encode({key: value for key, value in changed.items() if value is not None})
    wrong = cbor.encode(list((parts | {part: change}).values()))
    assert not conforms(wrong, "signed-commitment")
    with pytest.raises(DecodeError):
        cose.parse(wrong, Commitment)
