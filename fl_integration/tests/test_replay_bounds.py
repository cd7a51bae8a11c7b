"""Error bounds of each replayable strategy: they cover an honest server, and nothing more."""

import gc
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from flforensics.aggregation.replayer import Fidelity, load_replayer
from flforensics.aggregation.updates import Update
from flforensics.audit.replay_model import judge_output
from flforensics.records.private import MILLION, coarsened, fixed_point
from flforensics.records.registry import Plan, Setting
from flforensics.wire.model import model_digest
from flforensics_flower.arrays import model_of, record_of
from flforensics_flower.plan_settings import PlanSettings
from flforensics_flower.replayable import FIDELITY, FIXED_SETTINGS_SETTING, VERSION_SETTING
from flforensics_flower.wrapped import Wrapped

LOSS_STEP_PPM, MARGIN_PPB, CLIENT_COUNT, ROUND_COUNT = 100, 10_000, 7, 3
ARGUMENTS = {
    flower.FedAvgM: {"server_momentum": 0.9, "server_learning_rate": 0.7},
    flower.FedProx: {"proximal_mu": 0.1},
    legacy.FedProx: {"proximal_mu": 0.1},
    flower.QFedAvg: {"client_learning_rate": 0.1, "q": 0.5},
    flower.MultiKrum: {"num_malicious_nodes": 1, "num_nodes_to_select": 4},
    flower.Bulyan: {"num_malicious_nodes": 1},
    legacy.Krum: {"num_malicious_clients": 1, "num_clients_to_keep": 3},
}
each_strategy = pytest.mark.parametrize(
    "cls", FIDELITY, ids=lambda cls: f"{cls.__module__.split('.')[1]}.{cls.__name__}"
)
quick = settings(max_examples=10, phases=[Phase.generate], derandomize=True, deadline=None)
seeds = st.integers(0, 2**32)


@pytest.fixture(autouse=True, scope="module")
def freeze_heap():
    """Flower runs the garbage collector for each record that it converts, which takes 50 ms."""
    gc.freeze()
    yield
    gc.unfreeze()


class EmptyGrid:
    def get_node_ids(self):
        return []


