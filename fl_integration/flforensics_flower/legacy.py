"""The server's half for Flower's legacy API. It turns FitIns into messages, and replies back."""

from typing import NoReturn

from flwr.app import ArrayRecord, Context, Message, MessageType
from flwr.common import Code, FitRes, Parameters, Scalar
from flwr.compat.common import recorddict_compat as compat
from flwr.server import ClientManager, History, Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.server import FitResultsAndFailures
from flwr.server.strategy import Strategy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp import Grid

from flforensics.aggregation.detector import Detector
from flforensics.errors import InputError
from flforensics_flower import secagg
from flforensics_flower.exclusions import IncompatibleRepliesError
from flforensics_flower.locate import Folder
from flforensics_flower.recorder import DEFAULT_DETECTOR, Recorder
from flforensics_flower.rounds import Rounds, Selection
from flforensics_flower.wrapped import Wrapped

Failure = tuple[ClientProxy, FitRes] | BaseException


class ForensicServer(Recorder, Server):
    """Pass it as `ServerAppComponents(server=...)`. The options are those of `ForensicStrategy`.

    A strategy wrapper would not do: it learns neither the number of rounds nor that a run failed.
    """

    def __init__(
        self,
        strategy: Strategy,
        federation: Folder | Context | None = None,
        *,
        client_manager: ClientManager | None = None,
        screening: bool = False,
        detector: Detector | None = DEFAULT_DETECTOR,
        loss_key: str | None = None,
        replayable: bool = True,
        allow_incompatible_replies: bool = False,
    ) -> None:
        Recorder.__init__(
            self, federation, screening, detector, replayable, allow_incompatible_replies
        )
        # An empty SimpleClientManager is falsy.
        manager = SimpleClientManager() if client_manager is None else client_manager
        Server.__init__(self, client_manager=manager)
        self._loss_key = loss_key
        self._live: tuple[Rounds, Grid, Wrapped] | None = None
        self.set_strategy(strategy)

    def set_strategy(self, strategy: Strategy) -> None:
        if isinstance(strategy, SecAggPlusWorkflow):
            raise InputError(secagg.WHY)
        if not isinstance(strategy, Strategy):
            raise InputError(
                "ForensicServer takes a strategy from flwr.server.strategy; "
                "for one from flwr.serverapp.strategy, use ForensicStrategy"
            )
        Wrapped(strategy, self._loss_key)  # raises for an unsupported strategy
        self.strategy = strategy

    def initialize_parameters(self, client_manager: ClientManager) -> NoReturn:
        """The first thing that a workflow asks of its `LegacyContext`'s strategy."""
        raise InputError(f"{_USAGE}, not in a workflow. {secagg.WHY}")

    def fit(self, num_rounds: int, timeout: float | None) -> tuple[History, float]:
        grid = self._find_grid()
        self.parameters = super()._get_initial_parameters(0, timeout)
        if not self.parameters.tensors:
            raise InputError(
                "round 1 needs a model to witness: give the strategy initial_parameters, "
                "or the clients get_parameters"
            )
        wrapped, arrays = Wrapped(self.strategy, self._loss_key), _arrays(self.parameters)
        manager, result = self.client_manager(), None
        try:
            with self._recording(
                wrapped, grid, arrays, num_rounds, timeout, None, manager
            ) as rounds:
                self._live = rounds, grid, wrapped
                result = super().fit(num_rounds, timeout)
        except IncompatibleRepliesError as error:
            error.result = result
            raise
        finally:
            self._live = None
        return result

    def fit_round(
        self, server_round: int, timeout: float | None
    ) -> tuple[Parameters | None, dict[str, Scalar], FitResultsAndFailures] | None:
        if self._live is None:
            raise InputError(f"{_USAGE}, and is run through its fit()")
        rounds, grid, wrapped = self._live
        with rounds.track_errors():
            return self._run_round(rounds, grid, wrapped, server_round, timeout)

    def _run_round(
        self, rounds: Rounds, grid: Grid, wrapped: Wrapped, server_round: int, timeout: float | None
    ) -> tuple[Parameters | None, dict[str, Scalar], FitResultsAndFailures] | None:
        if self.strategy is not wrapped.layers[0]:
            raise InputError(
                f"the strategy was replaced before round {server_round}, and the plan names "
                f"{wrapped.name} for the whole run; start a new run for another strategy"
            )
        with rounds.check_plan():
            instructions = self.strategy.configure_fit(
                server_round=server_round,
                parameters=self.parameters,
                client_manager=self.client_manager(),
            )
        proxies = {proxy.node_id: proxy for proxy, _ in instructions}
        messages = [
            Message(
                compat.fitins_to_recorddict(instruction, keep_input=True),
                proxy.node_id,
                MessageType.TRAIN,
                ttl=timeout,
                group_id=str(server_round),
            )
            for proxy, instruction in instructions
        ]
        messages = rounds.open(server_round, _arrays(self.parameters), messages)
        replies = grid.send_and_receive(messages, timeout=timeout) if messages else []
        selection = rounds.select(replies)
        if not instructions:
            rounds.conclude(None)
            return None
        results, failures = _convert_replies(selection, proxies)
        with rounds.check_plan(), wrapped.noise_for_fewer(len(selection.screened)):
            parameters, metrics = self.strategy.aggregate_fit(server_round, results, failures)
        rounds.conclude(None if parameters is None else _arrays(parameters))
        return parameters, metrics, (results, failures)

    def _find_grid(self) -> Grid:
        """Flower gives a legacy server its grid only inside the client proxies."""
        manager = self.client_manager()
        while not (proxies := list(manager.all().values())):
            manager.wait_for(1, timeout=1)
        if not isinstance(proxies[0], GridClientProxy):
            raise InputError(f"{_USAGE}; start_server is not supported")
        return proxies[0].grid

    def _get_initial_parameters(self, server_round: int, timeout: float | None) -> Parameters:
        """The charter needed them before Flower's loop began."""
        return self.parameters


_USAGE = "ForensicServer goes in a ServerApp's ServerAppComponents(server=...)"


def _convert_replies(
    selection: Selection, proxies: dict[int, ClientProxy]
) -> FitResultsAndFailures:
    """Return the results and failures that Flower's `fit_clients` makes of these replies."""
    results: list[tuple[ClientProxy, FitRes]] = []
    failures: list[Failure] = []
    for node, reply in selection.replies:
        if reply.has_error():
            text = (
                f"Message contains an Error (reason: {reply.error.reason}). "
                "It originated during client-side execution of a message."
            )
            failures.append(ValueError(text))
            continue
        result = proxies[node], compat.recorddict_to_fitres(reply.content, keep_input=False)
        if result[1].status.code is Code.OK:
            results.append(result)
        else:
            failures.append(result)
    silent_nodes = proxies.keys() - {node for node, _ in selection.replies} - {*selection.screened}
    failures += [ValueError("Expected one Message but got: 0") for _ in silent_nodes]
    return results, failures


def _arrays(parameters: Parameters) -> ArrayRecord:
    return compat.parameters_to_arrayrecord(parameters, keep_input=True)
