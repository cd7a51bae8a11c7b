"""What all parties share: time, the network, and the run's public milestones."""

from collections import defaultdict
from collections.abc import Callable
from random import Random

import simpy

from flforensics.records.base import SECOND_US
from flforensics.records.registry import Terms
from flforensics.roles.exchange import Answer, Call
from flforensics_sim.network import Conditions, Network
from flforensics_sim.truth import Truth

START_US = 1_800_000_000 * SECOND_US


class Stage:
    def __init__(
        self, seed: int, terms: Terms, clients: list[str], rounds: int, conditions: Conditions
    ) -> None:
        self.seed, self.terms, self.clients, self.rounds = seed, terms, clients, rounds
        self.env = simpy.Environment()
        self.network = Network(self.env, Random(f"{seed} network"), conditions)
        self.truth = Truth()
        self.listeners: dict[str, Callable[[Call, Callable[[Answer], None]], None]] = {}
        self._milestones: dict[tuple[str, int], simpy.Event] = defaultdict(self.env.event)

    @property
    def now_us(self) -> int:
        return START_US + round(self.env.now * SECOND_US)

    def sleep(self, seconds: float) -> simpy.Event:
        return self.env.timeout(seconds)

    def log(self, text: str) -> None:
        self.truth.timeline.append((self.env.now, text))

    def when(self, milestone: str, number: int) -> simpy.Event:
        """Fires once round `number` is "opened" or "final"."""
        return self._milestones[milestone, number]

    def announce(self, milestone: str, number: int) -> None:
        if not (event := self.when(milestone, number)).triggered:
            event.succeed()
