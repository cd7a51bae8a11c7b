"""One run on the server's side: training on the caller's thread, settlement on another."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from flforensics.errors import ForensicsError, InputError, StoreError, UnreachableError
from flforensics.records.registry import Plan
from flforensics.roles.exchange import Exchange
from flforensics.roles.server import Server
from flforensics.roles.settlement import Settlement
from flforensics.services.transport import HttpTransport
from flforensics.stores.federation import Federation
from flforensics.stores.sqlite import StoreBusyError

T = TypeVar("T")

log = logging.getLogger("flforensics")
POLL_S, GRACE_S = 0.25, 3
FIRST_REPORT_S, REPORT_INTERVAL_S = 2, 15

ProgressCallback = Callable[[str], None]


class Run:
    """Use `server` only while holding `lock`."""

    def __init__(self, server: Server, transport: HttpTransport) -> None:
        self.server, self.lock = server, transport.lock
        self._transport = transport
        self._wake, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._settle, name="flf-settlement", daemon=True)
        self._obstacle: Exception | None = None
        self._settlement = Settlement(server)
        self.sealed = False

    def insist(self, start: Callable[[], Exchange[T]]) -> T:
        return self._transport.insist(start)

    def sync_registry(self, report: ProgressCallback) -> None:
        """Read the registry's log, and call `report` before retrying an unreachable registry."""
        try:
            self._transport.run(self.server.sync())
        except UnreachableError as error:
            report(f"Waiting up to {self._transport.patience_s:g} s for the registry: {error}")
            self.insist(self.server.sync)

    def settle_soon(self) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._wake.set()

    def _settle(self) -> None:
        while not self._stop.is_set():
            self._wake.clear()
            with self.lock:
                ending = self.server.progress.ending is not None
            try:
                done, self._obstacle = (
                    self._transport.run(self._settlement.advance()),
                    None,
                )
            except ForensicsError as error:
                done, self._obstacle = False, error
            if done and ending:
                self.sealed = True
                return
            self._wake.wait(None if done else POLL_S)

    def _describe_obstacle(self) -> str:
        return str(self._obstacle or "the witness has not closed its last round")

    def _wait_for_settlement(self, timeout_s: float, report: ProgressCallback) -> None:
        """Join the settlement thread, and call `report` if no anchor becomes final meanwhile."""
        deadline = time.monotonic() + timeout_s
        finalized_count = self._settlement.anchoring.finalized
        self._thread.join(min(timeout_s, FIRST_REPORT_S))
        while self._thread.is_alive() and (remaining_s := deadline - time.monotonic()) > 0:
            if self._settlement.anchoring.finalized != finalized_count:
                return
            run_id = self.server.experiment.hex()[:12]
            report(
                f"Waiting up to {math.ceil(remaining_s)} s to anchor run {run_id}: "
                f"{self._describe_obstacle()}"
            )
            self._thread.join(min(remaining_s, REPORT_INTERVAL_S))

    def finish(
        self, cause: str | None, patient: bool = True, report: ProgressCallback = log.warning
    ) -> None:
        """End the run and wait for its anchors, for as long as they keep coming."""
        with self.lock:
            self.server.end(cause)
            window_s = self.server.charter.terms.shortest_window_us / 1e6
        self.settle_soon()
        try:
            finalized = None
            while self._thread.is_alive() and finalized != self._settlement.anchoring.finalized:
                finalized = self._settlement.anchoring.finalized
                timeout_s = window_s + GRACE_S + patient * self._transport.patience_s
                self._wait_for_settlement(timeout_s, report)
        finally:
            self._stop.set()
            self._wake.set()
            self._thread.join()
        if not self.sealed:
            log.warning(
                "Run %s is stored but not fully anchored: %s. "
                "`flf seal`, or the next run, finishes it.",
                self.server.experiment.hex()[:12],
                self._describe_obstacle(),
            )


def _marker(store: Path) -> Path:
    return store.with_suffix(".sealed")


@contextmanager
def _open(federation: Federation, path: Path) -> Iterator[Run]:
    with (
        federation.run(federation.config.server, path) as means,
        closing(HttpTransport(federation, federation.config.server)) as transport,
    ):
        run = Run(Server(means), transport)
        try:
            yield run
        finally:
            if run.sealed:
                _marker(path).touch()


def _is_same_plan(stored_plan: Plan, plan: Plan) -> bool:
    """Compare two plans, ignoring the settings that only one release of the wrapper writes."""
    stored, current = ({s.name: s.value for s in p.settings} for p in (stored_plan, plan))
    for name in current.keys() - stored.keys():
        if name in ("flf.min_invited", "flf.fixed_settings", "flf.not_replayable"):
            del current[name]
    for name in stored.keys() - current.keys():
        if name.endswith((".min_train_nodes", ".min_fit_clients")):
            del stored[name]
    return stored == current and stored_plan.replace(settings=()) == plan.replace(settings=())


@contextmanager
def start_run(federation: Federation, plan: Plan, nonce: bytes | None = None) -> Iterator[Run]:
    """Get a charter. On exit the run is sealed: as aborted, if the block raised.

    With the `nonce` of a run whose process was killed, that run goes on.
    """
    nonce = nonce or os.urandom(16)
    with _open(federation, federation.run_path(federation.config.server, nonce)) as run:
        charter = run.insist(lambda: run.server.request_charter(nonce, plan))
        if not _is_same_plan(charter.plan, plan):
            raise InputError("the run was started with other settings, so it cannot go on")
        try:
            seal_abandoned(federation, patient=False)
            yield run
        except BaseException as error:
            waited = isinstance(error, UnreachableError | KeyboardInterrupt)
            run.finish(f"{type(error).__name__}: {error}", patient=not waited)
            raise
        run.finish(None)


def seal_abandoned(
    federation: Federation, patient: bool = True, report: ProgressCallback = log.warning
) -> dict[str, bool]:
    """Finish the runs that no process is working on. Says of each whether it is now sealed."""
    results = {}
    for path in sorted((federation.home(federation.config.server) / "runs").glob("*.db")):
        if _marker(path).exists():
            continue
        try:
            with _open(federation, path) as run:
                run.sync_registry(report)
                if run.server.chartered() is not None:
                    run.finish(None, patient, report)
                    results[run.server.experiment.hex()] = run.sealed
        except StoreBusyError:
            continue
        except StoreError as error:
            log.warning("An earlier run cannot be sealed: %s", error)
            results[path.name] = False
    return results
