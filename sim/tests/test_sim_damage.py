"""Damage to evidence is never verified, never crashes the audit, and proves nothing."""

from dataclasses import replace
from io import BytesIO

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flforensics_sim import mutation
from flforensics_sim.scenario import named
from flforensics_sim.simulation import simulate


@pytest.fixture(scope="module")
def world():
    scenario = replace(named("key-rotation+not-a-number+false-time"), clients=4, rounds=2)
    return simulate(scenario, 1).world


def test_changed_cut_and_absent_files(world):
    files = {name: data for name, data in world.truth.files.items() if name != "validator-3"}
    counts, failures = mutation.sweep(files, world.authority.public_key, stride=101)
    assert failures == []
    assert counts["violated"] > 1000


def audit_with(world, custodian, items):
    party, stream = world.nodes[custodian].party, BytesIO()
    party.export(world.app.server.experiment, stream, items)
    files = {**world.truth.files, custodian: stream.getvalue()}
    return mutation.outcome(files, world.authority.public_key)


CUSTODIANS = st.sampled_from(["server", "witness", "registry", "validator-0"])


@settings(max_examples=400, derandomize=True, deadline=None)
@given(CUSTODIANS, st.randoms(use_true_random=False), st.integers(1, 255))
def test_a_rotten_store_exported_in_good_faith_convicts_nobody(world, custodian, rng, flip):
    items = list(world.nodes[custodian].party.items(world.app.server.experiment))
    index = rng.randrange(len(items))
    item = bytearray(items[index])
    item[rng.randrange(len(item))] ^= flip
    items[index] = bytes(item)
    assert audit_with(world, custodian, items) in ("violated", "unresolved")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(CUSTODIANS, st.randoms(use_true_random=False))
def test_lost_repeated_and_moved_items_convict_nobody(world, custodian, rng):
    items = list(world.nodes[custodian].party.items(world.app.server.experiment))
    for _ in range(rng.randint(1, 4)):
        item = items.pop(rng.randrange(len(items)))
        for _ in range(rng.randrange(3)):
            items.insert(rng.randint(0, len(items)), item)
    assert audit_with(world, custodian, items) not in ("proven", "crashed")
