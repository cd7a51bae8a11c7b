"""Deviations that concern who is invited to a round, and until when."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from flforensics.errors import ForensicsError
from flforensics.records.base import SECOND_US, Reason, Role
from flforensics.records.checks import RoundView
from flforensics.records.ledger import End, Status, Summary
from flforensics.records.registry import MIN_INVITED_SETTING
from flforensics.records.rounds import Admission, Commitment
from flforensics.wire import cose
from flforensics.wire.model import Model
from flforensics_sim import strategies
from flforensics_sim.actors import Adversary
from flforensics_sim.adversaries.server import Targeting
from flforensics_sim.client_app import handle_request
from flforensics_sim.network import Process
from flforensics_sim.truth import Outcome

if TYPE_CHECKING:
    from flforensics_sim.world import World

_MIN_INVITED = 2


class InviteTooFew(Adversary):
    """The server changes the model with one invited client, though its plan requires two."""

    outcome = Outcome.PROVEN

    def configure(self, world: "World") -> None:
        strategies.add_setting(world.app, MIN_INVITED_SETTING, str(_MIN_INVITED))
        world.app.invited_by_round[self.round] = [self.rng.choice(self.stage.clients)]

    def after_run(self) -> None:
        for number, invited in self.truth.invited.items():
            if len(invited) < _MIN_INVITED:
                text = f"the server invited one client to round {number}"
                self.act(text, round=number, observed=partial(self._has_used_update, number))

    def _has_used_update(self, number: int) -> bool:
        seals = filter(self.truth.surfaced, self.truth.seals.get(number, ()))
        return any(
            disposition.status is Status.USED
            for record in (cose.parse(raw, Summary, End).record for raw in seals)
            if isinstance(record, Summary) and not record.refused
            for disposition in record.dispositions
        )


class ComplainUninvited(Adversary):
    """A client complains about a round that it was not invited to, which is no finding."""

    role = Role.CLIENT

    def configure(self, world: "World") -> None:
        others = [name for name in self.stage.clients if name != self.party]
        world.app.invited_by_round.setdefault(self.round, others)

    def run(self) -> Process[None]:
        yield self.stage.when("opened", self.round)
        client, directory = self.node.party, self.node.party.directory
        if self.party in self.truth.invited[self.round]:
            return
        with suppress(ForensicsError):
            yield from self.node.insist(client.sync, 3)
            [charter] = directory.charters.values()
            view = RoundView(directory, charter, self.round, directory.length)
            yield from self.node.drive(client.complain(view, Reason.WRONG_MODEL, bytes(32)))
            self.act(f"{self.party} complains about round {self.round}")


class SendExpiredAdmission(Targeting):
    """The server asks a client to train only after the round's deadline, and it refuses."""

    outcome = Outcome.LISTED

    def configure(self, world: "World") -> None:
        self._nodes = world.nodes

    def model_for(self, number: int, client: str, model: Model) -> Model:
        if not self.victim and self.picks(number, client):
            stage, truth, server = self.stage, self.truth, self.node.party
            route = (self.party, client)
            stage.network.cuts.append(lambda a, b: truth.opened == number and (a, b) == route)
            admission = server.archive.kept(Admission, server.experiment, number)
            delay_s = max(0, admission.record.deadline_us - stage.now_us) / SECOND_US + 0.1
            node = self._nodes[client]
            request = handle_request(node, admission.raw, model, lambda _: None)
            stage.network.later(delay_s, partial(node.spawn, request))
            self.act(f"the server delays {client}'s request past the deadline", client=client)
        return model

    def after_run(self) -> None:
        if self.victim and self.victim not in self.truth.dishonest:
            archive = self._nodes[self.victim].party.archive
            if archive.kept(Commitment, self.node.party.experiment, self.round) is not None:
                self.truth.role_errors.append(f"{self.victim} trained for an expired admission")
