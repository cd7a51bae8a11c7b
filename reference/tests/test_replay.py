"""Replay in process: what is retained, what a tombstone excuses, what a margin forgives."""

import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from world import World, refused, scan, shifted

from flforensics.aggregation.mad import MadDetector, geometry
from flforensics.aggregation.updates import Update
from flforensics.audit import audit
from flforensics.audit.replay_flags import are_scores_within
from flforensics.audit.stored import ModelReader
from flforensics.errors import InputError
from flforensics.records.base import Level, Reason, RefusedError
from flforensics.records.private import coarsened, fixed_point
from flforensics.records.retention import Hold, Owner, Tombstone
from flforensics.wire import sealed
from flforensics.wire.ed25519 import SeedSigner
from flforensics.wire.hashing import CHUNK_BYTES
from flforensics.wire.model import BFLOAT16, loaded, model_digest


def trained(rounds=3, **terms):
    world = World(4, **terms).start(rounds, "mad", screening=True)
    for _ in range(rounds):
        world.open()
        steps = (1, 1.01, 1.02, -40)
        replies = zip(world.clients, steps, strict=True)
        world.conclude([world.reply(c, shifted(world.model, by), 10 + by % 7) for c, by in replies])
    return world.finish()


def private_file(world):
    world.server.export(world.experiment, stream := io.BytesIO(), level=Level.INVESTIGATOR)
    return stream.getvalue()


def replayed(world, replay=True):
    files = world.export() | {"server": private_file(world)}
    return audit([scan(d, name) for name, d in files.items()], world.authority.public_key, replay)


def codes(result):
    return {finding.code for finding in result.findings} - {"client_flagged"}


def order(world, record):
    world.register(record)
    world.run(world.server.sync())
    return world.server.obey_tombstones()


def test_an_honest_run_replays():
    result = replayed(trained())
    assert (result.verdict, result.scope) == ("verified", "computation")
    assert (result.coverage.replayed, result.coverage.not_checked) == ([1, 2, 3], [])
    assert result.coverage.dispositions == {"used": 9, "excluded": 3}


def test_true_rejections_and_an_empty_round_replay():
    world = World(4).start(2)
    world.open()
    nan, other = shifted(world.model, np.nan), {"other": np.ones(2)}
    replies = [world.reply("client-0", nan), world.reply("client-1", other)]
    world.conclude([*replies, world.reply("client-2", samples=0)])
    world.train()
    result = replayed(world.finish())
    assert (result.verdict, result.scope) == ("verified", "computation")
    assert len(world.server.vault.inventory(1)) == 4  # the rejected ones and the initial model


def test_a_charter_with_no_retention_explains_why_nothing_is_replayed():
    world = trained(retention_days=0)
    result = replayed(world)
    assert (result.verdict, result.scope) == ("unresolved", "records")
    assert "retention_days is 0" in result.findings[0].message
    assert replayed(world, replay=False).verdict == "verified"
    assert world.server.vault.inventory(1) == []


@pytest.mark.parametrize(
    ("round_", "client", "destroyed", "rounds"),
    [
        (None, "client-1", 3, []),
        (2, "client-1", 1, [1, 3]),
        (2, None, 5, [1]),
        (None, None, 16, []),
    ],
)
def test_erasure_under_a_tombstone_leaves_only_the_replay_unresolved(
    round_, client, destroyed, rounds
):
    world = trained()
    assert order(world, Tombstone(world.experiment, round_, client, 1)) == destroyed
    result = replayed(world)
    assert (codes(result), result.scope) == ({"replay_unavailable"}, "records")
    assert result.coverage.replayed == rounds
    assert replayed(world, replay=False).verdict == "verified"
    [erased] = result.coverage.erased
    assert (erased["round"], erased["client"], erased["time_us"]) == (round_, client, 1)
    assert erased["custodians"] == {"server": "carried_out"}
    assert not list(world.server.vault.disclosures.scan(2, "client-1"))


def test_the_same_gap_with_no_tombstone_is_a_finding_even_with_no_replay():
    world = trained()
    world.server.vault.destroy(2, Owner.CLIENT, "client-1")
    assert codes(replayed(world, replay=False)) == {"retention_gap"}


def test_a_tombstone_does_not_excuse_later_rounds():
    world = World().start(2)
    world.train()
    order(world, Tombstone(None, None, "client-0", 1))
    world.train()
    assert world.finish().server.obey_tombstones() == 0
    world.server.vault.destroy(2, Owner.CLIENT, "client-0")
    assert [f.round for f in replayed(world, replay=False).findings] == [2]


@pytest.mark.parametrize("everywhere", [False, True])
def test_nothing_is_erased_under_a_hold(everywhere):
    world = trained(1)
    scope = None if everywhere else world.experiment
    world.register(Tombstone(world.experiment, 1, "client-0", 1))
    assert order(world, Hold(scope, True, 2)) == 0
    with refused(Reason.AGAINST_POLICY):
        world.register(Tombstone(None, None, "client-1", 3))
    assert order(world, Hold(scope, False, 4)) == 1


