"""The mod: no tensor leaves a client without a receipt, and the server cannot redirect it."""

import shutil
from contextlib import contextmanager

import pytest
from flower_world import initial, record, train
from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, GetParametersIns, Parameters, Status
from flwr.compat.common.recorddict_compat import (
    fitres_to_recorddict,
    getparametersins_to_recorddict,
)
from legacy_world import LegacyGrid

from flforensics.errors import InputError
from flforensics.records.registry import Plan, Setting
from flforensics.services.run import start_run
from flforensics.stores.federation import now_us
from flforensics.wire.model import model_digest
from flforensics_flower import envelope, forensic_mod
from flforensics_flower.arrays import model_of
from flforensics_flower.locate import ENVIRONMENT, find_client_federation
from flforensics_flower.replies import API_SETTING, LEGACY, WEIGHT_SETTING

UNRECORDABLE = "FL-Forensics: the reply cannot be recorded: "


@contextmanager
def open_round(federation, settings=()):
    """Yields a function that creates the training request for client-0."""
    model = model_of(initial())
    settings = (*settings, Setting(WEIGHT_SETTING, "num-examples"))
    plan = Plan("FedAvg", settings, 1, model_digest(model), None, False)
    with start_run(federation, plan) as run:
        deadline_us = now_us() + 600_000_000
        opened = run.insist(lambda: run.server.open_round(1, model, ["client-0"], deadline_us))
        content = RecordDict({"arrays": initial(), "config": ConfigRecord({"server-round": 1})})
        yield lambda: Message(
            envelope.attach(content, envelope.ADMISSION, opened.admission.raw), 100, "train"
        )


@pytest.fixture
def context(world):
    return Context(1, 100, {"partition-id": 0}, RecordDict(), {})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content["metrics"].pop("num-examples"), "no metric 'num-examples'"),
        (lambda content: content.pop("metrics"), "no MetricRecord"),
        (lambda content: content.update({"extra": initial()}), "['arrays', 'extra'], expected 1"),
        (lambda content: content["metrics"].update({"train_loss": float("nan")}), "loss is nan"),
    ],
)
def test_an_uncommittable_training_reply_becomes_an_error(served, context, change, cause):
    def train_and_modify(message, context):
        reply = train(message, context)
        change(reply.content)
        return reply

    with open_round(served) as create_request:
        reason = forensic_mod(create_request(), context, train_and_modify).error.reason
    assert reason.startswith(UNRECORDABLE)
    assert cause in reason


def test_an_admission_yields_no_new_tensor_after_the_run(served, context):
    with open_round(served) as create_request:
        pass
    reasons = [forensic_mod(create_request(), context, train).error.reason for _ in range(2)]
    assert all(reason.startswith("FL-Forensics:") for reason in reasons)
    assert "round_closed" in reasons[0]


@pytest.mark.parametrize("message_type", ["evaluate", "query", "query.weights", "get_parameters"])
def test_trained_tensors_do_not_leave_under_another_message_type(context, message_type):
    def train_in_place(message, context):
        message.content["arrays"]["bias"] = record({"bias": [1.0, 2.0, 3.0]})["bias"]
        return Message(message.content, reply_to=message)

    message = Message(RecordDict({"arrays": initial()}), 100, message_type)
    reason = forensic_mod(message, context, train_in_place).error.reason
    assert reason.startswith(f"{UNRECORDABLE}the ArrayRecord 'arrays' of a {message_type!r} reply")


def test_metrics_and_echoed_tensors_pass(context):
    message = Message(RecordDict({"arrays": initial()}), 100, "evaluate")
    content = RecordDict({"arrays": initial(), "metrics": MetricRecord({"accuracy": 0.5})})
    reply = Message(content, reply_to=message)
    assert forensic_mod(message, context, lambda *_: reply) is reply


def test_get_parameters_works_until_an_update_is_withheld(served, context):
    def get_parameters():
        content = getparametersins_to_recorddict(GetParametersIns({}))
        return LegacyGrid([forensic_mod]).apps[100](
            Message(content, 100, "get_parameters"), context
        )

    def train_without_metrics(message, _):
        return Message(RecordDict({"arrays": initial()}), reply_to=message)

    assert len(get_parameters().content["getparametersres.parameters"]) == 2
    with open_round(served) as create_request:
        assert forensic_mod(create_request(), context, train_without_metrics).has_error()
    assert get_parameters().error.reason.startswith(UNRECORDABLE)


@pytest.mark.parametrize("tensors", [[], [b"weights"]])
def test_a_failed_legacy_result_passes_only_without_tensors(served, context, tensors):
    result = FitRes(Status(Code.FIT_NOT_IMPLEMENTED, "no fit"), Parameters(tensors, ""), 0, {})
    content = fitres_to_recorddict(result, keep_input=True)
    with open_round(served, [Setting(API_SETTING, LEGACY)]) as create_request:
        request = create_request()
        reply = forensic_mod(request, context, lambda *_: Message(content, reply_to=request))
    assert reply.error.reason.startswith(UNRECORDABLE) if tensors else reply.content is content


@pytest.mark.parametrize("error", [ValueError("app"), OSError("app"), InputError("app")])
def test_the_apps_exceptions_and_error_replies_pass_unchanged(served, context, error):
    def raise_error(*_):
        raise error

    with open_round(served) as create_request:
        for request in (create_request(), Message(RecordDict(), 100, "evaluate")):
            with pytest.raises(type(error)) as caught:
                forensic_mod(request, context, raise_error)
            assert (caught.value, error.__context__) == (error, None)
        request = create_request()
        error_reply = Message(Error(7, "app"), reply_to=request)
        assert forensic_mod(request, context, lambda *_: error_reply) is error_reply


def test_a_clients_own_setting_outranks_the_run_config(served, tmp_path, monkeypatch):
    for name in ("flf.toml", "trust.pub"):
        shutil.copy(served.folder / name, tmp_path)
    own_config, run_config = {"flf-federation": served.folder}, {"flf-federation": tmp_path}
    monkeypatch.delenv(ENVIRONMENT, raising=False)
    assert find_client_federation(None, {}, run_config).folder == tmp_path
    with pytest.raises(InputError, match="a node with flf-client does not read flf-federation"):
        find_client_federation(None, {"flf-client": "client-0"}, run_config)
    assert find_client_federation(served.folder, {}, run_config).folder == served.folder
    assert find_client_federation(None, own_config, run_config).folder == served.folder
    monkeypatch.setenv(ENVIRONMENT, str(served.folder))
    assert find_client_federation(None, {}, run_config).folder == served.folder
