"""Files that are withheld, stale or damaged."""

from collections.abc import Mapping
from io import BytesIO
from typing import TYPE_CHECKING, Any

from flforensics.records.anchors import Vote
from flforensics.records.base import REGISTRY, SECOND_US, Level, Role
from flforensics.records.evidence import Item, Kept
from flforensics.records.private import hide_numbers
from flforensics.roles.party import Party
from flforensics.roles.server import Server
from flforensics_sim import forgery
from flforensics_sim.actors import Adversary
from flforensics_sim.network import Process
from flforensics_sim.stage import Stage
from flforensics_sim.truth import Outcome, never

if TYPE_CHECKING:
    from flforensics_sim.world import World


class Custodian(Adversary, abstract=True):
    alone = True

    def candidates(self, stage: Stage) -> list[str]:
        return [stage.terms.server, stage.terms.witness]

    def export(self, items: list[bytes] | None = None) -> bytes:
        party: Party = self.node.party
        stream = BytesIO()
        party.export(next(iter(party.directory.charters), bytes(16)), stream, items)
        return stream.getvalue()


class WithholdFile(Custodian):
    """The server or the witness hands over no file."""

    outcome = Outcome.MISSING

    def hand_over(self, files: dict[str, bytes]) -> None:
        del files[self.party]
        self.truth.spoiled = True
        self.act(f"{self.party} hands over no file", party=None, round=None)


class WithholdValidatorFiles(Custodian):
    """Whoever collects the evidence hands over the files of only 2f validators."""

    outcome = Outcome.MISSING

    def hand_over(self, files: dict[str, bytes]) -> None:
        terms = self.stage.terms
        names = terms.validators[terms.quorum - 1 :]
        for name in names:
            del files[name]
        self.truth.spoiled = True
        self.act(f"the files of {', '.join(names)} are withheld", party=None, round=None)


class StaleWitnessFile(Custodian):
    """The witness hands over a file from the run's end, and the audit requires a later one."""

    role = Role.WITNESS
    outcome = Outcome.MISSING

    def candidates(self, stage: Stage) -> list[str]:
        return [stage.terms.witness]

    def configure(self, world: "World") -> None:
        self._stale_file: bytes | None = None
        world.app.sealed.callbacks.append(self._export_file)

    def _export_file(self, _: object) -> None:
        self._stale_file = self.export()

    def hand_over(self, files: dict[str, bytes]) -> None:
        if self._stale_file is not None:
            files[self.party], self.truth.spoiled = self._stale_file, True
            self.truth.not_before_us = self.stage.now_us - 3600 * SECOND_US
            self.act("the witness hands over a file that is a day old", round=None)


class DamageFile(Custodian):
    """The signature at the end of a file is damaged on its way to the auditor."""

    outcome = Outcome.ALTERED

    def hand_over(self, files: dict[str, bytes]) -> None:
        files[self.party] = files[self.party][:-1] + bytes([files[self.party][-1] ^ 1])
        self.act(f"a bit flips in the file of {self.party}", round=None)


class StaleFile(Custodian):
    """The server hands over a file that it exported in mid-run."""

    outcome = Outcome.MISSING

    def candidates(self, stage: Stage) -> list[str]:
        return [stage.terms.server]

    def run(self) -> Process[None]:
        self.stale = None
        yield self.stage.when("opened", self.round)
        self.stale = self.export()

    def hand_over(self, files: dict[str, bytes]) -> None:
        if stale := getattr(self, "stale", None):
            files[self.party], self.truth.spoiled = stale, True
            self.act(
                f"{self.party} hands over an old file",
                observed=lambda: "the server's clock is wrong" not in self.truth.excuses,
            )
            if self.truth.excuses:
                self.did(
                    "with a wrong clock, it may pass for a new one", Outcome.ALTERED, observed=never
                )


class IgnoreTombstone(Custodian):
    """The server reads a tombstone for a client, and still stores data that it covers."""

    needs_replay = True
    outcome = Outcome.DISPUTED

    def candidates(self, stage: Stage) -> list[str]:
        return [stage.terms.server]

    def companions(self) -> list[tuple[str, Mapping[str, Any]]]:
        return [("erasure", {"round": self.round})]

    def hand_over(self, files: dict[str, bytes]) -> None:
        """The world has just carried out the tombstones, so store a covered sample count again."""
        server: Server = self.node.party
        view = server.round_view(1) if server.chartered() else None
        for position, tombstone in server.directory.tombstones:
            if view is not None and position > view.position:
                samples = hide_numbers("samples", server.means.random, 10)
                server.vault.disclose(1, tombstone.client, samples)
                server.export(server.experiment, stream := BytesIO(), level=Level.INVESTIGATOR)
                files[self.party] = stream.getvalue()
                self.act(f"the server still stores data of {tombstone.client}", round=None)


class RegistryMishap(Custodian, abstract=True):
    role = Role.REGISTRY

    def candidates(self, stage: Stage) -> list[str]:
        return [REGISTRY]

    def items(self) -> list[bytes]:
        return list(self.node.party.items(b""))


class StaleRegistry(RegistryMishap):
    """The registry's file lacks its last event."""

    outcome = Outcome.MISSING

    def hand_over(self, files: dict[str, bytes]) -> None:
        files[self.party], self.truth.spoiled = self.export(self.items()[:-1]), True
        self.act("the registry's file is an old one", party=None, round=None)


class CorruptRegistry(RegistryMishap):
    """An event in the registry's store has changed."""

    outcome = Outcome.ALTERED

    def hand_over(self, files: dict[str, bytes]) -> None:
        forged = forgery.with_payload(self.node.party.directory.events[-1], time_us=0)
        files[self.party] = self.export([*self.items()[:-1], Item(0, Kept(forged)).encode()])
        self.truth.spoiled = True
        self.act("the registry's last event has changed", round=None)


class CorruptVote(Adversary):
    """A validator changes the time in a stored vote, with no new signature."""

    role = Role.VALIDATOR
    outcome = Outcome.ALTERED

    def after_run(self) -> None:
        party: Party = self.node.party
        for experiment in party.directory.charters:
            if vote := party.archive.kept(Vote, experiment, self.round):
                party.archive.keep(forgery.with_payload(vote, time_us=0))
                self.act(f"{self.party} changes its stored vote of round {self.round}")
