"""One generated run: who is dishonest, where they deviate, and which files the auditor gets."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from random import Random
from typing import Any, cast

from flforensics.records.base import REGISTRY, Level, RefusedError, Role
from flforensics.records.rounds import Witnessed
from flforensics.roles.exchange import run
from flforensics.wire.cose import Signed
from flforensics_sim import strategies
from flforensics_sim.generative.adversary import (
    ROUND_DURATION_S,
    GenerativeAdversary,
    Mutation,
    Site,
)
from flforensics_sim.generative.models import create_unusual_update
from flforensics_sim.generative.node import GenerativeNode, GenerativeServerApp
from flforensics_sim.generative.oracles import TrainingHistory, compute_digest
from flforensics_sim.generative.values import ValuePool
from flforensics_sim.network import Conditions
from flforensics_sim.scenario import Scenario
from flforensics_sim.world import DRAIN_S, World

# Long enough for one round to time out and the rest to finish.
TIMEOUT_S = 100
# Any other mutation usually decides the verdict first, and the second oracle is then not reached.
_SUBSTITUTION_PROBABILITY = 0.12
_ROLE_WEIGHTS = {
    Role.SERVER: 38,
    Role.WITNESS: 32,
    Role.CLIENT: 16,
    Role.VALIDATOR: 8,
    Role.TIME: 6,
}
# By kind of site. A mutation at signing is the most likely to pass the other parties' checks.
_SITE_WEIGHTS = {"record": 4, "ledger": 6, "model": 5, "file": 5, "future": 4, "generated": 2}
_SETTINGS = (("flf.random", "noise"), ("flf.not_replayable", "custom"), ("flf.replayer", "other"))


class GenerativeWorld(World):
    """`seed` decides everything. Call `add_adversaries` before `run`, or all parties are honest."""

    node_type, app_type = GenerativeNode, GenerativeServerApp

    def __init__(
        self, scenario: Scenario, seed: int, future_records: Iterable[Signed[Any]] = ()
    ) -> None:
        super().__init__(scenario, seed)
        self.pool = ValuePool(future_records)
        self.mutations: list[Mutation] = []
        self._old_files: dict[str, bytes] = {}
        self._file_changes: dict[str, str] = {}
        for node in self.nodes.values():
            cast(GenerativeNode, node).pool = self.pool

    def vary_training(self, rng: Random, probability: float = 0.2) -> None:
        """Draw the strategy, the plan's settings and the clients' updates. All are honest.

        `probability` is that of Flower's FedAvg, and also that of unusual updates.
        """
        if rng.random() < probability:
            strategies.use_flower_fedavg(self.app)
        if rng.random() < 0.05:
            strategies.add_setting(self.app, *rng.choice(_SETTINGS))
        if self.scenario.clients < 3:  # the detector flags none of fewer updates
            self.app.plan = self.app.plan.replace(detector=None, screening=False)
        if rng.random() < probability:
            for name in rng.sample(self.stage.clients, rng.randint(1, 2)):
                transform = partial(create_unusual_update, Random(rng.random()))
                self.nodes[name].update_transforms.append(transform)

    def add_adversary(self, party: str, targets: Iterable[tuple[Site, int]]) -> None:
        """Make `party` dishonest."""
        adversary = GenerativeAdversary(
            party=party,
            pool=self.pool,
            mutations=self.mutations,
            services={name: node.role for name, node in self.nodes.items()},
            targets=frozenset(targets),
        )
        self.cast("generative", adversary)

    def add_adversaries(self, rng: Random, roles: Iterable[Role]) -> None:
        """Make one party of each of `roles` dishonest, and draw where it deviates."""
        scenario = self.scenario
        shape = scenario.clients, scenario.rounds, scenario.validators, scenario.client_checks
        site_counts = count_sites(*shape)
        for role in roles:
            party = rng.choice([name for name, n in self.nodes.items() if n.role.role is role])
            counts = site_counts[party]
            weights = [_SITE_WEIGHTS.get(site.kind, 1) for site in counts]
            sites = rng.choices(list(counts), weights, k=rng.choice((1, 1, 1, 2, 2, 3)))
            self.add_adversary(party, [(site, rng.randrange(counts[site])) for site in sites])

    def change_files(self, rng: Random) -> None:
        """Draw a subset of the files to withhold, export early, or export without updates."""
        for name in self._list_custodians():
            if rng.random() < 0.3:
                self._file_changes[name] = change = rng.choice(("withheld", "old", "old", "level"))
                if change == "old":
                    delay_s = rng.uniform(0.5, ROUND_DURATION_S * self.stage.rounds)
                    self.stage.network.later(delay_s, partial(self._export_old_file, name))

    def run(self) -> None:
        env = self.stage.env
        self._start_actors()
        env.run(self.app.sealed | self.stage.sleep(TIMEOUT_S))
        env.run(env.now + DRAIN_S)
        self._hand_over()

    def _list_log_sharers(self) -> list[str]:
        """Separate copies differ only if a fault changes the log."""
        return [] if self.scenario.actors else [name for name in self.nodes if name != REGISTRY]

    def _list_custodians(self) -> list[str]:
        terms = self.stage.terms
        clients = self.stage.clients if self.scenario.client_files else []
        dishonest_clients = [name for name in self.stage.clients if name in self.truth.dishonest]
        names = [REGISTRY, terms.witness, terms.server, *terms.validators]
        return [*names, *(clients or dishonest_clients)]

    def _export_old_file(self, name: str) -> None:
        if self.nodes[name].up and (data := self._export_file(name)) is not None:
            self._old_files[name] = data

    def _export_file(self, name: str, level: Level = Level.INVESTIGATOR) -> bytes | None:
        """Return `None` if the party has no key to sign with, or has broken its own store."""
        node = cast(GenerativeNode, self.nodes[name])
        experiment = next(iter(self.nodes[REGISTRY].party.directory.charters), bytes(16))
        try:
            with node.disk.steady():
                if node.adversary is not None:
                    return node.adversary.export_file(experiment, level)
                return self.export(name, level)
        except Exception as error:
            if node.adversary is None and not isinstance(error, RefusedError):
                raise
            self.stage.log(f"{name} cannot export: {type(error).__name__}: {error}")
            return None

    def _hand_over(self) -> None:
        for node in self.nodes.values():
            node.disk.writes_left = None
            node.boot()
        for name in self._list_custodians() if self.scenario.actors else ():
            with suppress(RefusedError):  # a forked log does not extend the party's copy
                run(self.nodes[name].party.sync(), self._ask_registry)
        if self.nodes[self.stage.terms.server].party.chartered():
            self._carry_out_tombstones()
        for name in self._list_custodians():
            change = self._file_changes.get(name)
            if change in ("withheld", "old"):
                data = self._old_files.get(name)
            else:
                data = self._export_file(name, Level.AUDITOR if change else Level.INVESTIGATOR)
            if change is not None:
                self.mutations.append(Mutation("custodian", Site("file", change), ""))
                self.stage.log(f"the file of {name} is changed: {change}")
            if data is not None:
                self.truth.files[name] = data

    def get_history(self) -> TrainingHistory:
        """Return the inputs of the recomputation."""
        terms, app = self.stage.terms, cast(GenerativeServerApp, self.app)
        models = [tuple(model["weights"].tolist()) for model in app.list_models()]
        updates = {
            (number, name): (tuple(upload.update.model["weights"].tolist()), upload.update.samples)
            for name in self.stage.clients
            for number, upload in self.nodes[name].uploads.items()
            if upload.update is not None
        }
        charter = self.nodes[terms.server].party.charter
        archive = self.nodes[terms.witness].party.archive
        receipt_holders = {
            number: [
                p.receipt.record.client for p in archive.scan(Witnessed, charter.experiment, number)
            ]
            for number in range(1, self.stage.rounds + 1)
        }
        return TrainingHistory(
            initial_model=models[0],
            declared_initial_digest=charter.plan.initial_model,
            updates=updates,
            receipt_holders=None if terms.witness in self.truth.dishonest else receipt_holders,
            models={compute_digest(weights): weights for weights in models},
            is_exact=charter.plan.strategy != strategies.FLOWER_FEDAVG,
            is_screening=charter.plan.screening,
        )


@cache
def count_sites(
    clients: int, rounds: int, validators: int, client_checks: bool
) -> dict[str, Counter[Site]]:
    """Return how often each party passes each site, in an honest run of this size."""
    scenario = Scenario(clients=clients, rounds=rounds, validators=validators, replay=True)
    world = GenerativeWorld(replace(scenario, client_checks=client_checks), 0)
    if clients < 3:
        world.app.plan = world.app.plan.replace(detector=None, screening=False)
    for name in (name for name in world.nodes if name != REGISTRY):
        world.add_adversary(name, ())
    world.run()
    adversaries = cast(list[GenerativeAdversary], world.adversaries)
    return {adversary.party: adversary.site_counts for adversary in adversaries}


def create_world(seed: int) -> GenerativeWorld:
    """Return the run of `seed`, ready to start."""
    rng = Random(f"{seed} generative")
    role_count = rng.choices((0, 1, 2, 3), (3, 75, 18, 4))[0]
    roles = [*dict.fromkeys(rng.choices([*_ROLE_WEIGHTS], [*_ROLE_WEIGHTS.values()], k=role_count))]
    scenario = _draw_scenario(rng, has_dishonest_validator=Role.VALIDATOR in roles)
    if rng.random() < _SUBSTITUTION_PROBABILITY:
        return _create_substitution_world(scenario, seed, rng)
    future_records: list[Signed[Any]] = []
    if roles and rng.random() < 0.05:
        first_pass = GenerativeWorld(scenario, seed)
        first_pass.vary_training(Random(f"{seed} training"))
        first_pass.run()
        future_records = first_pass.pool.records
    world = GenerativeWorld(scenario, seed, future_records)
    world.vary_training(Random(f"{seed} training"))
    world.add_adversaries(rng, roles)
    if rng.random() < 0.2:
        world.change_files(rng)
    return world


def _create_substitution_world(scenario: Scenario, seed: int, rng: Random) -> GenerativeWorld:
    """Return a run in which the server's only deviation is a model, which only a replay shows."""
    world = GenerativeWorld(scenario, seed)
    world.vary_training(rng, probability=0.6)
    target = Site("model", "output"), rng.randrange(scenario.rounds)
    world.add_adversary(world.stage.terms.server, [target])
    if rng.random() < 0.2:
        world.change_files(rng)
    return world


def _draw_scenario(rng: Random, has_dishonest_validator: bool) -> Scenario:
    """Mostly the smallest federation in which every record type occurs."""
    faults: dict[str, dict[str, Any]] = {
        "erasure": {},
        "key-rotation": {},
        "key-revocation": {"compromised": rng.random() < 0.5},
        "abort": {},
        "crash": {"seconds": 2},
        "registry-restore": {
            "seconds": rng.choice((0, rng.uniform(0.1, 2 * ROUND_DURATION_S))),
            "rotated_party": rng.choice(("", "", "server", "witness", "time", "client-0")),
        },
    }
    return Scenario(
        description="A generated run.",
        clients=3 if rng.random() < 0.15 else 2,
        rounds=3 if rng.random() < 0.1 else 2,
        validators=4 if has_dishonest_validator or rng.random() < 0.05 else 1,
        screening=rng.random() < 0.7,
        client_files=rng.random() < 0.05,
        client_checks=rng.random() < 0.1,
        replay=True,
        network=Conditions(duplication=0.1 if rng.random() < 0.05 else 0),
        actors=tuple(fault for fault in faults.items() if rng.random() < 0.035),
    )
