"""Verifying ahead in a second process changes an audit's speed, and nothing else."""

from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from world import eventful_world, scan

from flforensics.audit import audit
from flforensics.errors import InputError
from flforensics.records.registry import Hello
from flforensics.wire import cose, ed25519, verifier

SIGNER = ed25519.SeedSigner(bytes(32))


def claims(goods):
    raws = (cose.sign(Hello(at.to_bytes(32)), SIGNER).raw for at in range(len(goods)))
    pairs = zip(raws, goods, strict=True)
    raws = [raw if good else raw[:-9] + bytes(9) for raw, good in pairs]
    cose._SHARED.by_raw.clear()
    return [(cose.parse(raw, Hello), SIGNER.public_key) for raw in raws]


def test_it_confirms_just_the_good_signatures_of_the_settled_rounds(monkeypatch):
    goods = [at % 3 != 0 for at in range(3 * verifier.WORTH_A_PROCESS)]
    every, size = claims(goods), verifier.WORTH_A_PROCESS
    monkeypatch.setattr(ed25519, "verify", lambda *_: False)
    with closing(verifier.Verifier()) as ahead:
        for number in range(3):
            ahead.submit(number, every[number * size : (number + 1) * size])
        ahead.settle(1)
    assert [signed.is_signed_by(key) for signed, key in every] == goods[: 2 * size] + [False] * size
    assert not every[1][0].is_signed_by(ed25519.SeedSigner(b"x" * 32).public_key)


def test_what_a_dead_process_leaves_is_verified_here(monkeypatch):
    monkeypatch.setattr(verifier.sys, "executable", "/bin/false")
    goods = [at != 7 for at in range(verifier.WORTH_A_PROCESS)]
    every = claims(goods)
    with closing(verifier.Verifier()) as ahead:
        ahead.submit(1, every)
        ahead.submit(2, every)
        ahead.settle(2)
    assert [signed.is_signed_by(key) for signed, key in every] == goods


@pytest.fixture(scope="module")
def run():
    world = eventful_world()
    return world.export(), world.authority.public_key


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(0, 1, exclude_max=True))
def test_a_changed_witness_file_audits_the_same_with_it_and_without(run, place):
    files, authority = run
    changed = bytearray(files["witness"])
    changed[int(place * len(changed))] ^= 1

    def audited(threshold):
        cose._SHARED.by_raw.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(verifier, "WORTH_A_PROCESS", threshold)
            both = (files | {"witness": bytes(changed)}).items()
            try:
                return audit([scan(data, name) for name, data in both], authority).to_json()
            except InputError as error:
                return {"verdict": str(error)}

    assert audited(0) == (alone := audited(10**9))
    assert alone["verdict"] != "verified"
