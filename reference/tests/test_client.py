import math

import pytest
from world import WINDOW_S, refused, shifted

from flforensics.errors import UnreachableError
from flforensics.records import api
from flforensics.records.base import SECOND_US, Reason
from flforensics.records.evidence import Kept
from flforensics.records.registry import Action
from flforensics.records.rounds import Commitment, Refusal
from flforensics.wire.model import update_digest

NAME = "client-0"


def get_refusal_reasons(world):
    refusals = world["witness"].archive.scan(Kept, world.experiment, 1, Refusal.tag)
    return [kept.record.record.reason for kept in refusals]


def test_a_commitment_binds_the_opening_the_update_and_the_private_fields(world):
    opened = world.open()
    reply = world.reply(NAME, samples=12, loss=0.25)
    submission = reply.submission
    record = submission.witnessed.commitment.record
    assert (record.opening, record.sequence) == (opened.opening.id, 1)
    assert record.update == update_digest(record.nonce, reply.update.model)
    assert (record.samples, record.loss) == (submission.samples.digest, submission.loss.digest)
    assert (submission.samples.numbers, submission.loss.numbers) == ((12_000_000,), (250_000,))


def test_equal_private_values_have_different_digests(world):
    world.open()
    assert len({world.reply(name).submission.samples.digest for name in world.clients}) == 3


@pytest.mark.parametrize("change", [lambda m: shifted(m, 1), lambda m: dict(reversed(m.items()))])
def test_another_model_is_refused_and_complained_of(world, change):
    opened = world.open()
    with refused(Reason.WRONG_MODEL, "the model sent is not the witnessed one"):
        world.run(world[NAME].accept(opened.admission, change(world.model)))
    assert world.finish("stop").findings() == {("disputed", "server")}


def test_an_admission_must_be_the_witnesss_and_pin_the_real_log(world):
    admission = world.open().admission.record
    for signer, record, reason in [
        ("server", admission, Reason.WRONG_SIGNER),
        ("witness", admission.replace(registry_head=bytes(32)), Reason.MISMATCH),
        ("witness", admission.replace(registry_position=999), Reason.MISMATCH),
        ("witness", admission.replace(experiment=bytes(16)), Reason.UNKNOWN_RUN),
    ]:
        with refused(reason):
            world.run(world[NAME].accept(world.sign(signer, record), world.model))


def test_a_repeated_request_gets_the_first_update_even_after_a_restart(world):
    world.open()
    assert world[NAME].kept_update(world.accept(NAME)) is None
    first = world.reply(NAME).submission
    world.restart()
    world.down = {"witness"}
    task = world.accept(NAME)
    assert world[NAME].commit(task, shifted(world.model, 2), 99, None, [b"other"]) == [b"update"]
    assert world.run(world[NAME].submission(task)) == first


def test_a_request_for_an_earlier_round_is_refused(world):
    world.open()
    old = world.accept(NAME)
    world.conclude([])
    world.train()
    with refused(Reason.OUT_OF_ORDER, "the request is for a round that is over"):
        world[NAME].commit(old, world.model, 1, None, [b"late"])


def test_only_the_latest_update_is_kept(world):
    for parts in ([b"a", b"b", b"c"], [b"d"]):
        world.open()
        world[NAME].commit(world.accept(NAME), world.model, 1, None, parts)
        assert world[NAME].kept_update(world.accept(NAME)) == parts
        world.conclude([])


def test_a_commitment_that_aged_in_an_outage_is_signed_again(world):
    world.open()
    world.down = {"witness"}
    with pytest.raises(UnreachableError):
        world.reply(NAME)
    stored = world[NAME].archive.kept(Commitment, world.experiment, 1).record
    world.wait(20)
    world.down = set()
    reply = world.reply(NAME)
    assert reply.submission.witnessed.commitment.record == stored.replace(time_us=world.now_us)
    world.conclude([reply])
    assert world.finish().findings() == set()


@pytest.mark.parametrize("offset_s", [-86_400, -8, 6, 86_400])
def test_a_commitment_has_trusted_time_despite_a_clock_offset(world, offset_s):
    world.open()
    world.offsets_us[NAME] = offset_s * SECOND_US
    assert world.reply(NAME).submission.witnessed.commitment.record.time_us == world.now_us
    assert get_refusal_reasons(world) == []


