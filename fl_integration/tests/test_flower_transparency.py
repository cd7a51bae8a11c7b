"""Changing settings, overridden `start` methods, and messages outside the strategy."""

import time
from unittest.mock import patch

import numpy as np
import pytest
from flower_world import (
    FIRST_NODE,
    LocalGrid,
    bare,
    bits,
    changing,
    client_app,
    dropping,
    initial,
    partition,
    round_of,
    set_tensor,
    start,
    train,
)
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.server import SimpleClientManager
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAdam, FedAvg, QFedAvg
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords
from legacy_world import LegacyGrid, make, serve
from memory_federation import MemoryFederation

from flforensics.errors import InputError
from flforensics_flower import (
    ForensicServer,
    ForensicStrategy,
    IncompatibleRepliesError,
    envelope,
    forensic_mod,
    guard_grid,
)


@pytest.fixture
def federation():
    with MemoryFederation(4).install() as installed:
        yield installed


def create_grid(*mods, **options):
    return LocalGrid(client_app([forensic_mod, *mods]), **options)


def assert_nobody_is_blamed(federation):
    assert federation.list_blaming_findings() == []


def after_round_1(change):
    return lambda number, _: change() if number == 1 else None


DRIFTS = {
    "eta": (0.05, r"FedAdam.eta changed during the run: it is 0.05, expected 0.1\."),
    "beta_1": (np.float32(0.9), "FedAdam.beta_1 changed"),
    "m_t": (None, "the app changed FedAdam.m_t"),
    "min_train_nodes": (1, "minimum sample size of FedAdam .* is 1, expected 2"),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_setting_changed_through_the_wrapper_raises_before_it_is_used(federation, name):
    value, message = DRIFTS[name]
    strategy = ForensicStrategy(FedAdam())
    evaluate_fn = after_round_1(lambda: setattr(strategy, name, value))
    with pytest.raises(InputError, match=f"{message}.* Pass replayable=False"):
        start(strategy, create_grid(), 2, evaluate_fn=evaluate_fn)
    assert_nobody_is_blamed(federation)


def test_setting_changed_during_aggregation_raises_before_the_model_is_signed(federation):
    def aggregate_metrics(contents, weight_key):
        strategy.eta /= 2
        return aggregate_metricrecords(contents, weight_key)

    strategy = FedAdam(train_metrics_aggr_fn=aggregate_metrics)
    with pytest.raises(InputError, match=r"FedAdam\.eta changed"):
        start(ForensicStrategy(strategy), create_grid(), 1)
    assert_nobody_is_blamed(federation)


def test_legacy_setting_changed_by_a_config_function_raises(federation):
    def create_config(number):
        strategy.eta /= number
        return {"round": number}

    strategy = make(legacy.FedAdam, on_fit_config_fn=create_config)
    with pytest.raises(InputError, match=r"FedAdam\.eta changed"):
        serve(ForensicServer(strategy), LegacyGrid([forensic_mod]), 2)
    assert_nobody_is_blamed(federation)


def test_run_declared_not_replayable_may_change_its_settings(federation):
    def run_with_decay(strategy, grid):
        evaluate_fn = after_round_1(lambda: setattr(strategy, "eta", 0.05))
        return bits(start(strategy, grid, 2, evaluate_fn=evaluate_fn).arrays)

    actual = run_with_decay(ForensicStrategy(FedAdam(), replayable=False), create_grid())
    assert actual == run_with_decay(FedAdam(), LocalGrid(client_app([])))
    assert federation.server.charter.plan.setting("flf.not_replayable")
    assert_nobody_is_blamed(federation)


def test_resuming_a_replayable_optimiser_raises(federation):
    grid, strategy = create_grid(), FedAdam()
    with patch.object(federation.server, "end"):  # as if the process were killed
        start(ForensicStrategy(strategy), grid, 1)
    with pytest.raises(InputError, match="FedAdam cannot be resumed"):
        start(ForensicStrategy(FedAdam()), grid, 1)


def test_qfedavg_is_not_replayable_if_another_loss_is_committed(federation):
    start(ForensicStrategy(QFedAvg(0.1), loss_key="validation_loss"), create_grid(), 1)
    assert "train_loss_key" in federation.server.charter.plan.setting("flf.not_replayable")
    assert_nobody_is_blamed(federation)


def test_missing_qfedavg_loss_is_a_rejection_that_a_replay_confirms(federation):
    grid = create_grid(changing(lambda content: content["metrics"].pop("train_loss")))
    with pytest.raises(IncompatibleRepliesError, match="QFedAvg needs the training loss"):
        start(ForensicStrategy(QFedAvg(0.1)), grid, 1)
    assert federation.audit_with_replay().verdict == "verified"


class OwnSampling(FedAvg):
    def configure_train(self, *arguments):
        return list(super().configure_train(*arguments))[:1]


class OwnManager(SimpleClientManager):
    def sample(self, *arguments, **options):
        return super().sample(*arguments, **options)[:1]


def test_plan_has_no_minimum_if_the_strategy_samples_by_itself(federation):
    start(ForensicStrategy(OwnSampling(min_train_nodes=4)), create_grid(), 1)
    assert federation.server.charter.plan.setting("flf.min_invited") is None
    assert_nobody_is_blamed(federation)


@pytest.mark.parametrize(("manager", "minimum"), [(SimpleClientManager, "4"), (OwnManager, None)])
def test_legacy_plan_has_a_minimum_only_with_the_default_manager(federation, manager, minimum):
    server = ForensicServer(make(legacy.FedAvg, min_fit_clients=4), client_manager=manager())
    serve(server, LegacyGrid([forensic_mod]), 1)
    assert federation.server.charter.plan.setting("flf.min_invited") == minimum
    assert federation.audit_with_replay().verdict == "verified"


@pytest.mark.parametrize("silent_indexes", [(), (0,), (3,), (0, 3)])
def test_two_nodes_of_one_client_meet_the_minimum_despite_timeouts(federation, silent_indexes):
    grid = create_grid(route=dropping(*silent_indexes))
    grid.node_configs[FIRST_NODE + 3] = {"partition-id": 0}
    start(ForensicStrategy(FedAvg(min_train_nodes=4), allow_incompatible_replies=True), grid, 1)
    assert federation.server.charter.plan.setting("flf.min_invited") == "4"
    assert federation.audit_with_replay().verdict == "verified"


class ShortStart(FedAvg):
    def start(self, grid, initial_arrays, num_rounds):
        return super().start(grid, initial_arrays, num_rounds)


class RenamedStart(FedAvg):
    def start(self, network, model, rounds, timeout=5):
        return super().start(network, model, rounds, timeout)


class ForwardingStart(FedAvg):
    def start(self, *arguments, **options):
        return super().start(*arguments, **options)


@pytest.mark.parametrize("cls", [ShortStart, RenamedStart, ForwardingStart])
def test_overridden_start_gets_the_callers_arguments(federation, cls):
    result = start(ForensicStrategy(cls()), create_grid(), 2)
    assert bits(result.arrays) == bits(bare(cls(), 2).arrays)
    assert federation.server.charter.plan.rounds == 2


def test_round_numbers_that_do_not_start_at_1_raise(federation):
    class Resuming(FedAvg):
        def start(self, grid, initial_arrays, num_rounds):
            self.configure_train(4, initial_arrays, ConfigRecord(), grid)

    with pytest.raises(InputError, match="server_round is 4, expected 1"):
        start(ForensicStrategy(Resuming()), create_grid(), 2)


class ErrorCollector(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.errors = [reply.error for reply in replies if reply.has_error()]
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize("is_down_at_handshake", [False, True])
def test_superlink_error_reaches_the_strategy_with_its_client(federation, is_down_at_handshake):
    def route(message, deliver):
        node = message.metadata.dst_node_id
        message.metadata.__dict__["_message_id"] = f"to-{node}"  # as Flower's grids do
        if node != FIRST_NODE or not (is_down_at_handshake or round_of(message)):
            return [deliver(message)]
        reply = Message(Error(ErrorCode.NODE_UNAVAILABLE, "Node Unavailable"), reply_to=message)
        reply.metadata.__dict__["_src_node_id"] = SUPERLINK_NODE_ID
        return [reply]

    strategy = ErrorCollector()
    start(ForensicStrategy(strategy), create_grid(route=route), 1)
    assert [error.code for error in strategy.errors] == [ErrorCode.NODE_UNAVAILABLE]
    [refused] = federation.server.outcomes[1,].refused
    assert refused.client == (None if is_down_at_handshake else "client-0")


def test_node_without_the_mod_is_an_error_reply(federation):
    strategy, grid = ErrorCollector(), create_grid()
    grid.apps[FIRST_NODE] = client_app([])
    with pytest.raises(IncompatibleRepliesError, match="did not invite node 100"):
        start(ForensicStrategy(strategy), grid, 1)
    [error] = strategy.errors
    assert "is forensic_mod its first mod?" in error.reason


def test_handshake_does_not_use_up_the_ttl(federation):
    ages_s = []

    def route(message, deliver):
        if envelope.read(message.content, envelope.CHALLENGE):
            time.sleep(0.25)
        elif envelope.RECORD in message.content:
            ages_s.append(time.time() - message.metadata.created_at)
        return [deliver(message)]

    serve(ForensicServer(make(legacy.FedAvg)), LegacyGrid([forensic_mod], route=route), 1)
    assert 0 <= ages_s[0] < 1  # the handshake took 1 s


@pytest.mark.parametrize("is_allowed", [False, True])
def test_incompatible_reply_raises_after_the_last_round_unless_allowed(federation, is_allowed):
    grid = create_grid(changing(set_tensor("bias", lambda tensor: tensor.astype(np.float16))))
    strategy = ForensicStrategy(FedAvg(), allow_incompatible_replies=is_allowed)
    if is_allowed:
        result = start(strategy, grid, 2)
    else:
        message = "client-0: tensor 'bias' is float16, expected float32"
        with pytest.raises(IncompatibleRepliesError, match=message) as caught:
            start(strategy, grid, 2)
        result = caught.value.result
    assert bits(result.arrays) == bits(bare(FedAvg(), 2, route=dropping(0)).arrays)
    assert federation.audit_with_replay().verdict == "verified"


def test_empty_initial_model_raises_with_the_tensor_name(federation):
    def train_own_model(message, context):
        message.content["arrays"] = initial()
        return train(message, context)

    grid = LocalGrid(client_app([forensic_mod], train_own_model))
    with pytest.raises(InputError, match="extra tensor 'weight': it has 2 tensors, expected 0"):
        start(ForensicStrategy(FedAvg()), grid, 1, ArrayRecord)


def create_action_grid():
    app = client_app([forensic_mod])

    @app.train("apply_gradients")
    def apply_gradients(message, context):
        metrics = MetricRecord({"index": partition(context)})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    def send_tensors(message, context):
        return Message(RecordDict({"arrays": initial()}), reply_to=message)

    app.train("finetune")(send_tensors)
    app.query("embeddings")(send_tensors)
    return LocalGrid(app)


def broadcast(grid, message_type):
    messages = [Message(RecordDict(), node, message_type) for node in grid.get_node_ids()]
    return grid.send_and_receive(messages)


def test_train_action_that_returns_no_tensor_works_outside_the_strategy(federation):
    replies = broadcast(create_action_grid(), "train.apply_gradients")
    assert [reply.content["metrics"]["index"] for reply in replies] == [0, 1, 2, 3]


@pytest.mark.parametrize("message_type", ["train", "train.finetune", "query.embeddings"])
@pytest.mark.parametrize("phase", ["before", "during", "after"])
def test_unrecordable_message_outside_the_strategy_raises(federation, message_type, phase):
    grid, strategy = create_action_grid(), ForensicStrategy(FedAvg())
    if phase == "before":
        guard_grid(grid)
    elif phase == "after":
        start(strategy, grid, 1)
    with pytest.raises(InputError, match=f"a '{message_type}' message"):
        if phase == "during":
            start(strategy, grid, 1, evaluate_fn=lambda *_: broadcast(grid, message_type))
        else:
            broadcast(grid, message_type)
