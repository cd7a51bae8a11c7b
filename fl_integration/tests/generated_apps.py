"""Generates Flower apps for either API, and runs them with or without FL-Forensics."""

import random
from dataclasses import dataclass

import numpy as np
from flower_world import FIRST_NODE, LocalGrid, bits, partition, record, tensors
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import Server, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import strategy as flower
from hypothesis import strategies as st
from legacy_world import LegacyGrid

from flforensics_flower import ForensicServer, ForensicStrategy, forensic_mod

REJECTION_MARKER = "FL-Forensics:"
ORDINARY_BEHAVIOURS = (
    "raise",
    "timeout",
    "evaluation raises",
    "extra metric",
    "list metric",
    "no loss",
    "fractional count",
    "almost whole count",
    "reversed tensors",
)
# With the text that an exception must contain to name the cause.
INCOMPATIBLE_BEHAVIOURS = {
    "float16": r"tensor '\w+' is float16, expected",
    "float64": r"tensor '\w+' is float64, expected",
    "missing tensor": r"lacks tensor '\w+'|no arrays",
    "other shape": r"tensor '\w+' has shape .*, expected",
    "second ArrayRecord": r"ArrayRecords \['arrays', 'control'\], expected 1",
    "zero count": r"sample count is out of range",
    "NaN loss": r"the loss is nan",
}
CORRUPT_BEHAVIOURS = {"NaN tensor": "has NaN or infinity", "negative count": "out of range"}


def describe_failure(text):
    return "rejected" if REJECTION_MARKER in text else text


class SkipOnFailure(flower.FedAvg):
    """Reports the error replies that it sees, and then keeps the model."""

    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        errors = [reply for reply in replies if reply.has_error()]
        if not errors:
            return super().aggregate_train(server_round, replies)
        return None, MetricRecord(
            {describe_failure(e.error.reason): e.metadata.src_node_id for e in errors}
        )


