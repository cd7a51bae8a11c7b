"""Timing a command as a user starts it, and the memory of all its processes."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

FLF = (sys.executable, "-m", "flforensics")


class Measured(NamedTuple):
    seconds: float
    peak_mb: float
    output: str


def _note_peaks(process: psutil.Process, peaks: dict[int, int]) -> None:
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            peaks[each.pid] = max(peaks.get(each.pid, 0), each.memory_info().rss)


def measure(*command: object, memory: bool = False) -> Measured:
    """Memory is sampled five times a second, and is the sum of each process's own peak."""
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        with psutil.Popen(list(map(str, command)), stdout=output) as process:
            while memory and process.poll() is None:
                _note_peaks(process, peaks)
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=0.2)
        seconds = time.perf_counter() - start
        output.seek(0)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command, output.read())
        return Measured(seconds, sum(peaks.values()) / 1e6, output.read())
