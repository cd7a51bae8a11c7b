"""Seeded federations that train with SGD in NumPy, for measuring detectors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flforensics.aggregation.detector import Detector
from flforensics.aggregation.updates import Update
from flforensics.wire.model import Model

FASHION_MNIST_PATH = (
    Path(__file__).parents[1] / "fl_integration/flforensics_flower/demo/data/fashion-mnist.npz"
)
MAX_SAMPLE_COUNT, TEST_SAMPLE_COUNT = 1000, 1000
HIDDEN_UNIT_COUNT, BATCH_SIZE = 32, 20
MIN_SCREENED_UPDATES = 2
ATTACKS = (
    "sign flip",
    "sign flip x4",
    "boost x10",
    "boost x100",
    "boost x100, count x100",
    "gaussian",
    "label flip",
    "label flip x10",
)


@dataclass(frozen=True)
class Dataset:
    """Flattened 14x14 images with values from 0 to 1, and labels from 0 to 9."""

    train_inputs: np.ndarray
    train_labels: np.ndarray
    test_inputs: np.ndarray
    test_labels: np.ndarray


def _downsample_images(images: np.ndarray) -> np.ndarray:
    pooled = images.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4), dtype=np.float32)
    return pooled.reshape(len(images), -1) / np.float32(255)


def _create_dataset(train_images, train_labels, test_images, test_labels) -> Dataset:
    return Dataset(
        _downsample_images(train_images),
        train_labels.astype(np.int64),
        _downsample_images(test_images[:TEST_SAMPLE_COUNT]),
        test_labels[:TEST_SAMPLE_COUNT].astype(np.int64),
    )


def load_datasets(data_directory: Path | None = None) -> dict[str, Dataset]:
    """Return the bundled Fashion-MNIST subset, and MNIST if `data_directory` is given."""
    with np.load(FASHION_MNIST_PATH) as arrays:
        datasets = {"fashion-mnist": _create_dataset(**arrays)}
    if data_directory is not None:
        from flforensics_flower.training.datasets import load_data

        datasets["mnist"] = _create_dataset(*load_data("mnist", data_directory))
    return datasets


@dataclass(frozen=True)
class FederationConfig:
    seed: int
    dataset: str
    sample_counts: tuple[int, ...]
    alpha: float | None  # of each site's Dirichlet label distribution; `None` is IID
    class_count: int = 10  # 2 classifies labels 0 to 4 against 5 to 9
    has_hidden_layer: bool = False
    has_centered_inputs: bool = False
    learning_rate: float = 0.05
    epoch_count: int = 1
    round_count: int = 10
    participation: float = 1.0
    # If set, `alpha` is ignored: 90% of this site's labels are 0, and 5% of the others' are.
    outlier_site: int | None = None


def sample_config(seed: int, dataset_names: list[str]) -> FederationConfig:
    """Draw a federation whose largest site has 1, 10 or 50 times the samples of its smallest."""
    rng = np.random.default_rng([seed, 0])
    site_count = int(rng.choice([3, 4, 5, 6, 8, 10, 15, 20]))
    size_ratio = rng.choice([1, 10, 50, 50, 50])
    # Log-uniform sizes, or mostly small sites, or mostly large sites.
    exponents = rng.random(site_count) ** rng.choice([1, 1, 0.1, 4])
    exponents[rng.choice(site_count, 2, replace=False)] = 0, 1
    return FederationConfig(
        seed=seed,
        dataset=dataset_names[seed % len(dataset_names)],
        sample_counts=tuple(round(MAX_SAMPLE_COUNT / size_ratio**e) for e in exponents),
        alpha=(None, None, 1.0, 0.5, 0.3, 0.1, 0.1)[rng.integers(7)],
        class_count=int(rng.choice([10, 10, 10, 2])),
        has_hidden_layer=bool(rng.integers(2)),
        has_centered_inputs=bool(rng.integers(2)),
        learning_rate=float(rng.choice([0.01, 0.03, 0.1])),
        epoch_count=int(rng.choice([1, 1, 2, 3])),
        round_count=int(rng.choice([10, 10, 20, 30])),
        participation=float(rng.choice([1, 1, 0.5])),
    )


def add_outlier_site(config: FederationConfig) -> FederationConfig:
    """Return `config` with one site whose label distribution differs from all the others'."""
    rng = np.random.default_rng([config.seed, 4])
    sites = np.argsort(config.sample_counts)
    return replace(config, outlier_site=int(rng.choice([sites[0], sites[-1], rng.choice(sites)])))


