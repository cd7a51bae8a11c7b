"""Identity, repeats, outages and aborts."""

import os
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest
from flower_world import (
    FIRST_NODE,
    LocalGrid,
    World,
    bare,
    bits,
    client_app,
    copied,
    dropping,
    flf,
    initial,
    make_federation,
    partition,
    round_of,
    set_tensor,
    start,
    train,
)
from flwr.app import Context, RecordDict
from flwr.serverapp.strategy import FedAvg

from flforensics.errors import InputError, UnreachableError
from flforensics.records.registry import Plan, Setting
from flforensics.services.process import serving
from flforensics.services.run import start_run
from flforensics_flower import ForensicMod, ForensicStrategy, forensic_mod, kept
from flforensics_flower.locate import ENVIRONMENT, find_client, find_federation


def trains_client_0(message):
    metadata = message.metadata
    chosen = (metadata.message_type, metadata.dst_node_id) == ("train", FIRST_NODE)
    return chosen and round_of(message) is not None


def counting(calls):
    def counted(message, context):
        calls.append(partition(context))
        return train(message, context)

    return counted


@pytest.mark.parametrize("both_arrive", [False, True])
def test_repeated_request_gets_the_kept_update(world, monkeypatch, both_arrive):
    monkeypatch.setattr(kept, "PART_BYTES", 50)
    calls, pairs = [], []

    def twice(message, deliver):
        if not trains_client_0(message):
            return [deliver(message)]
        replies = [deliver(message), deliver(message)]
        pairs.append([copied(reply).content for reply in replies])
        return replies if both_arrive else replies[1:]

    outcome = world.run(FedAvg(), train=counting(calls), route=twice)
    [(first, second)] = pairs
    assert (first, calls) == (second, [0, 1, 2, 3])
    assert outcome.model == bits(bare(FedAvg()).arrays)
    assert outcome.set_aside == [(1, "client-0", "refused", "replayed")] * both_arrive
    assert outcome.audit.verdict == "verified"


def reverse_tensors(content):
    arrays = content["arrays"]
    arrays["weight"] = arrays.pop("weight")


@pytest.mark.parametrize("change", [set_tensor("bias", np.ones_like), reverse_tensors])
def test_client_refuses_a_model_that_was_not_witnessed(world, caplog, change):
    calls = []

    def swap(message, deliver):
        if trains_client_0(message):
            message = copied(message)
            change(message.content)
        return [deliver(message)]

    outcome = world.run(FedAvg(), train=counting(calls), route=swap)
    assert calls == [1, 2, 3]
    assert "the model sent is not the witnessed one" in caplog.text
    findings = [finding for finding in outcome.audit.findings if finding.strength != "statistical"]
    assert [(finding.code, finding.strength) for finding in findings] == [("complaint", "disputed")]


def test_client_refuses_a_server_that_keeps_no_evidence(world, caplog):
    calls = []
    assert not bare(FedAvg(), mods=[forensic_mod], train=counting(calls)).arrays
    assert calls == []
    assert "does it use ForensicStrategy?" in caplog.text


def test_app_never_sees_our_record(world):
    seen = []

    def looking(message, context):
        seen.append(list(message.content))
        return train(message, context)

    world.run(FedAvg(), train=looking)
    assert seen == [["arrays", "config"]] * 4


def test_reply_lost_after_its_receipt_is_disputed(world):
    def lose(message, deliver):
        reply = deliver(message)
        return [] if trains_client_0(message) else [reply]

    outcome = world.run(FedAvg(), route=lose)
    assert outcome.model == bits(bare(FedAvg(), route=dropping(0)).arrays)
    assert outcome.audit.coverage.dispositions == {"used": 3, "not_received": 1}
    assert {f.strength for f in outcome.audit.findings} - {"statistical"} == {"disputed"}


