"""The server's side of closing and anchoring, when its peers lag, fail or lie (SRV-3, SRV-10)."""

import io

import pytest
from world import World, raises, refused, scan

from flforensics.audit.sections import signed_in
from flforensics.errors import UnreachableError
from flforensics.records import api
from flforensics.records.base import Reason
from flforensics.records.registry import Action
from flforensics.roles import exchange
from flforensics.roles.settlement import Settlement
from flforensics.wire.hashing import ZERO


def lie(world, party, endpoint, change):
    """`change` gets each true answer. Returns the answers that were sent instead."""
    answer, told = world.answer, []

    def lying(call):
        true = answer(call)
        if (call.party, call.endpoint) != (party, endpoint.name) or isinstance(true, Exception):
            return true
        told.append(change(endpoint.answer.decode(true)))
        return told[-1].encode()

    world.answer = lying
    return told


def held(world):
    world.server.export(world.experiment, stream := io.BytesIO())
    return {signed for item in scan(stream.getvalue()).items() for signed in signed_in(item.body)}


def canvasses(world, conversation):
    """For each batch: how many answers it waits for, and how many certificates each call has."""
    batches = []

    def transport(calls):
        assert 1 <= calls.enough <= len(calls.calls)
        if calls.calls[0].endpoint == api.CANVASS.name:
            sent = [len(api.Canvass.decode(call.body).certificates) for call in calls.calls]
            batches.append((calls.enough, sent))
        return list(map(world.answer, calls.calls))

    exchange.run(conversation, transport)
    return batches


def test_a_round_costs_two_canvasses_and_waits_only_for_a_quorum(world):
    settlement = Settlement(world.server)
    for _ in range(2):
        world.train()
        assert canvasses(world, settlement.advance()) == [(3, [0] * 4), (4, [1] * 4)]
    assert canvasses(world, settlement.advance()) == []
    world.server.end()
    assert canvasses(world, Settlement(world.server).advance()) == [(3, [1] * 4), (4, [1] * 4)]


def test_a_laggard_is_asked_again_when_its_vote_is_needed(world):
    world.down = {"validator-0"}
    for _ in range(2):
        world.train()
    world.settle()
    world.down = {"validator-1"}
    world.server.end()
    batches = canvasses(world, Settlement(world.server).advance())
    assert batches == [(3, [1] * 4), (2, [2, 0]), (4, [1] * 4), (1, [0])]


def test_a_long_backlog_of_certificates_goes_in_pages(monkeypatch):
    monkeypatch.setattr(api, "CERTIFICATE_PAGE", 2)
    world = World(clients=1).start(7)
    world.down = {"validator-0"}
    for _ in range(7):
        world.train()
    world.settle()
    world.down = set()
    batches = canvasses(world, Settlement(world.server).advance())
    assert batches == [(4, [1] * 4), (1, [2]), (1, [2]), (1, [2]), (1, [1])]
    assert world["validator-0"].chain(world.experiment).finalized == 7


def test_a_certificate_that_too_few_take_is_an_outage(world):
    world.train()
    settlement = Settlement(world.server)
    world.run(settlement.seal_backlog())
    world.down = {"validator-0", "validator-1"}
    with raises(UnreachableError, "the anchor of round 1 has 2 of the 3 votes that it needs"):
        world.run(settlement.advance())
    world.down = set()
    world.run(settlement.anchoring.finalize(world.seal(1)))
    world.down = {"validator-0", "validator-1"}
    with raises(UnreachableError, "validator-0, validator-1 did not take the latest certificate"):
        world.run(settlement.anchoring.publish())


@pytest.mark.parametrize(("number", "is_kept"), [(1, True), (2, False)])
def test_a_stray_vote_is_not_counted_and_is_kept_unless_it_is_ahead(world, number, is_kept):
    def stray(ballot):
        vote = ballot.vote and ballot.vote.record.replace(anchor=ZERO, round=number)
        return ballot.replace(vote=vote and world.sign("validator-0", vote))

    world.train()
    told = lie(world, "validator-0", api.CANVASS, stray)
    assert world.settle()
    assert told[0].vote not in Settlement(world.server).anchoring.certificates[1,].votes
    assert (told[0].vote in held(world)) is is_kept


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"anchor": ZERO}, "the witness endorsed another anchor"),
        ({"registry_position": 1}, "the endorsement names another position than the admission"),
    ],
)
def test_a_false_endorsement_is_refused_and_kept(world, change, message):
    def false(answer):
        return api.Endorsed(world.sign("witness", answer.endorsement.record.replace(**change)))

    world.train()
    told = lie(world, "witness", api.ENDORSE, false)
    with refused(Reason.MISMATCH, message):
        world.settle()
    assert told[0].endorsement in held(world)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("admission", {"layout": ZERO}, "the admission does not repeat the opening"),
        ("opening", {"nonce": bytes(16)}, "the witness admitted another opening"),
    ],
)
def test_a_false_admission_is_refused_and_kept(world, field, change, message):
    def false(opened):
        record = getattr(opened, field).record.replace(**change)
        return opened.replace(**{field: world.sign(record.author, record)})

    told = lie(world, "witness", api.OPEN, false)
    with refused(Reason.MISMATCH, message):
        world.open()
    assert told[0].admission in held(world)


@pytest.mark.parametrize("change", [{"root": ZERO}, {"size": 4}, {"admission": ZERO}])
def test_a_false_manifest_is_refused_and_kept_with_the_receipts(world, change):
    def false(closed):
        return closed.replace(
            manifest=world.sign("witness", closed.manifest.record.replace(**change))
        )

    world.train()
    told = lie(world, "witness", api.CLOSE, false)
    with refused(Reason.MISMATCH, "the witness's receipts are not its manifest"):
        world.settle()
    assert {told[0].manifest, *(pair.receipt for pair in told[0].witnessed)} <= held(world)


def test_a_token_for_other_subjects_is_refused(world):
    def false(stamped):
        return api.Stamped(world.sign("time", stamped.token.record.replace(subjects=(ZERO,))))

    lie(world, "time", api.STAMP, false)
    with refused(Reason.MISMATCH, "the time token covers something else"):
        world.open()


def test_an_unreadable_answer_is_an_outage(world):
    lie(world, "witness", api.OPEN, lambda _: api.Done())
    with raises(UnreachableError, "witness gave an unreadable answer: opened.opening is missing"):
        world.open()


def test_an_opening_is_signed_again_if_its_key_ends_first(world):
    world.change_key(Action.ROTATE, "server")
    assert world.open().opening.is_signed_by(world.signers["server"].public_key)
    assert world.finish("enough").findings() == set()


@pytest.mark.parametrize("party", ["witness", "time", "validator-0", "server"])
def test_a_round_is_settled_after_a_party_loses_its_key(world, party):
    world.train()
    world.change_key(Action.LOST, party)
    world.keyrings[party].clear()
    world.change_key(Action.ENROLL, party)
    world.run(world[party].sync())
    world.run(world["validator-3"].sync())
    world.down = {"validator-3"}
    assert world.finish("enough").findings() == set()


def test_an_abort_keeps_the_receipts_that_the_round_had_seen(world):
    world.open()
    reply = world.reply("client-0")
    world.intake().offer(reply)
    world.server.end("stop")
    witnessed = reply.submission.witnessed
    assert {witnessed.commitment, witnessed.receipt} <= held(world)
