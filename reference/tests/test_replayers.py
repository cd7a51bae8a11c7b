"""Replays of other strategies than ours: fidelity, state and unusable updates (spec/replay.md)."""

import io
import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
from world import World, initial_model, scan, shifted

from flforensics.aggregation.fedavg import fedavg
from flforensics.aggregation.replayer import ErrorEstimate, Fidelity
from flforensics.aggregation.updates import BLOCK_ELEMENTS
from flforensics.audit import audit, replay_model
from flforensics.audit.deviation import compare_models, has_same_layout
from flforensics.records.base import Level, Reason, RefusedError
from flforensics.records.retention import Owner, Tombstone

MARGIN = 1e-3
FALSE = "aggregation_false"
LEFT_OUT = ("replay_unavailable", "missing")


@dataclass
class Replayer:
    fidelity: Fidelity = Fidelity.MARGIN
    has_state: bool = False
    unusable: bool | None = False
    change: object = dict
    bound: float = 0.0
    caveat: str | None = None

    def __post_init__(self):
        self.rounds = []

    def aggregate(self, number, base, updates):
        self.rounds.append(number)
        assert all(list(update.model) == list(base) for update in updates)
        return self.change(fedavg(base, updates))

    def estimate_error(self, output, loss_step_ppm):
        bounds = {name: np.full(tensor.shape, self.bound) for name, tensor in output.items()}
        return ErrorEstimate(bounds, caveat=self.caveat)

    def is_unusable(self, update, base, initial_dtypes):
        assert (update.client, set(base)) == ("client-0", {"weight", "bias"})
        assert initial_dtypes == dict.fromkeys(base, "float32")
        return self.unusable


def trained(rounds=1):
    world = World(margin_ppb=round(MARGIN * 1e9)).start(rounds)
    for _ in range(rounds):
        world.train()
    return world.finish()


@pytest.fixture
def replayed(monkeypatch):
    def replayed(world, replayer):
        monkeypatch.setattr(replay_model, "load_replayer", lambda *_: replayer)
        world.server.export(world.experiment, stream := io.BytesIO(), level=Level.INVESTIGATOR)
        files = world.export() | {"server": stream.getvalue()}
        return audit([scan(data) for data in files.values()], world.authority.public_key, True)

    return replayed


def found(result):
    return [(finding.code, finding.strength) for finding in result.findings]


def erase(world, number, client):
    world.register(Tombstone(world.experiment, number, client, 0))
    world.run(world.server.sync())
    world.server.obey_tombstones()


@pytest.mark.parametrize(
    ("options", "shift", "strength"),
    [
        ({"fidelity": Fidelity.EXACT, "bound": 1}, 1e-5, "proven"),
        ({"bound": 2e-5}, 1e-5, None),
        ({"bound": 0.5e-5}, 1e-5, "proven"),
        ({"bound": 1}, 0.1, "disputed"),
        ({"bound": np.inf}, 0.1, "disputed"),
        ({"bound": np.nan}, 0.1, "disputed"),
        ({"bound": 0.5e-5, "caveat": "another version"}, 1e-5, "disputed"),
        ({"fidelity": Fidelity.ROUGH, "bound": 2e-5}, 1e-5, None),
        ({"fidelity": Fidelity.ROUGH, "bound": 0.5e-5}, 1e-5, "disputed"),
    ],
)
def test_a_difference_is_judged_by_fidelity_bound_and_tolerance(replayed, options, shift, strength):
    result = replayed(trained(), Replayer(**options, change=lambda m: shifted(m, shift)))
    assert found(result) == [(FALSE, strength)] * bool(strength)
    assert result.scope == "computation"
    json.dumps(result.to_json(), allow_nan=False)


def test_the_largest_deviation_is_reported(replayed):
    assert replayed(trained(), Replayer()).coverage.largest_deviation is None
    shifts = iter([1e-5, 5e-5, 2e-5])
    replayer = Replayer(bound=1e-4, change=lambda m: m | {"bias": m["bias"] + next(shifts)})
    assert replayed(trained(3), replayer).coverage.largest_deviation == {
        "round": 2,
        "tensor": "bias",
        "deviation": pytest.approx(5e-5, rel=0.02),
        "bound": 1e-4,
    }


def compare_tensors(result, output):
    estimate = ErrorEstimate({"t": np.full(result.shape, np.inf)})
    return compare_models({"t": result}, {"t": output}, estimate, round(MARGIN * 1e9))


@pytest.mark.parametrize(
    ("result", "output", "dtype", "is_match"),
    [
        ([0.1, 0.1, 1000], [0.1, 0.1, 1000.9], "f8", True),
        ([0.1, 0.1, 1000], [0.1, 0.1, 1001.1], "f8", False),
        ([0.1, 0.1, 1e9], [0.1002, 0.1, 1e9], "f8", False),
        ([0, 0.1, 0.1, 1e9], [0.00009, 0.1, 0.1, 1e9], "f8", True),
        ([0, 0.1, 0.1, 1e9], [0.00011, 0.1, 0.1, 1e9], "f8", False),
        ([0.1, 1e9, 1e9], [0.102, 1e9, 1e9], "f8", False),
        ([0, 0], [1e-30, 0], "f8", False),
        ([1024], [1033], "f2", True),  # 1.024, and 8 times 2^-10 of the value
        ([1024], [1034], "f2", False),
        ([1000], [1000 + 0.9j], "c8", True),
        ([1000], [1000 + 1.1j], "c8", False),
        ([1, 1000], [2, 1000], "i4", False),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], "f4", True),
        ([np.inf, 1], [5, 1], "f4", False),
        ([1, 1], [np.nan, 1], "f4", False),
        ([], [], "f4", True),
    ],
)
def test_the_tolerance_of_an_element_is_relative_to_itself(result, output, dtype, is_match):
    assert compare_tensors(np.array(result, dtype), np.array(output, dtype)).is_match is is_match


