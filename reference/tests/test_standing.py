"""A client checks its own disposition (CLI-6)."""

import numpy as np
import pytest
from world import World, raises, refused, shifted

from flforensics.errors import UnreachableError
from flforensics.records import api
from flforensics.records.base import Reason
from flforensics.records.ledger import Status
from flforensics.records.registry import Action
from flforensics.records.rounds import Complaint
from flforensics.roles.standing import CHECKS_PER_ROUND, check_latest, check_round
from flforensics.wire.hashing import ZERO
from flforensics.wire.schema import INT_MAX

CLIENT = "client-1"


def check(world, number=1):
    return world.run(check_round(world[CLIENT], world.experiment, number))


def told(world, reply=None, **changes):
    """A round in which the server signs this of the client's update."""
    world.open()
    intake = world.intake()
    for name in world.clients:
        intake.offer(world.reply(name, **(reply or {}) if name == CLIENT else {}))
    intake._amend(CLIENT, **changes)
    intake.conclude(world.model)
    world.settle()


def rejected(reason):
    return {"status": Status.REJECTED, "reason": reason}


def falsely(reason):
    return rejected(reason), f"the server rejected our update as {reason}, which it was not"


def complaint(world):
    at = (world.experiment, 1, CLIENT, Reason.WRONG_DISPOSITION)
    return world["witness"].archive.kept(Complaint, *at)


@pytest.mark.parametrize(
    ("changes", "wrong"),
    [
        ({"samples": ZERO}, "the summary has another sample count than ours"),
        ({"receipt": ZERO}, "the summary has no disposition for our receipt"),
        ({"status": Status.NOT_RECEIVED}, "the server says that our update never arrived"),
        falsely(Reason.DIGEST_MISMATCH),
        falsely(Reason.WRONG_SHAPE),
        falsely(Reason.BAD_SAMPLE_COUNT),
    ],
)
def test_a_lie_is_complained_of(world, changes, wrong):
    told(world, {"samples": 1e-6}, **changes)
    assert check(world).wrong == wrong
    receipt = world.server.outcomes[1,].disposed[1].witnessed.receipt
    assert complaint(world).record.subject == receipt.id


@pytest.mark.parametrize(
    ("reply", "changes"),
    [
        ({}, {"flagged": True}),
        ({}, rejected(Reason.UNUSABLE)),
        ({"samples": 0}, rejected(Reason.BAD_SAMPLE_COUNT)),
        ({"samples": INT_MAX}, rejected(Reason.BAD_SAMPLE_COUNT)),
        ({"model": {"other": np.ones(1)}}, rejected(Reason.WRONG_NAMES)),
    ],
)
def test_what_may_be_true_is_not(world, reply, changes):
    told(world, reply, **changes)
    usual = {"final": True, "status": "used", "reason": None, "flagged": False, "complaint": None}
    assert check(world).to_json() == usual | changes
    assert (complaint(world), list(world[CLIENT].unchecked.scan())) == (None, [])


def test_a_round_that_is_not_final_stays_to_be_checked(world):
    world.train()
    nothing = {"status": None, "reason": None, "flagged": False, "complaint": None}
    assert check(world).to_json() == {"final": False, **nothing}
    world.down = set(world.terms.validators)
    with raises(UnreachableError, "no validator answered"):
        check(world)
    assert list(world[CLIENT].unchecked.scan()) == [api.RoundQuery(world.experiment, 1)]


def test_a_false_certificate_is_passed_over_and_new_keys_are_learnt(world, monkeypatch):
    world.train()
    for name in world.terms.validators:
        world.change_key(Action.LOST, name)
        del world.keyrings[name][next(iter(world.keyrings[name]))]
        world.change_key(Action.ENROLL, name)
    world.settle()
    good = world.ask("validator-0", api.FINALITY, api.RoundQuery(world.experiment, 1)).certificate
    anchor = world.sign("server", good.proposal.anchor.record.replace(head=None))
    false = api.Finality(good.replace(proposal=good.proposal.replace(anchor=anchor)))
    validator = world["validator-0"]
    monkeypatch.setattr(validator, validator.routes[api.FINALITY], lambda _: false)
    assert check(world).disposition.status is Status.USED
    assert complaint(world) is None


@pytest.mark.parametrize("holder", range(4))
def test_one_validator_with_the_certificate_is_enough(world, monkeypatch, holder):
    world.train()
    world.settle()
    for name in set(world.terms.validators) - {f"validator-{holder}"}:
        monkeypatch.setattr(
            world[name], world[name].routes[api.FINALITY], lambda _: api.Finality(None)
        )
    assert check(world).final


def test_the_witness_cannot_make_a_client_complain_of_another_disposition(world, monkeypatch):
    told(world)
    standing = world.ask("witness", api.STANDING, api.StandingQuery(world.experiment, 1, CLIENT))
    lie = standing.replace(disposition=standing.disposition.replace(samples=ZERO))
    monkeypatch.setattr(world["witness"], world["witness"].routes[api.STANDING], lambda _: lie)
    with refused(Reason.MISMATCH, "the witness's answer is not what the final anchor holds"):
        check(world)


def test_before_a_round_the_newest_earlier_ones_are_checked():
    world = World().start(CHECKS_PER_ROUND + 2)
    for number in range(1, CHECKS_PER_ROUND + 2):
        told(world, status=Status.USED if number == 3 else Status.NOT_RECEIVED)
        world.wait(1)
    world.open()
    world.reply(CLIENT, shifted(world.model, 1))

    def complaints():
        return world.run(check_latest(world[CLIENT], world.opened.admission.record))

    world.down = {"witness"}
    assert complaints() == {}
    world.down = set()
    assert complaints() == dict.fromkeys((2, 4), "the server says that our update never arrived")
    assert [query.round for query in world[CLIENT].unchecked.scan()] == [1, 5]
