"""The experiment's server loop. The evidence is its checkpoint: each round's model is retained."""

from collections.abc import Callable, Sequence

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from flforensics.aggregation.detector import Detector
from flforensics.aggregation.updates import Update, dtypes, parameters
from flforensics.errors import ForensicsError
from flforensics.wire.model import Model
from flforensics_flower import ForensicStrategy
from flforensics_flower.arrays import model_of, record_of
from flforensics_flower.experiment import methods
from flforensics_flower.experiment.trial import Trial
from flforensics_flower.training.networks import weights_of
from flforensics_flower.training.root_strategies import FLTrust
from flforensics_flower.training.sgd import accuracy

# An experiment's federation has one run, so a restart finds it under a fixed name.
NONCE = bytes(16)
Screen = Callable[[Model, list[Message]], list[Message]]
Report = Callable[[int, float], object]


def _sender(reply: Message) -> int:
    return int(str(reply.content.config_records["from"]["client"]))


def _rounds(
    trial: Trial,
    strategy: FedAvg,
    grid: Grid,
    arrays: ArrayRecord,
    first: int,
    report: Report,
    screen: Screen = lambda _, replies: replies,
) -> None:
    root = trial.root_set
    for number in range(first, trial.settings.rounds + 1):
        messages = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        replies = list(grid.send_and_receive(messages))
        failures = [reply.error.reason for reply in replies if reply.has_error()]
        if failures or len(replies) < trial.settings.clients:
            raise ForensicsError(f"a client failed in round {number}: {[*failures, 'no reply'][0]}")
        # A sum depends on its order, and the order of arrival on the scheduler.
        chosen = screen(model_of(arrays), sorted(replies, key=_sender))
        arrays = strategy.aggregate_train(number, chosen)[0] or arrays
        report(
            number,
            accuracy(root.network(model_of(arrays)), root.samples.inputs, root.samples.labels),
        )


def with_evidence(trial: Trial, grid: Grid, report: Report, fail: Callable[[], object]) -> None:
    """`fail` must end the process: an exception would seal the run, which then cannot go on."""
    settings, strategy = trial.settings, methods.strategy(trial)
    detector = methods.detector(trial, settings.detector)
    wrapper = ForensicStrategy(
        strategy, screening=settings.aggregation == "screened", detector=detector
    )
    arrays = record_of(weights_of(trial.network()))
    with wrapper.recording(grid, arrays, settings.rounds, None, NONCE) as rounds:
        try:
            if done := rounds.concluded:
                arrays = record_of(rounds.output(done))
                if isinstance(strategy, FLTrust):
                    strategy.last_base = rounds.output(done - 1)
            _rounds(trial, strategy, grid, arrays, done + 1, report)
        except Exception:
            fail()


class _BareScreen:
    """The same detector and screening as the wrapper's, for the run that FCO compares with."""

    def __init__(self, detector: Detector, initial: Model, is_screening: bool) -> None:
        self._detector, self._dtypes, self._is_screening = detector, dtypes(initial), is_screening
        self._streaks: dict[str, int] = {}

    def __call__(self, base: Model, replies: Sequence[Message]) -> list[Message]:
        updates = [
            Update(str(_sender(reply)), model_of(arrays), 1, float(str(metrics["train_loss"])))
            for reply in replies
            for arrays in reply.content.array_records.values()
            for metrics in reply.content.metric_records.values()
        ]
        judged = self._detector.assess(parameters(base, self._dtypes), updates, self._streaks)
        self._streaks = {u.client: a.streak for u, a in zip(updates, judged, strict=True)}
        kept = [reply for reply, each in zip(replies, judged, strict=True) if not each.flagged]
        return kept if self._is_screening and len(kept) >= 2 else list(replies)


def without_evidence(trial: Trial, grid: Grid, report: Report) -> None:
    settings, initial = trial.settings, weights_of(trial.network())
    detector = methods.detector(trial, settings.detector)
    screen = _BareScreen(detector, initial, settings.aggregation == "screened")
    _rounds(trial, methods.strategy(trial), grid, record_of(initial), 1, report, screen)
