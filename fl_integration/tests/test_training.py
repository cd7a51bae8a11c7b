"""Networks, the optimiser, splits and attacks."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch_world import FASHION, blobs, fashion, network, same

from flforensics.errors import InputError
from flforensics_flower.experiment.local import LocalRound
from flforensics_flower.experiment.settings import read_settings
from flforensics_flower.experiment.trial import Trial
from flforensics_flower.training import attacks
from flforensics_flower.training.datasets import Data
from flforensics_flower.training.networks import lenet, resnet, weights_of
from flforensics_flower.training.sgd import Samples, logits, train
from flforensics_flower.training.split import dirichlet_split, iid_split, root_rows

LABELS = np.arange(3000) % 10


def test_lenet_computes_tanh_and_average_pooling():
    ours, images = lenet(), torch.randn(5, 1, 28, 28)
    plain = nn.Sequential(*ours)
    plain[1] = plain[3] = nn.Sequential(nn.Tanh(), nn.AvgPool2d(2))
    assert torch.allclose(ours(images), plain(images), atol=1e-6)


def test_resnet_learns_in_bfloat16_with_augmentation():
    torch.manual_seed(0)
    labels = torch.arange(16) % 2
    images, net = torch.randn(16, 3, 16, 16) + labels[:, None, None, None], resnet(2)
    options = {"epochs": 4, "rate": 0.01, "batch": 16, "seed": 0, "augment": True, "bfloat16": True}
    first, second = (train(net, Samples(images, labels), **options) for _ in range(2))
    assert second < first / 2
    assert logits(net, images).shape == (16, 2)


def test_the_optimiser_is_the_papers():
    ours, theirs, samples = network(), network(), blobs(0)
    train(ours, samples, epochs=3, rate=0.1, batch=90, seed=0)
    optimiser = torch.optim.SGD(theirs.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    for _ in range(3):
        optimiser.zero_grad()
        nn.functional.cross_entropy(theirs(samples.inputs), samples.labels).backward()
        optimiser.step()
    expected = weights_of(theirs)
    assert all(np.allclose(t, expected[name], atol=1e-6) for name, t in weights_of(ours).items())


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(2, 20), st.floats(0.2, 100), st.integers(0, 2**32 - 1))
def test_a_split_gives_out_each_sample_once_and_everyone_32(clients, alpha, seed):
    for parts in (dirichlet_split(LABELS, clients, alpha, seed), iid_split(3000, clients, seed)):
        assert sorted(np.concatenate(parts)) == list(range(3000))
        assert len(parts) == clients and min(map(len, parts)) >= 32


def test_a_small_alpha_gives_narrow_clients():
    def top_share(alpha):
        parts = dirichlet_split(LABELS, 10, alpha, 0)
        return np.mean([np.bincount(LABELS[rows]).max() / len(rows) for rows in parts])

    assert top_share(100) < 0.2 < 0.4 < top_share(0.1)
    for clients, message in ((94, "cannot give each"), (90, "raise alpha")):
        with pytest.raises(InputError, match=message):
            dirichlet_split(LABELS, clients, 0.01, 0)


def test_the_root_set_is_balanced_and_no_clients():
    assert list(np.bincount(LABELS[root_rows(LABELS, 500, 0)])) == [50] * 10
    trial = Trial(read_settings("mnist"), Data(np.arange(3000)[:, None], LABELS, LABELS, LABELS))
    assert len(set(np.concatenate(trial.shares))) == 2500
    assert not set(np.concatenate(trial.shares)) & set(trial._root_rows)


def test_label_flip():
    flipped = attacks.flip_labels(Samples(torch.zeros(5), torch.arange(5)), 5, 1, 0)
    assert flipped.labels.tolist() == [1, 1, 3, 3, 0]


@pytest.mark.parametrize(
    ("shape", "place", "corner", "bright"),
    [
        ("square", "bottom-right", (5, 5), "111111111"),
        ("checker", "top-right", (0, 5), "101010101"),
        ("cross", "centre", (2, 2), "010111010"),
        ("square", "bottom-left", (5, 0), "111111111"),
    ],
)
def test_triggers(shape, place, corner, bright):
    marked = attacks.Trigger(shape, 3, place).on(torch.zeros(1, 1, 8, 8))[0, 0]
    patch = marked[corner[0] : corner[0] + 3, corner[1] : corner[1] + 3]
    assert patch.flatten().tolist() == [2 * int(digit) - 1 for digit in bright]
    assert marked.count_nonzero() == 9


def test_a_backdoor_marks_and_relabels_the_same_samples():
    clean = Samples(torch.zeros(1000, 1, 4, 4), torch.ones(1000, dtype=torch.int64))
    planted = attacks.plant_backdoor(clean, attacks.Trigger(), 0, 0.3, 0)
    is_marked = planted.mark(planted.inputs, torch.arange(1000)).flatten(1).any(1)
    assert torch.equal(is_marked, planted.labels == 0)
    assert 250 < is_marked.sum() < 350


class Client:
    """Client 1's first update, in a federation of 20 on the demo's images."""

    def __init__(self, attackers, *changes, client=1):
        changes = (f"data={FASHION}", f"attackers={attackers}", "training.epochs=1", *changes)
        self.trial = trial = Trial(read_settings("mnist", changes=changes), fashion())
        base = weights_of(net := trial.network())
        self.model, self.loss = LocalRound(trial, net, 1, base).update(client)
        self.delta = np.concatenate([(self.model[name] - base[name]).ravel() for name in base])
        self.norm = np.linalg.norm(self.delta)


def test_replacement_lying_and_stealth():
    honest, attack = Client("{}"), '{1 = "backdoor"}'
    plain, boosted = Client(attack, "backdoor.gamma=1"), Client(attack)
    assert np.allclose(boosted.delta, 3 * plain.delta, atol=1e-6)
    lying, stealthy = Client(attack, "evasion.lying=true"), Client(attack, "evasion.stealth=true")
    assert same(lying.model, boosted.model) and lying.loss == honest.loss != boosted.loss
    assert np.allclose(stealthy.delta, plain.delta * honest.norm / plain.norm, atol=1e-6)


def test_an_intermittent_attacker_is_honest_in_between():
    honest, seen = Client("{}"), set()
    for activity in (0.05, 0.95):
        client = Client('{1 = "flip"}', f"evasion.activity={activity}")
        rounds = client.trial.attacking[1]
        assert len(rounds) == activity * 20
        assert same(client.model, honest.model) == (1 not in rounds)
        seen.add(1 in rounds)
    assert seen == {True, False}


def test_colluders_send_the_same_shifted_mean():
    pair = '{1 = "little", 2 = "little"}'
    honest = np.array([Client("{}", client=client).delta for client in (1, 2)])
    expected = honest.mean(0) - 1.5 * honest.std(0, ddof=1)
    assert all(np.allclose(Client(pair, client=c).delta, expected, atol=1e-6) for c in (1, 2))


def test_clipping_and_noise():
    clipped = Client("{}", "privacy.clip=0.01")
    noisy = Client("{}", "privacy.clip=0.01", "privacy.noise=2")
    assert clipped.norm == pytest.approx(0.01, rel=1e-3)
    assert (noisy.delta - clipped.delta).std() == pytest.approx(0.02, rel=0.02)
