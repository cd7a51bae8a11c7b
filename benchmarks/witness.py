"""Durable receipts over HTTP. Registry, time authority and witness each have their own process."""

import asyncio
import gc
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
from crowd import HOUR_US, Crowd, random_model

from flforensics.aggregation import fedavg
from flforensics.records import api
from flforensics.records.base import MAX_ROUNDS, SECOND_US
from flforensics.records.checks import RoundView
from flforensics.records.registry import Plan
from flforensics.records.rounds import Witnessed
from flforensics.roles.authority import default_terms
from flforensics.roles.server import Outcome, Server
from flforensics.services.process import serving
from flforensics.services.transport import HttpTransport
from flforensics.stores.config import host_and_port
from flforensics.stores.federation import Federation, now_us
from flforensics.stores.founding import found, pseudonyms
from flforensics.wire.model import model_digest

CONNECTIONS, CLIENTS = 64, 3840  # as in the yardstick
_HEAD = b"POST /v1/witness/commit HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n"


async def _load(port: int, bodies: Sequence[bytes], per_s: float | None):
    """At a given rate, a request's delay counts from when it was due, sent or not."""
    answers, delays = [], []

    async def post(first: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for index in range(first, len(bodies), CONNECTIONS):
            due = start + index / per_s if per_s else time.perf_counter()
            if per_s:
                await asyncio.sleep(due - time.perf_counter())
            writer.write(_HEAD % len(bodies[index]) + bodies[index])
            head = await reader.readuntil(b"\r\n\r\n")
            size = int(head.split(b"content-length: ")[1].split(b"\r\n")[0])
            answers.append(await reader.readexactly(size))
            delays.append(time.perf_counter() - due)
        writer.close()

    streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(CONNECTIONS)]
    start = time.perf_counter()
    await asyncio.gather(*(post(first, *pair) for first, pair in enumerate(streams)))
    return answers, delays, time.perf_counter() - start


class Rig:
    def __init__(self, federation: Federation, server: Server, http: HttpTransport) -> None:
        self._server, self._http, self._crowd = server, http, Crowd(federation)
        self._port = host_and_port(federation.config.url("witness"))[1]
        self._model = random_model(4)
        plan = Plan(fedavg.NAME, (), MAX_ROUNDS, model_digest(self._model), None, False)
        http.run(server.request_charter(os.urandom(16), plan))

    def round(self, per_s: float | None = None) -> tuple[float, float]:
        """Each client commits once. Returns receipts a second, and the p99 delay in ms."""
        server, model, names = self._server, self._model, list(self._crowd.signers)
        number = server.progress.opened + 1
        opened = self._http.run(server.open_round(number, model, names, now_us() + HOUR_US))
        admission = opened.admission.record
        bodies = [api.Commit(self._crowd.commit(n, admission, model)).encode() for n in names]
        gc.disable()  # our own pauses are not the witness's
        answers, delays, seconds = asyncio.run(_load(self._port, bodies, per_s))
        gc.enable()
        view: RoundView = server.view(admission)
        for answer in answers:
            view.check_witnessed(Witnessed.decode(answer))
        server.conclude(Outcome(admission.base_model))
        return len(answers) / seconds, float(np.percentile(delays, 99)) * 1000


@contextmanager
def rig() -> Iterator[Rig]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        # A round's commitments are all signed before the first is sent.
        terms = default_terms().replace(skew_us=60 * SECOND_US)
        federation = found(Path(folder), pseudonyms(CLIENTS), terms)
        for role in ("registry", "time", "witness"):
            stack.enter_context(serving(federation.folder, role))
        means = stack.enter_context(federation.run("server", federation.run_path("server", b"")))
        http = stack.enter_context(closing(HttpTransport(federation, "server")))
        yield Rig(federation, Server(means), http)
