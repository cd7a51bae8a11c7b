"""The network between the parties: it delays, loses, repeats and reorders."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from random import Random
from typing import Any, Literal, TypeVar

import simpy

from flforensics.errors import InputError

T = TypeVar("T")
Process = Generator[simpy.Event, Any, T]

Distribution = Literal["fixed", "uniform", "lognormal", "pareto"]
_DRAWS: dict[str, Callable[[Random], float]] = {  # each with a median of 1
    "fixed": lambda rng: 1,
    "uniform": lambda rng: rng.uniform(0, 2),
    "lognormal": lambda rng: rng.lognormvariate(0, 1),
    "pareto": lambda rng: rng.paretovariate(1.5) / math.pow(2, 1 / 1.5),
}


@dataclass(frozen=True)
class Conditions:
    latency: Distribution = "lognormal"
    latency_ms: float = 20  # the median
    loss: float = 0
    duplication: float = 0
    reordering: float = 0  # the share of messages that is held back, for up to 3 s

    def __post_init__(self) -> None:
        if not all(0 <= share < 1 for share in (self.loss, self.duplication, self.reordering)):
            raise InputError("loss, duplication and reordering are shares from 0 to below 1")
        if not 0 <= self.latency_ms <= 60_000:
            raise InputError("latency_ms must be from 0 to 60000")


class Network:
    def __init__(self, env: simpy.Environment, rng: Random, conditions: Conditions) -> None:
        self._env, self._rng, self._conditions = env, rng, conditions
        self.cuts: list[Callable[[str, str], bool]] = []
        self.slowdown = 1.0

    def send(self, source: str, target: str, deliver: Callable[[], object]) -> None:
        rng, conditions = self._rng, self._conditions
        if any(cut(source, target) for cut in self.cuts):
            return
        for _ in range(1 + (rng.random() < conditions.duplication)):
            if rng.random() >= conditions.loss:
                delay_s = _DRAWS[conditions.latency](rng) * conditions.latency_ms / 1000
                held_s = rng.uniform(0, 3) if rng.random() < conditions.reordering else 0
                self.later(delay_s * self.slowdown + held_s, deliver)

    def later(self, delay_s: float, action: Callable[[], object]) -> None:
        def call(_: simpy.Event) -> None:
            action()

        self._env.timeout(delay_s).callbacks.append(call)
