"""NumPyClient and flwr.server.strategy get the promises of the Message API."""

import numpy as np
import pytest
from flower_world import partition
from flwr.app import ConfigRecord, MetricRecord
from flwr.client.mod import adaptiveclipping_mod
from flwr.server import SimpleClientManager
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg
from legacy_world import Trainer, bare, make, odd_one, recorded

from flforensics.errors import InputError
from flforensics_flower import ForensicServer, ForensicStrategy


def clipping(sampled=4):
    return legacy.DifferentialPrivacyServerSideFixedClipping(make(legacy.FedAvg), 0.1, 0.2, sampled)


def adaptive():
    return legacy.DifferentialPrivacyClientSideAdaptiveClipping(make(legacy.FedAvg), 0.1, 4)


def fail(_):
    raise RuntimeError("out of memory")


HONEST = {
    "FedAvg": (lambda: make(legacy.FedAvg), []),
    "FedAdam": (lambda: make(legacy.FedAdam), []),
    "FedMedian": (lambda: make(legacy.FedMedian), []),
    "Krum": (lambda: make(legacy.Krum, num_malicious_clients=1), []),
    "DifferentialPrivacyServerSideFixedClipping/legacy.FedAvg": (clipping, []),
    "DifferentialPrivacyClientSideAdaptiveClipping/legacy.FedAvg": (
        adaptive,
        [adaptiveclipping_mod],
    ),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_run_is_the_bare_one(world, name):
    strategy, mods = HONEST[name]
    expected, outcome = bare(strategy(), 2, mods=mods), recorded(world, strategy(), 2, mods)
    assert outcome.model == expected.model
    assert vars(outcome.history) == vars(expected.history)
    coverage = outcome.audit.coverage
    assert (outcome.audit.verdict, coverage.dispositions) == ("verified", {"used": 8})
    assert coverage.strategy == f"legacy.{name}"


def test_initial_model_comes_from_a_client_of_the_given_manager(world):
    manager = SimpleClientManager()
    server = ForensicServer(make(legacy.FedAvg, initial_parameters=None), client_manager=manager)
    outcome = recorded(world, server)
    assert server.client_manager() is manager
    assert (outcome.model, outcome.audit.verdict) == (bare(make(legacy.FedAvg)).model, "verified")


def test_no_initial_model_is_explained(world):
    empty = type("Empty", (Trainer,), {"get_parameters": lambda self, config: []})
    with pytest.raises(InputError, match="give the strategy initial_parameters"):
        recorded(world, make(legacy.FedAvg, initial_parameters=None), trainer=empty)


def returning(change):
    return {"trainer": odd_one("fit", lambda result: change(*result))}


def editing(change, place="mods"):
    def mod(message, context, call_next):
        reply = call_next(message, context)
        if partition(context) == 0 and "fitres.status" in reply.content:
            change(reply.content)
        return reply

    return {place: [mod]}


def setting(key, record, place="mods"):
    return editing(lambda content: content.update({key: record}), place)


BAD = [
    ({"trainer": odd_one("fit", fail)}, "refused", "error_reply"),
    (setting("fitres.status", ConfigRecord({"code": 3, "message": ""})), "refused", "error_reply"),
    (setting("fitres.metrics", ConfigRecord({"list": [1]})), "refused", "error_reply"),
    (editing(lambda content: content.pop("fitres.parameters")), "refused", "error_reply"),
    (returning(lambda m, n, x: ([], n, x)), "refused", "error_reply"),
    (returning(lambda m, n, x: (m, n, {"loss": np.inf})), "refused", "error_reply"),
    (returning(lambda m, n, x: (m, -n, x)), "rejected", "bad_sample_count"),
    (returning(lambda m, n, x: (m[:1], n, x)), "rejected", "wrong_names"),
    (returning(lambda m, n, x: (m[::-1], n, x)), "rejected", "wrong_shape"),
    (returning(lambda m, n, x: ([t * np.nan for t in m], n, x)), "rejected", "non_finite"),
    (returning(lambda m, n, x: ([t * 1e30 for t in m], n, x)), "rejected", "unusable"),
]


@pytest.mark.parametrize(("app", "status", "reason"), BAD)
def test_bad_reply_is_recorded_and_left_out(world, app, status, reason):
    outcome = recorded(world, make(legacy.FedAdam), **app)
    assert outcome.model == bare(make(legacy.FedAdam), without=[0]).model
    assert (outcome.set_aside, outcome.audit.verdict) == (
        [("client-0", status, reason)],
        "verified",
    )


@pytest.mark.parametrize(
    "app",
    [
        setting("fitres.num_examples", MetricRecord({"num_examples": 999}), "outer"),
        setting("fitres.metrics", ConfigRecord({"loss": 0.0}), "outer"),
    ],
)
def test_count_and_loss_are_committed_to(world, app):
    outcome = recorded(world, make(legacy.FedAvg), **app)
    assert outcome.set_aside == [("client-0", "rejected", "metadata_mismatch")]


@pytest.mark.parametrize(
    "create_strategy", [clipping, lambda: make(legacy.FedAvg, accept_failures=False)]
)
def test_strategy_that_needs_every_reply_keeps_the_model(world, create_strategy):
    outcome = recorded(world, create_strategy(), nodes=3, trainer=odd_one("fit", fail))
    assert outcome.model == make(legacy.FedAvg).initial_parameters.tensors
    assert {reason for *_, reason in outcome.set_aside} == {"error_reply", "not_aggregated"}
    assert outcome.audit.verdict == "verified"


def test_repeat_gets_the_kept_update_and_the_app_sees_only_its_own_fields(world):
    configs, reports = [], []

    class Looking(Trainer):
        def fit(self, parameters, config):
            configs.append(dict(config))
            return super().fit(parameters, config)

    strategy = make(legacy.FedAvg, fit_metrics_aggregation_fn=lambda r: reports.extend(r) or {})
    outcome = recorded(world, strategy, trainer=Looking, route=lambda m, go: [go(m), go(m)][1:])
    assert configs == [{"round": 1}] * 4
    assert [sorted(metrics) for _, metrics in reports] == [["loss", "note"]] * 4
    assert (outcome.model, outcome.audit.verdict) == (bare(make(legacy.FedAvg)).model, "verified")


def test_round_with_nobody_sampled_is_recorded(world):
    outcome = recorded(world, make(legacy.FedAvg, min_fit_clients=5), 2)
    assert (outcome.audit.verdict, outcome.audit.coverage.dispositions) == ("verified", {})


def test_run_that_raises_is_recorded_as_aborted(world):
    class Failing(legacy.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            return (fail if server_round == 2 else tuple)(
                super().aggregate_fit(server_round, results, failures)
            )

    server = ForensicServer(make(Failing))
    with pytest.raises(RuntimeError, match="out of memory"):
        recorded(world, server, 3)
    audit = world.audit(server.experiment)
    assert (audit.verdict, audit.coverage.status) == ("verified", "aborted")
    assert audit.coverage.dispositions == {"used": 4, "excluded": 4}


def test_each_wrapper_names_the_other():
    with pytest.raises(InputError, match="use ForensicServer"):
        ForensicStrategy(legacy.FedAvg())
    with pytest.raises(InputError, match="use ForensicStrategy"):
        ForensicServer(FedAvg())
