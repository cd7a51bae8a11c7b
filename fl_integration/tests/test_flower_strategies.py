"""With honest clients, the wrapper changes nothing."""

import numpy as np
import pytest
from flower_world import (
    LocalGrid,
    bare,
    bits,
    changing,
    client_app,
    dropping,
    partition,
    record,
    round_of,
    set_metric,
    set_tensor,
    tensors,
)
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower
from flwr.serverapp.exception import InconsistentMessageReplies

from flforensics.errors import InputError
from flforensics.stores.export import find_run
from flforensics_flower import ForensicStrategy, forensic_mod

PLAIN = {
    flower.FedAvg: {},
    flower.FedAvgM: {"server_momentum": 0.9},
    flower.FedAdagrad: {},
    flower.FedAdam: {},
    flower.FedYogi: {},
    flower.FedProx: {"proximal_mu": 0.1},
    flower.QFedAvg: {"client_learning_rate": 0.1},
    flower.FedMedian: {},
    flower.FedTrimmedAvg: {"beta": 0.3},
    flower.Krum: {"num_malicious_nodes": 1},
    flower.MultiKrum: {"num_malicious_nodes": 1, "num_nodes_to_select": 2},
    flower.Bulyan: {"num_malicious_nodes": 1},
}
PRIVATE = {
    flower.DifferentialPrivacyServerSideFixedClipping: ({"clipping_norm": 0.2}, []),
    flower.DifferentialPrivacyServerSideAdaptiveClipping: ({}, []),
    flower.DifferentialPrivacyClientSideFixedClipping: (
        {"clipping_norm": 0.2},
        [fixedclipping_mod],
    ),
    flower.DifferentialPrivacyClientSideAdaptiveClipping: ({}, [adaptiveclipping_mod]),
}


def assert_same_as_bare(world, make, rounds=2, **app):
    expected, outcome = bare(make(), rounds, **app), world.run(make(), rounds, **app)
    assert outcome.model == bits(expected.arrays) != []
    assert outcome.result.train_metrics_clientapp == expected.train_metrics_clientapp
    assert outcome.result.evaluate_metrics_clientapp == expected.evaluate_metrics_clientapp
    assert (outcome.audit.verdict, outcome.set_aside) == ("verified", [])
    assert outcome.incompatibility is None
    assert set(outcome.audit.metrics.values().values()) == {1.0}
    return outcome


def test_these_are_all_of_flowers_strategies():
    exported = (getattr(flower, name) for name in flower.__all__)
    strategies = {c for c in exported if isinstance(c, type) and issubclass(c, flower.Strategy)}
    others = {flower.Strategy, flower.FedXgbBagging, flower.FedXgbCyclic}
    assert strategies - others == {*PLAIN, *PRIVATE}


@pytest.mark.parametrize("cls", PLAIN)
def test_built_in_strategy(world, cls):
    nodes = 7 if cls is flower.Bulyan else 4
    outcome = assert_same_as_bare(world, lambda: cls(**PLAIN[cls]), nodes=nodes)
    assert outcome.audit.coverage.strategy == cls.__name__
    assert outcome.audit.coverage.dispositions == {"used": 2 * nodes}


@pytest.mark.parametrize("cls", PRIVATE)
def test_dp_wrapper(world, cls):
    options, mods = PRIVATE[cls]

    def make():
        return cls(flower.FedAvg(), noise_multiplier=0.1, num_sampled_clients=4, **options)

    outcome = assert_same_as_bare(world, make, mods=mods)
    assert outcome.audit.coverage.strategy == f"{cls.__name__}/FedAvg"


@pytest.mark.parametrize("cls", [flower.FedAvg, flower.FedAdam])
def test_batch_norm_over_three_rounds(world, cls):
    import torch

    def net():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))

    def train(message, context):
        model = net()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        torch.manual_seed(10 * partition(context) + round_of(message))
        (model(torch.randn(8, 4)) - torch.randn(8, 3)).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        metrics = MetricRecord({"num-examples": 8})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    def arrays():
        return ArrayRecord(net().state_dict())

    outcome = assert_same_as_bare(world, cls, 3, train=train, arrays=arrays)
    assert tensors(outcome.result.arrays)["1.num_batches_tracked"].dtype == np.float64


def test_initial_and_widened_dtypes_mix(world):
    widen = changing(set_tensor("weight", lambda t: t.astype(np.float64)), rounds=(2, 3))
    assert_same_as_bare(world, flower.FedAdam, 3, mods=[widen])


def test_partial_participation(world):
    outcome = assert_same_as_bare(world, lambda: flower.FedAvg(fraction_train=0.5), 3, nodes=6)
    assert outcome.audit.coverage.dispositions == {"used": 9}


