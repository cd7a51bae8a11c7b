"""One party signs something well-formed and strange. It is found, and nobody else is named."""

import hashlib

import numpy as np
import pytest
from nacl import bindings as sodium

from flforensics.audit import audit
from flforensics.records import api
from flforensics.records.anchors import Anchor, Endorsement, Vote
from flforensics.records.base import Reason, Role
from flforensics.records.ledger import Status, Summary
from flforensics.records.registry import Action, KeyStatement
from flforensics.records.rounds import Admission, Opening
from flforensics.roles.exchange import ask, run
from flforensics.wire import cose
from flforensics.wire.ed25519 import SeedSigner
from flforensics.wire.model import model_digest
from flforensics_sim import forgery, server_app
from flforensics_sim.actors import Adversary
from flforensics_sim.adversaries.witness import OmitReceipt, WitnessAdversary
from flforensics_sim.scenario import Scenario
from flforensics_sim.simulation import scan
from flforensics_sim.world import World

STRANGER = SeedSigner(b"s" * 32)


def findings(cls):
    world, adversary = World(Scenario(), 1), cls(round=2)
    adversary.world = world
    world.cast("odd", adversary)
    world.run()
    result = audit(scan(dict(sorted(world.truth.files.items()))), world.authority.public_key)
    return {(f.strength, f.code, f.party) for f in result.findings if f.strength != "statistical"}


def change_key(world, action, party, signer):
    statement = KeyStatement(action, party, world.nodes[party].role.role, signer.public_key)
    registry = world.nodes["registry"].party
    registry.register(api.Register(cose.sign(statement, world.authority)))
    return registry.directory.length


class PinsAGapBetweenItsKeys(OmitReceipt, abstract=True):
    """At that position none of the round's receipts would count."""

    gap = None

    def answer(self, call, honest):
        if call.endpoint == "open" and self.truth.opened == 1 and not self.gap:
            [self.old] = self.node.keys.values()
            self.gap = change_key(self.world, Action.LOST, "witness", self.old)
            change_key(self.world, Action.ENROLL, "witness", self.node.new_key())
        return super().answer(call, honest)

    def after_run(self):
        ghost = self.witness.archive.kept(Admission, *self.at).record
        self.witness.archive.keep(cose.sign(ghost.replace(registry_position=self.gap), self.old), 0)


class HidesTheList(OmitReceipt, abstract=True):
    def answer(self, call, honest):
        answer = yield from super().answer(call, honest)
        if call.endpoint == "close" and isinstance(answer, bytes) and self.has_acted:
            return api.Closed.decode(answer).replace(witnessed=()).encode()
        return answer


class EndorsesUnderAnotherPosition(WitnessAdversary, abstract=True):
    def misstate(self, record):
        return record.replace(registry_position=0) if isinstance(record, Endorsement) else None


class Editor(Adversary, abstract=True):
    def draft(self, page):
        if page.record.round == self.round:
            self.edit(page)


class OmitsBehindAnUnknownKey(Editor, abstract=True):
    def edit(self, page):
        page.swap(page.used[0])
        page.retell()
        admission = page.record.admission.record.replace(registry_position=10**6)
        page.record = page.record.replace(
            admission=cose.sign(admission, STRANGER), registry_length=10**6
        )


class CarriesAForgedReceipt(Editor, abstract=True):
    def edit(self, page):
        entry = page.used[0]
        forged = cose.sign(entry.witnessed.receipt.record.replace(client="nobody"), STRANGER)
        extra = entry.disposition.replace(receipt=forged.id, status=Status.NOT_RECEIVED)
        dispositions = (*page.record.dispositions, extra)
        page.record = page.record.replace(unlisted=(forged,), dispositions=dispositions)


class FlagsARejectedUpdate(Editor, abstract=True):
    def edit(self, page):
        page.amend(page.used[0], status=Status.REJECTED, reason=Reason.NON_FINITE, flagged=True)
        page.retell()


class EndsTwice(Adversary, abstract=True):
    def after_run(self):
        server = self.node.party
        server.archive.keep(server.sign(forgery.read_ledger(server)[-1].record.replace(round=7)))


