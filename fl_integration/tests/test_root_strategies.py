"""FLTrust and FLTG."""

import numpy as np
import pytest
from flower_world import tensors
from torch_world import NETWORK, blobs, initial, network, root_set, training

from flforensics_flower.training.networks import load_weights, weights_of
from flforensics_flower.training.root_set import NETWORK_VARIABLE
from flforensics_flower.training.root_strategies import FLTG, FLTrust
from flforensics_flower.training.sgd import accuracy, train

SCHEDULE = {"epochs": 2, "rate": 0.05, "batch": 16}


def test_weights():
    deltas, root = np.array([[3.0, 4], [0, 9], [-1, 0], [5, 0], [4, -3]]), np.array([2.0, 0])
    fltrust, fltg = (cls(root_set(), **SCHEDULE) for cls in (FLTrust, FLTG))
    for strategy in (fltrust, fltg):
        assert strategy.trust(deltas, root, None) == pytest.approx([0.6, 0, 0, 1, 0.8])
    # Of those kept, the last is least like the last step, and so the reference.
    assert fltg.trust(deltas, root, np.array([0.0, 1])) == pytest.approx([1, 0, 0, 0.2, 0])


def test_an_update_gets_the_root_updates_length_and_an_opposed_one_no_weight():
    base = weights_of(net := network())
    train(net, blobs(99), **SCHEDULE, seed=1)
    root, names = weights_of(net), [name for name, _ in net.named_parameters()]
    long, opposed = (root | {n: base[n] + k * (root[n] - base[n]) for n in names} for k in (50, -1))
    combined = FLTrust(root_set(), **SCHEDULE).combine(1, base, [long, opposed])
    assert all(np.allclose(combined[name], root[name], atol=1e-5) for name in root)
    assert FLTrust(root_set(), **SCHEDULE).combine(1, base, [opposed]) is None


@pytest.mark.parametrize("cls", [FLTrust, FLTG])
def test_it_withstands_flippers_and_is_replayed(world, monkeypatch, cls):
    monkeypatch.setenv(NETWORK_VARIABLE, NETWORK)
    app = {"train": training(flippers=(0, 1, 2)), "arrays": initial, "nodes": 5}
    outcome = world.run(cls(root_set(), **SCHEDULE), 3, **app)
    load_weights(net := network(), tensors(outcome.result.arrays))
    assert accuracy(net, blobs(50).inputs, blobs(50).labels) > 0.85
    audit = world.replay(outcome.audit.coverage.experiment)
    assert (audit.verdict, audit.scope) == ("verified", "computation"), audit.findings


@pytest.mark.parametrize("cls", [FLTrust, FLTG])
@pytest.mark.parametrize(("shift", "expected"), [(0, None), (1e-4, "disputed")])
def test_only_rounding_is_a_match(world, monkeypatch, cls, shift, expected):
    """One tensor of the output differs in its last bits, and one element by `shift` more."""
    monkeypatch.setenv(NETWORK_VARIABLE, NETWORK)
    combine = FLTrust.combine

    def combine_differently(*arguments):
        model = combine(*arguments)
        name, tensor = next(iter(model.items()))
        tensor = np.nextafter(tensor, np.float32(np.inf))
        tensor.flat[0] += shift
        return model | {name: tensor}

    with monkeypatch.context() as server:
        server.setattr(FLTrust, "combine", combine_differently)
        run = world.run(cls(root_set(), **SCHEDULE), 1, train=training(), arrays=initial)
    audit = world.replay(run.audit.coverage.experiment)
    strengths = [f.strength for f in audit.findings if f.code == "aggregation_false"]
    assert (audit.scope, strengths) == ("computation", [expected] if expected else [])
    assert audit.coverage.largest_deviation["deviation"] > 0


def test_another_result_is_disputed(world, monkeypatch):
    monkeypatch.setenv(NETWORK_VARIABLE, NETWORK)
    with monkeypatch.context() as server:
        server.setattr(FLTrust, "trust", lambda _, deltas, *__: np.ones(len(deltas)))
        audit = world.run(FLTrust(root_set(), **SCHEDULE), train=training(), arrays=initial).audit
    found = world.replay(audit.coverage.experiment).findings
    assert ("disputed", "aggregation_false") in {(f.strength, f.code) for f in found}
