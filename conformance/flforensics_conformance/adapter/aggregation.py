"""Operations on updates: averaging and detection."""

from collections.abc import Callable
from typing import Any

from flforensics.aggregation.fedavg import fedavg as average
from flforensics.aggregation.mad import MadDetector
from flforensics.aggregation.peer import judge_measurements, measure_updates
from flforensics.aggregation.updates import Update, dtypes, parameters
from flforensics.records.private import Disclosure
from flforensics_conformance.adapter.tensors import read_model, write_model

Message = dict[str, Any]


def _number(digits: str) -> float:
    return Disclosure("", bytes(16), (int(digits),)).number


def _updates(request: Message) -> list[Update]:
    return [
        Update(
            str(index),
            read_model(update["tensors"]),
            _number(update.get("samples", "1")),
            None if update.get("loss") is None else _number(update["loss"]),
        )
        for index, update in enumerate(request["updates"])
    ]


def fedavg(request: Message) -> Message:
    return {"tensors": write_model(average(read_model(request["base"]), _updates(request)))}


def mad(request: Message) -> Message:
    if (detector := MadDetector.named(request["detector"])) is None:
        return {"valid": False}
    base = read_model(request["base"])
    streaks = {str(index): update["streak"] for index, update in enumerate(request["updates"])}
    signals = detector.signals(parameters(base, dtypes(base)), _updates(request))
    judged = detector.judge(list(streaks), signals, streaks, request["slack_ppb"] / 10**9)
    return {"flagged": [a.flagged for a in judged], "streaks": [a.streak for a in judged]}


def mad_name(request: Message) -> Message:
    return {"valid": MadDetector.named(request["detector"]) is not None}


def assess_with_peer(request: Message) -> Message:
    """Answer the `peer` operation."""
    base = read_model(request["base"])
    measurements = measure_updates(parameters(base, dtypes(base)), _updates(request))
    assessments = judge_measurements(measurements, request["slack_ppb"] / 10**9)
    return {"flagged": [assessment.flagged for assessment in assessments]}


OPERATIONS: dict[str, Callable[[Message], Message]] = {
    operation.__name__: operation for operation in (fedavg, mad, mad_name)
} | {"peer": assess_with_peer}
