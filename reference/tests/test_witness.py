import pytest
from world import WINDOW_S, refused

from flforensics.errors import UnreachableError
from flforensics.records import api
from flforensics.records.anchors import Anchor
from flforensics.records.base import SECOND_US, Reason
from flforensics.records.evidence import Kept
from flforensics.records.registry import Action
from flforensics.records.rounds import (
    CloseRequest,
    Commitment,
    Complaint,
    Manifest,
    Opening,
    Refusal,
    TimeToken,
)
from flforensics.wire import cose, merkle
from flforensics.wire.ed25519 import SeedSigner

OTHER = b"\7" * 32


def admit(world, signer="server", **changes):
    opening = Opening(world.experiment, 1, OTHER, OTHER, (), 0, bytes(16)).replace(**changes)
    return world.ask("witness", api.OPEN, api.Open(world.sign(signer, opening)))


def commitment(world, signer="client-0", **changes):
    admission = world.opened.admission.record
    record = Commitment(
        *(world.experiment, admission.round, signer, admission.opening, admission.base_model),
        update=bytes(32),
        nonce=admission.round.to_bytes(16),
        samples=bytes(32),
        loss=None,
        sequence=admission.round,
        time_us=world.now_us,
    )
    return world.sign(signer, record.replace(**changes))


def commit(world, signed):
    return world.ask("witness", api.COMMIT, api.Commit(signed))


def close(world, signer="server"):
    request = world.sign(signer, CloseRequest(world.experiment, 1))
    return world.ask("witness", api.CLOSE, api.Close(request))


def kept(world, cls):
    held = world["witness"].archive.scan(Kept, world.experiment, 1, cls.tag)
    return [each.record.record for each in held]


def test_a_round_has_one_opening(world):
    opened = admit(world)
    world.wait(1)
    world.restart()
    assert admit(world) == opened
    with refused(Reason.EQUIVOCATION):
        admit(world, layout=bytes(32))
    assert len(kept(world, Opening)) == 2


def test_openings_come_from_the_server_in_order_and_within_the_charter(world):
    with refused(Reason.WRONG_SIGNER):
        admit(world, "client-0")
    with refused(Reason.UNKNOWN_RUN):
        admit(world, experiment=bytes(16))
    with refused(Reason.OUT_OF_ORDER):
        admit(world, round=2)
    admit(world)
    admit(world, round=2)
    with refused(Reason.OUT_OF_ORDER):
        admit(world, round=3)


def test_the_deadline_is_moved_into_the_permitted_window(world):
    short, long = admit(world), admit(world, round=2, deadline_us=2**62)
    assert short.admission.record.deadline_us == world.now_us + world.terms.shortest_window_us
    assert long.admission.record.deadline_us == world.now_us + world.terms.longest_window_us


def test_an_admission_pins_the_newest_registry_event(world):
    admit(world)
    event = world.change_key(Action.REVOKE, "client-0")
    admission = admit(world, round=2).admission.record
    assert admission.registry_position == event.record.position
    assert admission.registry_head == event.id


def test_a_receipt_is_given_again_before_any_other_check(world):
    world.open()
    signed = commitment(world)
    witnessed = commit(world, signed)
    world.wait(WINDOW_S + 1)
    close(world)
    world.restart()
    world.down = {"time", "registry"}
    assert commit(world, signed) == witnessed
    assert commit(world, commitment(world)) == witnessed, "a fresh time is no new claim"


def test_no_receipt_without_trusted_time(world):
    world.open()
    world.down = {"time"}
    with pytest.raises(UnreachableError):
        commit(world, commitment(world))
    world.down = set()
    world.wait(WINDOW_S)
    assert close(world).witnessed == ()


def test_a_second_update_is_refused_and_kept_as_proof(world):
    world.open()
    commit(world, commitment(world))
    with refused(Reason.EQUIVOCATION):
        commit(world, commitment(world, update=OTHER))
    assert [record.update for record in kept(world, Commitment)] == [OTHER]


@pytest.mark.parametrize(
    ("signer", "changes", "reason", "named"),
    [
        ("client-1", {"client": "client-0"}, Reason.WRONG_SIGNER, None),
        ("server", {}, Reason.WRONG_SIGNER, None),
        ("client-2", {}, Reason.NOT_INVITED, "client-2"),
        ("client-0", {"opening": OTHER}, Reason.WRONG_OPENING, "client-0"),
        ("client-0", {"base_model": OTHER}, Reason.WRONG_OPENING, "client-0"),
        ("client-0", {"time_us": 0}, Reason.CLOCK_SKEW, "client-0"),
    ],
)
def test_a_refusal_is_recorded_once(world, signer, changes, reason, named):
    world.open(["client-0", "client-1"])
    for sequence in (1, 2):
        with refused(reason):
            commit(world, commitment(world, signer, sequence=sequence, **changes))
    assert [(r.client, r.reason) for r in kept(world, Refusal)] == [(named, reason)]


