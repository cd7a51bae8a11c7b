"""Deployments and app structures whose difference from bare Flower must raise, or not occur."""

import copy
import pickle

import pytest
from flower_world import (
    FIRST_NODE,
    LocalGrid,
    bare,
    bits,
    changing,
    client_app,
    dropping,
    record,
    set_metric,
    start,
    tensors,
)
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAdam, FedAvg, Result
from legacy_world import LegacyGrid, make, serve
from memory_federation import MemoryFederation

from flforensics.errors import InputError, StoreError
from flforensics.records.registry import Action
from flforensics_flower import (
    ForensicServer,
    ForensicStrategy,
    IncompatibleRepliesError,
    forensic_mod,
)


@pytest.fixture
def federation():
    with MemoryFederation(4).install() as installed:
        yield installed
    assert installed.list_blaming_findings() == []


def create_grid(*mods, **options):
    return LocalGrid(client_app([forensic_mod, *mods]), **options)


def run_message_app(mods=(), node_config=None):
    grid = create_grid(*mods)
    grid.node_configs[FIRST_NODE + 3] |= node_config or {}
    start(ForensicStrategy(FedAvg()), grid, 1)


def run_legacy_app(mods=(), node_config=None):
    grid = LegacyGrid([forensic_mod, *mods])
    grid.node_configs[FIRST_NODE + 3] |= node_config or {}
    serve(ForensicServer(make(legacy.FedAvg)), grid, 1)


each_api = pytest.mark.parametrize("run_app", [run_message_app, run_legacy_app])


@each_api
def test_more_nodes_than_enrolled_clients_raises(world, run_app):
    with pytest.raises(IncompatibleRepliesError, match=r"node 103: .*partition-id is 7"):
        run_app(node_config={"partition-id": 7})


@each_api
def test_two_nodes_of_one_client_raise(federation, run_app):
    with pytest.raises(IncompatibleRepliesError, match="nodes 100 and 103 are both client-0"):
        run_app(node_config={"partition-id": 0})


@each_api
def test_failure_of_one_clients_mod_raises(federation, monkeypatch, run_app):
    def raise_store_error(*_):
        raise StoreError("the disk is full")

    monkeypatch.setattr(federation["client-1"], "commit", raise_store_error)
    with pytest.raises(IncompatibleRepliesError, match=r"client-1: .*the disk is full"):
        run_app()


@each_api
def test_revoked_client_does_not_raise(federation, run_app):
    federation.change_key(Action.REVOKE, "client-1")
    run_app()
    assert len(federation.server.outcomes[1,].order) == 3


class CatchingLoop(FedAvg):
    """Continues with the next round after any exception."""

    def start(self, grid, initial_arrays, num_rounds, timeout=60):
        result = Result(arrays=initial_arrays)
        for number in range(1, num_rounds + 1):
            try:
                result.arrays = self.run_round(number, result.arrays, grid) or result.arrays
            except Exception:
                continue
        return result

    def run_round(self, number, arrays, grid, timeout=60):
        messages = self.configure_train(number, arrays, ConfigRecord(), grid)
        return self.aggregate_train(number, grid.send_and_receive(messages, timeout=timeout))[0]


def test_run_continues_after_the_app_catches_its_own_aggregation_error(federation):
    inconsistent = changing(set_metric("extra", 1), rounds=[1])
    result = start(ForensicStrategy(CatchingLoop()), create_grid(inconsistent), 3)
    assert bits(result.arrays) == bits(bare(CatchingLoop(), 3, [inconsistent]).arrays)
    assert federation.server.progress.concluded == 3


class DecayingLoop(CatchingLoop):
    def run_round(self, number, arrays, grid):
        arrays = super().run_round(number, arrays, grid)
        return record({name: tensor / 2 for name, tensor in tensors(arrays).items()})


class DirectLoop(CatchingLoop):
    def run_round(self, number, arrays, grid):
        grid.send_and_receive([Message(RecordDict({"arrays": arrays}), FIRST_NODE, "train")])