def test_a_commitment_is_dated_after_the_update_is_stored(world):
    world.open()
    task = world.accept(NAME)
    world[NAME].commit(task, world.model, 1, None, [b"update"])
    world.wait(20)
    assert world.run(world[NAME].submission(task)).witnessed.receipt.record.client == NAME
    assert get_refusal_reasons(world) == []


def test_a_clock_step_during_training_is_measured_again(world):
    world.open()
    task = world.accept(NAME)
    world.offsets_us[NAME] = 600 * SECOND_US
    world[NAME].commit(task, world.model, 1, None, [b"update"])
    assert (
        world.run(world[NAME].submission(task)).witnessed.commitment.record.time_us == world.now_us
    )


def test_accept_fails_if_trusted_time_cannot_be_measured(world):
    world.open()
    world.down = {"time"}
    with pytest.raises(UnreachableError, match="time is down"):
        world.accept(NAME)
    world.down, answer = set(), world.answer

    def answer_slowly(call):
        world.wait(11)
        return answer(call)

    world.answer = answer_slowly
    with pytest.raises(UnreachableError, match=r"took 11\.000 s, expected at most twice .* 5 s"):
        world.accept(NAME)


def test_a_clock_query_is_not_stored_and_its_token_cannot_be_replayed(world):
    world.open()
    rows = dict(world["time"].store.rows)
    world.accept(NAME)
    assert world["time"].store.rows == rows
    _, earlier_token = world.traffic[-1]
    world.answer = lambda call: earlier_token
    with refused(Reason.MISMATCH, "the time token covers something else"):
        world.accept(NAME)


@pytest.mark.parametrize("offset_s", [0, -3600])
def test_an_expired_admission_is_refused_before_anything_is_signed(world, offset_s):
    world.open()
    world.offsets_us[NAME] = offset_s * SECOND_US
    world.wait(WINDOW_S)
    world.accept(NAME)
    world.wait(2)
    with refused(Reason.ROUND_CLOSED, "the admission of round 1 expired 2.0 s ago"):
        world.reply(NAME)
    assert list(world[NAME].items(world.experiment)) == []


def test_a_receipt_for_another_commitment_is_not_taken(world):
    world.open()
    other = world.reply("client-1").submission.witnessed.encode()
    answer = world.answer
    world.answer = lambda call: other if call.endpoint == api.COMMIT.name else answer(call)
    with refused(Reason.MISMATCH, "the receipt is for another update"):
        world.reply(NAME)


def test_a_hello_identifies_a_client_for_one_challenge_while_its_key_lasts(world):
    hello = world.run(world[NAME].hello(bytes(32)))
    assert world.server.identify(hello, bytes(32)) == NAME
    with refused(Reason.REPLAYED, "another challenge"):
        world.server.identify(hello, b"\1" * 32)
    with refused(Reason.WRONG_SIGNER, "witness is not a client"):
        world.server.identify(world.sign("witness", hello.record), bytes(32))
    world.change_key(Action.REVOKE, NAME)
    world.run(world.server.sync())
    with refused(Reason.KEY_NOT_VALID, "that key of client-0 has ended"):
        world.server.identify(hello, bytes(32))


@pytest.mark.parametrize(("samples", "loss"), [(math.nan, None), (1, math.nan)])
def test_nan_is_not_committed_to(world, samples, loss):
    world.open()
    with refused(Reason.NON_FINITE, "the sample count or the loss is NaN"):
        world.reply(NAME, samples=samples, loss=loss)


def test_a_party_with_no_key_signs_nothing(world):
    world.open()
    world.keyrings[NAME].clear()
    with refused(Reason.KEY_NOT_VALID, "client-0 holds no key that is valid for this commitment"):
        world.reply(NAME)


@pytest.mark.parametrize(("later_s", "is_kept"), [(WINDOW_S, True), (WINDOW_S + 1, False)])
def test_another_runs_update_is_kept_until_its_round_is_over(world, later_s, is_kept):
    world.open()
    task = world.accept(NAME)
    world[NAME].commit(task, world.model, 1, None, [b"first run"])
    world.wait(later_s)
    world.add("server", world.server.role)
    world.start().train()
    if is_kept:
        assert world[NAME].kept_update(task) == [b"first run"]
    else:
        with refused(Reason.OUT_OF_ORDER):
            world[NAME].kept_update(task)