def test_a_forgery_is_not_held_against_the_client_it_names(world):
    world.open()
    signed = commitment(world)
    with refused(Reason.BAD_SIGNATURE):
        commit(world, cose.parse(signed.raw[:-64] + bytes(64), Commitment))
    with refused(Reason.UNKNOWN_KEY):
        commit(world, cose.sign(signed.record, SeedSigner(bytes(32))))
    assert ({r.client for r in kept(world, Refusal)}, kept(world, Commitment)) == ({None}, [])
    assert commit(world, signed).commitment == signed


def test_a_revoked_key_and_an_unopened_round_are_refused(world):
    world.change_key(Action.REVOKE, "client-0")
    world.open()
    with refused(Reason.KEY_NOT_VALID):
        commit(world, commitment(world))
    with refused(Reason.UNKNOWN_ROUND):
        commit(world, commitment(world, "client-1", round=2))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_skew_limit_is_exact(world, sign):
    world.open()
    limit_us = world.now_us + sign * world.terms.skew_us
    with refused(Reason.CLOCK_SKEW):
        commit(world, commitment(world, time_us=limit_us + sign))
    assert commit(world, commitment(world, time_us=limit_us)).receipt.record.time_us == world.now_us


def test_nonces_are_fresh_and_sequences_rise_with_gaps(world):
    world.open()
    first = commit(world, commitment(world)).commitment.record
    world.conclude([])
    world.open()
    world.restart()
    for stale in ({"nonce": first.nonce}, {"sequence": first.sequence}):
        with refused(Reason.REPLAYED):
            commit(world, commitment(world, **stale))
    assert commit(world, commitment(world, sequence=9)).receipt.record.round == 2


def test_a_batch_shares_one_token_and_is_judged_one_by_one(world):
    world.open()
    first, second = commitment(world), commitment(world, "client-1")
    batch = [first, first, commitment(world, update=OTHER), second]
    a, again, other, b = world.run(world["witness"].commit_batch(batch))
    assert (again, other.reason, b.commitment) == (a, Reason.EQUIVOCATION, second)
    assert a.receipt.record.token == b.receipt.record.token


def test_a_round_closes_at_once_when_everyone_has_a_receipt(world):
    world.open()
    witnessed = tuple(commit(world, commitment(world, name)) for name in world.clients)
    with refused(Reason.WRONG_SIGNER):
        close(world, "client-0")
    closed = close(world)
    root = merkle.root_of(pair.receipt.id for pair in witnessed)
    assert closed.witnessed == witnessed
    assert (closed.manifest.record.size, closed.manifest.record.root) == (3, root)
    world.wait(1)
    world.restart()
    assert close(world) == closed


def test_an_absent_client_gets_the_shortest_window_and_no_more(world):
    world.open()
    world.now_us += world.terms.shortest_window_us - 1
    with refused(Reason.TOO_EARLY):
        close(world)
    world.now_us += 1
    assert close(world).manifest.record.size == 0
    with refused(Reason.ROUND_CLOSED):
        commit(world, commitment(world))


def test_trusted_time_and_not_the_witnesss_clock_ends_a_round(world):
    deadline_us = world.open().admission.record.deadline_us
    world.offsets_us["witness"] = 1000 * SECOND_US
    world.wait(WINDOW_S - 1)
    world.run(world["witness"].close_overdue())
    assert kept(world, Manifest) == []
    world.wait(2)
    with refused(Reason.ROUND_CLOSED):
        commit(world, commitment(world))
    world.restart()
    world.run(world["witness"].close_overdue())
    assert [manifest.closed_us for manifest in kept(world, Manifest)] == [deadline_us]


def endorse(world, signer="server", **changes):
    archive, at = world.server.archive, (world.experiment, 1)
    anchor = world.sign(signer, archive.kept(Anchor, *at).record.replace(**changes))
    request = api.Endorse(world.seal(1), anchor, archive.kept(TimeToken, *at))
    return world.ask("witness", api.ENDORSE, request)


def test_one_well_formed_proposal_is_endorsed_each_round(world):
    world.train()
    world.settle()
    endorsed = endorse(world)
    world.wait(1)
    world.restart()
    assert endorse(world) == endorsed
    for field in ("seal", "token", "previous"):
        with refused(Reason.MISMATCH):
            endorse(world, **{field: OTHER})
    with refused(Reason.WRONG_SIGNER):
        endorse(world, "client-0")
    anchor = world.server.archive.kept(Anchor, world.experiment, 1).record
    token = world.run(world.server.stamp(world.server.round_view(1), *anchor.subjects))
    second = api.Endorse(world.seal(1), world.sign("server", anchor.replace(token=token.id)), token)
    with refused(Reason.EQUIVOCATION):
        world.ask("witness", api.ENDORSE, second)


def test_nobody_complains_in_anothers_name(world):
    world.open()
    complaint = Complaint(world.experiment, 1, "client-0", Reason.WRONG_MODEL, OTHER)
    with refused(Reason.WRONG_SIGNER):
        world.ask("witness", api.COMPLAIN, api.Complain(world.sign("client-1", complaint)))
    assert kept(world, Complaint) == []
