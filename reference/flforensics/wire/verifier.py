"""Verifying signatures in a second process, ahead of the code that will ask about them.

A thread would not do: it needs the interpreter's lock back after each signature. The process only
ever says "good". Whatever it has not confirmed is verified in the usual way when it is asked about.
"""

import marshal
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from flforensics.wire import ed25519

if TYPE_CHECKING:
    from flforensics.wire.cose import Signed

Claim = tuple["Signed[Any]", bytes]  # a record, and the public key that it names
# Starting the process costs about as much as verifying this many.
WORTH_A_PROCESS = 2000
# After this many bad signatures the rest of a batch is left unconfirmed: the caller may stop early.
MAX_FAILURES = 1024


class Verifier:
    def __init__(self) -> None:
        self._seen = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._pending: deque[tuple[int, Sequence[Claim]]] = deque()

    def submit(self, number: int, claims: Sequence[Claim]) -> None:
        """Begin on these, which will be needed at `settle(number)`."""
        self._seen += len(claims)
        if self._seen < WORTH_A_PROCESS or not claims:
            return
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
        )
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            batch = marshal.dumps([(key, *signed.proof) for signed, key in claims], 2)
            pickle.dump(batch, self._process.stdin)
            self._process.stdin.flush()
            self._pending.append((number, claims))

    def settle(self, number: int) -> None:
        while self._pending and self._pending[0][0] <= number:
            assert self._process is not None and self._process.stdout is not None
            _, claims = self._pending.popleft()
            answers = self._process.stdout.read(len(claims))
            for (signed, key), answer in zip(claims, answers, strict=False):
                if answer == 1:
                    signed.confirm(key)

    def close(self) -> None:
        if self._process is not None:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()


def _verify_batch(batch: Sequence[tuple[bytes, bytes, bytes]]) -> bytes:
    answers, failure_count = bytearray(len(batch)), 0
    for index, arguments in enumerate(batch):
        answers[index] = ed25519.verify(*arguments)
        failure_count += not answers[index]
        if failure_count > MAX_FAILURES:
            break
    return bytes(answers)


def _answer(batch: bytes) -> None:
    try:
        sys.stdout.buffer.write(_verify_batch(marshal.loads(batch)))
        sys.stdout.buffer.flush()
    except BaseException:
        os._exit(1)  # a gap would pair later answers with the wrong records


def _serve() -> None:
    """One thread only reads, so that the parent never blocks on a full pipe."""
    with ThreadPoolExecutor(1) as worker, suppress(EOFError):
        while True:
            worker.submit(_answer, pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    _serve()
