"""`--replay` of Flower's strategies, and the client's own check of the server."""

import time

import legacy_world
import numpy as np
import pytest
from flower_world import LocalGrid, changing, client_app, record, set_metric, set_tensor, tensors
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower
from test_flower_strategies import PLAIN

from flforensics.records.base import Reason, RefusedError
from flforensics.roles.intake import Intake, Reply
from flforensics.roles.settlement import Settlement
from flforensics_flower import ForensicServer, ForensicStrategy, forensic_mod
from flforensics_flower.replayable import FIDELITY


def replay(world, strategy, rounds=2, **app):
    return world.replay(world.run(strategy, rounds, **app).audit.coverage.experiment)


def found(audit):
    return {(f.strength, f.code, f.round) for f in audit.findings if f.strength != "statistical"}


@pytest.mark.parametrize("cls", PLAIN)
def test_built_in_strategy(world, cls):
    result = replay(world, cls(**PLAIN[cls]), nodes=7 if cls is flower.Bulyan else 4)
    assert (result.verdict, result.scope) == ("verified", "computation"), result.findings


@pytest.mark.parametrize("cls", [cls for cls in FIDELITY if issubclass(cls, legacy.Strategy)])
def test_legacy_strategy(world, cls):
    server = ForensicServer(
        legacy_world.make(cls, **{"proximal_mu": 1} if cls is legacy.FedProx else {})
    )
    legacy_world.serve(server, legacy_world.LegacyGrid([forensic_mod]), 2)
    result = world.replay(server.experiment)
    assert (result.verdict, result.scope) == ("verified", "computation"), result.findings


def nudging(monkeypatch, cls, factor):
    """Changes what the server's strategy returns in round 2, and not what the auditor's does."""
    honest, calls = cls.aggregate_train, iter(range(1, 99))

    def aggregate(self, number, replies):
        arrays, metrics = honest(self, number, replies)
        if next(calls) == 2:
            arrays = record({n: t * t.dtype.type(factor) for n, t in tensors(arrays).items()})
        return arrays, metrics

    monkeypatch.setattr(cls, "aggregate_train", aggregate)


@pytest.mark.parametrize(
    ("cls", "factor", "strength"),
    [
        (flower.FedAvg, 1 + 2**-23, None),
        (flower.FedAvg, 1 + 1e-5, "proven"),
        (flower.FedAdam, 1.001, "proven"),
        (flower.FedAdam, 1 + 1e-9, None),
        (flower.Krum, 1.001, "disputed"),
    ],
)
def test_a_nudged_model(world, monkeypatch, cls, factor, strength):
    nudging(monkeypatch, cls, factor)
    expected = {(strength, "aggregation_false", 2)} if strength else set()
    assert found(replay(world, cls())) == expected


@pytest.mark.parametrize("weight", [10.0000004, 1 / 3, 2**42 + 0.25])
def test_no_weight_that_a_client_reports_convicts_the_server(world, weight):
    result = replay(world, flower.FedAvg(), mods=[changing(set_metric("num-examples", weight))])
    assert (result.verdict, result.scope) == ("verified", "computation"), result.findings


def test_screening_and_true_rejections(world):
    mods = [
        changing(set_tensor("bias", lambda bias: bias + np.nan), clients=[0]),
        changing(set_tensor("bias", lambda bias: bias + np.float32(3e38)), clients=[1]),
        changing(set_tensor("weight", lambda weight: -50 * weight), clients=[2]),
    ]
    result = replay(world, ForensicStrategy(flower.FedYogi(), screening=True), mods=mods, nodes=7)
    assert (result.verdict, result.scope) == ("verified", "computation"), result.findings
    assert {e["reason"] for e in result.coverage.set_aside} == {
        "non_finite",
        "unusable",
        "screened",
    }


def test_dp_noise_explains_why_there_is_no_replay(world):
    result = replay(
        world, flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 1, 4)
    )
    assert (result.verdict, result.scope) == ("unresolved", "records")
    [message] = (f.message for f in result.findings if f.code == "replay_unavailable")
    assert message.startswith("rounds 1-2 cannot be replayed") and "DP noise" in message


def test_a_subclass_or_a_reused_strategy_is_missing_not_proven(world):
    reused = flower.FedAdam()
    world.run(reused)
    for strategy, cause in (
        (type("FedAvg", (flower.FedMedian,), {})(), "a subclass"),
        (reused, "state from an earlier start"),
        (flower.FedAdam(eta=np.float32(0.01)), "eta is a NumPy value"),
    ):
        result = replay(world, strategy, 1)
        assert found(result) == {("missing", "replay_unavailable", None)}
        assert any(cause in finding.message for finding in result.findings)


@pytest.mark.parametrize("cls", [flower.FedAvgM, flower.QFedAvg])
def test_a_second_start_without_state_is_replayed(world, cls):
    world.run(strategy := cls(**PLAIN[cls] if cls is flower.QFedAvg else {}), 1)
    result = replay(world, strategy)
    assert (result.verdict, result.scope) == ("verified", "computation"), result.findings


@pytest.mark.parametrize("lie", [None, Reason.NON_FINITE, "never came"])
def test_the_mod_complains_of_a_wrong_disposition(world, monkeypatch, lie):
    offer, settlements = Intake.offer, []

    def lying(self, reply):
        if (
            lie
            and reply.sender == "client-0"
            and reply.submission.witnessed.receipt.record.round == 1
        ):
            if lie == "never came":
                return RefusedError(Reason.ERROR_REPLY, "dropped")
            reply = Reply(reply.sender, reply.submission, reply.update, RefusedError(lie, "no"))
        return offer(self, reply)

    def until_final(number, arrays):
        while number == 1 and sum(settlements[0].anchoring._confirmed.values()) < 4:
            time.sleep(0.02)

    monkeypatch.setattr(Intake, "offer", lying)
    monkeypatch.setattr(Settlement, "__init__", _noting(Settlement.__init__, settlements))
    grid = LocalGrid(client_app([forensic_mod]))
    audit = world.run_on(grid, flower.FedAvg(), 2, evaluate_fn=until_final).audit
    complaints = [(f.client, f.round) for f in audit.findings if f.code == "complaint"]
    assert complaints == ([("client-0", 1)] if lie else [])


def _noting(init, instances):
    def noted(self, server):
        init(self, server)
        instances.append(self)

    return noted
