"""The probe detector: what it flags, and what an auditor makes of its flags."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from flower_world import flf
from flwr.serverapp.strategy import FedAvg
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_world import NETWORK, blobs, fashion, initial, network, root_set, training

from flforensics.aggregation.updates import Update
from flforensics.errors import InputError
from flforensics_flower import ForensicStrategy
from flforensics_flower.probe import REASONS, ProbeDetector
from flforensics_flower.training import attacks
from flforensics_flower.training.datasets import inputs_of
from flforensics_flower.training.networks import lenet, load_weights, weights_of
from flforensics_flower.training.root_set import NETWORK_VARIABLE
from flforensics_flower.training.sgd import Samples, train

FLIPPER, BACKDOOR, NARROW = range(3)


@pytest.fixture(scope="module")
def image_round():
    """A base, and nine updates. One honest client holds only three classes."""
    data = fashion()
    inputs, labels = torch.from_numpy(inputs_of(data.x_train)), torch.from_numpy(data.y_train)
    torch.manual_seed(0)
    net = lenet()
    train(net, Samples(inputs[:5000], labels[:5000]), epochs=2, rate=0.03, batch=64, seed=0)
    base, updates = weights_of(net), []
    for client, rows in enumerate(torch.arange(5000).tensor_split(9)):
        rows = torch.nonzero(labels[:2000] < 3)[:, 0] if client == NARROW else rows
        samples = Samples(inputs[rows], labels[rows])
        if client == FLIPPER:
            samples = attacks.flip_labels(samples, 10, 1, 0)
        if client == BACKDOOR:
            trigger = attacks.Trigger("square", 3, "top-left")
            samples = attacks.plant_backdoor(samples, trigger, 7, 0.3, 0)
        load_weights(net, base)
        loss = train(
            net, samples, epochs=10 if client == BACKDOOR else 4, rate=0.03, batch=64, seed=client
        )
        updates.append(Update(f"client-{client}", weights_of(net), len(rows), loss))
    return ProbeDetector.on(net, inputs[5000:], labels[5000:]), base, updates


def test_it_flags_the_attackers_and_not_a_client_with_few_classes(image_round):
    detector, base, updates = image_round
    judged = detector.assess(base, updates, {})
    assert [at for at, each in enumerate(judged) if each.flagged] == [FLIPPER, BACKDOOR]
    assert detector.explain(judged[FLIPPER].scores) in REASONS[:2]
    assert judged[BACKDOOR].scores[3] >= 1 > judged[FLIPPER].scores[3]


def test_nothing_that_a_client_reports_counts(image_round):
    detector, base, updates = image_round
    lying = [replace(update, samples=10**9, loss=-at) for at, update in enumerate(updates[:4])]
    assert detector.assess(base, lying, {}) == detector.assess(base, updates[:4], {})


def trained_on_blobs(count):
    updates = []
    for client in range(count):
        train(net := network(), blobs(client), epochs=2, rate=0.05, batch=16, seed=client)
        updates.append(Update(str(client), weights_of(net), 90, 0.1))
    return weights_of(network()), updates


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(width=32), st.sampled_from(["0.weight", "1.running_var", "3.bias"]))
def test_no_weights_break_it_or_turn_it_on_the_others(value, name):
    base, (first, *honest) = trained_on_blobs(5)
    crafted = replace(first, model=first.model | {name: np.full_like(first.model[name], value)})
    detector = ProbeDetector(root_set())
    judged = detector.assess(base, [crafted, *honest], {})
    assert all(0 <= score <= 10 for each in judged for score in each.scores)
    assert not any(each.flagged for each in judged[1:])
    must, may = detector.bounds(base, [crafted, *honest], {}, {})
    assert must[0].scores[0] <= judged[0].scores[0] <= may[0].scores[0]


def test_updates_that_change_nothing_and_rounds_of_two_are_not_flagged():
    base, updates = trained_on_blobs(2)
    for case in (updates, [replace(updates[0], model=base)] * 4, []):
        assert not any(each.flagged for each in ProbeDetector(root_set()).assess(base, case, {}))


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (np.zeros((4, 3)), [0, 1, 2], "one whole number"),
        (np.zeros((4, 3)), [0, 0, 0, 0], "two classes"),
        (np.full((2, 3), np.nan), [0, 1], "finite"),
        (np.zeros((2, 5)), [0, 1], "cannot take inputs of 5"),
        (np.zeros((2, 3)), [0, 3], "one logit for each class"),
    ],
)
def test_bad_root_sets(inputs, labels, message):
    with pytest.raises(InputError, match=message):
        ProbeDetector.on(network(), inputs, labels)


def run(world, detector=None, rounds=4):
    detector = detector or ProbeDetector(root_set())
    strategy = ForensicStrategy(FedAvg(), screening=True, detector=detector)
    return world.run(strategy, rounds, train=training(), arrays=initial, nodes=5).audit


def test_repeated_flags_are_replayed_and_explained_without_accusation(world, monkeypatch):
    monkeypatch.setenv(NETWORK_VARIABLE, NETWORK)
    public = run(world).coverage
    accusation = {"client": "client-0", "rounds": [1, 2, 3, 4], "assessed": 4, "reasons": {}}
    assert (public.accused, public.uncalibrated_flags) == ([], [accusation])
    private = world.replay(public.experiment)
    assert (private.verdict, private.scope) == ("verified", "computation"), private.findings
    [reasons] = [each["reasons"] for each in private.coverage.uncalibrated_flags]
    assert sum(reasons.values()) == 4 and reasons.keys() <= set(REASONS[:2])

    folder, page = world.scratch / f"{public.experiment}-private", world.scratch / "page.html"
    keys = ("--federation", world.federation.folder)
    done = flf("audit", folder, "--trust", folder / "trust.pub", *keys, "--html", page)
    for text in (" ".join(done.stdout.split()), page.read_text()):
        assert "was flagged in 4 of its 4 rounds" in text
        assert all(reason in text for reason in reasons)
        assert "not known to be calibrated" in text
        assert "Accused" not in text and "accuses" not in text


def test_calibration_lookup_does_not_import_torch():
    program = (
        "import sys; from flforensics.aggregation import detector; "
        "print(detector.detector_class('probe').name, detector.is_detector_calibrated('probe'), "
        "'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["probe", "False", "False"]


def test_two_flags_are_no_accusation(world):
    audit = run(world, rounds=2)
    assert (len(audit.findings), audit.coverage.uncalibrated_flags) == (2, [])


@pytest.mark.parametrize("client", ["client-0", "client-1"])
def test_a_flag_withheld_or_invented_is_disputed(world, monkeypatch, client):
    class Biased(ProbeDetector):
        def assess(self, parameters, updates, streaks):
            judged = zip(updates, super().assess(parameters, updates, streaks), strict=True)
            return [replace(a, flagged=a.flagged != (u.client == client)) for u, a in judged]

    monkeypatch.setenv(NETWORK_VARIABLE, NETWORK)
    audit = world.replay(run(world, Biased(root_set()), 1).coverage.experiment)
    found = [(f.strength, f.code, f.client) for f in audit.findings if f.strength != "statistical"]
    assert (audit.verdict, found) == ("unresolved", [("disputed", "flag_false", client)])


def test_evidence_cannot_name_the_code_that_an_auditor_runs(world, monkeypatch):
    monkeypatch.delenv(NETWORK_VARIABLE, raising=False)
    samples = root_set()
    samples.settings = tuple(
        each.replace(value=NETWORK) if each.name == "flf.network" else each
        for each in samples.settings
    )
    audit = world.replay(run(world, ProbeDetector(samples), 1).coverage.experiment)
    [finding] = [f for f in audit.findings if f.strength != "statistical"]
    assert (audit.verdict, finding.code) == ("unresolved", "replay_unavailable")
    assert NETWORK_VARIABLE in finding.message


def test_five_flags_lower_the_threshold_of_the_margin_alone():
    class Scripted(ProbeDetector):
        def _signals(self, base, updates):
            return [[update.loss, 0.9, 0.9] for update in updates]

    detector, streaks, flags = Scripted(None), {}, []
    for margin in (1, 1, 0.9, 1, 1, 0.9, 1, 0.9, 0.69, 0.7):
        [judged] = detector.assess({}, [Update("a", {}, 1, margin)], streaks)
        streaks = {"a": judged.streak}
        flags.append(int(judged.flagged))
    assert flags == [1, 1, 0, 1, 1, 0, 1, 1, 0, 1]
    [must], [may] = detector.bounds({}, [Update("a", {}, 1, 0.8)], {"a": 4}, {"a": 5})
    assert (must.flagged, may.flagged) == (False, True)
