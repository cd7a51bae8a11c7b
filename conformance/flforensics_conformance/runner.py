"""Put vectors to a command, and judge its answers."""

import sys
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from flforensics_conformance.compare import difference
from flforensics_conformance.peer import BreakdownError, HangError, Peer
from flforensics_conformance.suite import Case

REFERENCE = (sys.executable, "-P", "-m", "flforensics_conformance.adapter")
MAX_HANGS = 3
MAX_MUTE_STARTS = 5


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    EXPECTED_FAILURE = "expected_failure"


@dataclass(frozen=True)
class Result:
    case: Case
    status: Status
    problem: str = ""
    stderr: str = ""
    was_asked: bool = True
    duration_s: float = 0


class _Session:
    """Starts the command again after each breakdown, until there is no point."""

    def __init__(self, command: Sequence[str], timeout_s: float) -> None:
        self._command, self._timeout_s = command, timeout_s
        self._peer: Peer | None = None
        self._hangs = self._breakdowns = self._answers = 0

    @property
    def hopeless(self) -> str | None:
        if self._hangs >= MAX_HANGS:
            return f"not asked: the command hung {self._hangs} times"
        if self._breakdowns >= MAX_MUTE_STARTS and not self._answers:
            return f"not asked: the command never answered in {self._breakdowns} starts"
        return None

    def judge(self, case: Case, should_fail: bool) -> Result:
        request, started, stderr = case.request, time.monotonic(), ""
        peer = self._peer = self._peer or Peer(self._command)
        try:
            problem = difference(case.expected, peer.ask(request, self._timeout_s))
            self._answers += 1
        except BreakdownError as error:
            problem, stderr = str(error), peer.stderr
            self._breakdowns += 1
            self._hangs += isinstance(error, HangError) and not should_fail
            self.stop(is_sound=False)
        if problem is not None:
            status = Status.EXPECTED_FAILURE if should_fail else Status.FAILED
        elif should_fail:
            status, problem = Status.FAILED, "it passes: take it out of the expected failures"
        else:
            status = Status.PASSED
        return Result(case, status, problem or "", stderr, True, time.monotonic() - started)

    def stop(self, is_sound: bool) -> None:
        if self._peer is not None:
            self._peer.close(is_sound)
            self._peer = None


def run(
    cases: Sequence[Case], command: Sequence[str], timeout_s: float, excused: Collection[str] = ()
) -> Iterator[Result]:
    """`excused` holds the ids of the vectors that are expected to fail."""
    session = _Session(command, timeout_s)
    try:
        for case in cases:
            if why := session.hopeless:
                yield Result(case, Status.FAILED, why, was_asked=False)
            else:
                yield session.judge(case, case.id in excused)
    finally:
        session.stop(is_sound=True)