def _compute_activations(model: Model, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the output layer's inputs and its logits."""
    if "hidden.weight" in model:
        inputs = np.maximum(inputs @ model["hidden.weight"] + model["hidden.bias"], 0)
    return inputs, inputs @ model["output.weight"] + model["output.bias"]


@dataclass(frozen=True)
class RoundResult:
    base: Model
    updates: list[Update]
    flags: list[bool]
    output: Model


class NumpyFederation:
    """The sites' data and the initial model, which depend only on `config`."""

    def __init__(self, config: FederationConfig, dataset: Dataset) -> None:
        self.config = config
        rng = np.random.default_rng([config.seed, 1])
        labels_per_class = 10 // config.class_count
        offset = dataset.train_inputs.mean(axis=0) if config.has_centered_inputs else 0
        self._test_inputs = dataset.test_inputs - offset
        self._test_labels = dataset.test_labels // labels_per_class
        labels = dataset.train_labels // labels_per_class
        self._site_data = []
        for site, sample_count in enumerate(config.sample_counts):
            weights = np.ones(len(labels))
            if config.outlier_site is not None:
                fraction = 0.9 if site == config.outlier_site else 0.05
                weights = np.where(labels == 0, fraction, (1 - fraction) / (config.class_count - 1))
            elif config.alpha is not None:
                weights = rng.dirichlet([config.alpha] * config.class_count)[labels]
            rows = rng.choice(len(labels), sample_count, p=weights / weights.sum())
            self._site_data.append((dataset.train_inputs[rows] - offset, labels[rows]))
        self.initial_model, input_count = {}, dataset.train_inputs.shape[1]
        layers = [("hidden", HIDDEN_UNIT_COUNT)] * config.has_hidden_layer
        for name, output_count in [*layers, ("output", config.class_count)]:
            weight = rng.uniform(-1, 1, (input_count, output_count)) / input_count**0.5
            self.initial_model[f"{name}.weight"] = weight.astype(np.float32)
            self.initial_model[f"{name}.bias"] = np.zeros(output_count, np.float32)
            input_count = output_count

    def compute_accuracy(self, model: Model) -> float:
        """Return the test accuracy of `model`."""
        _, logits = _compute_activations(model, self._test_inputs)
        return float(np.mean(logits.argmax(axis=1) == self._test_labels))

    def _train_model(self, base: Model, inputs, labels, rng) -> tuple[Model, float]:
        model, losses = {name: tensor.copy() for name, tensor in base.items()}, []
        for _ in range(self.config.epoch_count):
            for rows in np.array_split(rng.permutation(len(labels)), -(-len(labels) // BATCH_SIZE)):
                batch, targets = inputs[rows], (np.arange(len(rows)), labels[rows])
                features, logits = _compute_activations(model, batch)
                gradient = np.exp(logits - logits.max(axis=1, keepdims=True))
                gradient /= gradient.sum(axis=1, keepdims=True)
                losses.append(-np.log(gradient[targets] + 1e-12))
                gradient[targets] -= 1
                gradient *= self.config.learning_rate / len(rows)
                if self.config.has_hidden_layer:
                    hidden_gradient = (gradient @ model["output.weight"].T) * (features > 0)
                    model["hidden.weight"] -= batch.T @ hidden_gradient
                    model["hidden.bias"] -= hidden_gradient.sum(axis=0)
                model["output.weight"] -= features.T @ gradient
                model["output.bias"] -= gradient.sum(axis=0)
        return model, float(np.concatenate(losses).mean())

    def create_update(self, site: int, base: Model, number: int, attack: str | None) -> Update:
        """Train `site` in round `number`, and apply `attack`, which is one of `ATTACKS`."""
        rng = np.random.default_rng([self.config.seed, 2, site, number])
        inputs, labels = self._site_data[site]
        if attack in ("label flip", "label flip x10"):
            labels = self.config.class_count - 1 - labels
        model, loss = self._train_model(base, inputs, labels, rng)
        scale = {
            "sign flip": -1,
            "sign flip x4": -4,
            "boost x10": 10,
            "boost x100": 100,
            "boost x100, count x100": 100,
            "label flip x10": 10,
        }.get(attack, 1)
        for name, tensor in base.items():
            if attack == "gaussian":
                model[name] = tensor + rng.standard_normal(tensor.shape, np.float32)
            elif scale != 1:
                model[name] = tensor + scale * (model[name] - tensor)
        sample_count = len(labels) * (100 if attack == "boost x100, count x100" else 1)
        return Update(str(site), model, sample_count, loss)

    def run_rounds(
        self, detector: Detector | None = None, attack_by_site: dict[int, str] | None = None
    ) -> Iterator[RoundResult]:
        """Run FedAvg, screened by `detector` if there is one. Stop if the model is not finite."""
        config, base, streaks = self.config, self.initial_model, {}
        rng, site_count = np.random.default_rng([config.seed, 3]), len(config.sample_counts)
        invited_count = max(3, round(config.participation * site_count))
        for number in range(1, config.round_count + 1):
            sites = sorted(map(int, rng.choice(site_count, invited_count, replace=False)))
            updates = [
                self.create_update(site, base, number, (attack_by_site or {}).get(site))
                for site in sites
            ]
            if not all(np.isfinite(t).all() for u in updates for t in u.model.values()):
                return
            flags = [False] * len(updates)
            if detector is not None:
                assessments = detector.assess(base, updates, streaks)
                streaks = {u.client: a.streak for u, a in zip(updates, assessments, strict=True)}
                flags = [assessment.flagged for assessment in assessments]
            used = [u for u, is_flagged in zip(updates, flags, strict=True) if not is_flagged]
            used = used if len(used) >= MIN_SCREENED_UPDATES else updates
            total_count = sum(update.samples for update in used)
            output = {n: sum(u.samples / total_count * u.model[n] for u in used) for n in base}
            yield RoundResult(base, updates, flags, output)
            base = output
