"""What goes wrong, or merely happens, to honest parties."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING, Any

from flforensics.aggregation.updates import Update
from flforensics.records import api
from flforensics.records.base import REGISTRY, SECOND_US, RefusedError, Role
from flforensics.records.ledger import End, Status, Summary
from flforensics.records.registry import Action, KeyStatement
from flforensics.records.retention import Tombstone
from flforensics.roles.exchange import ask
from flforensics.wire import cose
from flforensics.wire.ed25519 import SeedSigner
from flforensics_sim.actors import Fault, at_once
from flforensics_sim.network import Process
from flforensics_sim.node import Node
from flforensics_sim.stage import Stage
from flforensics_sim.truth import Outcome

if TYPE_CHECKING:
    from flforensics_sim.world import World


class Lasting(Fault, abstract=True):
    seconds: float = 0

    def duration_s(self) -> float:
        """Mostly brief; now and then past the anchoring deadline."""
        return self.seconds or self.rng.choice([1, 3, 8, 20, 70, 400]) * self.rng.uniform(0.5, 1)


class Crash(Lasting):
    """A party loses power, perhaps in mid-write, and restarts with only what is on its disk."""

    def candidates(self, stage: Stage) -> list[str]:
        return [*stage.listeners, *[stage.terms.server, stage.terms.witness] * 3]

    def strike(self, world: "World") -> Process[None]:
        node, down_s = world.nodes[self.party], self.duration_s()
        if not node.up or node.disk.writes_left is not None:
            return

        def restart_later() -> None:
            node.on_crash = lambda: None
            self.did(f"{node.name} crashes, for {down_s:.0f} s")
            self.stage.network.later(down_s, node.boot)

        node.on_crash = restart_later
        if self.rng.random() < 0.3:
            node.crash()
        else:
            node.disk.writes_left = self.rng.randrange(12)
        yield from at_once()


class Partition(Lasting):
    """The network splits in two for a while."""

    def side(self) -> set[str]:
        return {self.party, *(name for name in self.stage.listeners if self.rng.random() < 0.2)}

    def strike(self, world: "World") -> Process[None]:
        side, seconds = self.side(), self.duration_s()

        def cut(source: str, target: str) -> bool:
            return (source in side) != (target in side)

        self.did(f"{', '.join(sorted(side))}: cut off from the rest for {seconds:.0f} s")
        self.stage.network.cuts.append(cut)
        yield self.stage.sleep(seconds)
        self.stage.network.cuts.remove(cut)


class QuorumDown(Partition):
    """f+1 validators are away: finality stalls, training goes on, and anchoring catches up."""

    def side(self) -> set[str]:
        terms = self.stage.terms
        return set(terms.validators[terms.quorum - 1 :])


class Congestion(Lasting):
    """Every message takes up to 100 times as long for a while."""

    def strike(self, world: "World") -> Process[None]:
        factor, seconds = self.rng.choice([4, 16, 64]), self.duration_s()
        self.did(f"the network is {factor} times slower for {seconds:.0f} s")
        self.stage.network.slowdown *= factor
        yield self.stage.sleep(seconds)
        self.stage.network.slowdown /= factor


class ClockJump(Fault):
    """The clock of a client or of the server jumps, by more than the charter allows."""

    def candidates(self, stage: Stage) -> list[str]:
        return [*stage.clients, stage.terms.server]

    def strike(self, world: "World") -> Process[None]:
        seconds = self.rng.choice([-1, 1]) * self.rng.uniform(10, 100)
        world.nodes[self.party].offset_us += round(seconds * SECOND_US)
        self.did(f"the clock of {self.party} jumps by {seconds:+.0f} s")
        if self.party == self.stage.terms.server:
            self.truth.excuses.add("the server's clock is wrong")
        yield from at_once()


class Abort(Fault):
    """The server's training code raises an error, and the run is sealed as aborted."""

    def strike(self, world: "World") -> Process[None]:
        if self.round not in self.truth.conclusions:
            world.app.abort_in = self.round
            self.did(f"the training code will raise in round {self.round}")
        yield from at_once()


class Key(Fault):
    """The authority changes a key in mid-run."""

    action: str = "rotate"
    compromised: bool = False

    @classmethod
    def variants(cls) -> Iterator[tuple[str, Mapping[str, Any]]]:
        yield "-rotation", {"action": "rotate"}
        yield "-revocation", {"action": "revoke"}
        yield "-loss", {"action": "lost"}

    def describe(self) -> str:
        return {
            "rotate": "Any party's key is rotated in mid-run.",
            "revoke": "A client's key is revoked in mid-run.",
            "lost": "A client reports its key lost, and enrols a new one.",
        }[self.action]

    def candidates(self, stage: Stage) -> list[str]:
        return list(stage.listeners) if self.action == "rotate" else stage.clients

    def strike(self, world: "World") -> Process[None]:
        node, action = world.nodes[self.party], Action(self.action)
        if action is not Action.ROTATE:
            old = list(node.keys.values())[-1].public_key
            yield from self._register(world, node, action, old)
        if action is not Action.REVOKE:
            start = action if action is Action.ROTATE else Action.ENROLL
            yield from self._register(world, node, start, node.new_key().public_key)

    def _register(self, world: "World", node: Node, action: Action, key: bytes) -> Process[None]:
        since = 0 if self.compromised and action is not Action.ENROLL else None
        statement = KeyStatement(action, node.name, node.role.role, key, None, since)
        request = api.Register(cose.sign(statement, world.authority))
        # The authority works at the registry's site.
        desk = world.nodes[REGISTRY]
        try:
            yield from desk.insist(lambda: ask(REGISTRY, api.REGISTER, request))
        except RefusedError:
            return  # another change to the same party's key came first
        self.did(f"the registry records: {action} a key of {node.name}")


