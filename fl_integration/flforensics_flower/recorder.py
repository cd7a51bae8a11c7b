"""Starting and sealing a run, for either of Flower's server APIs."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, Context
from flwr.server import ClientManager
from flwr.serverapp import Grid

from flforensics.aggregation.detector import Detector
from flforensics.aggregation.peer import PeerDetector
from flforensics.errors import ForensicsError, InputError
from flforensics.records.base import SECOND_US
from flforensics.records.registry import Plan, Terms
from flforensics.services.run import start_run
from flforensics.stores.federation import Federation
from flforensics.stores.master_key import MasterKey
from flforensics.wire.hashing import labelled
from flforensics.wire.model import model_digest
from flforensics_flower.arrays import model_of
from flforensics_flower.exclusions import Differences, format_causes
from flforensics_flower.grid_guard import guard_grid
from flforensics_flower.locate import Folder, find_federation
from flforensics_flower.plan_settings import PlanSettings
from flforensics_flower.rounds import Rounds, RunContext
from flforensics_flower.wrapped import Wrapped

if TYPE_CHECKING:
    from flforensics_flower.training.root_set import RootSet

log = logging.getLogger("flwr")
DEFAULT_DETECTOR = PeerDetector()


class Recorder:
    def __init__(
        self,
        federation: Folder | Context | None,
        screening: bool,
        detector: Detector | None,
        replayable: bool,
        allow_incompatible_replies: bool,
    ) -> None:
        if screening and detector is None:
            raise InputError("screening needs a detector")
        self._federation, self.screening, self.detector = federation, screening, detector
        self._is_replayable = replayable
        self._allows_incompatible_replies = allow_incompatible_replies
        self.experiment: str | None = None  # the id of the latest run

    @contextmanager
    def _recording(
        self,
        wrapped: Wrapped,
        grid: Grid,
        arrays: ArrayRecord,
        rounds: int,
        timeout: float | None,
        nonce: bytes | None = None,
        client_manager: ClientManager | None = None,
    ) -> Iterator[Rounds]:
        initial, root_set = model_of(arrays), _root_set(self.detector, *wrapped.layers)
        federation, nonce = self._find_federation(grid), nonce or os.urandom(16)
        get_salt = partial(_derive_salt, federation, nonce)
        plan_settings = PlanSettings(wrapped, self._is_replayable, get_salt, client_manager)
        plan = Plan(
            strategy=wrapped.name,
            settings=(*plan_settings.settings, *(root_set.settings if root_set else ())),
            rounds=rounds,
            initial_model=model_digest(initial),
            detector=self.detector.name if self.detector else None,
            screening=self.screening,
        )
        differences = Differences()
        with start_run(federation, plan, nonce) as run:
            self.experiment = run.server.experiment.hex()
            log.info("FL-Forensics: recording evidence for run %s", self.experiment)
            with run.lock:
                if run.server.progress.concluded:
                    plan_settings.check_resumable()
                for disclosure in plan_settings.disclosures:
                    run.server.vault.disclose(1, None, disclosure)
            context = RunContext(
                run=run,
                wrapped=wrapped,
                plan_settings=plan_settings,
                guard=guard_grid(grid),
                differences=differences,
                detector=self.detector,
                root_set=root_set.tensors if root_set else None,
                timeout_s=timeout,
                window_s=_window_s(timeout, run.server.charter.terms),
            )
            try:
                with context.guard.track_run(differences, context.window_s):
                    yield Rounds(context, initial)
            except Exception as error:
                self._explain_error(error, differences)
                raise
        differences.add_caught_errors()
        if differences.causes and not self._allows_incompatible_replies:
            raise differences.create_error()

    def _explain_error(self, error: Exception, differences: Differences) -> None:
        """Attach `differences` to the `error` that ends the run.

        Raises:
            IncompatibleRepliesError: `error` is the app's, which may handle it as a normal result,
                as in early stopping.
        """
        is_from_app = not isinstance(error, ForensicsError)
        if is_from_app:
            differences.add_caught_errors()
        if not differences.causes:
            return
        if is_from_app and not self._allows_incompatible_replies:
            raise differences.create_error() from error
        error.add_note(f"Unlike bare Flower: {format_causes(differences.causes)}")

    def _find_federation(self, grid: Grid) -> Federation:
        if isinstance(self._federation, Context):
            return find_federation(None, self._federation.run_config)
        return find_federation(self._federation, _overrides(grid))


def _derive_salt(federation: Federation, nonce: bytes, setting_name: str) -> bytes:
    """Return a secret salt that is the same when the run with this `nonce` is resumed."""
    server = federation.config.server
    master_key = MasterKey(federation.storage_key_path(server))
    run_key = master_key.run_key(federation.run_path(server, nonce))
    return labelled("setting-salt", run_key, setting_name)[:16]


def _root_set(*users: object) -> "RootSet | None":
    """The samples that a detector or a strategy trusts: a replay will need them."""
    found: list[RootSet] = list(filter(None, (getattr(u, "flf_root_set", None) for u in users)))
    if len({root_set.settings for root_set in found}) > 1:
        raise InputError("the detector and the strategy must share one root set")
    return found[0] if found else None


def _overrides(grid: Grid) -> Mapping[str, Any]:
    """What `flwr run --run-config` set. A grid outside Flower's runtimes may have no run."""
    try:
        return grid.run.override_config
    except (AttributeError, NotImplementedError):
        return {}


def _window_s(timeout: float | None, terms: Terms) -> float:
    """Waiting past the charter's longest window is pointless: the witness has closed by then."""
    longest_s = terms.longest_window_us / SECOND_US
    return longest_s if timeout is None else min(timeout, longest_s)


@contextmanager
def hooked(strategy: object, hooks: Mapping[str, object]) -> Iterator[None]:
    """Replace attributes of the app's strategy for the length of a run."""
    own = {name: value for name, value in vars(strategy).items() if name in hooks}
    vars(strategy).update(hooks)
    try:
        yield
    finally:
        for name in hooks:
            delattr(strategy, name)
        vars(strategy).update(own)
