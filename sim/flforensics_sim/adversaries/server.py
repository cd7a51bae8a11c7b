"""A server that misbehaves while the run goes on."""

from contextlib import suppress
from dataclasses import replace

from flforensics.errors import ForensicsError
from flforensics.records import api
from flforensics.records.anchors import Anchor, Certificate, round_head, token_subjects
from flforensics.records.base import SECOND_US, Reason, RefusedError, RoundRecord
from flforensics.records.ledger import End, Summary
from flforensics.roles.anchoring import Anchoring
from flforensics.roles.exchange import Exchange, ask, ask_each
from flforensics.roles.intake import Reply
from flforensics.roles.settlement import Settlement
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO
from flforensics.wire.model import Model
from flforensics_sim.actors import Adversary
from flforensics_sim.network import Process
from flforensics_sim.truth import Outcome


def shifted(model: Model) -> Model:
    return {name: tensor + 1 for name, tensor in model.items()}


class Targeting(Adversary, abstract=True):
    """Picks on the first client that comes its way in its round."""

    victim: str = ""

    def picks(self, number: int, client: str | None) -> bool:
        if number == self.round and client and not self.victim:
            self.victim = client
        return number == self.round and client == self.victim


class Suppress(Targeting):
    """The server throws a witnessed update away, and says that it never came."""

    outcome = Outcome.DISPUTED

    def receive(self, number: int, reply: Reply) -> Reply | None:
        issued = self.truth.witnessed.get((number, reply.sender or ""))
        genuine = reply.submission is not None and reply.submission.witnessed == issued
        if not genuine or not self.picks(number, reply.sender):
            return reply
        self.act(
            f"the server keeps {self.victim}'s update out of round {number}",
            client=self.victim,
            observed=lambda: number in self.truth.conclusions and self.truth.is_summarised(number),
        )
        return self.instead(reply)

    def instead(self, reply: Reply) -> Reply | None:
        return None


class InventRejection(Suppress):
    """The server says that a good update did not match its digest."""

    def instead(self, reply: Reply) -> Reply | None:
        return replace(reply, update=None, fault=RefusedError(Reason.DIGEST_MISMATCH, "so it says"))


class WrongModel(Targeting):
    """The server sends one client another model than the witnessed one."""

    outcome = Outcome.DISPUTED

    def model_for(self, number: int, client: str, model: Model) -> Model:
        if not self.picks(number, client):
            return model
        self.truth.forbidden.add((number, client))
        self.act(
            f"the server sends {client} another model",
            client=client,
            observed=lambda: (number, client, Reason.WRONG_MODEL) in self.truth.complaints,
        )
        return shifted(model)


class BlockWitness(Targeting):
    """The server keeps one client from reaching the witness."""

    outcome = Outcome.LISTED

    def model_for(self, number: int, client: str, model: Model) -> Model:
        if not self.victim and self.picks(number, client):
            truth, path = self.truth, {client, self.stage.terms.witness}
            self.stage.network.cuts.append(lambda a, b: truth.opened == number and {a, b} == path)
            self.act(
                f"the server blocks {client}'s path to the witness",
                client=client,
                observed=lambda: (number, client) not in truth.witnessed,
            )
        return model


class SwapBaseModel(Adversary):
    """The server opens a round on a model that the round before did not make."""

    outcome = Outcome.PROVEN

    def base_model(self, number: int, model: Model) -> Model:
        if number != self.round:
            return model
        truth = self.truth
        self.node.party.check_lineage = lambda *_: None
        self.act(
            f"the server swaps the base model of round {number}",
            observed=lambda: (
                truth.opened >= number and (number == 1 or truth.is_summarised(number - 1))
            ),
        )
        return shifted(model)


class FalseSummaryTime(Adversary):
    """The server dates a summary an hour before its round closed."""

    outcome = Outcome.DISPUTED

    def misstate(self, record: RoundRecord) -> RoundRecord | None:
        if isinstance(record, Summary) and record.round == self.round:
            return record.replace(time_us=record.time_us - 3600 * SECOND_US)
        return None

    def misstated(self, signed: Signed[RoundRecord]) -> None:
        self.act("the server backdates a summary", observed=lambda: self.truth.is_final(self.round))