class Erasure(Fault):
    """The authority orders a client's updates so far erased, and the server obeys."""

    needs_replay = True

    def candidates(self, stage: Stage) -> list[str]:
        return stage.clients

    def strike(self, world: "World") -> Process[None]:
        order = cose.sign(Tombstone(None, None, self.party, self.stage.now_us), world.authority)
        world.truth.has_replay_gap = True
        yield from world.nodes[REGISTRY].insist(
            lambda: ask(REGISTRY, api.REGISTER, api.Register(order))
        )
        directory, truth = world.nodes[REGISTRY].party.directory, self.truth
        position = next(index for index, each in directory.tombstones if each == order.record)

        def covers_used_update() -> bool:
            seals = (cose.parse(raw, Summary, End) for raws in truth.seals.values() for raw in raws)
            summaries = (seal.record for seal in seals if truth.filed(seal.raw))
            return any(
                (disposition.client, disposition.status) == (self.party, Status.USED)
                for summary in summaries
                if isinstance(summary, Summary)
                and summary.admission.record.registry_position < position
                for disposition in summary.dispositions
            )

        text = f"the registry records a tombstone for {self.party}"
        self.did(text, Outcome.MISSING, party=None, round=None, observed=covers_used_update)


class FractionalCount(Fault):
    """A client's sample count is 1.4e-6, which its commitment rounds to 1e-6."""

    def candidates(self, stage: Stage) -> list[str]:
        return stage.clients

    def configure(self, world: "World") -> None:
        world.nodes[self.party].update_transforms.append(self._replace_count)

    def _replace_count(self, number: int, update: Update) -> Update:
        if number != self.round:
            return update
        self.did(f"{self.party} reports 1.4e-6 samples")
        return replace(update, samples=1.4e-6)


class LaterKeyCompromise(Fault):
    """After the run, the server gets a new key, which is then reported compromised."""

    def candidates(self, stage: Stage) -> list[str]:
        return [stage.terms.server]

    def strike(self, world: "World") -> Process[None]:
        yield world.app.sealed
        node = world.nodes[self.party]
        role, public_key = node.role.role, node.new_key().public_key
        yield from register_statement(
            world, KeyStatement(Action.ROTATE, node.name, role, public_key)
        )
        position = world.nodes[REGISTRY].party.directory.length
        for statement in (
            KeyStatement(Action.REVOKE, node.name, role, public_key, compromised_since=position),
            KeyStatement(Action.ENROLL, node.name, role, node.new_key().public_key),
        ):
            yield from register_statement(world, statement)
        self.did(f"a key that {node.name} got after the run is reported compromised")


class RegistryRestore(Fault):
    """The registry is restored from a backup, and issues a position of its log a second time."""

    # Until the restore. With 0, it follows the last round, so that the run still ends.
    seconds: float = 0
    # Whose key the lost event rotates. By default it enrols a new client.
    rotated_party: str = ""

    in_campaigns = False
    earliest_round = 2

    def candidates(self, stage: Stage) -> list[str]:
        return [REGISTRY]

    def configure(self, world: "World") -> None:
        self.round -= 1  # the next round pins the event that is lost

    def strike(self, world: "World") -> Process[None]:
        node = world.nodes[REGISTRY]
        backup = dict(node.disk.rows)
        if rotated := world.nodes.get(self.rotated_party):
            public_key = rotated.new_key().public_key
            statement = KeyStatement(Action.ROTATE, rotated.name, rotated.role.role, public_key)
        else:
            statement = create_enrolment("client-lost", self.rng)
        yield from register_statement(world, statement)
        last_position = node.party.directory.length
        if self.seconds:
            yield self.stage.sleep(self.seconds)
        else:
            yield self.stage.when("final", self.stage.rounds + 1)
        node.disk.rows, node.up = backup, False
        node.boot()
        self.truth.spoiled = True
        yield from register_statement(world, create_enrolment("client-new", self.rng))
        witness = world.nodes[self.stage.terms.witness]

        def is_pinned() -> bool:
            experiment = next(iter(witness.party.directory.charters))
            opened = witness.party.opened(experiment, self.truth.opened)
            return bool(opened and opened.admission.record.registry_position >= last_position)

        text = f"the registry is restored, and issues position {last_position} again"
        self.did(text, Outcome.DISPUTED, party=None, round=None, observed=is_pinned)


def create_enrolment(client: str, rng: Random) -> KeyStatement:
    """Return a statement that enrols `client` with a random key."""
    return KeyStatement(
        Action.ENROLL, client, Role.CLIENT, SeedSigner(rng.randbytes(32)).public_key
    )


def register_statement(world: "World", statement: KeyStatement) -> Process[None]:
    """Sign `statement` as the authority and register it, unless the registry refuses it."""
    request = api.Register(cose.sign(statement, world.authority))
    with suppress(RefusedError):
        yield from world.nodes[REGISTRY].insist(lambda: ask(REGISTRY, api.REGISTER, request))
