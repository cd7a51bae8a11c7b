"""A server whose records are in order, and whose arithmetic is not. Only a replay shows it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from flforensics.aggregation.detector import Assessment
from flforensics.aggregation.fedavg import fedavg
from flforensics.aggregation.replayer import RANDOM_SETTING
from flforensics.aggregation.updates import Update
from flforensics.records.base import Reason, RefusedError
from flforensics.records.retention import Owner, Retained
from flforensics.roles.intake import Reply
from flforensics.wire.model import Model, model_digest
from flforensics_sim import strategies
from flforensics_sim.adversaries.custody import Custodian
from flforensics_sim.adversaries.ledger import Forger
from flforensics_sim.client_app import PARAMETERS
from flforensics_sim.stage import Stage
from flforensics_sim.truth import Outcome

if TYPE_CHECKING:
    from flforensics_sim.world import World


class Miscalculator(Forger, abstract=True):
    needs_replay = True
    outcome = Outcome.PROVEN

    def _is_replayable(self) -> bool:
        """Whether the export still holds the round, and all that went into it."""
        server, number = self.server, self.round
        held = {(r.owner, r.client) for n in (1, number) for r in server.vault.inventory(n)}
        own = {r.client for r in server.vault.inventory(number)}
        done = self.truth.conclusions.get(number)
        complete = done is not None and done.accepted <= own and (Owner.INITIAL, None) in held
        others = (d for d in self.truth.deeds if d.actor != self.name and d.party == self.party)
        spoilers = [
            d for d in others if d.outcome in (Outcome.PROVEN, Outcome.ALTERED, Outcome.MISSING)
        ]
        # A change to this round or an earlier one can take away the base model or the summary.
        hidden = any(d.round is not None and d.round <= number for d in spoilers)
        return complete and not hidden and self.truth.is_summarised(number)

    def cheat(self, text: str, still: Callable[[], bool] = lambda: True) -> None:
        self.act(text, observed=lambda: self._is_replayable() and still())


class FalseAggregation(Miscalculator, abstract=True):
    def falsify(self, base: Model, used: list[Update]) -> Model | None:
        return None

    def aggregate(self, number: int, base: Model, used: list[Update]) -> Model | None:
        model = self.falsify(base, used) if number == self.round and self.claim(number) else None
        if model is None or model_digest(model) == model_digest(fedavg(base, used)):
            return None
        digest = model_digest(model)
        self.cheat("the server miscomputes the model", lambda: self.server.output(number) == digest)
        return model


class IgnoreUpdate(FalseAggregation):
    """The server leaves out of the average an update that it records as used."""

    def falsify(self, base: Model, used: list[Update]) -> Model | None:
        return fedavg(base, used[1:]) if len(used) > 1 else base


class Overweight(FalseAggregation):
    """The server counts one update's samples twice, and records the true count."""

    def falsify(self, base: Model, used: list[Update]) -> Model | None:
        return fedavg(base, [replace(used[0], samples=2 * used[0].samples), *used[1:]])


class Nudge(FalseAggregation):
    """The server moves one value of the model by the smallest possible step."""

    def falsify(self, base: Model, used: list[Update]) -> Model | None:
        model, at = fedavg(base, used), self.rng.randrange(PARAMETERS)
        model["weights"][at] = np.nextafter(model["weights"][at], np.float32(9))
        return model


class HideBehindHugeEntry(FalseAggregation):
    """Under Flower's FedAvg, one entry of the model is 1e9, and the server replaces the others."""

    alone = True

    def required(self) -> Outcome:
        return Outcome.PROVEN if strategies.get_flower_version() else Outcome.MISSING

    def configure(self, world: "World") -> None:
        strategies.use_flower_fedavg(world.app)
        self.truth.has_replay_gap |= strategies.get_flower_version() is None
        for name in self.clients:
            world.nodes[name].update_transforms.append(self._insert_huge_entry)

    def _insert_huge_entry(self, number: int, update: Update) -> Update:
        weights = update.model["weights"].copy()
        weights[0] = 1e9
        return replace(update, model={"weights": weights})

    def cheat(self, text: str, still: Callable[[], bool] = lambda: True) -> None:
        if self.required() is Outcome.PROVEN:
            super().cheat(text, still)
        else:
            self.act(text, party=None, round=None)

    def falsify(self, base: Model, used: list[Update]) -> Model | None:
        model = fedavg(base, used)
        model["weights"][1:] = -5
        return model