@dataclass
class Run:
    """A server that runs Flower's class on the reported values, and the replay of its rounds."""

    cls: type
    seed: int = 0
    dtype: str = "f4"
    setting_overrides: dict = field(default_factory=dict)

    def __post_init__(self):
        self.rng, self.number = np.random.default_rng(self.seed), 0
        self.is_legacy = issubclass(self.cls, legacy.Strategy)
        weight = self.rng.normal(0, 0.1, (20, 10))
        self.model = {"0": weight.astype(self.dtype), "1": np.zeros(10, self.dtype)}
        arguments = dict(ARGUMENTS.get(self.cls, {}))
        if issubclass(self.cls, legacy.FedOpt):
            arguments["initial_parameters"] = ndarrays_to_parameters(list(self.model.values()))
        if not self.is_legacy:
            arguments |= {"fraction_train": 0.0}
        self.strategy = self.cls(**arguments)
        wrapped = Wrapped(self.strategy, None)
        declared = PlanSettings(wrapped, True, lambda _: bytes(16), None).settings
        texts = {each.name: each.value for each in declared} | self.setting_overrides
        plan_settings = tuple(Setting(*pair) for pair in texts.items() if pair[1] is not None)
        plan = Plan(wrapped.name, plan_settings, ROUND_COUNT, bytes(32), None, False)
        self.replayer = load_replayer(plan, dict)

    def create_updates(self, count_scale=None):
        """Counts are whole, unless they are multiplied by `count_scale`."""
        updates = []
        for index in range(CLIENT_COUNT):
            model = {
                name: (tensor + self.rng.normal(0, 0.02, tensor.shape)).astype(self.dtype)
                for name, tensor in self.model.items()
            }
            count = int(self.rng.integers(10, 500))
            count = count if self.is_legacy or count_scale is None else count * count_scale
            updates.append(Update(str(index), model, count, self.rng.uniform(0.05, 3)))
        return updates

    def aggregate(self, updates):
        if self.is_legacy:
            parameters = (ndarrays_to_parameters(list(u.model.values())) for u in updates)
            results = [
                (None, FitRes(Status(Code.OK, ""), each, update.samples, {}))
                for each, update in zip(parameters, updates, strict=True)
            ]
            output = parameters_to_ndarrays(
                self.strategy.aggregate_fit(self.number, results, [])[0]
            )
            return dict(zip(self.model, output, strict=True))
        base = record_of(self.model)
        self.strategy.configure_train(self.number, base, ConfigRecord(), EmptyGrid())
        replies = []
        for update in updates:
            metrics = MetricRecord({"num-examples": update.samples, "train_loss": update.loss})
            content = RecordDict({"arrays": record_of(update.model), "metrics": metrics})
            replies.append(Message(content, reply_to=create_request()))
        return model_of(self.strategy.aggregate_train(self.number, replies)[0])

    def replay_round(self, updates, edit_output=dict, is_reordered=False):
        """Return the strength of the finding, or `None`. Another order rounds differently."""
        self.number += 1
        with np.errstate(all="ignore"):
            output = edit_output(self.aggregate(updates[::-1] if is_reordered else updates))
        committed = [
            replace(
                update,
                samples=fixed_point(update.samples) / MILLION,
                loss=fixed_point(coarsened(update.loss, LOSS_STEP_PPM)) / MILLION,
            )
            for update in updates
        ]
        result, self.model = self.replayer.aggregate(self.number, self.model, committed), output
        if model_digest(result) == model_digest(output):
            return None
        return judge_output(self.replayer, result, output, LOSS_STEP_PPM, MARGIN_PPB).strength


def create_request():
    return Message(metadata=Metadata(0, "", 0, 0, "", "", 0, 1e12, "train"), content=RecordDict())


def shift_element(index, amount):
    def edit_output(output):
        tensor = output["0"].copy()
        tensor.flat[index] += amount
        return output | {"0": tensor}

    return edit_output


def scale_update(update, factor, **changes):
    with np.errstate(all="ignore"):
        model = {n: np.nan_to_num(t * t.dtype.type(factor)) for n, t in update.model.items()}
    return replace(update, model=model, **changes)


def get_mismatch_strength(cls):
    return "disputed" if FIDELITY[cls] is Fidelity.ROUGH else "proven"


@each_strategy
@quick
@given(seeds, st.sampled_from(["f4", "f8"]), st.sampled_from([None, 1 / 3, 1 / 1777]))
def test_an_honest_server_matches(cls, seed, dtype, count_scale):
    run = Run(cls, seed, dtype)
    for _ in range(ROUND_COUNT):
        assert run.replay_round(run.create_updates(count_scale)) is None


@each_strategy
@quick
@given(seeds, st.sampled_from(["f2", "f4", "f8"]), st.data())
def test_no_client_makes_an_honest_server_proven(cls, seed, dtype, data):
    run = Run(cls, seed, dtype)
    factors = st.sampled_from([1, 0, 1e-30, 1e-4, 1e3, -1e3, 1e9, -1e9, 1e18, 1e38])
    fractions = [] if run.is_legacy else [0.51e-6, 1.4e-6, 0.9999996, 200.0000004, 2**42 + 0.3]
    counts = st.sampled_from([1, 70_000, 2**42, *fractions])
    losses = st.sampled_from([0, 4.9e-5, 5.1e-5, 1, 1e6, 1e300])
    for _ in range(ROUND_COUNT):
        updates = run.create_updates()
        for index in range(data.draw(st.integers(1, CLIENT_COUNT))):
            changes = {"samples": data.draw(counts), "loss": data.draw(losses)}
            updates[index] = scale_update(updates[index], data.draw(factors), **changes)
        assert run.replay_round(updates, is_reordered=data.draw(st.booleans())) != "proven"