def test_client_that_trains_past_the_deadline_gets_no_receipt(world):
    def slow(message, context):
        time.sleep(0.2)
        return train(message, context)

    grid = LocalGrid(client_app([forensic_mod], slow), nodes=2)
    strategy = ForensicStrategy(FedAvg())
    with pytest.raises(InputError, match=r"round 1 has no usable update.*round_closed"):
        world.run_on(grid, strategy, timeout=0.1)
    assert world.audit(strategy.experiment).verdict == "verified"


@pytest.mark.parametrize("fault", ["no mod", "silent", "unknown client"])
def test_node_that_does_not_identify_itself_is_not_invited(world, fault):
    def route(message, deliver):
        silent = fault == "silent" and message.metadata.dst_node_id == FIRST_NODE
        return [] if silent else [deliver(message)]

    grid = LocalGrid(client_app([forensic_mod]), route=route)
    if fault == "no mod":
        grid.apps[FIRST_NODE] = client_app([])
    if fault == "unknown client":
        grid.node_configs[FIRST_NODE] = {"flf-client": "nobody"}
    outcome = world.run_on(grid, FedAvg(fraction_evaluate=0))
    assert outcome.model == bits(bare(FedAvg(), route=dropping(0)).arrays)
    assert outcome.set_aside == [(1, None, "refused", "no_evidence")]
    assert "client-0" in outcome.audit.coverage.never_invited
    assert outcome.audit.verdict == "verified"


def test_two_nodes_with_one_identity_count_once(world):
    grid = LocalGrid(client_app([forensic_mod]))
    grid.node_configs[FIRST_NODE + 3] = {"partition-id": 0}
    outcome = world.run_on(grid, FedAvg())
    assert outcome.model == bits(bare(FedAvg(), nodes=3).arrays)
    assert outcome.set_aside == [(1, "client-0", "refused", "replayed")]


def test_node_that_restarts_under_a_new_id_is_the_same_client(world):
    grid = LocalGrid(client_app([forensic_mod]))

    def restart(number, _):
        if number == 1:
            grid.apps[1] = grid.apps.pop(FIRST_NODE)
            grid.node_configs[1] = {"partition-id": 0}

    outcome = world.run_on(grid, FedAvg(), 2, evaluate_fn=restart)
    assert outcome.model == bits(bare(FedAvg(), 2).arrays)
    assert (outcome.audit.verdict, outcome.set_aside) == ("verified", [])


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_run_that_raises_is_recorded_as_aborted(world, error):
    class Failing(FedAvg):
        def aggregate_train(self, server_round, replies):
            if server_round == 2:
                raise error("stop")
            return super().aggregate_train(server_round, replies)

    strategy = ForensicStrategy(Failing())
    with pytest.raises(error, match="stop"):
        world.run(strategy, 3)
    audit = world.audit(strategy.experiment)
    assert (audit.verdict, audit.coverage.status) == ("verified", "aborted")
    assert audit.coverage.dispositions == {"used": 4, "excluded": 4}
    assert {entry["reason"] for entry in audit.coverage.set_aside} == {"round_aborted"}


def test_resumed_run_keeps_a_plan_without_the_newer_settings(served):
    def create_plan(settings):
        return Plan(
            "FedAvg", tuple(Setting(*s) for s in settings.items()), 0, bytes(32), None, False
        )

    stored_plan, nonce = create_plan({"FedAvg.min_train_nodes": "2"}), os.urandom(16)
    with start_run(served, stored_plan, nonce):
        pass
    new_plan = create_plan({"flf.min_invited": "2", "FedAvg.min_train_nodes": "2"})
    with start_run(served, new_plan, nonce) as run:
        assert run.server.charter.plan == stored_plan
    changed_plan = create_plan({"flf.min_invited": "1", "FedAvg.min_train_nodes": "1"})
    with pytest.raises(InputError, match="other settings"), start_run(served, changed_plan, nonce):
        pass


def test_strategy_may_not_personalise_the_model(world):
    class Personal(FedAvg):
        def configure_train(self, *arguments):
            messages = [copied(message) for message in super().configure_train(*arguments)]
            set_tensor("bias", np.ones_like)(messages[0].content)
            return messages

    with pytest.raises(InputError, match="the global model, unchanged"):
        world.run(Personal())


