"""A quick, seeded part of `benchmarks/detection.py`: `flf.peer` on real SGD updates."""

from dataclasses import replace

import pytest
from detection import run_screened, run_unscreened
from numpy_federation import (
    FederationConfig,
    NumpyFederation,
    add_outlier_site,
    load_datasets,
    sample_config,
)

from flforensics.aggregation.peer import PeerDetector

DATASET_NAME = "fashion-mnist"


@pytest.fixture(scope="module")
def dataset():
    return load_datasets()[DATASET_NAME]


def test_largest_iid_site_is_accused_by_mad_and_never_flagged_by_peer(dataset):
    config = FederationConfig(0, DATASET_NAME, (60, 90, 150, 240, 400, 1097), alpha=None)
    counts = run_unscreened(NumpyFederation(config, dataset)).counts_by_detector
    assert "5" in counts["mad"].get_accused()
    assert not counts["flf.peer"].flagged


@pytest.mark.parametrize("seed", range(12))
def test_no_honest_site_is_accused(dataset, seed):
    config = replace(sample_config(seed, [DATASET_NAME]), round_count=10)
    federation = NumpyFederation(add_outlier_site(config) if seed % 3 == 0 else config, dataset)
    unscreened = run_unscreened(federation)
    screened = run_screened(federation, PeerDetector(), unscreened)
    for result in (unscreened, screened):
        assert result.counts_by_detector["flf.peer"].get_accused() == set()
    assert screened.accuracy >= unscreened.accuracy - 0.01


@pytest.mark.parametrize("has_centered_inputs", [False, True])
@pytest.mark.parametrize("has_hidden_layer", [False, True])
def test_site_with_opposite_class_balance_is_not_flagged(
    dataset, has_hidden_layer, has_centered_inputs
):
    """With a low learning rate, the site opposes all its peers in every round."""
    config = FederationConfig(
        3,
        DATASET_NAME,
        (200,) * 8,
        None,
        class_count=2,
        has_hidden_layer=has_hidden_layer,
        has_centered_inputs=has_centered_inputs,
        learning_rate=0.002,
        outlier_site=0,
    )
    assert (
        not run_unscreened(NumpyFederation(config, dataset)).counts_by_detector["flf.peer"].flagged
    )


@pytest.mark.parametrize("attack", ["sign flip", "boost x100", "gaussian"])
def test_only_the_attacker_is_accused(dataset, attack):
    sample_counts = (200, 100, 150, 200, 200, 250, 300, 400)
    config = FederationConfig(0, DATASET_NAME, sample_counts, None, has_centered_inputs=True)
    federation = NumpyFederation(config, dataset)
    unscreened = run_unscreened(federation, {0: attack})
    screened = run_screened(federation, PeerDetector(), unscreened, {0: attack})
    assert screened.counts_by_detector["flf.peer"].get_accused() == {"0"}
