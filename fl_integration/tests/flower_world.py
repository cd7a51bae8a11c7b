"""A small honest Flower app on an in-process grid. Each test changes one thing."""

import random
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.serverapp import Grid

from flforensics.audit import Audit, audit
from flforensics.records.base import Level
from flforensics.roles.authority import default_terms
from flforensics.stores.config import CONFIG_FILE
from flforensics.stores.export import export_run
from flforensics.stores.federation import Federation
from flforensics.stores.files import open_evidence
from flforensics.stores.founding import found, pseudonyms
from flforensics_flower import ForensicStrategy, IncompatibleRepliesError, forensic_mod

CLIENTS, FIRST_NODE = 7, 100
if find_spec("flwr.supercore.task_identity"):  # older releases make messages without it
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


def make_federation(folder, **config):
    terms = default_terms().replace(shortest_window_us=50_000)
    federation = found(folder, pseudonyms(CLIENTS), terms)
    (folder / CONFIG_FILE).write_text(replace(federation.config, **config).dumps())
    return Federation(folder)


def flf(*arguments):
    command = [sys.executable, "-m", "flforensics", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def record(tensors):
    return ArrayRecord({name: Array(np.asarray(tensor)) for name, tensor in tensors.items()})


def tensors(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def bits(arrays):
    return [(name, t.dtype, t.shape, t.tobytes()) for name, t in tensors(arrays).items()]


def initial():
    weight = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
    return record({"weight": weight, "bias": np.zeros(3, np.float32)})


def partition(context):
    return context.node_config["partition-id"]


def round_of(message):
    """`None` for the identity handshake."""
    return message.content.config_records.get("config", {}).get("server-round")


def train(message, context):
    client = partition(context)
    rng = np.random.default_rng([client, round_of(message)])
    model = {
        name: (tensor + rng.normal(0, 0.1, tensor.shape)).astype(np.float32)
        for name, tensor in tensors(message.content["arrays"]).items()
    }
    metrics = MetricRecord({"num-examples": 10 + client, "train_loss": 1 + client / 10})
    return Message(RecordDict({"arrays": record(model), "metrics": metrics}), reply_to=message)


def evaluate(message, context):
    metrics = MetricRecord({"num-examples": 10, "accuracy": partition(context) / 10})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def client_app(mods, train=train):
    app = ClientApp(mods=list(mods))
    app.train()(train)
    app.evaluate()(evaluate)
    return app


def changing(change, clients=(0,), kind="train", rounds=None):
    """A mod that hands these clients' reply content to `change`."""

    def mod(message, context, call_next):
        number = round_of(message)
        chosen = message.metadata.message_type == kind and partition(context) in clients
        reply = call_next(message, context)
        if chosen and number is not None and (rounds is None or number in rounds):
            change(reply.content)
        return reply

    return mod


def set_metric(key, value):
    return lambda content: content["metrics"].update({key: value})


def set_tensor(name, change):
    def apply(content):
        content["arrays"][name] = Array(change(content["arrays"][name].numpy()))

    return apply


def copied(message):
    return message_from_proto(message_to_proto(message))


class LocalGrid(Grid):
    """Replies come in node order. `route(message, deliver)` gives those to one message."""

    def __init__(self, app, nodes=4, route=None, run_config=None):
        self.apps = dict.fromkeys(range(FIRST_NODE, FIRST_NODE + nodes), app)
        self.node_configs = {node: {"partition-id": node - FIRST_NODE} for node in self.apps}
        self.route = route or (lambda message, deliver: [deliver(message)])
        self.run_config = run_config or {}
        self.states = {}

    @property
    def run(self):
        return SimpleNamespace(override_config=self.run_config)

    def get_node_ids(self):
        return list(self.apps)

    def deliver(self, message):
        node = message.metadata.dst_node_id
        state = self.states.setdefault(node, RecordDict())
        context = Context(1, node, self.node_configs[node], state, self.run_config)
        try:
            return copied(self.apps[node](copied(message), context))
        except Exception as error:  # as Flower's runtimes do
            return Message(Error(2, repr(error)), reply_to=message)

    def send_and_receive(self, messages, *, timeout=None):
        ordered = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        return [reply for message in ordered for reply in self.route(message, self.deliver)]

    def _unused(self, *_):
        raise NotImplementedError

    set_run = create_message = push_messages = pull_messages = _unused


def dropping(*clients):
    """A route on which these clients never get to train."""

    def route(message, deliver):
        lost = message.metadata.dst_node_id - FIRST_NODE in clients and round_of(message)
        return [] if lost else [deliver(message)]

    return route


def start(strategy, grid, rounds, arrays=initial, **options):
    random.seed(0)  # Flower's sampling
    np.random.seed(0)  # and its DP noise
    return strategy.start(grid, arrays(), rounds, **options)


def bare(strategy, rounds=1, mods=(), train=train, arrays=initial, **grid):
    return start(strategy, LocalGrid(client_app(mods, train), **grid), rounds, arrays)


@dataclass
class Outcome:
    result: object
    audit: Audit
    incompatibility: str | None  # the message of an IncompatibleRepliesError

    @property
    def model(self):
        return bits(self.result.arrays)

    @property
    def set_aside(self):
        entries = self.audit.coverage.set_aside
        return [(e["round"], e["client"], e["status"], e["reason"]) for e in entries]


class World:
    def __init__(self, federation, scratch):
        self.federation, self.scratch = federation, scratch

    def run(self, strategy, rounds=1, mods=(), outer=(), train=train, arrays=initial, **grid):
        """`mods` run inside ours, as part of the app; `outer` ones see the committed reply."""
        app = client_app([*outer, forensic_mod, *mods], train)
        return self.run_on(LocalGrid(app, **grid), strategy, rounds, arrays)

    def run_on(self, grid, strategy, rounds=1, arrays=initial, **options):
        if not isinstance(strategy, ForensicStrategy):
            strategy = ForensicStrategy(strategy)
        try:
            result, incompatibility = start(strategy, grid, rounds, arrays, **options), None
        except IncompatibleRepliesError as error:
            result, incompatibility = error.result, str(error)
        return Outcome(result, self.audit(strategy.experiment), incompatibility)

    def audit(self, experiment):
        out = self.scratch / experiment
        export_run(self.federation, out, experiment)
        return audit(open_evidence([out]), self.federation.authority)

    def replay(self, experiment):
        out = self.scratch / f"{experiment}-private"
        export_run(self.federation, out, experiment, level=Level.INVESTIGATOR)
        files = open_evidence([out], self.federation.any_key)
        return audit(files, self.federation.authority, replay=True)
