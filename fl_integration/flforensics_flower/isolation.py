"""Running Flower's simulation runtime in a child that reports to nobody and leaves nothing."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, TYPE_CHECKING

from flforensics.errors import missing_extra

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp

OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback, on Linux too
}
# By default glibc hands each batch's activations back to the kernel, and idle threads spin.
_THRIFTY = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 28),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 29),
    "OMP_WAIT_POLICY": "PASSIVE",
}
# Each starts a line that the child writes for its parent.
PROGRESS, FAILURE = "flf-progress", "flf-failure"
_WORKERS_ON_A_GPU = 4


def require_extra(command: str) -> None:
    if not all(map(find_spec, ("flwr", "matplotlib", "ray", "torch"))):
        raise missing_extra(command, "experiments")


def unwind_on_signals() -> None:
    """By default these end us at once, and would leave temporary folders behind."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def isolated(module: str, *arguments: str, log: IO[bytes]) -> Iterator["subprocess.Popen[str]"]:
    """Run a module with its output piped, and end its whole process group on exit."""
    # Ray's sockets live here, and a socket's path holds about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="flf", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks cloud metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": home, "FLWR_HOME": home, "RAY_TMPDIR": home}
        imports = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path[1:]))}
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        with subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            env=_THRIFTY | inherited | OFFLINE | private | imports,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def tell(*words: object) -> None:
    print(*words, file=sys.__stdout__, flush=True)


def report_round(number: int, accuracy: float) -> None:
    tell(PROGRESS, number, accuracy)


def _follow_parent() -> None:
    """Our input ends when the parent does, even if that was killed."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def simulate(server: "ServerApp", client: "ClientApp", clients: int, has_gpu: bool = False) -> None:
    """For the child: one worker on each core."""
    from flwr.simulation import run_simulation

    threading.Thread(target=_follow_parent, daemon=True).start()
    workers = min(clients, cores(), _WORKERS_ON_A_GPU if has_gpu else clients)
    run_simulation(
        server,
        client,
        clients,
        backend_config={
            "client_resources": {"num_cpus": 1, "num_gpus": has_gpu / _WORKERS_ON_A_GPU},
            "init_args": {"num_cpus": workers, "object_store_memory": 1 << 28},
        },
    )