def test_no_change_to_a_private_file_passes_or_convicts():
    world = trained(1)
    files, data = world.export(), private_file(world)
    for at in range(80, len(data), 97):
        changed = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        scanned = [scan(d, name) for name, d in (files | {"server": changed}).items()]
        result = audit(scanned, world.authority.public_key, replay=True)
        assert result.verdict == "violated"
        assert all(finding.strength != "proven" for finding in result.findings)


def test_every_kind_of_tensor_comes_back():
    world = trained(1)
    model = {
        "long": np.arange(CHUNK_BYTES // 2 + 7, dtype=">f4"),
        "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
        "scalar": np.array(True),
        "empty": np.zeros((0, 3), np.float16),
        "brain": np.arange(3, dtype="<u2").view(BFLOAT16),
    }
    world.server.vault.keep(1, Owner.CLIENT, "a", model)
    file = scan(private_file(world))
    [place] = (p for _, p in file.placed_items() if p and p.retained.client == "a")
    stored = ModelReader(file.open()).model(place)
    assert model_digest(stored) == model_digest(loaded(stored)) == model_digest(model)
    assert list(stored) == list(model)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 1, 1, 2, 3.5, 1e9]), min_size=3, max_size=9), st.data())
def test_rounding_never_carries_a_flag_outside_the_replays_bounds(levels, data):
    detector, clients = MadDetector(), [str(index) for index in range(len(levels))]
    noise = st.lists(st.floats(-1e-12, 1e-12), min_size=len(levels), max_size=len(levels))
    signals = [np.array(levels, dtype=float)] * 3
    elsewhere = [signal * (1 + np.array(data.draw(noise))) for signal in signals]
    must, may = (detector.judge(clients, signals, {}, slack) for slack in (-1e-5, 1e-5))
    for low, theirs, high in zip(must, detector.judge(clients, elsewhere, {}), may, strict=True):
        assert low.flagged <= theirs.flagged <= high.flagged
        assert are_scores_within(
            [*map(fixed_point, theirs.scores)][1:3], low.scores[1:3], high.scores[1:3]
        )


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(3, 12), st.integers(1, 3000), st.sampled_from([0, 1e-9, 1]))
def test_the_slack_covers_another_order_of_the_sums(seed, count, size, spread):
    rng, detector = np.random.default_rng(seed), MadDetector()
    rows = (rng.normal(size=size) + spread * rng.normal(size=(count, size))) * rng.lognormal(
        0, 3, size
    )
    if seed % 2:  # the mean all but cancels
        rows[-1] = -rows[:-1].sum(0)

    def updates(models):
        return [Update(str(index), model, 1, None) for index, model in enumerate(models)]

    base = {"w": np.zeros(size)}
    must, may = detector.bounds(base, updates({"w": row} for row in rows), {}, {})
    parts = np.array_split(rng.permutation(size), min(size, 40))
    theirs = detector.assess(
        {str(at): np.zeros(part.size) for at, part in enumerate(parts)},
        updates({str(at): row[part] for at, part in enumerate(parts)} for row in rows),
        {},
    )
    for low, other, high in zip(must, theirs, may, strict=True):
        assert low.flagged <= other.flagged <= high.flagged
        assert are_scores_within([*map(fixed_point, other.scores)], low.scores, high.scores)


def test_the_order_of_a_sum_cannot_decide_whether_it_overflows():
    huge = [[2.7e154] * 3, [0, 0, -5.4e154]]
    rows = np.array([[1, 2, 3], [3, 1, 2], [2, 3, 1], [1, 1, 2], [2, 2, 1], *huge])
    forwards, backwards = (
        geometry({"w": np.zeros(3)}, [Update("a", {"w": row}, 1, None) for row in each])
        for each in (rows, rows[:, ::-1])
    )
    assert np.allclose(forwards, backwards, rtol=1e-12) and np.all(forwards[0] < 2)


def test_a_detectors_settings_are_in_its_name():
    tuned = MadDetector(strictness=4)
    assert (MadDetector().name, MadDetector.named(tuned.name)) == ("mad", tuned)
    assert [MadDetector.named(n) for n in ("other", "mad [", 'mad {"x": 1}')] == [None] * 3


def test_the_loss_is_committed_at_the_charters_step():
    assert [coarsened(loss, 10_000) for loss in (0.914, 0.915, -0.004)] == [0.91, 0.92, 0]
    world = World(loss_step_ppm=10_000).start(1)
    world.open()
    reply = world.reply("client-0", loss=0.918273)
    assert (reply.submission.loss.numbers, world.conclude([reply])) == ((920_000,), [None])


