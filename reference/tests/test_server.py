"""Opening rounds, judging replies and settling the ledger."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from world import World, eventful_world, raises, refused, scan, shifted

from flforensics.aggregation.mad import MadDetector
from flforensics.audit import audit
from flforensics.errors import InputError, UnreachableError
from flforensics.records import api
from flforensics.records.base import Reason, RefusedError
from flforensics.records.ledger import LedgerEntry, LedgerRow, Status
from flforensics.records.rounds import Opening
from flforensics.roles.intake import MAX_NAMES_BYTES, Reply
from flforensics.wire.hashing import labelled, sha256
from flforensics.wire.model import model_digest


def dispositions(world, number=1):
    return {d.client: (d.status, d.reason) for d in world.seal(number).record.dispositions}


def test_an_honest_run_verifies(world):
    world.train()
    world.train()
    result = world.finish().audit()
    assert (result.verdict, result.coverage.status) == ("verified", "completed")
    assert set(result.metrics.values().values()) == {1}
    assert result.coverage.final_model == model_digest(world.model).hex()


def test_a_changed_or_absent_file_does_not_verify(world):
    world.train()
    files, trust = world.finish().export(), world.authority.public_key
    for name in ("server", "witness", "registry"):
        others = [scan(data, other) for other, data in files.items() if other != name]
        changed = bytearray(files[name])
        changed[len(changed) // 2] ^= 1
        assert audit(others, trust).verdict == "unresolved"
        assert audit([*others, scan(bytes(changed))], trust).verdict == "violated"


def test_an_entry_is_found_by_round_and_client(world):
    world.train()
    world.train()
    world.finish()
    for number in (1, 2):
        entries = [world.server.entry(number, client) for client in world.clients]
        told = world.seal(number).record.dispositions
        assert [(e.round, e.event.disposition) for e in entries] == [(number, d) for d in told]
    assert world.server.entry(3, "client-0") is world.server.entry(1, "client-") is None


def test_the_ledger_is_one_hash_chain():
    world = eventful_world()
    items = scan(world.export()["server"]).items()
    rows = [item.body for item in items if isinstance(item.body, LedgerRow)]
    entries = [LedgerEntry.decode(row.entry) for row in rows]
    hashes = [labelled("ledger", world.experiment), *(sha256(row.entry) for row in rows)]
    assert [(e.position, e.previous) for e in entries] == list(enumerate(hashes[:-1]))
    assert [entry.event.tag for entry in entries] == [
        *("opened", *["disposed"] * 4, "screening-override", "sealed"),
        *("opened", "refused", "disposed", "sealed", "sealed"),
    ]


def test_rounds_open_in_order_on_the_last_output(world):
    def open_round(number, model, message, invited=()):
        with raises(InputError, message):
            world.run(world.server.open_round(number, model, invited, 0))

    open_round(2, world.model, "round 2 is not the next of this run's 2 rounds")
    open_round(1, shifted(world.model, 1), "the model for round 1 is not the last round's output")
    open_round(1, world.model, "a round can invite at most 65536 clients", range(65_537))
    world.train()
    world.train()
    open_round(3, world.model, "round 3 is not the next of this run's 2 rounds")


def test_steps_out_of_turn_are_explained(world):
    with raises(InputError, "this server has not been given a charter"):
        World().server.check_lineage(1, bytes(32))
    world.open()
    intake = world.intake()
    with raises(InputError, "the charter names the detector None"):
        intake.select(MadDetector())
    intake.conclude(None)
    with raises(InputError, "no round is open"):
        intake.conclude(None)


def test_each_reply_that_is_turned_down_says_why():
    world = World(9).start()
    world.open()
    good = [world.reply(name) for name in world.clients[:7]]
    fault = RefusedError(Reason.WRONG_SHAPE, "no arrays")

    def sent(index, **change):
        return replace(good[index], update=replace(good[index].update, **change))

    replies = {
        "the reply has no commitment and receipt (no_evidence)": Reply("client-0"),
        "the commitment is by client-0 (replayed)": replace(good[0], sender="client-1"),
        "the reply has no update (empty_reply)": replace(good[0], update=None),
        "client-0 has replied before (replayed)": good[0],
        "no arrays (malformed)": replace(good[1], update=None, fault=fault),
        "the update is not the committed one (digest_mismatch)": sent(2, model={}),
        "the samples value is not the committed one (metadata_mismatch)": sent(3, samples=1),
        "the loss value is not the committed one (metadata_mismatch)": sent(4, loss=np.nan),
        "its tensors' names are too long (malformed)": sent(
            5, model={"w" * (MAX_NAMES_BYTES - 47): WEIGHT}
        ),
        "the sample count is out of range, expected 1e-6 to 9.2e12 (bad_sample_count)": world.reply(
            "client-7", samples=0
        ),
        "the update lacks tensor 'weight': it has 1 tensors, expected 2 (wrong_names)": world.reply(
            "client-8", {"w" * (MAX_NAMES_BYTES - 48): WEIGHT}
        ),
        "late (too_slow)": replace(good[6], fault=RefusedError(Reason.TOO_SLOW, "late")),
    }
    intake = world.intake()
    assert [str(intake.offer(reply)) for reply in replies.values()] == list(replies)
    intake.conclude(None)
    assert world.server.outcomes[1,].disposed[-1].disposition.reason is Reason.MALFORMED


def test_a_stored_opening_is_sent_again_whatever_is_asked(world):
    world.down = {"witness"}
    with pytest.raises(UnreachableError):
        world.open()
    stored = world.server.archive.kept(Opening, world.experiment, 1)
    world.down = set()
    world.wait(1)
    world.restart()
    assert world.open(["client-0"]).opening == stored


def test_a_server_asks_for_one_charter(world):
    charter = world.server.charter
    world.restart()
    assert world.start(rounds=9).server.charter == charter


WEIGHT = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("tensors", "samples", "reason"),
    [
        ({"weight": WEIGHT * np.nan}, 10, Reason.NON_FINITE),
        ({"weight": WEIGHT * -np.inf}, 10, Reason.NON_FINITE),
        ({"weight": WEIGHT.T}, 10, Reason.WRONG_SHAPE),
        ({"weight": WEIGHT.astype(np.float64)}, 10, Reason.WRONG_DTYPE),
        ({"extra": WEIGHT}, 10, Reason.WRONG_NAMES),
        *[({}, samples, Reason.BAD_SAMPLE_COUNT) for samples in (0, -1, 1e-9, 1e30, np.inf)],
    ],
)
def test_an_invalid_update_is_rejected_and_never_touches_the_model(world, tensors, samples, reason):
    world.open()
    good = world.reply("client-1")
    bad = world.reply("client-0", world.model | tensors, samples)
    assert world.conclude([bad, good]) == [reason, None]
    assert model_digest(world.model) == model_digest(good.update.model)
    assert world.finish().findings() == set()
    assert dispositions(world)["client-0"] == (Status.REJECTED, reason)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model": {"weight": WEIGHT}}, Reason.DIGEST_MISMATCH),
        ({"samples": 11}, Reason.METADATA_MISMATCH),
        ({"samples": np.nan}, Reason.METADATA_MISMATCH),
        ({"loss": 0.4}, Reason.METADATA_MISMATCH),
        ({"loss": None}, Reason.METADATA_MISMATCH),
        (None, Reason.EMPTY_REPLY),
    ],
)
def test_what_is_not_the_committed_update_is_rejected_and_disputed(world, change, reason):
    world.open()
    reply = world.reply("client-0")
    update = change and replace(reply.update, **change)
    assert world.conclude([replace(reply, update=update)]) == [reason]
    assert {strength for strength, _ in world.finish().findings()} == {"disputed"}


def test_reordered_keys_fortran_order_and_no_loss_are_ordinary(world):
    world.open()
    model = {name: np.asfortranarray(tensor) for name, tensor in reversed(world.model.items())}
    assert world.conclude([world.reply("client-0", model, loss=None)]) == [None]


def test_replies_without_good_evidence_are_refused_and_counted(world):
    world.open()
    old = world.reply("client-0")
    world.conclude([old])
    world.open()
    reply, other = world.reply("client-0"), world.reply("client-1")

    def with_receipt(receipt):
        witnessed = reply.submission.witnessed.replace(receipt=receipt)
        return replace(reply, submission=reply.submission.replace(witnessed=witnessed))

    cases = [
        (replace(reply, submission=None), Reason.NO_EVIDENCE),
        (Reply("client-2", fault=RefusedError(Reason.ERROR_REPLY, "\ud800")), Reason.ERROR_REPLY),
        (old, Reason.REPLAYED),
        (replace(reply, sender="client-2"), Reason.REPLAYED),
        (with_receipt(other.submission.witnessed.receipt), Reason.MISMATCH),
        (
            with_receipt(world.sign("client-0", reply.submission.witnessed.receipt.record)),
            Reason.WRONG_SIGNER,
        ),
        (other, None),
        (reply, None),
        (reply, Reason.REPLAYED),
    ]
    replies, reasons = zip(*cases, strict=True)
    assert world.conclude(replies) == list(reasons)
    assert world.finish().findings() == set()
    summary = world.seal(2).record
    assert summary.refused == 7
    assert [summary.dispositions[at].client for at in summary.order] == ["client-1", "client-0"]


def test_a_receipt_whose_reply_was_lost_is_disputed_and_not_proven(world):
    world.open()
    world.conclude([world.reply(name) for name in world.clients][1:])
    assert {strength for strength, _ in world.finish().findings()} == {"disputed"}
    assert dispositions(world)["client-0"] == (Status.NOT_RECEIVED, None)


def test_the_model_changes_only_with_a_used_update(world):
    world.open()
    intake = world.intake()
    with raises(InputError, "a round that uses no update cannot change the model"):
        intake.conclude(shifted(world.model, 1))
    intake.offer(world.reply("client-0"))
    intake.conclude(None)
    assert world.finish().findings() == set()
    assert dispositions(world) == {"client-0": (Status.EXCLUDED, Reason.NOT_AGGREGATED)}


def test_an_aborted_round_is_recorded(world):
    world.open()
    world.reply("client-0")
    result = world.finish("out of memory").audit()
    assert (result.verdict, result.coverage.status) == ("verified", "aborted")
    assert dispositions(world) == {"client-0": (Status.EXCLUDED, Reason.ROUND_ABORTED)}
    with pytest.raises(InputError):
        world.open()


def test_a_run_that_ends_before_its_first_round_verifies(world):
    assert world.finish().findings() == set()


def test_training_does_not_wait_for_a_close_but_the_summary_does(world):
    world.open()
    world.conclude([world.reply("client-0")])
    assert not world.settle()
    assert world.train() == [None] * 3
    assert world.finish().findings() == set()


def test_receipts_that_are_not_the_manifest_never_enter_the_ledger(world):
    world.train()
    answer = world.answer

    def one_short(call):
        if call.endpoint != api.CLOSE.name:
            return answer(call)
        closed = api.Closed.decode(answer(call))
        return closed.replace(witnessed=closed.witnessed[1:]).encode()

    world.answer = one_short
    with refused(Reason.MISMATCH):
        world.settle()
    assert list(world.server.archive.scan(LedgerRow, world.experiment, 1)) == []


class Crash(BaseException):
    pass


def settle_with_a_crash_after(calls):
    """The peer has acted, and the server dies before it hears so."""
    world = World(clients=1).start(rounds=1)
    world.train()
    world.server.end()
    answer, made = world.answer, count()

    def crashing(call):
        result = answer(call)
        if next(made) == calls:
            raise Crash
        return result

    world.answer = crashing
    try:
        world.settle()
    except Crash:
        return world
    return None


def test_settlement_survives_a_crash_after_any_call():
    crashed = 0
    while (world := settle_with_a_crash_after(crashed)) is not None:
        world.wait(1)
        world.restart()
        assert world.finish().findings() == set(), crashed
        crashed += 1
    assert crashed > 15
