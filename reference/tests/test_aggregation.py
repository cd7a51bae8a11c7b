"""FedAvg and the detector against a naive transcription of the paper's equations 7 to 12."""

import math
from statistics import median

import numpy as np
import pytest
from world import World, shifted

from flforensics.aggregation import updates as updates_module
from flforensics.aggregation.fedavg import fedavg
from flforensics.aggregation.mad import MadDetector
from flforensics.aggregation.updates import Update, defect
from flforensics.errors import InputError
from flforensics.records.base import Reason
from flforensics.records.ledger import Status
from flforensics.wire.model import BFLOAT16

pytestmark = pytest.mark.filterwarnings("error")
EPSILON = 1e-9
ZERO = {"w": np.zeros(2)}


def flat(model):
    return [float(x) for name in sorted(model) for x in model[name].ravel()]


def deltas_of(base, updates):
    return [[x - b for x, b in zip(flat(u.model), flat(base), strict=True)] for u in updates]


def naive_fedavg(base, updates):
    n = [update.samples for update in updates]
    columns = zip(*deltas_of(base, updates), strict=True)
    return [b + np.dot(n, column) / sum(n) for b, column in zip(flat(base), columns, strict=True)]


def naive_assess(base, updates, streaks):
    deltas = deltas_of(base, updates)
    mean = [sum(column) / len(deltas) for column in zip(*deltas, strict=True)]  # (7)
    centre = [median(column) for column in zip(*deltas, strict=True)]
    signals = [
        [1 - np.dot(d, mean) / (math.hypot(*d) * math.hypot(*mean) + EPSILON) for d in deltas],
        [math.dist(d, centre) for d in deltas],  # (9)
        [update.loss for update in updates],
    ]
    for i, update in enumerate(updates):
        votes, z = 0, []
        for m in signals:
            mad = median(abs(x - median(m)) for x in m)  # (10)
            votes += m[i] > median(m) + 2.5 * mad  # (11)
            z.append(max(0, (m[i] - median(m)) / (1.4826 * mad + EPSILON)))
        score = (sum(z) - min(z)) / 2
        persistent = score >= 2 and streaks.get(update.client, 0) >= 1
        yield votes >= 2 or score >= 3.5 or persistent, (score, *z)


def random_round(seed):
    rng = np.random.default_rng(seed)

    def model(around, scale):
        return {name: t + scale * rng.normal(size=t.shape) for name, t in around.items()}

    base = model({"w": np.zeros((20, 15)), "b": np.zeros(3), "s": np.zeros(())}, 1)
    goal = model(base, 1)
    updates = [
        Update(f"c{i}", model(goal, rng.lognormal(0, 0.5)), int(rng.integers(1, 999)), rng.random())
        for i in range(3 + seed % 9)
    ]
    return base, updates


def simple(rows, losses=None):
    pairs = zip(rows, losses or [0.5] * len(rows), strict=True)
    return [
        Update(f"c{i}", {"w": np.array(w, float)}, 1, loss) for i, (w, loss) in enumerate(pairs)
    ]


def flags(updates, base=ZERO):
    assessments = MadDetector().assess(base, updates, {})
    assert all(math.isfinite(score) for each in assessments for score in each.scores)
    return [each.flagged for each in assessments]


@pytest.fixture(params=[1, 1 << 18], ids=["many blocks", "one block"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(updates_module, "BLOCK_ELEMENTS", request.param)


def test_fedavg_is_equation_12(blocks):
    for base, updates in map(random_round, range(20)):
        assert flat(fedavg(base, updates)) == pytest.approx(naive_fedavg(base, updates), abs=1e-12)


def test_the_detector_is_equations_7_to_11(blocks):
    seen = set()
    for base, updates in map(random_round, range(60)):
        streaks = {update.client: 1 for update in updates[::2]}
        found = MadDetector().assess(base, updates, streaks)
        for got, (flagged, scores) in zip(found, naive_assess(base, updates, streaks), strict=True):
            assert (got.flagged, got.scores) == (flagged, pytest.approx(scores, abs=1e-6))
            seen.add(got.flagged)
    assert seen == {True, False}


def test_fedavg_gives_the_same_bits_for_any_layout_and_changes_no_input():
    base, updates = random_round(0)
    before = flat(base), [flat(update.model) for update in updates]
    turned = [
        Update(
            u.client, {n: np.array(t, ">f8", order="F") for n, t in u.model.items()}, u.samples, 0
        )
        for u in updates
    ]
    assert flat(fedavg(base, turned)) == flat(fedavg(base, updates))
    assert before == (flat(base), [flat(update.model) for update in updates])


def average(base, *tensors):
    return fedavg({"t": base}, [Update("c", {"t": tensor}, 1, None) for tensor in tensors])["t"]


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "uint64", "bool"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 1)])
def test_fedavg_keeps_dtype_and_shape(dtype, shape):
    zero, one = np.zeros(shape, dtype), np.ones(shape, dtype)
    result = average(zero, one, one, zero)
    assert (result.dtype, result.shape) == (one.dtype, shape)
    assert (result == (np.array(2 / 3, dtype) if "float" in dtype else one)).all()