@pytest.mark.parametrize("size", [0, 1, sealed.BLOCK_BYTES, 2 * sealed.BLOCK_BYTES + 5])
def test_a_sealed_stream_opens_only_whole_and_for_its_recipient(size):
    key, content, file = SeedSigner(b"k" * 32), np.random.default_rng(0).bytes(size), io.BytesIO()
    with sealed.sealing(file, [key.public_key], lambda count: b"r" * count) as stream:
        stream.write(content)

    def opened(data, signer=key):
        return sealed.unsealed("f", io.BytesIO(data), lambda _: signer)

    data = file.getvalue()
    assert opened(data).read() == content
    (reader := opened(data)).seek(size // 2)
    assert reader.read(9) == content[size // 2 :][:9]
    if size > sealed.BLOCK_BYTES:
        assert content[:16] not in data
        # Cut at a block's end: the block before does not pass for the last.
        assert opened(data[:-21]).read() == content[: sealed.BLOCK_BYTES]
    for stranger in (None, SeedSigner(b"s" * 32)):
        with pytest.raises(InputError, match="is encrypted"):
            opened(data, stranger)


@pytest.mark.parametrize("step", [1, -1])
def test_updates_that_cancel_convict_nobody_in_any_reply_order(step):
    world = World(9).start(1, "mad")
    world.open()
    shifts = [1e30, -1e30, *(0.3 + index / 100 for index in range(6)), -0.05]
    replies = [
        world.reply(client, shifted(world.model, by), loss=0.4 + index / 100)
        for index, (client, by) in enumerate(zip(world.clients, shifts, strict=True))
    ]
    world.conclude(replies[::step])
    assert replayed(world.finish()).verdict == "verified"


def test_very_large_counts_replay_exactly():
    world = World(2).start(1)
    world.open()
    counts = {"client-0": 3_000_000_000_002, "client-1": 10**12 + 0.1}
    world.conclude([world.reply(c, shifted(world.model, n % 7), n) for c, n in counts.items()])
    assert replayed(world.finish()).scope == "computation"
    assert codes(replayed(world)) == set()


def test_tied_losses_do_not_excuse_a_false_flag(monkeypatch):
    world, assess = World(5).start(1, "mad"), MadDetector.assess

    def lying(*arguments):
        first, *rest = assess(*arguments)
        return [replace(first, flagged=True), *rest]

    monkeypatch.setattr(MadDetector, "assess", lying)
    world.open()
    rng, replies = np.random.default_rng(1), []
    for client, loss in zip(world.clients, (0.5, 0.5, 0.5, 0.48, 0.49), strict=True):
        noisy = {
            n: (t + rng.normal(0, 0.1, t.shape)).astype(t.dtype) for n, t in world.model.items()
        }
        replies.append(world.reply(client, noisy, loss=loss))
    world.conclude(replies)
    assert codes(replayed(world.finish())) == {"flag_false"}


def test_a_round_whose_flags_cannot_be_checked_is_not_counted_as_replayed():
    world = trained(1)
    order(world, Tombstone(None, None, "client-3", 1))  # the one that was screened out
    assert (replayed(world).scope, replayed(world).coverage.replayed) == ("records", [])


def test_erasure_reaches_a_round_that_a_crash_left_open_and_an_aborts_cause():
    world = World().start(1)
    world.open()
    world.intake().offer(world.reply("client-0"))
    assert order(world, Tombstone(None, None, "client-0", 1)) == 1
    order(world.finish("a private cause"), Tombstone(world.experiment, None, None, 2))
    assert list(world.server.vault.disclosures.scan()) == []


def test_a_reply_that_cannot_be_retained_is_disputed_and_leaves_no_gap():
    world = World().start(1)
    world.open()
    huge = world.reply("client-0", {"n" * (9 << 20): np.ones(1)})
    unread = replace(
        world.reply("client-1"), update=None, fault=RefusedError(Reason.NON_FINITE, "")
    )
    assert world.conclude([huge, unread]) == [Reason.MALFORMED] * 2
    assert codes(replayed(world.finish())) == {"update_disputed"}


def test_the_finding_names_the_rounds_that_were_left_out_and_the_cause():
    world = trained(4)
    for number in (1, 2, 4):
        order(world, Tombstone(world.experiment, number, "client-3", 1))
    [message] = (f.message for f in replayed(world).findings if f.code == "replay_unavailable")
    assert message == "rounds 1-2, 4 cannot be replayed: an update was erased under a tombstone"


def test_a_round_without_a_summary_is_left_out():
    world = World().start(1)
    world.open()
    files = [scan(private_file(world))]
    for custodian in ("registry", "witness"):
        world[custodian].export(world.experiment, stream := io.BytesIO())
        files.append(scan(stream.getvalue()))
    result = audit(files, world.authority.public_key, replay=True)
    messages = [finding.message for finding in result.findings]
    assert "round 1 cannot be replayed: there is no authentic summary" in messages


def test_a_stored_bool_is_read_as_0_or_1():
    world = trained(1)
    world.server.vault.keep(1, Owner.CLIENT, "a", {"mask": np.ones(32, bool)})
    file = scan(private_file(world).replace(b"\1" * 32, b"\2" * 32))
    [located] = (item for _, item in file.placed_items() if item and item.retained.client == "a")
    assert loaded(ModelReader(file.open()).model(located))["mask"].tobytes() == b"\1" * 32