@each_strategy
@quick
@given(seeds, st.integers(0, 199), st.integers(1, ROUND_COUNT), st.sampled_from([None, 1 / 3]))
def test_one_changed_element_is_never_a_match(cls, seed, index, number, count_scale):
    run = Run(cls, seed)
    for _ in range(number - 1):
        run.replay_round(run.create_updates(count_scale))
    assert run.replay_round(run.create_updates(count_scale), shift_element(index, 2e-5))


@each_strategy
def test_a_large_element_does_not_widen_the_bound_of_another(cls):
    run = Run(cls)
    run.model["0"][0, 0] = 1e9
    strength = run.replay_round(run.create_updates(1 / 3), shift_element(7, 1e-3))
    assert strength == get_mismatch_strength(cls)


@each_strategy
@pytest.mark.parametrize("count", [1, 1e-6])
def test_colluding_clients_cannot_hide_a_change_in_a_large_bound(cls, count):
    run = Run(cls)
    updates = run.create_updates()
    for index, value in enumerate((1e9, -1e9)):
        model = {name: np.full_like(tensor, value) for name, tensor in run.model.items()}
        updates[index] = Update(str(index), model, 1 if run.is_legacy else count, 1.0)
    assert run.replay_round(updates, shift_element(7, 0.01)) is not None


@pytest.mark.parametrize("cls", [flower.FedAvg, flower.FedAvgM, flower.FedAdam])
def test_an_honest_server_matches_despite_a_count_near_zero(cls):
    run = Run(cls)
    for _ in range(ROUND_COUNT):
        first, *rest = run.create_updates()
        assert run.replay_round([scale_update(first, 1e9, samples=1.4e-6), *rest]) is None


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("small_losses", [[0.0], [3e-7, 2e-5], np.geomspace(1e-8, 4e-5, 7)])
def test_honest_qfedavg_matches_with_losses_that_are_committed_as_zero(dtype, small_losses):
    run = Run(flower.QFedAvg, dtype=dtype)

    def create_updates():
        updates = run.create_updates()
        for index, loss in enumerate(small_losses):
            updates[index] = replace(updates[index], loss=float(loss))
        return updates

    assert run.replay_round(create_updates()) is None
    assert run.replay_round(create_updates(), shift_element(7, 2e-5)) is not None


def test_the_limits_do_not_grow_with_the_number_of_rounds():
    run = Run(flower.FedAvgM)
    for _ in range(60):
        assert run.replay_round(run.create_updates(1 / 3), is_reordered=True) is None
    assert run.replay_round(run.create_updates(1 / 3), shift_element(7, 1e-4)) == "proven"


def test_another_flower_version_can_match_and_cannot_prove():
    run = Run(flower.FedAdam, setting_overrides={VERSION_SETTING: "1.999.0"})
    assert run.replay_round(run.create_updates()) is None
    assert run.replay_round(run.create_updates(), shift_element(7, 1)) == "disputed"


@pytest.mark.parametrize(
    ("cls", "attribute"),
    [(flower.FedAdam, "eta"), (legacy.FedYogi, "eta"), (flower.FedAvgM, "server_learning_rate")],
)
@pytest.mark.parametrize(("setting", "expected"), [(None, "disputed"), ("True", "proven")])
def test_a_changed_learning_rate_is_proven_only_if_the_plan_fixes_it(
    cls, attribute, setting, expected
):
    run = Run(cls, setting_overrides={FIXED_SETTINGS_SETTING: setting})
    assert run.replay_round(run.create_updates()) is None
    for _ in range(2):
        setattr(run.strategy, attribute, getattr(run.strategy, attribute) / 2)
        assert run.replay_round(run.create_updates()) == expected
    assert run.replay_round(run.create_updates(), shift_element(7, 0.01)) == "proven"
