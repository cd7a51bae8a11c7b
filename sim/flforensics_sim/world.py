"""One simulated run, from founding the federation to handing over the evidence."""

from contextlib import suppress
from io import BytesIO
from random import Random

from flforensics.errors import ForensicsError, UnreachableError
from flforensics.records import api
from flforensics.records.base import REGISTRY, SECOND_US, Level
from flforensics.records.directory import Directory
from flforensics.roles.authority import default_terms, founding_statements, service_roles
from flforensics.roles.client import Client
from flforensics.roles.exchange import Answer, Calls, run
from flforensics.roles.party import Party
from flforensics.roles.server import Server
from flforensics.roles.services import SERVICES
from flforensics.wire.ed25519 import SeedSigner
from flforensics_sim.actors import CATALOGUE, Actor, Adversary, Fault
from flforensics_sim.network import Process
from flforensics_sim.node import Node
from flforensics_sim.scenario import Scenario, make_actor
from flforensics_sim.server_app import ROUND_TIMEOUT_S, ServerApp
from flforensics_sim.stage import Stage

STALL_S = 1500  # longer than any fault lasts
DRAIN_S = 20
EXPORT_DELAY_S = 86_400
# A copy of the log for each client costs the square of their number.
MOST_LOG_COPIES = 100


class World:
    node_type: type[Node] = Node
    app_type: type[ServerApp] = ServerApp

    def __init__(self, scenario: Scenario, seed: int) -> None:
        cast = (CATALOGUE[name][0] for name, _ in scenario.actors if name in CATALOGUE)
        self.replay = scenario.replay or any(cls.needs_replay for cls in cast)
        self.scenario, terms = scenario, default_terms(scenario.validators)
        terms = terms if self.replay else terms.replace(retention_days=0)
        clients = [f"client-{index}" for index in range(scenario.clients)]
        self.stage = stage = Stage(seed, terms, clients, scenario.rounds, scenario.network)
        self.truth, self._rng = stage.truth, Random(f"{seed} world")
        self.authority = SeedSigner(self._rng.randbytes(32))
        roles: dict[str, type[Party]] = {n: SERVICES[r] for n, r in service_roles(terms).items()}
        roles |= {terms.server: Server} | dict.fromkeys(clients, Client)
        self.nodes = {
            n: self.node_type(stage, n, role, self.authority.public_key)
            for n, role in roles.items()
        }
        for node in self.nodes.values():
            node.checks_server = scenario.client_checks
            if node.name != terms.time:
                node.offset_us = round(self._rng.uniform(-1, 1) * scenario.skew_s * SECOND_US)
                node.drift = self._rng.uniform(-1, 1) * scenario.drift_ppm / 1e6
        client_nodes = {name: self.nodes[name] for name in clients}
        self.app = self.app_type(
            self.nodes[terms.server], client_nodes, scenario.participation, scenario.screening
        )
        self.nodes[terms.witness].daemons.append(self._keep_deadlines)
        self.actors: list[Actor] = []
        for name, options in scenario.actors:
            self.cast(name, make_actor(name, options))

    def cast(self, name: str, actor: Actor) -> None:
        actor.enter(name, self.stage, Random(self._rng.random()))
        actor.configure(self)
        self.actors.append(actor)
        if isinstance(actor, Adversary):
            actor.occupy(*(self.nodes[party] for party in (actor.party, *actor.accomplices())))
            for companion, options in actor.companions():
                self.cast(companion, make_actor(companion, options))

    @property
    def adversaries(self) -> list[Adversary]:
        return [actor for actor in self.actors if isinstance(actor, Adversary)]

    def run(self) -> None:
        env, stage = self.stage.env, self.stage
        self._start_actors()
        timeout_s = STALL_S * (1 + len(self.actors) // 4) + stage.rounds * ROUND_TIMEOUT_S
        env.run(self.app.sealed | stage.sleep(timeout_s))
        env.run(env.now + DRAIN_S)
        for node in self.nodes.values():
            node.on_crash, node.daemons = lambda: None, []
            node.crash()
        env.run(env.now + EXPORT_DELAY_S)
        self._hand_over()

    def _start_actors(self) -> None:
        self._found()
        for actor in self.actors:
            if isinstance(actor, Fault):
                self.stage.env.process(self._strike(actor))
            elif isinstance(actor, Adversary):
                actor.node.spawn(actor.run())

    def _list_log_sharers(self) -> list[str]:
        """Return the parties that share one copy of the registry's log."""
        return self.stage.clients if len(self.stage.clients) > MOST_LOG_COPIES else []

    def _found(self) -> None:
        public_keys = {name: node.new_key().public_key for name, node in self.nodes.items()}
        shared, sharers = Directory(self.authority.public_key), self._list_log_sharers()
        for name in sharers:
            self.nodes[name].lent = shared
        for node in self.nodes.values():
            node.boot()
        registry = self.nodes[REGISTRY].party
        for statement in founding_statements(self.authority, self.stage.terms, public_keys, {}):
            registry.register(api.Register(statement))
        for event in registry.directory.events if sharers else ():
            shared.append(event)

    def _strike(self, fault: Fault) -> Process[None]:
        yield self.stage.when("opened", fault.round)
        yield self.stage.sleep(fault.rng.uniform(0, 4))
        # The simulation may end while a fault still retries a request to a crashed service.
        with suppress(UnreachableError):
            yield from fault.strike(self)

    def _keep_deadlines(self) -> Process[None]:
        witness = self.nodes[self.stage.terms.witness]
        while True:
            yield self.stage.sleep(ROUND_TIMEOUT_S / 2)
            with suppress(ForensicsError):
                yield from witness.drive(witness.party.close_overdue())

    def _ask_registry(self, calls: Calls) -> list[Answer]:
        registry: Party = self.nodes[REGISTRY].party
        return [run(registry.handle(c.endpoint, c.body), self._ask_registry) for c in calls.calls]

    def export(self, name: str, level: Level | None = None) -> bytes:
        """Return the file of party `name`; by default at the level that the audit needs."""
        level = level or (Level.INVESTIGATOR if self.replay else Level.AUDITOR)
        stream, party = BytesIO(), self.nodes[name].party
        experiment = next(iter(self.nodes[REGISTRY].party.directory.charters), bytes(16))
        party.export(experiment, stream, level=level)
        return stream.getvalue()

    def _carry_out_tombstones(self) -> None:
        server = self.nodes[self.stage.terms.server].party
        if server.directory.tombstones:
            server.obey_tombstones()

    def _hand_over(self) -> None:
        """A day later, with the network at rest, each custodian exports its own file."""
        terms = self.stage.terms
        custodians = [REGISTRY, terms.witness, terms.server, *terms.validators]
        custodians += self.stage.clients if self.scenario.client_files else []
        for name, node in self.nodes.items():
            if name in custodians or node.adversaries:
                node.disk.writes_left = None
                node.boot()
                run(node.party.sync(), self._ask_registry)
        self._carry_out_tombstones()
        for adversary in self.adversaries:
            adversary.after_run()
        self._carry_out_tombstones()  # as `flf export` does, on the store as it is now
        charters = self.nodes[REGISTRY].party.directory.charters
        for name in terms.validators:
            chains = (self.nodes[name].party.chain(experiment) for experiment in charters)
            self.truth.finalized[name] = sum(chain.finalized for chain in chains)
        self.truth.files.update({name: self.export(name) for name in custodians})
        for adversary in self.adversaries:
            adversary.hand_over(self.truth.files)
