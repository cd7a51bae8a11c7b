"""The model and some made-up data. Replace these with your own."""

import numpy as np

FEATURES = 8
_TRUTH = np.linspace(-1, 1, FEATURES)


def load_data(seed: int, samples: int = 200) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(samples, FEATURES))
    return x, x @ _TRUTH + rng.normal(scale=0.1, size=samples)


def loss(weights: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean((x @ weights - y) ** 2))


def fit(weights: np.ndarray, x: np.ndarray, y: np.ndarray, steps: int = 5) -> np.ndarray:
    for _ in range(steps):
        weights = weights - 0.2 * x.T @ (x @ weights - y) / len(y)
    return weights
