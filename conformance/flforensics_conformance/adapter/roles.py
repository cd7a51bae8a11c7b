"""Operations on the registry's log, and on services that are led through a transcript."""

import io
from collections.abc import Callable
from functools import partial
from secrets import token_bytes
from typing import Any

from flforensics.audit.sections import signed_in
from flforensics.records import api
from flforensics.records.base import REGISTRY, RefusedError, RoundRecord
from flforensics.records.checks import RoundView
from flforensics.records.directory import Directory
from flforensics.records.evidence import EvidenceFile, Item
from flforensics.roles import exchange
from flforensics.roles.party import Means, Party
from flforensics.roles.storage import MemoryStore
from flforensics.roles.time_authority import TimeAuthority
from flforensics.roles.validator import Validator
from flforensics.roles.witness import Witness
from flforensics.wire import cose
from flforensics.wire.ed25519 import SeedSigner, key_id

Json = dict[str, Any]


def _read_log(request: Json, directory: Directory) -> Directory:
    for event in api.LogPage.decode(bytes.fromhex(request["log"])).events:
        directory.append(event)
    return directory


def _log(request: Json) -> Json:
    directory = Directory(bytes.fromhex(request["authority"]))
    try:
        _read_log(request, directory)
    except RefusedError as error:
        return {"refused": error.reason, "message": error.message, "length": directory.length}
    return {"length": directory.length, "head": directory.head(directory.length).hex()}


def _author(request: Json) -> Json:
    directory = _read_log(request, Directory(bytes.fromhex(request["authority"])))
    charter = directory.charters[bytes.fromhex(request["experiment"])]
    view = RoundView(directory, charter, request["round"], request["position"])
    return {"author": view.author(cose.parse(bytes.fromhex(request["record"]), RoundRecord)).party}


class _Bench:
    """One service, with the registry and the time authority that the transcript describes."""

    def __init__(self, role: type[Party], request: Json) -> None:
        self._authority, self._step = bytes.fromhex(request["authority"]), Json()
        self._events = api.LogPage.decode(bytes.fromhex(request["log"])).events
        self._party = role(self._means(request["name"], request["seeds"]))
        self._time = TimeAuthority(self._means("time", [request["time_seed"]]))

    def _means(self, name: str, seeds: list[str]) -> Means:
        keys = {key_id(s.public_key): s for s in map(SeedSigner, map(bytes.fromhex, seeds))}
        store = MemoryStore()
        return Means(
            name, self._authority, keys.get, store, lambda: self._step["now_us"], token_bytes
        )

    def _answer(self, call: exchange.Call) -> exchange.Answer:
        if call.party == REGISTRY:
            after = api.LogQuery.decode(call.body).after
            return api.LogPage(self._events[after : self._step["log_length"]]).encode()
        return self._run(self._time.handle(call.endpoint, call.body))

    def _run(self, conversation: exchange.Exchange[exchange.T]) -> exchange.T:
        return exchange.run(conversation, lambda calls: list(map(self._answer, calls.calls)))

    def _holds(self, experiment: bytes, raw: bytes) -> bool:
        stream = io.BytesIO()
        self._party.export(experiment, stream)
        items = EvidenceFile.scan("export", partial(io.BytesIO, stream.getvalue())).items()
        bodies = (item.body for item in items if isinstance(item, Item))
        return any(signed.raw == raw for body in bodies for signed in signed_in(body))

    def take(self, step: Json) -> Json:
        self._step, party = step, self._party
        match step["do"]:
            case "ask":
                try:
                    answer = self._run(party.handle(step["endpoint"], bytes.fromhex(step["body"])))
                except RefusedError as error:
                    return {"refused": error.reason, "message": error.message}
                return {"answer": answer.hex()}
            case "holds":
                return {
                    "held": self._holds(*(bytes.fromhex(step[k]) for k in ("experiment", "record")))
                }
            case "wake" if isinstance(party, Witness):
                self._run(party.close_overdue())
            case "restart":
                self._party = type(party)(party.means)
        return {}


def _transcript(role: type[Party], request: Json) -> Json:
    return {"steps": list(map(_Bench(role, request).take, request["steps"]))}


OPERATIONS: dict[str, Callable[[Json], Json]] = {
    "log": _log,
    "author": _author,
    "witness": partial(_transcript, Witness),
    "validator": partial(_transcript, Validator),
}
