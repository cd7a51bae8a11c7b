"""Adversaries that break an assumption. They show where the guarantees end."""

from collections.abc import Mapping
from typing import Any

from flforensics.records.base import SECOND_US, Role, RoundRecord
from flforensics.records.rounds import Manifest, TimeToken
from flforensics.roles.intake import Reply
from flforensics.wire import merkle
from flforensics_sim import forgery
from flforensics_sim.actors import Adversary
from flforensics_sim.adversaries.client import Equivocate
from flforensics_sim.adversaries.validator import VoteTwice
from flforensics_sim.adversaries.witness import OmitReceipt, WitnessAdversary
from flforensics_sim.truth import Outcome, never


class CollusionBeforeClose(OmitReceipt):
    """Witness and server agree to lose a client's update and its receipt."""

    boundary = (
        "Not caught from the custodians' files: the client is only listed as invited and absent. "
        "If the client hands over its own file, its receipt proves the witness guilty."
    )
    outcome = Outcome.LISTED
    victim: str = ""

    def accomplices(self) -> list[str]:
        return [self.stage.terms.server]

    def receive(self, number: int, reply: Reply) -> Reply | None:
        if number == self.round and reply.submission and self.victim in ("", reply.sender):
            self.victim = reply.sender or ""
            return None
        return reply

    def omit(self) -> None:
        if self.victim and (pair := self.remove_receipt(self.victim)) is not None:
            truth, text = self.truth, f"witness and server lose {self.victim}'s update"
            self.act(text, client=self.victim, observed=lambda: not truth.filed(pair.receipt.raw))
            text = f"{self.victim} still holds its receipt"
            self.did(text, Outcome.PROVEN, observed=lambda: truth.filed(pair.receipt.raw))


class CollusionAfterAnchor(WitnessAdversary):
    """Witness and server both rewrite a finalized round, to remove a client's update."""

    boundary = (
        "Caught: the validators' certificates hold the anchor that the server first signed. "
        "The removed commitment cannot be recovered."
    )

    def accomplices(self) -> list[str]:
        return [self.stage.terms.server]

    def after_run(self) -> None:
        server, witness = self.nodes[1].party, self.witness
        pages, old = forgery.read_ledger(server), witness.archive.kept(Manifest, *self.at)
        if old is None or len(pages) < self.round or not pages[self.round - 1].used:
            return
        page = pages[self.round - 1]
        entry = self.rng.choice(page.used)
        self.remove_receipt(entry.disposition.client)
        page.swap(entry)
        ids = [other.disposition.receipt for other in page.disposed]
        manifest = witness.sign(old.record.replace(size=len(ids), root=merkle.root_of(ids)))
        witness.archive.keep(manifest)
        page.record = page.record.replace(manifest=manifest)
        page.retell()
        forgery.write_ledger(server, pages, resign=True)
        for seal in filter(None, (page.seal for page in pages)):
            witness.archive.keep(seal)
        self.act("the witness rewrites its manifest", observed=never)
        self.act("the server rewrites its ledger to match", party=server.name)


class CompromisedTime(Adversary):
    """The time authority backdates the token of an anchor that the server has held back."""

    role = Role.TIME
    boundary = (
        "Lateness is still caught, since validators vote with their own time. "
        "The times on receipts are only as good as the authority."
    )

    def companions(self) -> list[tuple[str, Mapping[str, Any]]]:
        return [("delay-anchor", {"round": self.round})]

    def misstate(self, record: RoundRecord) -> RoundRecord | None:
        if (
            isinstance(record, TimeToken)
            and record.round == self.round
            and len(record.subjects) == 2
        ):
            closed_us = self.truth.closed_us.get(self.round)
            return record.replace(time_us=closed_us + SECOND_US) if closed_us else None
        return None


class ByzantineValidators(VoteTwice):
    """f+1 validators each vote for two anchors."""

    boundary = (
        "Each is proven once both votes reach an honest party. They can stop finality, but a "
        "second certificate also needs the signatures of server and witness."
    )

    def candidates(self, stage: Any) -> list[str]:
        return list(stage.terms.validators[:1])

    def accomplices(self) -> list[str]:
        terms = self.stage.terms
        return list(terms.validators[1 : len(terms.validators) - terms.quorum + 1])


class StolenKey(Equivocate):
    """A thief signs a second update with a client's key, and nobody reports the theft."""

    boundary = (
        "Not told apart from the client's own act: the finding is proven against the key's owner, "
        "who is innocent."
    )


class StolenKeyReported(Equivocate):
    """A thief signs a second update with a client's key, which is then revoked as compromised."""

    boundary = "What the key signed is disputed, not proven, and its earlier records are suspect."
    outcome = Outcome.DISPUTED
    earliest_round = 2

    def companions(self) -> list[tuple[str, Mapping[str, Any]]]:
        return [("key-revocation", {"party": self.party, "round": self.round, "compromised": True})]

    def after_run(self) -> None:
        if any(
            key.compromised_since is not None
            for key in self.node.party.directory.parties[self.party]
        ):
            self.truth.excuses.add("a key is compromised")
            self.act(
                "the key's earlier records are suspect",
                round=1,
                observed=lambda: (1, self.party) in self.truth.witnessed,
            )