@pytest.mark.parametrize(
    ("other", "is_same"),
    [(np.ones(2, "f4"), True), (np.ones(2, "i8"), False), (np.ones((1, 2)), False)],
)
def test_a_layout_has_shapes_and_dtype_kinds(other, is_same):
    assert has_same_layout({"t": np.ones(2)}, {"t": other}) is is_same


@pytest.mark.parametrize("index", [None, 0, BLOCK_ELEMENTS - 1, BLOCK_ELEMENTS, BLOCK_ELEMENTS + 1])
def test_every_value_of_a_long_tensor_is_compared(index):
    result = np.arange(BLOCK_ELEMENTS + 2, dtype="f4").reshape(2, -1)
    output = result.copy()
    output.flat[[] if index is None else index] = -1e6
    assert compare_tensors(result, output).is_match is (index is None)


def test_a_strategy_that_makes_no_model_where_the_server_made_one(replayed):
    result = replayed(trained(), Replayer(change=lambda _: None))
    assert found(result) == [(FALSE, "proven")]


def test_a_margin_cannot_be_judged_without_the_output(replayed):
    world = trained()
    world.server.vault.destroy(1, Owner.OUTPUT, None)
    result = replayed(world, Replayer(change=lambda m: shifted(m, 1)))
    assert (found(result), result.scope) == ([("retention_gap", "missing"), LEFT_OUT], "records")


def test_a_replayer_that_fails_convicts_nobody(replayed):
    result = replayed(trained(), Replayer(change=lambda _: 1 / 0))
    why = "the strategy raised ZeroDivisionError: division by zero"
    assert [f.message for f in result.findings] == [f"round 1 cannot be replayed: {why}"]
    assert (result.verdict, result.scope) == ("unresolved", "records")


@pytest.mark.parametrize(("has_state", "rounds"), [(False, [1, 3]), (True, [1])])
def test_a_replayer_with_state_stops_at_the_first_gap(replayed, has_state, rounds):
    world, replayer = trained(3), Replayer(has_state=has_state)
    erase(world, 2, "client-1")
    result = replayed(world, replayer)
    assert (result.verdict, replayer.rounds, result.coverage.replayed) == (
        "unresolved",
        rounds,
        rounds,
    )


@pytest.mark.parametrize("has_state", [False, True])
def test_a_replayer_with_state_needs_the_order_that_was_sent(replayed, has_state):
    world, replayer = trained(2), Replayer(has_state=has_state)
    world.server.vault.keep(1, Owner.INITIAL, None, dict(reversed(initial_model().items())))
    result = replayed(world, replayer)
    message = "round 1 cannot be replayed: its base model is retained in another order"
    assert [finding.message for finding in result.findings[:1]] == [message] * has_state
    assert replayer.rounds == [1, 2] * (not has_state)


@pytest.mark.parametrize(("due", "strength"), [(True, None), (None, "disputed"), (False, "proven")])
def test_the_strategy_decides_what_is_unusable(replayed, due, strength):
    world = World().start(1)
    world.open()
    first, *rest = (world.reply(name) for name in world.clients)
    world.conclude([replace(first, fault=RefusedError(Reason.UNUSABLE, "no")), *rest])
    result = replayed(world.finish(), Replayer(unusable=due))
    assert found(result) == [("rejection_false", strength)] * bool(strength) + [LEFT_OUT] * (
        due is None
    )


def test_every_rejection_is_checked_whatever_came_before_it(replayed):
    world = World(4).start(1)
    world.open()
    first = world.reply("client-0", samples=0)
    replies = [
        replace(world.reply(name), fault=RefusedError(Reason.NON_FINITE, ""))
        for name in world.clients[1:]
    ]
    world.conclude([first, *replies])
    erase(world.finish(), 1, "client-1")
    result = replayed(world, Replayer())
    assert [(f.code, f.client) for f in result.findings] == [
        ("rejection_false", name) for name in world.clients[2:]
    ] + [("replay_unavailable", None)]


def test_a_replayer_gets_tensors_in_the_bases_order(replayed):
    world = World(1).start(1)
    world.open()
    world.conclude([world.reply("client-0", dict(reversed(shifted(world.model, 1).items())))])
    assert replayed(world.finish(), Replayer()).scope == "computation"


def test_a_replayer_with_state_sees_every_round_of_a_whole_run(replayed):
    assert replayed(trained(3), Replayer(has_state=True)).coverage.replayed == [1, 2, 3]