class LegacySkipOnFailure(legacy.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        if not failures:
            return super().aggregate_fit(server_round, results, failures)
        return None, {"failures": str(sorted(describe_failure(repr(f)) for f in failures))}


def sum_metrics(reports):
    """Keeps every reported value apart, so that an imputed or dropped one shows."""
    return {"reports": str(sorted((count, sorted(m.items())) for count, m in reports))}


def collect_metrics(contents, _weight_key):
    return MetricRecord(
        {f"{i} {key}": value for i, c in enumerate(contents) for key, value in c["metrics"].items()}
    )


MESSAGE_STRATEGIES = {
    "FedAvg": flower.FedAvg,
    "FedAvg, sampled": lambda: flower.FedAvg(fraction_train=0.5),
    "FedAvg, own metrics": lambda: flower.FedAvg(
        train_metrics_aggr_fn=collect_metrics, evaluate_metrics_aggr_fn=collect_metrics
    ),
    "FedAvgM": lambda: flower.FedAvgM(server_momentum=0.9),
    "FedAdagrad": flower.FedAdagrad,
    "FedAdam": flower.FedAdam,
    "FedYogi": flower.FedYogi,
    "FedProx": lambda: flower.FedProx(proximal_mu=0.1),
    "FedMedian": flower.FedMedian,
    "FedTrimmedAvg": lambda: flower.FedTrimmedAvg(beta=0.3),
    "MultiKrum": lambda: flower.MultiKrum(num_nodes_to_select=2),
    "QFedAvg": lambda: flower.QFedAvg(0.5),
    "clipping": lambda: flower.DifferentialPrivacyServerSideFixedClipping(
        flower.FedAvg(), 0.1, 0.2, 3
    ),
    "SkipOnFailure": SkipOnFailure,
}
LEGACY_STRATEGIES = {
    "FedAvg": legacy.FedAvg,
    "FedAvg, no failures": lambda **options: legacy.FedAvg(accept_failures=False, **options),
    "FedAdam": legacy.FedAdam,
    "FedYogi": legacy.FedYogi,
    "FedMedian": legacy.FedMedian,
    "FaultTolerantFedAvg": legacy.FaultTolerantFedAvg,
    "clipping": lambda **options: legacy.DifferentialPrivacyServerSideFixedClipping(
        legacy.FedAvg(**options), 0.1, 0.2, 3
    ),
    "SkipOnFailure": LegacySkipOnFailure,
}


@dataclass(frozen=True)
class App:
    """`events` holds (behaviour, client index, round); `None` stands for all."""

    is_legacy: bool
    strategy_name: str
    tensor_types: tuple[tuple[str, tuple[int, ...]], ...]
    has_infinite_buffer: bool
    client_count: int
    round_count: int
    events: tuple[tuple[str, int | None, int | None], ...]

    def get_behaviours(self, client_index, round_number):
        return {
            behaviour
            for behaviour, index, number in self.events
            if index in (None, client_index) and number in (None, round_number)
        }

    def create_initial_model(self):
        model = {
            f"t{index}": np.full(shape, index + 1, dtype)
            for index, (dtype, shape) in enumerate(self.tensor_types)
        }
        return model | ({"mask": np.float32([0, -np.inf])} if self.has_infinite_buffer else {})


@st.composite
def generate_apps(draw):
    """Draw an `App`; about half use only `ORDINARY_BEHAVIOURS`."""
    is_legacy, client_count = draw(st.booleans()), draw(st.integers(2, 4))
    behaviours = list(ORDINARY_BEHAVIOURS)
    if is_unusual := draw(st.booleans()):
        behaviours = [*INCOMPATIBLE_BEHAVIOURS, *CORRUPT_BEHAVIOURS, *behaviours]
    event = st.tuples(
        st.sampled_from(behaviours),
        st.sampled_from([*range(client_count), None]),
        st.sampled_from([None, 1, 2]),
    )
    tensor_type = st.tuples(
        st.sampled_from(["float32", "float64", "float16", "int64"]),
        st.sampled_from([(3,), (2, 2), (1,), ()]),
    )
    return App(
        is_legacy,
        draw(st.sampled_from(list(LEGACY_STRATEGIES if is_legacy else MESSAGE_STRATEGIES))),
        tuple(draw(st.lists(tensor_type, min_size=1, max_size=3))),
        is_unusual and draw(st.integers(0, 15)) == 7,
        client_count,
        draw(st.sampled_from([2, 1])),
        tuple(draw(st.lists(event, min_size=is_unusual, max_size=3))),
    )


def train_client(app, model, client_index, round_number, fails_if_corrupt):
    """Return the client's tensors, sample count and metrics."""
    behaviours = app.get_behaviours(client_index, round_number)
    if "raise" in behaviours:
        raise RuntimeError(f"client {client_index} is out of memory")
    if fails_if_corrupt and behaviours & CORRUPT_BEHAVIOURS.keys():
        raise RuntimeError(REJECTION_MARKER)
    rng = np.random.default_rng([client_index, round_number])
    model = {
        name: np.asarray(t + (1 if t.dtype.kind == "i" else rng.normal(0, 0.1, t.shape)), t.dtype)
        for name, t in model.items()
    }
    first_name = next(iter(model))
    for dtype in sorted(behaviours & {"float16", "float64"}):
        model[first_name] = model[first_name].astype(dtype)
    if "other shape" in behaviours:
        model[first_name] = model[first_name][None]
    if "NaN tensor" in behaviours:
        model[first_name] = np.asarray(model[first_name] * np.nan)
    if "missing tensor" in behaviours:
        model.popitem()
    counts = {"zero count": 0, "negative count": -3}
    if not app.is_legacy:
        counts = {"fractional count": 2.123456789, "almost whole count": 3 + 1e-9} | counts
        if "reversed tensors" in behaviours:
            model = dict(reversed(model.items()))
    count = [10 + client_index, *(n for name, n in counts.items() if name in behaviours)][-1]
    metrics = create_metrics(app, behaviours, client_index)
    return model, count, metrics | ({"train_loss": np.nan} if "NaN loss" in behaviours else {})


def create_metrics(app, behaviours, client_index):
    metrics = {} if "no loss" in behaviours else {"train_loss": 1 + client_index / 4}
    if "extra metric" in behaviours:
        metrics["events"] = 10
    if "list metric" in behaviours:
        scores = [0.5] * (client_index + 1)
        metrics["scores"] = str(scores) if app.is_legacy else scores
    return metrics


def evaluate_client(app, client_index, round_number):
    behaviours = app.get_behaviours(client_index, round_number)
    if "evaluation raises" in behaviours:
        raise RuntimeError("no test data")
    return 0 if "zero count" in behaviours else 8, create_metrics(app, behaviours, client_index)


def create_route(app):
    def route(message, deliver):
        configs = message.content.config_records.values()
        number = next((c["server-round"] for c in configs if "server-round" in c), None)
        behaviours = app.get_behaviours(message.metadata.dst_node_id - FIRST_NODE, number)
        return [] if "timeout" in behaviours else [deliver(message)]

    return route


def run_message_app(app, is_wrapped, fails_if_corrupt):
    client_app = ClientApp(mods=[forensic_mod] if is_wrapped else [])

    @client_app.train()
    def train(message, context):
        index, number = partition(context), message.content["config"]["server-round"]
        base = tensors(message.content["arrays"])
        model, count, metrics = train_client(app, base, index, number, fails_if_corrupt)
        metric_record = MetricRecord({"num-examples": count, **metrics})
        content = RecordDict({"arrays": record(model), "metrics": metric_record})
        if "second ArrayRecord" in app.get_behaviours(index, number):
            content["control"] = ArrayRecord([np.zeros(2)])
        return Message(content, reply_to=message)

    @client_app.evaluate()
    def evaluate(message, context):
        number = message.content["config"]["server-round"]
        count, metrics = evaluate_client(app, partition(context), number)
        content = RecordDict({"metrics": MetricRecord({"num-examples": count, **metrics})})
        return Message(content, reply_to=message)

    strategy = MESSAGE_STRATEGIES[app.strategy_name]()
    strategy = ForensicStrategy(strategy) if is_wrapped else strategy
    grid = LocalGrid(client_app, app.client_count, create_route(app))
    result = strategy.start(grid, record(app.create_initial_model()), app.round_count)
    metrics = (result.train_metrics_clientapp, result.evaluate_metrics_clientapp)
    return bits(result.arrays), repr(metrics)


def run_legacy_app(app, is_wrapped, fails_if_corrupt):
    class Trainer(NumPyClient):
        def __init__(self, index):
            self.index = index

        def fit(self, parameters, config):
            base, number = dict(enumerate(parameters)), config["server-round"]
            model, count, metrics = train_client(app, base, self.index, number, fails_if_corrupt)
            return list(model.values()), count, metrics

        def evaluate(self, parameters, config):
            return self.index / 4, *evaluate_client(app, self.index, config["server-round"])

    strategy = LEGACY_STRATEGIES[app.strategy_name](
        initial_parameters=ndarrays_to_parameters(list(app.create_initial_model().values())),
        on_fit_config_fn=lambda number: {"server-round": number},
        on_evaluate_config_fn=lambda number: {"server-round": number},
        fit_metrics_aggregation_fn=sum_metrics,
        evaluate_metrics_aggregation_fn=sum_metrics,
    )
    mods = [forensic_mod] if is_wrapped else []
    grid = LegacyGrid(mods, Trainer, nodes=app.client_count, route=create_route(app))
    manager = SimpleClientManager()
    for node in grid.get_node_ids():
        manager.register(GridClientProxy(node, grid, 1))
    if is_wrapped:
        server = ForensicServer(strategy, client_manager=manager)
    else:
        # Flower's threads give the results in any order, and `LocalGrid` in node order.
        aggregate = strategy.aggregate_fit
        strategy.aggregate_fit = lambda number, results, failures: aggregate(
            number, sorted(results, key=lambda result: result[0].node_id), failures
        )
        server = Server(client_manager=manager, strategy=strategy)
    history, _ = server.fit(app.round_count, 60)
    return server.parameters.tensors, repr(vars(history))


def run_app(app, is_wrapped, fails_if_corrupt=False):
    """Return the model and the metrics, or the exception that the server raised."""
    random.seed(0)  # Flower's sampling
    np.random.seed(0)  # and its DP noise
    run = run_legacy_app if app.is_legacy else run_message_app
    try:
        with np.errstate(all="ignore"):
            return run(app, is_wrapped, fails_if_corrupt)
    except Exception as error:
        return error
