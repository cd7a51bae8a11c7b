"""What to simulate: by name, from a TOML file, or drawn from a seed."""

import typing
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

from flforensics.errors import InputError
from flforensics.records.base import MAX_VALIDATORS, Role
from flforensics.stores.toml import build, read_toml, refuse_unknown
from flforensics_sim import adversaries, faults
from flforensics_sim.actors import CATALOGUE, Actor, Adversary, Fault
from flforensics_sim.network import Conditions, Distribution

BUILT_IN = (adversaries, faults)  # importing them fills the catalogue
MAX_SUBMISSIONS = 10_000_000


@dataclass(frozen=True)
class Scenario:
    description: str = ""
    clients: int = 5
    rounds: int = 3
    validators: int = 4
    participation: float = 1
    screening: bool = True
    client_files: bool = False
    client_checks: bool = False
    replay: bool = False
    skew_s: float = 0.5
    drift_ppm: float = 50
    network: Conditions = Conditions()  # noqa: RUF009
    actors: tuple[tuple[str, Mapping[str, Any]], ...] = ()

    def __post_init__(self) -> None:
        if min(self.clients, self.rounds) < 1 or self.clients * self.rounds > MAX_SUBMISSIONS:
            raise InputError(f"clients times rounds must be from 1 to {MAX_SUBMISSIONS}")
        if self.validators % 3 != 1 or not 1 <= self.validators <= MAX_VALIDATORS:
            raise InputError(f"there must be 3f+1 validators: 1, 4, 7, ... {MAX_VALIDATORS}")
        if not 0 < self.participation <= 1:
            raise InputError("participation is a share above 0 and up to 1")
        if not (0 <= self.skew_s <= 2 and 0 <= self.drift_ppm <= 200):
            raise InputError("skew_s goes up to 2 and drift_ppm to 200; for more, add a clock-jump")


PLAIN = {
    "honest": Scenario("Everyone is honest, and nothing fails."),
    "bad-network": Scenario(
        "Everyone is honest, and messages are lost, repeated and reordered.",
        network=Conditions("pareto", 50, loss=0.05, duplication=0.1, reordering=0.1),
    ),
    "partial-participation": Scenario("Each round invites half of the clients.", participation=0.5),
}
RANDOM = "random"


def make_actor(name: str, options: Mapping[str, Any]) -> Actor:
    refuse_unknown("adversary or fault", [name], CATALOGUE)
    cls, defaults = CATALOGUE[name]
    return build(cls, name, {**defaults, **options}) if options else cls(**defaults)


def named(name: str) -> Scenario:
    """Every adversary and fault is a scenario too. Names joined by `+` act together."""
    parts = [part.strip() for part in name.lower().split("+")]
    refuse_unknown("scenario", parts, [*PLAIN, *CATALOGUE])
    base = next((PLAIN[part] for part in parts if part in PLAIN), Scenario())
    actors = tuple((part, dict[str, Any]()) for part in parts if part not in PLAIN)
    texts = [base.description, *(make_actor(*actor).describe() for actor in actors)]
    return replace(base, description=" ".join(filter(None, texts)), actors=actors)


def from_toml(path: Path) -> Scenario:
    table = read_toml(path)
    cast = table.pop("actors", [])
    if not isinstance(cast, list):
        raise InputError(f"{path}: write each of the actors under [[actors]]")
    actors = []
    for entry in cast:
        options = dict(entry) if isinstance(entry, dict) else {"name": entry}
        if not isinstance(name := options.pop("name", None), str):
            raise InputError(f"{path}: each of the actors needs a name")
        make_actor(name, options)
        actors.append((name, options))
    return replace(build(Scenario, str(path), table), actors=tuple(actors))


def draw(
    seed: int, clients: int | None = None, rounds: int | None = None, replay: bool = False
) -> Scenario:
    """A random mixture within the assumptions."""
    rng = Random(f"{seed} scenario")

    def sometimes(high: float) -> float:
        return rng.uniform(0, high) if rng.random() < 0.4 else 0

    latency: Distribution = rng.choice(typing.get_args(Distribution))
    sizes = rng.randint(3, 8), rng.randint(2, 5)
    scenario = Scenario(
        description="A random mixture of adversaries and faults, within the assumptions.",
        replay=replay,
        clients=clients or sizes[0],
        rounds=rounds or sizes[1],
        validators=rng.choices([1, 4, 7], [1, 17, 2])[0],
        participation=1 - sometimes(0.5),
        screening=rng.random() < 0.6,
        client_files=rng.random() < 0.1,
        skew_s=rng.uniform(0, 1.5),
        drift_ppm=rng.uniform(0, 100),
        network=Conditions(latency, rng.uniform(1, 100), *map(sometimes, (0.1, 0.2, 0.1))),
    )
    actors = tuple((name, dict[str, Any]()) for name in _draw_cast(rng, scenario))
    return replace(scenario, actors=actors, client_checks=rng.random() < 0.15)


def _draw_cast(rng: Random, scenario: Scenario) -> list[str]:
    classes = {n: c for n, (c, _) in CATALOGUE.items() if c.earliest_round <= scenario.rounds}
    classes = {n: c for n, c in classes.items() if scenario.replay or not c.needs_replay}
    classes = {name: cls for name, cls in classes.items() if cls.in_campaigns}
    mishaps = [name for name, cls in classes.items() if issubclass(cls, Fault)]
    plotters = {
        name: cls
        for name, cls in classes.items()
        if issubclass(cls, Adversary) and cls.boundary is None
        if cls.role is not Role.VALIDATOR or scenario.validators > 1
    }
    cast = rng.choices([*mishaps, "crash", "crash", "key-rotation"], k=rng.choice([0, 0, 1, 2, 3]))
    picks = rng.sample(list(plotters), rng.choice([0, 1, 2, 3, 4]))
    if scenario.replay and rng.random() < 0.5:
        picks = [
            *dict.fromkeys([*picks, rng.choice([n for n in plotters if plotters[n].needs_replay])])
        ]
    if (picks and plotters[picks[0]].alone) or (rng.random() < 0.04 and picks):
        return [*cast, rng.choice([name for name, cls in plotters.items() if cls.alone])]
    picks = [name for name in picks if not plotters[name].alone]
    # The witness must not collude with the server, so at most one of them is dishonest.
    if witnesses := [name for name in picks if plotters[name].role is Role.WITNESS]:
        others = [n for n in picks if plotters[n].role not in (Role.WITNESS, Role.SERVER)]
        picks = [witnesses[0], *others]
    return cast + picks
