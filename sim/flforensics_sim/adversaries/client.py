"""Dishonest clients. Each has one turn, in its round."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from flforensics.records.base import SECOND_US, Role
from flforensics.records.rounds import Commitment, Witnessed
from flforensics.wire import cose
from flforensics.wire.cose import Signed
from flforensics.wire.ed25519 import SeedSigner, key_id
from flforensics_sim.actors import Adversary
from flforensics_sim.client_app import Turn, Upload, submission_of
from flforensics_sim.network import Process
from flforensics_sim.truth import Outcome


class ClientAdversary(Adversary, abstract=True):
    role = Role.CLIENT

    def is_on_record(self) -> bool:
        """Whether an honest server got our reply in time, and sealed the round."""
        truth = self.truth
        answered = (
            self.round in truth.conclusions and self.party in truth.conclusions[self.round].replied
        )
        return (
            answered
            and self.stage.terms.server not in truth.dishonest
            and truth.is_summarised(self.round)
        )


class Equivocate(ClientAdversary):
    """A client offers the witness two different updates for one round."""

    outcome = Outcome.PROVEN

    def reply(self, turn: Turn) -> Process[Upload | None]:
        upload = yield from turn.honest()
        submission = submission_of(upload)
        if upload is None or submission is None or self.has_acted:
            return upload
        update = turn.train()
        second = turn.client.sign_in(turn.task.view, turn.commitment(update))
        pair = (submission.witnessed.commitment.raw, second.raw)
        self.act(f"{self.party} signs a second update", observed=lambda: self.truth.surfaced(*pair))
        witnessed = Witnessed(second, submission.witnessed.receipt)
        other = Upload(update, submission.replace(witnessed=witnessed).encode())
        return (yield from self.use(turn, second, upload, other))

    def use(
        self, turn: Turn, second: Signed[Commitment], first: Upload, other: Upload
    ) -> Process[Upload]:
        yield from turn.offer(second)
        return first


class TwoFaced(Equivocate):
    """A client has one update witnessed, and sends the server another that it also signed."""

    def use(
        self, turn: Turn, second: Signed[Commitment], first: Upload, other: Upload
    ) -> Process[Upload]:
        yield self.stage.sleep(0)
        return other


class ReplayCommitment(ClientAdversary):
    """A client answers with its witnessed submission from the round before."""

    outcome = Outcome.REFUSED
    earliest_round = 2

    def reply(self, turn: Turn) -> Process[Upload | None]:
        old = self.node.uploads.get(self.round - 1)
        if (
            old is None
            or old.submission is None
            or (self.round, self.party) in self.truth.witnessed
        ):
            return (yield from turn.honest())
        self.truth.forbidden.add((self.round, self.party))
        self.act(
            f"{self.party} replays its last submission",
            client=self.party,
            observed=self.is_on_record,
        )
        return old


class Gatecrasher(ClientAdversary, abstract=True):
    """Offers the witness a commitment that it must refuse."""

    outcome = Outcome.REFUSED

    def forge(self, turn: Turn, commitment: Commitment) -> Signed[Commitment] | None:
        return None

    def reply(self, turn: Turn) -> Process[Upload | None]:
        update = turn.train()
        signed = None if self.has_acted else self.forge(turn, turn.commitment(update))
        if signed is None:
            return Upload() if self.has_acted else (yield from turn.honest())
        self.truth.forbidden.add((self.round, self.party))
        genuine = signed.key_id in self.node.keys and signed.record.client == self.party
        self.act(
            f"{self.party} offers a commitment that must be refused",
            client=self.party if genuine else None,
            party=self.stage.terms.witness,
            observed=lambda: self.truth.reached(signed.raw),
        )
        yield from turn.offer(signed)
        return Upload(update)


class FalseTime(Gatecrasher):
    """A client dates its commitment an hour back."""

    def forge(self, turn: Turn, commitment: Commitment) -> Signed[Commitment] | None:
        backdated = commitment.replace(time_us=commitment.time_us - 3600 * SECOND_US)
        return turn.client.sign_in(turn.task.view, backdated)


class ForgedKey(Gatecrasher):
    """A client commits in another's name, under the other's key id, with its own signature."""

    def forge(self, turn: Turn, commitment: Commitment) -> Signed[Commitment] | None:
        victims = [name for name in self.stage.clients if name != self.party]
        if not victims:
            return None
        victim = self.rng.choice(victims)
        own = turn.client.sign(commitment.replace(client=victim))
        theirs = turn.client.directory.parties[victim][-1].id
        return cose.parse(own.raw.replace(own.key_id, theirs), Commitment)


class UnenrolledKey(Gatecrasher):
    """A client commits with a key that nobody enrolled."""

    def forge(self, turn: Turn, commitment: Commitment) -> Signed[Commitment] | None:
        return cose.sign(commitment, SeedSigner(self.rng.randbytes(32)))


class RevokedKey(Gatecrasher):
    """A client goes on using its key after the authority revoked it."""

    earliest_round = 2

    def companions(self) -> list[tuple[str, Mapping[str, Any]]]:
        return [("key-revocation", {"party": self.party, "round": self.round - 1})]

    def forge(self, turn: Turn, commitment: Commitment) -> Signed[Commitment] | None:
        keys = turn.client.directory.parties[self.party]
        ended = [key for key in keys if key.has_ended_at(turn.task.view.position)]
        return (
            cose.sign(commitment, self.node.keys[key_id(ended[-1].public_key)]) if ended else None
        )


class LostKey(RevokedKey):
    """A client uses a key that it had reported lost."""

    def companions(self) -> list[tuple[str, Mapping[str, Any]]]:
        return [("key-loss", {"party": self.party, "round": self.round - 1})]


class Withhold(ClientAdversary):
    """A client takes a receipt and never sends the update, to make the server look guilty."""

    outcome = Outcome.DISPUTED

    def spoil(self, upload: Upload) -> Upload | None:
        return None

    def reply(self, turn: Turn) -> Process[Upload | None]:
        upload = yield from turn.honest()
        truth, number = self.truth, self.round
        truth.forbidden.add((number, self.party))
        self.act(
            f"{self.party} has its receipt, and does not send what it committed to",
            party=self.stage.terms.server,
            client=self.party,
            observed=lambda: self.party in truth.accountable(number),
        )
        return self.spoil(upload) if upload else None


class WrongBytes(Withhold):
    """A client sends other bytes than those of its digest."""

    def spoil(self, upload: Upload) -> Upload | None:
        assert upload.update is not None
        model = {name: tensor * 2 + 1 for name, tensor in upload.update.model.items()}
        return replace(upload, update=replace(upload.update, model=model))


class FalseMetadata(Withhold):
    """A client tells the server ten times the sample count that it committed to."""

    def spoil(self, upload: Upload) -> Upload | None:
        assert upload.update is not None
        return replace(upload, update=replace(upload.update, samples=upload.update.samples * 10))


class InflateCount(ClientAdversary):
    """A client commits to, and reports, a false sample count and loss. Nobody can observe that."""

    def reply(self, turn: Turn) -> Process[Upload | None]:
        self.act(f"{self.party} lies about its data")
        return turn.honest(replace(turn.train(), samples=5000, loss=0.5))


class Poison(ClientAdversary):
    """A client commits to a harmful update. Only the detector can notice, and proves nothing."""

    def reply(self, turn: Turn) -> Process[Upload | None]:
        self.act(f"{self.party} poisons its update")
        return turn.honest(replace(turn.train(), model={"weights": turn.base["weights"] - 3}))


class NotANumber(ClientAdversary):
    """A client commits to an update full of NaN."""

    outcome = Outcome.REFUSED

    def reply(self, turn: Turn) -> Process[Upload | None]:
        self.truth.forbidden.add((self.round, self.party))
        self.act(f"{self.party} sends NaN", client=self.party, observed=self.is_on_record)
        return turn.honest(replace(turn.train(), model={"weights": turn.base["weights"] * np.nan}))