class UnlinkedAnchor(Adversary):
    """The server signs an anchor that does not follow its previous one."""

    outcome = Outcome.PROVEN

    def misstate(self, record: RoundRecord) -> RoundRecord | None:
        if not isinstance(record, Anchor) or record.round != self.round:
            return None
        has_previous = record.round == 1 or record.previous != ZERO
        return record.replace(previous=self.rng.randbytes(32)) if has_previous else None

    def misstated(self, signed: Signed[RoundRecord]) -> None:
        truth, number = self.truth, self.round
        self.act(
            "the server signs an unlinked anchor",
            observed=lambda: (
                truth.surfaced(signed.raw) and (number == 1 or number - 1 in truth.votes)
            ),
        )


class DelayAnchor(Adversary):
    """The server holds an anchor back until well past the deadline."""

    outcome = Outcome.DISPUTED

    def before_anchor(self, anchoring: Anchoring, seal: Signed[Summary | End]) -> Process[bool]:
        due_us = self.truth.closed_us.get(self.round, 0) + self.stage.terms.anchor_deadline_us
        wait_s = (due_us - self.stage.now_us) / SECOND_US + 30
        if seal.record.round == self.round and wait_s > 1:
            text = f"the server holds back the anchor of round {self.round}"
            self.act(text, observed=lambda: self.truth.is_final(self.round))
            yield self.stage.sleep(wait_s)
        return True


class AnchorSelectively(Adversary):
    """The server skips one round's anchor, and tries to anchor the next."""

    outcome = Outcome.MISSING

    def before_anchor(self, anchoring: Anchoring, seal: Signed[Summary | End]) -> Process[bool]:
        if seal.record.round != self.round:
            return True
        if not self.has_acted:
            self.act(
                f"the server skips the anchor of round {self.round}",
                party=None,
                observed=lambda: self.round <= self.truth.opened or self.truth.surfaced(seal.raw),
            )
        if (later := Settlement(anchoring.server).seals.get(self.round + 1)) is not None:
            with suppress(ForensicsError):
                view = anchoring.view(self.round + 1)
                yield from self.node.drive(anchoring.propose(view, later.seal))
        return False


class ConflictingAnchors(Adversary):
    """The server proposes a second anchor for a round, to the witness and to every validator."""

    outcome = Outcome.PROVEN

    def before_anchor(self, anchoring: Anchoring, seal: Signed[Summary | End]) -> Process[bool]:
        if seal.record.round == self.round and not self.has_acted:
            yield from self.node.drive(self.fork(anchoring, seal, seal))
        return True

    def fork(
        self, anchoring: Anchoring, seal: Signed[Summary | End], other: Signed[Summary | End]
    ) -> Exchange[None]:
        server, view = anchoring.server, anchoring.view(self.round)
        proposal = yield from anchoring.propose(view, seal)
        token = yield from server.stamp(view, *token_subjects(other.id, round_head(other.record)))
        anchor = server.sign_in(view, proposal.anchor.record.replace(seal=other.id, token=token.id))
        if anchor.id == proposal.anchor.id:
            return
        self.act(
            f"the server proposes a second anchor for round {self.round}",
            observed=lambda: self.truth.surfaced(anchor.raw),
        )
        with suppress(ForensicsError):
            yield from ask(
                view.charter.terms.witness, api.ENDORSE, api.Endorse(other, anchor, token)
            )
        forked = proposal.replace(anchor=anchor, token=token)
        final = anchoring.certificates.get(self.round)
        certificates = (Certificate(forked, final.votes),) if final else ()
        request = api.Canvass(server.experiment, certificates, forked)
        validators = view.charter.terms.validators
        yield from ask_each(api.CANVASS, dict.fromkeys(validators, request), len(validators))


class Reorganise(ConflictingAnchors):
    """Once later rounds are final, the server tries to replace an earlier round's anchor."""

    def before_anchor(self, anchoring: Anchoring, seal: Signed[Summary | End]) -> Process[bool]:
        if seal.record.round == min(self.round + 2, self.stage.rounds + 1) and not self.has_acted:
            old = Settlement(anchoring.server).seals[self.round,].seal
            other = anchoring.server.sign(old.record.replace(model=self.rng.randbytes(32)))
            yield from self.node.drive(self.fork(anchoring, old, other))
        return True


class NeverEnd(Adversary):
    """The server never signs an end record."""

    outcome = Outcome.MISSING

    def will_end(self) -> bool:
        self.act(
            "the server leaves the run open", round=None, observed=lambda: not self.truth.ended
        )
        return False