class RetryingLoop(CatchingLoop):
    def aggregate_train(self, server_round, replies):
        if len(replies) > 3:
            return self.aggregate_train(server_round, replies[:3])
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize(
    ("cls", "cause"),
    [
        (DecayingLoop, "is not the last round's output"),
        (DirectLoop, "does not come from the strategy's configure_train"),
        (RetryingLoop, "aggregated twice"),
    ],
)
def test_wrapper_error_that_the_app_catches_is_raised_after_the_run(federation, cls, cause):
    with pytest.raises(IncompatibleRepliesError, match=f"the app caught this error: .*{cause}"):
        start(ForensicStrategy(cls()), create_grid(), 2)


def test_wrapper_error_that_a_legacy_server_catches_is_raised_after_the_run(federation):
    class CatchingServer(ForensicServer):
        def fit_round(self, server_round, timeout):
            self.strategy.eta /= server_round
            try:
                return super().fit_round(server_round, timeout)
            except Exception:
                return None

    with pytest.raises(IncompatibleRepliesError, match=r"the app caught .*FedAdam\.eta changed"):
        serve(CatchingServer(make(legacy.FedAdam)), LegacyGrid([forensic_mod]), 2)


def test_early_stopping_exception_does_not_hide_an_excluded_reply(federation):
    class ConvergedError(Exception):
        pass

    def stop_after_round_1(number, _):
        if number == 1:
            raise ConvergedError

    grid = create_grid(changing(set_metric("num-examples", 0)))
    with pytest.raises(IncompatibleRepliesError, match="client-0") as caught:
        start(ForensicStrategy(FedAvg()), grid, 3, evaluate_fn=stop_after_round_1)
    assert isinstance(caught.value.__cause__, ConvergedError)


def test_timeout_above_that_of_start_raises_if_a_client_misses_the_deadline(federation):
    class WarmUpLoop(CatchingLoop):
        def run_round(self, number, arrays, grid):
            return super().run_round(number, arrays, grid, timeout=600)

    with pytest.raises(IncompatibleRepliesError, match="within the timeout of start, 60 s"):
        start(ForensicStrategy(WarmUpLoop()), create_grid(route=dropping(0)), 1)


def test_added_method_arguments_are_forwarded(federation):
    class Subsampling(CatchingLoop):
        def configure_train(self, server_round, arrays, grid, *, node_count):
            messages = super().configure_train(server_round, arrays, ConfigRecord(), grid)
            return sorted(messages, key=lambda m: m.metadata.dst_node_id)[:node_count]

        def aggregate_train(self, server_round, replies, reply_count):
            return super().aggregate_train(server_round, replies[:reply_count])

        def run_round(self, number, arrays, grid):
            messages = self.configure_train(number, arrays, grid, node_count=3)
            return self.aggregate_train(number, grid.send_and_receive(messages), 2)[0]

    result = start(ForensicStrategy(Subsampling()), create_grid(), 1)
    assert bits(result.arrays) == bits(bare(FedAvg(), nodes=2).arrays)


@pytest.mark.parametrize("is_declared", [False, True])
def test_attribute_that_the_instance_lacks_is_set_on_the_strategy(is_declared):
    strategy = type("Scaling", (FedAvg,), {"scale": 1.0} if is_declared else {})()
    ForensicStrategy(strategy).scale = 0.5
    assert strategy.scale == 0.5


@pytest.mark.parametrize("name", ["aggregate_train", "aggregate_evaluate"])
def test_replacing_a_method_on_the_wrapper_raises(name):
    with pytest.raises(InputError, match=f"replace {name} on the strategy"):
        setattr(ForensicStrategy(FedAvg()), name, print)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_strategy_can_be_checkpointed_during_a_run(federation, clone):
    def continue_from_checkpoint(wrap, grid):
        strategy, checkpoints = FedAdam(), []
        start(wrap(strategy), grid, 2, evaluate_fn=lambda *_: checkpoints.append(clone(strategy)))
        return bits(bare(checkpoints[1]).arrays)

    expected = continue_from_checkpoint(lambda strategy: strategy, LocalGrid(client_app([])))
    assert continue_from_checkpoint(ForensicStrategy, create_grid()) == expected
