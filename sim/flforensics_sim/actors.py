"""The two kinds of trouble: faults, which strike honest parties, and adversaries."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

from flforensics.aggregation.detector import Assessment
from flforensics.aggregation.updates import Update
from flforensics.errors import InputError
from flforensics.records.base import Role, RoundRecord
from flforensics.records.ledger import End, Summary
from flforensics.roles.anchoring import Anchoring
from flforensics.roles.exchange import Answer, Call
from flforensics.roles.intake import Reply
from flforensics.wire.cose import Signed
from flforensics.wire.model import Model
from flforensics_sim.forgery import Page
from flforensics_sim.network import Process
from flforensics_sim.node import Node
from flforensics_sim.stage import Stage
from flforensics_sim.truth import Deed, Outcome

if TYPE_CHECKING:
    from flforensics_sim.client_app import Turn, Upload
    from flforensics_sim.world import World

CATALOGUE: dict[str, tuple[type["Actor"], Mapping[str, Any]]] = {}


def at_once() -> Process[None]:
    """`yield from` this in a hook that never waits."""
    yield from ()


@dataclass_transform(kw_only_default=True)
@dataclass(kw_only=True, eq=False)
class Actor:
    """A subclass's fields are its options. Left at 0 or empty, these two are drawn from the seed.

    Its name is its class's, as `like-this`, and its docstring's first paragraph describes it.
    """

    round: int = 0
    party: str = ""

    earliest_round: ClassVar[int] = 1
    # It shows only when the server retains updates and the audit replays them.
    needs_replay: ClassVar[bool] = False
    # False if its required outcome holds only without other actors.
    in_campaigns: ClassVar[bool] = True

    def __init_subclass__(cls, abstract: bool = False) -> None:
        dataclass(kw_only=True, eq=False)(cls)
        if not abstract:
            name = re.sub(r"(?<!^)(?=[A-Z])", "-", cls.__name__).lower()
            CATALOGUE.update({name + suffix: (cls, options) for suffix, options in cls.variants()})

    @classmethod
    def variants(cls) -> Iterator[tuple[str, Mapping[str, Any]]]:
        yield "", {}

    def describe(self) -> str:
        return " ".join((inspect.getdoc(self) or "").split("\n\n")[0].split())

    def candidates(self, stage: Stage) -> list[str]:
        """The parties that it may strike, or be."""
        return list(stage.listeners)

    def enter(self, name: str, stage: Stage, rng: Random) -> None:
        self.name, self.stage, self.truth, self.rng = name, stage, stage.truth, rng
        self.has_acted, candidates = False, self.candidates(stage)
        if not candidates or self.earliest_round > stage.rounds:
            raise InputError(
                f"{name} needs more rounds, clients or validators than the scenario has"
            )
        if self.party and self.party not in stage.listeners:
            raise InputError(f"{name}: there is no party {self.party!r}")
        if self.round and not self.earliest_round <= self.round <= stage.rounds:
            raise InputError(f"{name}: round must be from {self.earliest_round} to {stage.rounds}")
        self.party = self.party or rng.choice(candidates)
        self.round = self.round or rng.randint(self.earliest_round, stage.rounds)

    def configure(self, world: "World") -> None:
        """Change the plan or the parties' settings, before the run starts."""

    def did(self, text: str, outcome: Outcome = Outcome.NONE, **details: Any) -> Deed:
        """Record a deed, and what the audit must make of it. `details` are fields of `Deed`."""
        deed = replace(Deed(self.name, outcome, self.party, self.round), **details)
        self.truth.deeds.append(deed)
        self.has_acted = True
        self.stage.log(f"[{self.name}] {text}")
        return deed


class Fault(Actor, abstract=True):
    """Bad luck, or routine. Whoever it strikes stays honest."""

    def strike(self, world: "World") -> Process[None]:
        """Started a few seconds after `round` opens."""
        yield from at_once()


class Adversary(Actor, abstract=True):
    """It runs on the machine of one party, `self.node`, and so holds that party's keys alone.

    Override the hooks that it needs. By default each behaves honestly.
    """

    role: ClassVar[Role] = Role.SERVER
    outcome: ClassVar[Outcome] = Outcome.NONE
    # Set if it breaks an assumption: what is still caught, and what is not.
    boundary: ClassVar[str | None] = None
    # It spoils the files that other deeds would show in, so a campaign does not combine it.
    alone: ClassVar[bool] = False

    def candidates(self, stage: Stage) -> list[str]:
        terms = stage.terms
        if self.role is Role.VALIDATOR:
            return list(terms.validators[: len(terms.validators) - terms.quorum])
        return stage.clients if self.role is Role.CLIENT else [self.role.value]

    def accomplices(self) -> list[str]:
        """Other parties whose machines it also runs on."""
        return []

    def companions(self) -> list[tuple[str, Mapping[str, Any]]]:
        """Other actors that set its scene."""
        return []

    def occupy(self, node: Node, *accomplices: Node) -> None:
        self.node, self.nodes = node, (node, *accomplices)
        for each in self.nodes:
            each.adversaries.append(self)
            self.truth.dishonest.add(each.name)

    def required(self) -> Outcome:
        return self.outcome

    def act(self, text: str, **details: Any) -> Deed:
        """Record a deed with this adversary's usual outcome."""
        return self.did(text, self.required(), **details)

    # Any party.

    def run(self) -> Process[None]:
        """A process of its own, started with the run."""
        yield from at_once()

    def patch_party(self, party: Any) -> None:
        """Replace methods of the role object, which is created on each boot."""

    def misstate(self, record: RoundRecord) -> RoundRecord | None:
        """Return what to sign in place of a record; `misstated` then gets the signed result."""
        return None

    def misstated(self, signed: Signed[RoundRecord]) -> None:
        self.act(
            f"{self.party} signs a false {signed.record.tag}",
            observed=lambda: self.truth.surfaced(signed.raw),
        )

    def after_run(self) -> None:
        """Change the disk, before the export."""

    def hand_over(self, files: dict[str, bytes]) -> None:
        """Change the exported files, by custodian."""

    # A service.

    def answer(self, call: Call, honest: Callable[[Call], Process[Answer]]) -> Process[Answer]:
        return honest(call)

    # A client.

    def reply(self, turn: "Turn") -> "Process[Upload | None]":
        """Its turn in `round`."""
        return turn.honest()

    # The server.

    def base_model(self, number: int, model: Model) -> Model:
        return model

    def model_for(self, number: int, client: str, model: Model) -> Model:
        return model

    def receive(self, number: int, reply: Reply) -> Reply | None:
        return reply

    def assess(self, number: int, assessments: list[Assessment]) -> list[Assessment]:
        return assessments

    def aggregate(self, number: int, base: Model, used: list[Update]) -> Model | None:
        """Return a model to put in place of the average."""
        return None

    def draft(self, page: Page) -> Callable[[], object] | None:
        """Edit a round before it is signed. What it returns is called once the page is stored."""
        return None

    def before_anchor(self, anchoring: Anchoring, seal: Signed[Summary | End]) -> Process[bool]:
        """Return False to leave the round unanchored."""
        yield from at_once()
        return True

    def will_end(self) -> bool:
        return True
