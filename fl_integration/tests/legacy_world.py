"""The honest app of `flower_world`, written for the legacy API."""

import random
import threading
from types import SimpleNamespace

import numpy as np
from flower_world import FIRST_NODE, LocalGrid, initial, partition
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import Server, ServerAppComponents, ServerConfig, SimpleClientManager
from flwr.serverapp import ServerApp

from flforensics_flower import ForensicServer, IncompatibleRepliesError, forensic_mod


def weights():
    return initial().to_numpy_ndarrays()


class Trainer(NumPyClient):
    def __init__(self, client):
        self.client = client

    def get_parameters(self, config):
        return weights()

    def fit(self, parameters, config):
        rng = np.random.default_rng([self.client, config["round"]])
        model = [(t + rng.normal(0, 0.1, t.shape)).astype(np.float32) for t in parameters]
        return model, 10 + self.client, {"loss": 1 + self.client / 10, "note": "fine"}

    def evaluate(self, parameters, config):
        return self.client / 4, 8, {"loss": self.client / 4}


def odd_one(method, change):
    """A trainer whose client 0 passes the result of `method` through `change`."""

    def changed(self, *arguments, **keywords):
        result = getattr(Trainer, method)(self, *arguments, **keywords)
        return change(result) if self.client == 0 else result

    return type("Odd", (Trainer,), {method: changed})


def mean_loss(reports):
    return {"loss": sum(metrics["loss"] for _, metrics in reports) / len(reports)}


def make(cls, **options):
    defaults = {
        "initial_parameters": ndarrays_to_parameters(weights()),
        "on_fit_config_fn": lambda number: {"round": number},
        "fit_metrics_aggregation_fn": mean_loss,
        "evaluate_metrics_aggregation_fn": mean_loss,
    }
    return cls(**defaults | options)


class LegacyGrid(LocalGrid):
    """Flower's own server calls it from a thread for each client."""

    def __init__(self, mods=(), trainer=Trainer, **options):
        app = ClientApp(lambda context: trainer(partition(context)).to_client(), list(mods))
        super().__init__(app, **options)
        self._lock = threading.Lock()

    @property
    def run(self):
        return SimpleNamespace(run_id=1, override_config=self.run_config)

    def deliver(self, message):
        with self._lock:
            return super().deliver(message)


def context():
    return Context(1, 1, {}, RecordDict(), {})


def serve(server, grid, rounds):
    """Returns the History, which a ServerApp drops."""
    histories, fit = [], server.fit
    server.fit = lambda **options: histories.append(fit(**options)) or histories[0]
    random.seed(0)
    np.random.seed(0)
    components = ServerAppComponents(server=server, config=ServerConfig(rounds))
    ServerApp(server_fn=lambda _: components)(grid, context())
    return histories[0][0]


def bare(strategy, rounds=1, without=(), **grid):
    """Flower's own server, with the replies in node order."""
    aggregate = strategy.aggregate_fit

    def in_order(number, results, failures):
        kept = [result for result in results if result[0].node_id - FIRST_NODE not in without]
        return aggregate(number, sorted(kept, key=lambda result: result[0].node_id), failures)

    strategy.aggregate_fit = in_order
    server = Server(client_manager=SimpleClientManager(), strategy=strategy)
    history = serve(server, LegacyGrid(**grid), rounds)
    return SimpleNamespace(model=server.parameters.tensors, history=history)


def recorded(world, strategy, rounds=1, mods=(), outer=(), **grid):
    server = strategy if isinstance(strategy, ForensicServer) else ForensicServer(strategy)
    try:
        history = serve(server, LegacyGrid([*outer, forensic_mod, *mods], **grid), rounds)
        incompatibility = None
    except IncompatibleRepliesError as error:
        history, incompatibility = error.result[0], str(error)
    audit = world.audit(server.experiment)
    aside = [(e["client"], e["status"], e["reason"]) for e in audit.coverage.set_aside]
    model = server.parameters.tensors
    return SimpleNamespace(
        model=model, history=history, audit=audit, set_aside=aside, incompatibility=incompatibility
    )