def test_outage_is_retried(tmp_path, monkeypatch):
    federation = make_federation(tmp_path / "federation")
    monkeypatch.setenv(ENVIRONMENT, str(federation.folder))
    with ExitStack() as services:
        restart = threading.Thread(
            target=lambda: services.enter_context(serving(federation.folder))
        )

        def interrupting(message, context):
            if partition(context) == 0:
                services.close()
                restart.start()
            return train(message, context)

        services.enter_context(serving(federation.folder))
        outcome = World(federation, tmp_path).run(FedAvg(), train=interrupting)
        restart.join()
    assert outcome.model == bits(bare(FedAvg()).arrays)
    assert (outcome.audit.verdict, outcome.set_aside) == ("verified", [])


def test_long_outage_is_explained_and_sealed_afterwards(tmp_path, monkeypatch):
    federation = make_federation(tmp_path / "federation", patience_s=0.2)
    monkeypatch.setenv(ENVIRONMENT, str(federation.folder))
    strategy, reasons = ForensicStrategy(FedAvg()), []
    with ExitStack() as services:

        def interrupting(message, context):
            if partition(context) == 3:
                services.close()
            return train(message, context)

        def route(message, deliver):
            reply = deliver(message)
            reasons.extend([reply.error.reason] if reply.has_error() else [])
            return [reply]

        services.enter_context(serving(federation.folder))
        with pytest.raises(UnreachableError, match="Is `flf serve` running"):
            World(federation, tmp_path).run(strategy, 2, train=interrupting, route=route)
    [reason] = reasons
    assert f"the witness at {federation.config.url('witness')} is unreachable" in reason
    assert "gave up after 0.2 s" in reason
    assert World(federation, tmp_path / "before").audit(strategy.experiment).verdict == "unresolved"
    with serving(federation.folder):
        sealing = flf("seal", federation.folder)
    assert (sealing.returncode, sealing.stdout) == (0, f"{strategy.experiment}: sealed\n")
    audit = World(federation, tmp_path / "after").audit(strategy.experiment)
    assert (audit.verdict, audit.coverage.status) == ("verified", "aborted")
    assert audit.coverage.dispositions == {"used": 3}


@pytest.mark.parametrize("way", ["argument", "run config", "context and node config"])
def test_ways_to_find_the_federation(world, monkeypatch, way):
    monkeypatch.setenv(ENVIRONMENT, str(world.scratch / "elsewhere"))
    folder = world.federation.folder
    config = {"flf-federation": str(folder)}
    grid, place = LocalGrid(client_app([forensic_mod])), None
    if way == "argument":
        grid, place = LocalGrid(client_app([ForensicMod(folder)])), folder
    elif way == "run config":
        grid.run_config = config
        monkeypatch.delenv(ENVIRONMENT)  # which outranks the run config on a client
    else:
        place = Context(1, 1, {}, RecordDict(), config)
        for node_config in grid.node_configs.values():
            node_config.update(config)
    outcome = world.run_on(grid, ForensicStrategy(FedAvg(), place))
    assert outcome.audit.coverage.dispositions == {"used": 4}


def test_no_federation_is_explained(monkeypatch, tmp_path):
    monkeypatch.delenv(ENVIRONMENT, raising=False)
    with pytest.raises(InputError, match=ENVIRONMENT):
        start(ForensicStrategy(FedAvg()), LocalGrid(client_app([])), 1, initial)
    with pytest.raises(InputError, match="not a federation folder"):
        find_federation(tmp_path)


def test_ways_to_find_the_client(served):
    assert find_client(served, {"partition-id": "2"}) == "client-2"
    assert find_client(served, {"partition-id": 2, "flf-client": "client-5"}) == "client-5"
    for config in ({}, {"partition-id": -1}, {"partition-id": 7}):
        with pytest.raises(InputError, match="set partition-id or flf-client"):
            find_client(served, config)
