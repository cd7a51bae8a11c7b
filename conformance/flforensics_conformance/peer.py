"""The command under test: one line out and one line back, whatever the command does.

Its three pipes are served together and never block, so that it cannot stall us by leaving its
input unread or by filling its error output.
"""

import json
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, cast

from flforensics.errors import InputError

MAX_ANSWER_BYTES = 16 << 20
TAIL_BYTES = 2000
_READ_BYTES = 1 << 16
_EXIT_GRACE_S = 0.5


class BreakdownError(Exception):
    """The command broke the protocol, and cannot be asked again."""


class HangError(BreakdownError):
    """It gave no answer in time."""


class Peer:
    def __init__(self, command: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise InputError(f"cannot start {command[0]}: {error.strerror}") from error
        pipes = (self._process.stdin, self._process.stdout, self._process.stderr)
        self._stdin, self._stdout, self._stderr = cast(tuple[IO[bytes], ...], pipes)
        for each in (self._stdin, self._stdout, self._stderr):
            os.set_blocking(each.fileno(), False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._stdout, selectors.EVENT_READ)
        self._selector.register(self._stderr, selectors.EVENT_READ)
        self._tail = b""

    @property
    def stderr(self) -> str:
        """The end of what it has written there since the last request was sent."""
        return self._tail.decode(errors="replace")

    def ask(self, request: dict[str, Any], timeout_s: float) -> dict[str, Any]:
        self._tail = b""
        line, _, rest = self._exchange(json.dumps(request).encode() + b"\n", timeout_s).partition(
            b"\n"
        )
        answer = None
        with suppress(ValueError, RecursionError):
            answer = json.loads(line)
        if not isinstance(answer, dict):
            raise BreakdownError(f"not a JSON object: {line[:200].decode(errors='replace')!r}")
        if rest:
            raise BreakdownError("more than one line for one request")
        return answer

    def _exchange(self, line: bytes, timeout_s: float) -> bytes:
        deadline = time.monotonic() + timeout_s
        unsent, received, is_whole = memoryview(line), bytearray(), False
        self._selector.register(self._stdin, selectors.EVENT_WRITE)
        while unsent or not is_whole:
            if (left_s := deadline - time.monotonic()) <= 0:
                waiting = "it did not read the request" if unsent else "no answer"
                raise HangError(f"hang: {waiting} within {timeout_s:g} s")
            for key, _ in self._selector.select(min(left_s, 60)):
                if key.fileobj is self._stderr:
                    self._read_stderr()
                elif key.fileobj is self._stdin:
                    unsent = self._send(unsent)
                elif data := os.read(key.fd, _READ_BYTES):
                    received += data
                    is_whole |= b"\n" in data
                else:
                    raise self._crash()
            if len(received) > MAX_ANSWER_BYTES:
                raise BreakdownError(f"endless output: over {MAX_ANSWER_BYTES} bytes")
        return bytes(received)

    def _send(self, unsent: memoryview) -> memoryview:
        try:
            unsent = unsent[os.write(self._stdin.fileno(), unsent) :]
        except BrokenPipeError:
            raise self._crash() from None
        if not unsent:
            self._selector.unregister(self._stdin)
        return unsent

    def _read_stderr(self) -> None:
        with suppress(BlockingIOError, KeyError):
            if data := os.read(self._stderr.fileno(), _READ_BYTES):
                self._tail = (self._tail + data)[-TAIL_BYTES:]
            else:
                self._selector.unregister(self._stderr)

    def _crash(self) -> BreakdownError:
        try:
            status = self._process.wait(_EXIT_GRACE_S)
        except subprocess.TimeoutExpired:
            return BreakdownError("crash: it closed its input or output")
        finally:
            self._read_stderr()
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return BreakdownError(f"crash: it {how} and gave no answer")

    def close(self, is_sound: bool) -> None:
        """A sound command gets a moment to exit at the end of its input."""
        self._selector.close()
        self._stdin.close()
        if is_sound:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(4 * _EXIT_GRACE_S)
        # It leads a process group of its own, which holds whatever it started.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._stdout.close()
        self._stderr.close()
