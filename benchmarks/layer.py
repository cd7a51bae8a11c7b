"""The mod and the wrapper with no training between them: what is timed is the evidence layer.

Clients run one after another in this process, against real services over HTTP.
"""

import logging
import tempfile
import time
import tracemalloc
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity

from flforensics.roles.authority import default_terms
from flforensics.services.process import serving
from flforensics.stores.founding import found, pseudonyms
from flforensics_flower import ForensicMod, ForensicStrategy

TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
logging.getLogger("flwr").setLevel(logging.ERROR)


@dataclass
class Cost:
    """Seconds on each side, and the server's peak of bytes if `tracemalloc` is on."""

    clients_s: float = 0
    server_s: float = 0
    server_bytes: int = 0


class _Grid:
    """As much of a grid as FedAvg and the wrapper call."""

    def __init__(self, app: ClientApp, clients: int) -> None:
        self._app, self._clients, self.cost = app, clients, Cost()

    def get_node_ids(self) -> Iterable[int]:
        return range(1, self._clients + 1)

    def send_and_receive(self, messages: Iterable[Message], timeout: float | None) -> list[Message]:
        self.note_peak()
        start = time.perf_counter()
        nodes = ((message, message.metadata.dst_node_id) for message in messages)
        replies = [
            self._app(message, Context(1, node, {"partition-id": node - 1}, RecordDict(), {}))
            for message, node in nodes
        ]
        self.cost.clients_s += time.perf_counter() - start
        tracemalloc.reset_peak()
        if failed := [reply.error.reason for reply in replies if reply.has_error()]:
            raise RuntimeError(failed[0])
        return replies

    def note_peak(self) -> None:
        self.cost.server_bytes = max(self.cost.server_bytes, tracemalloc.get_traced_memory()[1])


def reply_with(arrays: ArrayRecord, message: Message | None = None) -> Message:
    metrics = MetricRecord({"num-examples": 100, "train_loss": 0.5})
    content = RecordDict({"arrays": arrays, "metrics": metrics})
    return Message(content, reply_to=message or Message(RecordDict(), 1, "train"))


def run(arrays: ArrayRecord, clients: int, rounds: int, evidence: bool, **options) -> Cost:
    """From starting the services to the last anchor. `options` are the wrapper's."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=clients)
        app = ClientApp(mods=[ForensicMod(folder)] * evidence)
        app.train()(lambda message, _: reply_with(message.content["arrays"], message))
        grid = _Grid(app, clients)
        if evidence:
            found(Path(folder), pseudonyms(clients), default_terms())
            strategy = ForensicStrategy(strategy, folder, **options)
        tracemalloc.reset_peak()
        start = time.perf_counter()
        if evidence:
            stack.enter_context(serving(Path(folder)))
        strategy.start(grid, arrays, rounds)
        grid.note_peak()
        grid.cost.server_s = time.perf_counter() - start - grid.cost.clients_s
    return grid.cost