def test_client_that_times_out(world):
    outcome = assert_same_as_bare(world, flower.FedAvg, route=dropping(2))
    assert outcome.audit.coverage.invited_and_absent == {"client-2": [1, 2]}


def reorder(content):
    content["arrays"] = record(dict(reversed(tensors(content["arrays"]).items())))


def swap_record_keys(content):
    content["arrays"], content["metrics"] = content["metrics"], content["arrays"]


def rename_records(content):
    content["model"], content["numbers"] = content.pop("arrays"), content.pop("metrics")


ORDINARY = {
    "reordered keys": reorder,
    "Fortran order": set_tensor("weight", np.asfortranarray),
    "big-endian": set_tensor("weight", lambda t: t.astype(">f4")),
    "no loss": lambda content: content["metrics"].pop("train_loss"),
    "a list for a loss": set_metric("train_loss", [1.0, 2.0]),
    "an extra metric": set_metric("epochs", 3),
    "other record keys": rename_records,
    "swapped record keys": swap_record_keys,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_variation_is_accepted(world, name):
    def create_strategy():
        return flower.FedAvg(fraction_evaluate=0)

    assert_same_as_bare(world, create_strategy, mods=[changing(ORDINARY[name], range(4))])


def test_tensor_order_that_a_replay_cannot_repeat_is_reported(world):
    def create_strategy():  # takes tensors by position
        return flower.FedAvgM(server_momentum=0.9)

    outcome = world.run(create_strategy(), 2, [changing(reorder)])
    assert outcome.model == bits(bare(create_strategy(), 2).arrays)
    assert "found 'bias', expected 'weight'" in outcome.incompatibility


def test_differing_metrics_raise_as_in_bare_flower(world):
    with pytest.raises(InconsistentMessageReplies, match="must have the same keys"):
        world.run(flower.FedAvg(), mods=[changing(set_metric("rare", 1))])


def test_app_that_reports_no_loss_and_weights_by_its_own_key(world):
    def relabel(content):
        content["metrics"] = MetricRecord({"rows": content["metrics"]["num-examples"]})

    def make():
        return flower.FedAvg(weighted_by_key="rows", fraction_evaluate=0)

    assert_same_as_bare(world, make, mods=[changing(relabel, range(4))])


def test_charter_names_the_settings(world):
    strategy = ForensicStrategy(flower.FedProx(proximal_mu=0.25), loss_key="nll", detector=None)
    world.run(strategy)
    plan = find_run(world.federation, strategy.experiment).plan
    settings = {setting.name: setting.value for setting in plan.settings}
    assert (settings["FedProx.proximal_mu"], settings["flf.loss_key"]) == ("0.25", "nll")
    assert (plan.detector, plan.screening) == (None, False)


def test_subclass_keeps_its_own_methods_and_start(world):
    class Saving(flower.FedAvg):
        def save_to(self, path):
            self.path = path

        def start(self, *arguments, label, **options):
            self.label = label
            return super().start(*arguments, **options)

    inner = Saving()
    strategy = ForensicStrategy(inner)
    strategy.save_to("here")
    outcome = world.run_on(LocalGrid(client_app([forensic_mod])), strategy, label="first")
    assert (inner.path, strategy.label, outcome.audit.verdict) == ("here", "first", "verified")
    assert "aggregate_train" not in vars(inner)


def test_each_start_is_a_new_run(world):
    strategy = ForensicStrategy(flower.FedAvg())
    first, second = world.run(strategy), world.run(strategy)
    assert first.audit.coverage.experiment != second.audit.coverage.experiment
    assert (first.model, second.audit.verdict) == (second.model, "verified")


@pytest.mark.parametrize(("rounds", "fraction"), [(0, 1), (2, 0)])
def test_run_that_trains_nothing(world, rounds, fraction):
    outcome = world.run(flower.FedAvg(fraction_train=fraction), rounds)
    assert (outcome.audit.verdict, outcome.audit.coverage.rounds) == ("verified", rounds)


def test_misuse_is_explained():
    with pytest.raises(InputError, match="trees"):
        ForensicStrategy(flower.FedXgbBagging())
    with pytest.raises(InputError, match="wraps a strategy"):
        ForensicStrategy(flower.FedAvg)
    with pytest.raises(InputError, match="needs a detector"):
        ForensicStrategy(flower.FedAvg(), screening=True, detector=None)
    inside = ForensicStrategy(flower.FedAvg())
    with pytest.raises(InputError, match="outermost"):
        bare(flower.DifferentialPrivacyServerSideFixedClipping(inside, 0.1, 1, 4))