class VotesPastTheEnd(Adversary, abstract=True):
    role = Role.VALIDATOR

    def after_run(self):
        [experiment] = self.node.party.directory.charters
        self.node.party.archive.keep(self.node.party.sign(Vote(experiment, 5, bytes(32), 1)))


class ClaimsALongerLog(Adversary, abstract=True):
    def misstate(self, record):
        return record.replace(registry_length=10**6) if isinstance(record, Summary) else None


@pytest.mark.parametrize(
    ("cls", "finding"),
    [
        (PinsAGapBetweenItsKeys, ("proven", "receipt_unlisted", "witness")),
        (HidesTheList, ("proven", "receipt_unlisted", "witness")),
        (EndorsesUnderAnotherPosition, ("proven", "admission_improper", "witness")),
        (OmitsBehindAnUnknownKey, ("proven", "receipt_omitted", "server")),
        (CarriesAForgedReceipt, ("proven", "summary_invalid", "server")),
        (FlagsARejectedUpdate, ("proven", "screening_abused", "server")),
        (EndsTwice, ("proven", "end_contradicts", "server")),
        (VotesPastTheEnd, ("disputed", "vote_stray", "validator-0")),
        (ClaimsALongerLog, ("missing", "registry_short", None)),
    ],
)
def test_it_is_found(cls, finding):
    found = findings(cls)
    assert finding in found
    assert {party for strength, _, party in found if strength != "missing"} <= {finding[2]}


def test_a_model_fixed_before_its_updates_existed(monkeypatch):
    model = {"weights": np.full(8, 7, np.float32)}
    monkeypatch.setattr(server_app.fedavg, "fedavg", lambda base, used: model)

    class OpensAhead(Adversary, abstract=True):
        def run(self):
            yield self.stage.when("opened", 1)
            server = self.node.party
            first, sign = server.archive.kept(Opening, server.experiment, 1).record, server.sign
            early = sign(first.replace(round=2, base_model=model_digest(model)))
            server.sign = lambda r: early if isinstance(r, Opening) and r.round == 2 else sign(r)
            yield from self.node.drive(ask("witness", api.OPEN, api.Open(early)))

    assert findings(OpensAhead) == {("disputed", "clock_disputed", "server")}


def test_an_admission_with_no_opening_does_not_retire_the_servers_key():
    class AdmitsTheEnd(WitnessAdversary, abstract=True):
        def after_run(self):
            server = self.world.nodes["server"]
            position = change_key(self.world, Action.ROTATE, "server", server.new_key())
            run(server.party.sync(), self.world._ask_registry)
            admission = self.witness.archive.kept(Admission, *self.at).record
            late = admission.replace(round=4, registry_position=position)
            self.witness.archive.keep(self.witness.sign(late))

    assert {party for _, _, party in findings(AdmitsTheEnd)} == {"witness"}


def test_a_second_good_signature_changes_nothing():
    class SignsAgain(Adversary, abstract=True):
        def after_run(self):
            server, [signer] = self.node.party, self.node.keys.values()
            anchor = server.archive.kept(Anchor, server.experiment, 2)
            reduce = sodium.crypto_core_ed25519_scalar_reduce
            secret = reduce(sodium.crypto_sign_ed25519_sk_to_curve25519(signer._secret) + bytes(32))
            nonce = reduce(b"n" * 64)
            point = sodium.crypto_scalarmult_ed25519_base_noclamp(nonce)
            hashed = reduce(hashlib.sha512(point + signer.public_key + anchor._message).digest())
            product = sodium.crypto_core_ed25519_scalar_mul(hashed, secret)
            scalar = sodium.crypto_core_ed25519_scalar_add(nonce, product)
            twin = cose.parse(anchor.raw[:-64] + point + scalar, Anchor)
            assert twin != anchor and twin.is_signed_by(signer.public_key)
            server.archive.keep(twin)

    assert findings(SignsAgain) == set()


def test_a_server_that_loses_its_key_in_the_last_round_still_seals():
    class LosesItsKey(Adversary, abstract=True):
        def run(self):
            yield self.stage.when("opened", 3)
            change_key(self.world, Action.LOST, "server", self.node.keys.popitem()[1])
            change_key(self.world, Action.ENROLL, "server", self.node.new_key())

    assert findings(LosesItsKey) == set()