class DeclareRandom(Overweight):
    """The plan declares the aggregation random, and the server then miscomputes a model."""

    alone = True
    outcome = Outcome.MISSING

    def configure(self, world: "World") -> None:
        strategies.add_setting(world.app, RANDOM_SETTING, "noise")
        self.truth.has_replay_gap = True

    def cheat(self, text: str, still: Callable[[], bool] = lambda: True) -> None:
        self.act(text, party=None, round=None)


class FalseFlag(Miscalculator):
    """The server flags the least suspect update, and screens it out if the charter screens."""

    def assess(self, number: int, assessments: list[Assessment]) -> list[Assessment]:
        calm = [
            at for at, each in enumerate(assessments) if not each.flagged and each.scores[0] < 1
        ]
        if number != self.round or not calm or not self.claim(number):
            return assessments
        at = min(calm, key=lambda at: assessments[at].scores[0])
        self.cheat("the server invents a flag")
        return [replace(a, flagged=True) if i == at else a for i, a in enumerate(assessments)]


class FalseRejection(Miscalculator):
    """The server says that a good update held a NaN."""

    def receive(self, number: int, reply: Reply) -> Reply | None:
        sender = reply.sender or ""
        honest = reply.update and reply.submission and sender not in self.truth.dishonest
        if number != self.round or not honest or self.has_acted or not self.claim(number):
            return reply

        def stands() -> bool:
            judged = (entry.disposition for entry in self.server.outcomes[number,].disposed)
            kept = any(
                retained.client == sender for retained in self.server.vault.inventory(number)
            )
            return kept and any((d.client, d.reason) == (sender, Reason.NON_FINITE) for d in judged)

        self.cheat(f"the server rejects {sender}'s good update", stands)
        return replace(reply, fault=RefusedError(Reason.NON_FINITE, "so it says"))


class Burglar(Forger, abstract=True):
    needs_replay = True

    def spoil(self, retained: Retained) -> None: ...

    def after_run(self) -> None:
        updates = [r for r in self.server.vault.inventory(self.round) if r.client is not None]
        done, view = self.truth.conclusions.get(self.round), self.server.round_view(self.round)
        if updates and done and view and self.claim(self.round):
            retained = self.rng.choice(updates)
            self.spoil(retained)
            self.act(
                f"the server tampers with its copy of {retained.client}'s update",
                client=retained.client,
                observed=lambda: self._is_exported() and self.truth.is_summarised(self.round),
            )

    def _is_exported(self) -> bool:
        return any(self.server.archive.items.scan_encoded(self.server.experiment, self.round))


class EraseUnauthorised(Burglar):
    """The server destroys a retained update, with no tombstone for it."""

    outcome = Outcome.MISSING

    def spoil(self, retained: Retained) -> None:
        self.server.vault.destroy(self.round, Owner.CLIENT, retained.client)


class SwapRetained(Burglar):
    """The server replaces a retained update with other bytes."""

    outcome = Outcome.ALTERED

    def spoil(self, retained: Retained) -> None:
        other = {"weights": np.full(PARAMETERS, 7, np.float32)}
        self.server.vault.keep(self.round, Owner.CLIENT, retained.client, other)


class WithholdUpdates(Custodian):
    """Asked for the updates, the server hands over a file without them."""

    needs_replay = True
    outcome = Outcome.MISSING

    def candidates(self, stage: Stage) -> list[str]:
        return [stage.terms.server]

    def hand_over(self, files: dict[str, bytes]) -> None:
        files[self.party], self.truth.spoiled = self.export(), True
        self.act("the server's file holds no updates", party=None, round=None)
