import pytest
from world import refused

from flforensics.errors import UnreachableError
from flforensics.records import api
from flforensics.records.base import Reason
from flforensics.roles.anchoring import Anchoring

LAGGARD = "validator-3"


@pytest.fixture
def certificates(world):
    """Two rounds and the end, made final while one validator was down."""
    world.down = {LAGGARD}
    world.train()
    world.train()
    world.finish()
    world.down = set()
    return list(Anchoring(world.server).certificates.scan())


def canvass(world, proposal=None, certificates=(), name=LAGGARD):
    request = api.Canvass(world.experiment, tuple(certificates), proposal)
    return world.ask(name, api.CANVASS, request)


def rival(world, proposal, **changes):
    """Another proposal, which only a witness that breaks the rules would endorse."""
    token = world.sign("time", proposal.token.record.replace(time_us=1))
    anchor = world.sign("server", proposal.anchor.record.replace(token=token.id, **changes))
    endorsement = world.sign("witness", proposal.endorsement.record.replace(anchor=anchor.id))
    return proposal.replace(anchor=anchor, token=token, endorsement=endorsement)


def test_one_vote_a_round_even_after_a_restart(world, certificates):
    proposal = certificates[0].proposal
    vote = canvass(world, proposal).vote
    assert (vote.record.anchor, vote.record.time_us) == (proposal.anchor.id, world.now_us)
    world.wait(1)
    world.restart()
    assert canvass(world, proposal).vote == vote
    with refused(Reason.EQUIVOCATION):
        canvass(world, rival(world, proposal))


def test_no_vote_against_a_certificate(world, certificates):
    with refused(Reason.EQUIVOCATION):
        canvass(world, rival(world, certificates[0].proposal), certificates[:1])


@pytest.mark.parametrize("part", ["anchor", "token", "endorsement"])
def test_each_part_of_a_proposal_is_checked(world, certificates, part):
    proposal = certificates[0].proposal
    forged = world.sign("client-0", getattr(proposal, part).record)
    with refused(Reason.WRONG_SIGNER):
        canvass(world, proposal.replace(**{part: forged}))
    with refused(Reason.MISMATCH):
        canvass(world, proposal.replace(**{part: getattr(rival(world, proposal), part)}))


def test_an_anchor_must_link_to_the_last(world, certificates):
    with refused(Reason.MISMATCH):
        canvass(world, rival(world, certificates[1].proposal, previous=bytes(32)), certificates[:1])


def test_a_laggard_votes_only_after_catching_up(world, certificates):
    last = certificates[2].proposal
    assert canvass(world, last, certificates[1:2]) == api.Ballot(0, None)
    ballot = canvass(world, last, certificates[:2])
    assert (ballot.finalized, ballot.vote.record.anchor) == (2, last.anchor.id)


def test_a_certificate_needs_a_quorum_of_different_validators(world, certificates):
    a, b, c = certificates[0].votes
    for votes, reason in [
        ((a, b), Reason.NO_QUORUM),
        ((a, b, b), Reason.NO_QUORUM),
        ((a, b, world.sign("server", c.record)), Reason.WRONG_SIGNER),
        ((a, b, certificates[1].votes[2]), Reason.REPLAYED),
    ]:
        with refused(reason):
            canvass(world, certificates=[certificates[0].replace(votes=votes)])
    assert canvass(world).finalized == 0


def test_a_backlog_is_anchored_in_order_once_a_quorum_is_back(world):
    world.down = {"validator-0", "validator-1"}
    world.train()
    world.train()
    with pytest.raises(UnreachableError, match="2 of the 3 votes"):
        world.settle()
    world.down = set()
    assert world.finish().findings() == set()
    assert {canvass(world, name=name).finalized for name in world.terms.validators} == {3}


def test_the_server_brings_a_laggard_up_to_date(world, certificates):
    assert world.settle()
    assert canvass(world).finalized == len(certificates) == 3