def test_fedavg_widens_bfloat16():
    one, two = (np.array([word], "<u2").view(BFLOAT16) for word in (0x3F80, 0x4000))
    assert (average(one, one, two).dtype, average(one, one, two).tolist()) == (np.float32, [1.5])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "uint64"])
@pytest.mark.parametrize("clients", [1, 3, 9, 11])
def test_the_extremes_of_a_dtype_neither_overflow_nor_wrap(dtype, clients):
    info = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    base = np.array([info.min, info.max, 0], dtype)
    update = np.array([info.max, info.min, info.max], dtype)
    expected = pytest.approx(update.tolist(), abs=float(info.max) * 1e-14)
    assert average(base, *[update] * clients).tolist() == expected


def test_fedavg_refuses_what_it_cannot_average():
    complex_ = {"w": np.zeros(2, np.complex64)}
    with pytest.raises(InputError):
        fedavg(complex_, [Update("c", complex_, 1, None)])
    for updates in ([], [Update("c", ZERO, 0, None)], [Update("c", ZERO, -1, None)]):
        with pytest.raises(InputError):
            fedavg(ZERO, updates)


def test_a_dtype_may_be_the_initial_or_the_current_one():
    found = [defect({"w": np.zeros(2, t)}, ZERO, {"w": "int64"}) for t in ("i8", "f8", "f4")]
    assert found == [None, None, Reason.WRONG_DTYPE]


def test_a_non_finite_value_is_found_in_the_last_block_and_in_bfloat16():
    long = np.append(np.zeros(updates_module.BLOCK_ELEMENTS), np.nan)
    for tensor in (long, np.array([0x7F80], "<u2").view(BFLOAT16)):
        assert defect({"t": tensor}, {"t": tensor}, {}) is Reason.NON_FINITE


def test_with_a_mad_of_zero_only_a_real_deviation_is_flagged():
    assert flags(simple([[0, 0]] * 4)) == flags(simple([[1, 1]] * 4)) == [False] * 4
    assert flags(simple([[1, 1]] * 3 + [[1, 1 + 1e-15]])) == [False] * 4
    assert flags(simple([[1, 1]] * 3 + [[1, -1]])) == [False] * 3 + [True]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_fewer_than_three_clients_are_never_flagged(count):
    assert flags(simple([[1, 1], [-99, 99]][:count])) == [False] * count


@pytest.mark.parametrize("losses", [[None] * 4, [9, 0, None, None], [None, 1, 1, 1]], ids=str)
def test_a_loss_that_too_few_report_or_that_is_absent_is_no_signal(losses):
    assert flags(simple([[1, 1]] * 3 + [[1, -1]], losses)) == [False] * 3 + [True]


def test_a_model_with_no_parameters_is_judged_by_loss():
    assert flags(simple([[1, 1]] * 4, [1, 1, 1, 9]), base={}) == [False] * 3 + [True]


@pytest.mark.parametrize("huge", [1e30, 1e154, 1e200, 1.7e308, -1.7e308])
def test_huge_values_flag_their_senders_and_nobody_else(huge):
    honest = [[1, 1]] * 5
    assert flags(simple([*honest, [huge, -huge]])) == [False] * 5 + [True]
    assert flags(simple([*honest, [huge, 0], [huge, 0]])) == [False] * 5 + [True] * 2
    assert flags(simple(honest, [1, 1, 1, -math.inf, abs(huge) * 10])) == [False] * 4 + [True]


def play(world, losses):
    """Equal updates, so that only the loss can stand out. Gives who was flagged."""
    world.open()
    pairs = zip(world.clients, losses, strict=True)
    world.conclude([world.reply(name, loss=loss) for name, loss in pairs if loss is not None])
    disposed = world.server.outcomes[world.server.progress.concluded,].disposed
    return [each.disposition.client for each in disposed if each.disposition.flagged]


def test_a_moderate_anomaly_is_flagged_in_consecutive_rounds_only_and_across_a_restart():
    world = World(clients=5).start(4, "mad")
    odd, absent = [1, 2, 3, 4, 10], [1, 2, 3, 4, None]
    assert [play(world, losses) for losses in (odd, absent, odd)] == [[], [], []]
    world.restart()
    assert play(world, odd) == ["client-4"]


@pytest.mark.parametrize(
    ("screening", "fewest", "status", "override", "weight"),
    [
        (False, 4, Status.USED, False, -1),
        (True, 3, Status.EXCLUDED, False, 1),
        (True, 4, Status.USED, True, -1),
    ],
)
def test_screened_fedavg_and_its_override(screening, fewest, status, override, weight):
    world = World(clients=4, fewest_survivors=fewest).start(1, "mad", screening)
    world.open()
    replies = [world.reply(name) for name in world.clients[:3]]
    world.conclude([*replies, world.reply("client-3", shifted(world.model, -7))])
    assert (world.model["weight"] == weight).all()
    assert world.finish().findings() == {("statistical", "client-3")}
    summary = world.seal(1).record
    assert (summary.dispositions[3].status, summary.override) == (status, override)
