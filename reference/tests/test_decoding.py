"""Any bytes either round-trip exactly or raise our own error."""

import io
import json
from contextlib import suppress
from functools import cache

import cbor2
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from specimens import encoded, specimens
from world import eventful_world, scan

from flforensics.errors import DecodeError, InputError
from flforensics.report import contents
from flforensics.wire import cbor, cose
from flforensics.wire.frames import read_frames


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


SCALARS = st.integers(-(2**64), 2**64 - 1) | st.binary() | st.text() | st.booleans()
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v) | st.dictionaries(st.integers(0, 2**64 - 1), v), max_leaves=8
)
EDITS = st.lists(
    st.tuples(st.integers(0, 2**16), st.integers(0, 2), st.binary(max_size=2)),
    min_size=1,
    max_size=3,
)
# Each CBOR type, and values that Python takes for those of another.
INTRUDERS = [None, True, 0, 1, -1, 1.0, 2**63, 2**64, b"", "", "X", [], [[]], {}, {1: 1}]
INTRUDERS += [[[], {}], ["kept", 0], cbor2.CBORTag(1, 0), cbor2.undefined]


def mutate(data, edits):
    for at, dropped, added in edits:
        at %= len(data) + 1
        data = data[:at] + added + data[at + dropped :]
    return data


def round_trip(specimen, data):
    """Decode as the specimen's type and encode again, or None if that is refused."""
    try:
        if not isinstance(specimen, cose.Signed):
            return type(specimen).decode(data).encode()
        signed = cose.parse(data, type(specimen.record))
    except DecodeError:
        return None
    protected = cbor.encode({1: -19, 3: signed.record.content_type, 4: signed.key_id})
    return cbor.encode([protected, {}, signed.record.encode(), data[-64:]])


@seeded(150)
@given(VALUES, EDITS, st.binary())
def test_values(value, edits, noise):
    data = cbor.encode(value)
    assert cbor.decode(data, cbor.any_value) == value
    for other in (mutate(data, edits), noise):
        with suppress(DecodeError):
            assert cbor.encode(cbor.decode(other, cbor.any_value)) == other


def test_every_record_type_round_trips():
    for rule, both in specimens().items():
        for value in both:
            assert round_trip(value, encoded(value)) == encoded(value), rule


@seeded(150)
@given(EDITS, st.binary())
def test_every_record_type_mutated(edits, noise):
    for rule, (_, value) in specimens().items():
        for data in (mutate(encoded(value), edits), noise):
            assert round_trip(value, data) in (data, None), rule


def test_every_field_with_a_value_of_every_type():
    for rule, (_, value) in specimens().items():
        fields = cbor2.loads(encoded(value))
        for key in range(len(fields)) if isinstance(fields, list) else fields:
            for intruder in INTRUDERS:
                changed = fields.copy()
                changed[key] = intruder
                data = cbor.encode(changed)
                assert round_trip(value, data) in (data, None), (rule, key)


@pytest.mark.parametrize("key", [True, 1.0, "1"])
def test_a_key_that_only_looks_like_one_is_refused(key):
    assert round_trip(specimens()["log-query"][0], cbor.encode({key: 0})) is None


@seeded(150)
@given(st.lists(st.sampled_from([0, 1, 23, 24, 255, 256, 65535, 65536]), max_size=3), EDITS)
def test_frames(sizes, edits):
    data = b"".join(cbor.encode(b"@" * size) for size in sizes)
    assert [len(frame) for _, frame in read_frames(io.BytesIO(data))] == sizes
    data = mutate(data, edits)
    with suppress(DecodeError):
        assert b"".join(cbor.encode(frame) for _, frame in read_frames(io.BytesIO(data))) == data


@pytest.mark.parametrize("data", ["00", "41", "58", "580100", "5900", "5affffffff", "5b", "5f40ff"])
def test_bad_frames(data):
    with pytest.raises(DecodeError):
        list(read_frames(io.BytesIO(bytes.fromhex(data))))


@cache
def files():
    return eventful_world().export()


@seeded(200)
@given(st.sampled_from(["server", "witness", "registry", "validator-0"]), EDITS, st.booleans())
def test_evidence_files(custodian, edits, cut):
    original = files()[custodian]
    data = original[: edits[0][0] % len(original)] if cut else mutate(original, edits)
    with suppress(InputError):
        file = scan(data)
        if file.damage is None:
            assert data.removesuffix(file.trailer.raw) in original
        assert all(line.isprintable() for line in contents.file_lines(file, None))
        shown = json.loads("".join(contents.encode_file_json(file, None)))
        assert len(shown["items"]) == file.item_count
