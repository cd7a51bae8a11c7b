"""`flf serve` as a child process."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flforensics.errors import UnreachableError


@contextmanager
def serving(folder: Path, role: str = "all", *options: str) -> Iterator["subprocess.Popen[str]"]:
    """Trust services, ready on entry and ended on exit."""
    command = [sys.executable, "-m", "flforensics", "serve", role, str(folder)]
    command += ["--log-level", "warning", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if process.stdout is None or "ready" not in process.stdout.readline():
                raise UnreachableError("the trust services did not start")
            yield process
        finally:
            process.terminate()
