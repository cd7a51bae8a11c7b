"""The `flf.peer` detector: its rounding bounds, its replay, and accusations in an audit."""

import tracemalloc
from dataclasses import replace
from importlib.metadata import EntryPoint

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_replay import codes, replayed
from world import World, shifted

from flforensics.aggregation import detector as detector_module
from flforensics.aggregation import fedavg
from flforensics.aggregation.detector import is_detector_calibrated
from flforensics.aggregation.mad import MadDetector
from flforensics.aggregation.peer import REASONS, PeerDetector
from flforensics.aggregation.updates import Update
from flforensics.report.text import audit_lines


def create_updates(deltas, counts):
    pairs = enumerate(zip(deltas, counts, strict=True))
    return [Update(str(index), {"w": delta}, count, None) for index, (delta, count) in pairs]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.integers(0, 2**32),
    st.lists(st.sampled_from([0, 1e-170, 1e-100, 1, -1, 8, -48, 1e100, 1e300]), max_size=9),
)
def test_assessment_is_within_bounds_in_any_summation_order(seed, scales):
    rng, base = np.random.default_rng(seed), {"w": np.zeros(500)}
    shared = rng.normal(size=500)
    deltas = [scale * (shared + rng.choice([0, 1]) * rng.normal(size=500)) for scale in scales]
    counts = rng.choice([1e-6, 1, 1, 1, 50, 9e12], len(scales)).tolist()
    lows, highs = PeerDetector().bounds(base, create_updates(deltas, counts), {}, {})
    order = rng.permutation(500)
    reordered = create_updates([delta[order] for delta in deltas], counts)[::-1]
    assessments = PeerDetector().assess(base, reordered, {})[::-1]
    for low, actual, high in zip(lows, assessments, highs, strict=True):
        assert low.flagged <= actual.flagged <= high.flagged
        assert np.all(np.diff([low.scores, actual.scores, high.scores], axis=0) >= 0)
        assert high.scores == pytest.approx(low.scores, rel=1e-9, abs=1e-9)


def test_memory_is_bounded_for_a_large_model():
    base = {"w": np.zeros(2_000_000, np.float32)}
    updates = create_updates([np.ones(2_000_000, np.float32)] * 10, [1] * 10)
    tracemalloc.start()
    try:
        PeerDetector().assess(base, updates, {})
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 16_000_000  # less than one delta in float64


def run_world(detector, last_step, counts=(10,) * 5):
    """Run three screened rounds in which the last of five clients moves by `last_step`."""
    world = World(5).start(3, detector.name, screening=True)
    for _ in range(3):
        world.open()
        intake, steps = world.intake(), (1, 1.01, 1.02, 1.03, last_step)
        for client, step, count in zip(world.clients, steps, counts, strict=True):
            intake.offer(world.reply(client, shifted(world.model, step), count))
        world.model = fedavg.fedavg(world.model, intake.select(detector))
        intake.conclude(world.model)
    return replayed(world.finish())


def get_labels(audit):
    return {line.split()[0] for line in audit_lines(audit) if line.strip()}


@pytest.mark.parametrize(("last_step", "reason"), [(30, REASONS[0]), (-1, REASONS[1])])
def test_calibrated_detector_accuses_and_flags_replay(monkeypatch, last_step, reason):
    monkeypatch.setattr(PeerDetector, "is_calibrated", True)
    audit = run_world(PeerDetector(), last_step)
    assert (audit.verdict, audit.scope) == ("verified", "computation")
    expected = {"client": "client-4", "rounds": [1, 2, 3], "assessed": 3, "reasons": {reason: 3}}
    assert (audit.coverage.accused, audit.coverage.uncalibrated_flags) == ([expected], [])
    assert "Accused" in get_labels(audit)


def test_long_update_of_large_site_is_not_flagged():
    audit = run_world(PeerDetector(), 500, counts=(10, 10, 10, 10, 5000))
    assert (audit.scope, audit.findings) == ("computation", [])


def test_counts_that_round_when_committed_replay():
    audit = run_world(PeerDetector(), 10, counts=(1e-6, 1e-6, 1e-6, 1e-6, 1.4e-6))
    assert (audit.verdict, audit.scope) == ("verified", "computation")


@pytest.mark.parametrize("index", [0, 4])
def test_invented_or_withheld_flag_is_proven(index):
    class FalseDetector(PeerDetector):
        def assess(self, parameters, updates, streaks):
            assessments = super().assess(parameters, updates, streaks)
            assessments[index] = replace(assessments[index], flagged=index == 0)
            return assessments

    audit = run_world(FalseDetector(), 30)
    assert (audit.verdict, codes(audit)) == ("violated", {"flag_false"})


class UnknownDetector(PeerDetector):
    name = "flf.peer with other settings"


@pytest.mark.parametrize("detector", [MadDetector(), UnknownDetector()])
def test_uncalibrated_detector_accuses_nobody(detector):
    audit = run_world(detector, 30)
    assert audit.to_json()["coverage"]["accused"] == []
    assert [entry["client"] for entry in audit.coverage.uncalibrated_flags] == ["client-4"]
    assert get_labels(audit) & {"Accused", "Flagged"} == {"Flagged"}


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("flforensics.aggregation.peer:PeerDetector", True),
        ("flforensics.aggregation.mad:MadDetector", False),
        ("flforensics.absent_module:Detector", False),
    ],
)
def test_plugin_is_calibrated_only_if_it_loads_and_declares_it(monkeypatch, target, expected):
    monkeypatch.setattr(PeerDetector, "is_calibrated", True)
    entry_point = EntryPoint("own", target, detector_module.ENTRY_POINTS)
    monkeypatch.setattr(detector_module, "entry_points", lambda **_: [entry_point])
    assert is_detector_calibrated("own") is expected


def test_default_detector_cannot_accuse():
    assert not is_detector_calibrated(PeerDetector().name)
