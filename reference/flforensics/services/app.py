"""`POST /v1/PARTY/ENDPOINT`, with CBOR bodies (`spec/services.md`)."""

import asyncio
import gc
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import IO

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from flforensics.errors import DecodeError, ForensicsError, InputError, UnreachableError
from flforensics.records import api
from flforensics.records.base import Level, Reason, RefusedError
from flforensics.records.checks import require
from flforensics.records.private import clip
from flforensics.roles.exchange import Call
from flforensics.roles.party import Party
from flforensics.services import access
from flforensics.services.access import DOORS
from flforensics.services.access_logs import countersign
from flforensics.services.host import Host
from flforensics.services.monitor import Monitor, log
from flforensics.services.transport import MEDIA_TYPE, SCHEME
from flforensics.stores.federation import Federation
from flforensics.stores.handover import Handover
from flforensics.wire import ed25519
from flforensics.wire.hashing import sha256

BODY_TIMEOUT_S, SLOWEST_BYTES_PER_S = 10, 128 << 10
STATUS = {
    Reason.FORBIDDEN: 403,
    Reason.TOO_SLOW: 408,
    Reason.TOO_LARGE: 413,
    Reason.RATE_LIMITED: 429,
}


class _StrangerError(RefusedError):
    """The request does not show who makes it."""


@contextmanager
def _as_stranger() -> Iterator[None]:
    try:
        yield
    except RefusedError as refusal:
        raise _StrangerError(refusal.reason, refusal.message) from None


def _refusal(error: RefusedError, status: int | None = None) -> Response:
    body = api.Problem(error.reason, clip(error.message)).encode()
    if isinstance(error, _StrangerError):
        return Response(body, 401, {"www-authenticate": SCHEME}, MEDIA_TYPE)
    headers = {"connection": "close"} if error.reason is Reason.TOO_SLOW else None
    return Response(body, status or STATUS.get(error.reason, 400), headers, MEDIA_TYPE)


async def _no_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = _refusal(RefusedError(Reason.MALFORMED, error.detail), error.status_code)
    response.headers.update(error.headers or {})
    return response


async def _not_here(_: Request) -> Response:
    return _refusal(RefusedError(Reason.MALFORMED, "no such party or endpoint is here"), 404)


class _Asked:
    """A request to a party. Under load, Starlette's own costs as much as checking a signature."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._receive, self.headers = receive, dict(reversed(scope["headers"]))
        self.address: str = scope["client"][0] if scope["client"] else ""
        self.caller: str | None = None

    async def body(self, limit: int) -> bytes:
        body, size = bytearray(), int(self.headers.get(b"content-length", 0))
        with suppress(TimeoutError):
            async with asyncio.timeout(BODY_TIMEOUT_S + (size or limit) / SLOWEST_BYTES_PER_S):
                while size <= limit and (part := await self._receive())["type"] == "http.request":
                    body += part["body"]
                    size = max(size, len(body))
                    if size <= limit and not part["more_body"]:
                        return bytes(body)
        require(size <= limit, f"the body is over {limit} bytes", Reason.TOO_LARGE)
        raise RefusedError(Reason.TOO_SLOW, "the body did not arrive in time")


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while chunk := file.read(1 << 20):
            yield chunk


def _state(party: Party) -> str:
    try:
        return "ok" if party.can_sign() else "no valid key"
    except (InputError, OSError):
        return "unreadable key"


class Service:
    def __init__(self, federation: Federation, host: Host) -> None:
        self._federation, self._host = federation, host
        self._monitor = Monitor(dict(host.parties))
        self._nonces, self._rate = (
            access.Nonces(),
            access.RateLimit(federation.config.serve.rate_per_s),
        )
        self._authority_id = ed25519.key_id(federation.authority)
        self._exports = asyncio.Semaphore(2)
        self._served = {
            f"/v1/{name}/{endpoint}": (party, endpoint)
            for name, party in host.parties.items()
            for endpoint in (api.EVIDENCE, *(endpoint.name for endpoint in party.routes))
        }

    def app(self, on_ready: Callable[[], None]) -> ASGIApp:
        @asynccontextmanager
        async def lifespan(_: Starlette) -> AsyncIterator[None]:
            await self._host.warm_up()
            tasks = [
                asyncio.create_task(self._host.keep_house(p)) for p in self._host.parties.values()
            ]
            gc.freeze()  # or each full collection would walk the registry's log, and stall us
            if self._host.miscast() is None:
                on_ready()
            yield
            for task in tasks:
                task.cancel()

        routes = [Route("/v1/{party}/{endpoint}", _not_here, methods=["POST"])]
        routes += [Route("/health", self._health), Route("/metrics", self._metrics)]
        rest = Starlette(
            routes=routes, lifespan=lifespan, exception_handlers={HTTPException: _no_route}
        )

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            served = self._served.get(scope["path"]) if scope.get("method") == "POST" else None
            respond = await self._call(_Asked(scope, receive), *served) if served else rest
            await respond(scope, receive, send)

        return app

    async def _health(self, _: Request) -> Response:
        """Healthy once each party here has a valid key on the registry's log, and holds it."""
        states = {name: _state(party) for name, party in self._host.parties.items()}
        return JSONResponse({"parties": states}, 200 if set(states.values()) == {"ok"} else 503)

    async def _metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._monitor.registry), media_type=CONTENT_TYPE_LATEST)

    async def _call(self, request: _Asked, party: Party, endpoint: str) -> Response:
        started, outcome = time.perf_counter(), "ok"
        try:
            response = await self._answer(request, party, endpoint)
        except RefusedError as refusal:
            response, outcome = _refusal(refusal), refusal.reason
        except UnreachableError as error:
            response, outcome = PlainTextResponse(str(error), 503), "unavailable"
        except (ForensicsError, OSError) as error:
            log.error("%s cannot answer: %s", party.name, error)
            response, outcome = PlainTextResponse("its log says why", 503), "unavailable"
        seconds = time.perf_counter() - started
        self._monitor.record(party.name, endpoint, request.caller, outcome, seconds)
        return response

    async def _answer(self, request: _Asked, party: Party, endpoint: str) -> Response:
        try:
            admit = self._admit_commitment if endpoint == api.COMMIT.name else self._admit
            body = await admit(request, party, endpoint)
            if endpoint == api.EVIDENCE:
                query = api.EvidenceQuery.decode(body)
                handover = self._handover(party, query.experiment, query.level, request.caller)
                async with self._exports:
                    file = await asyncio.to_thread(self._export, party.name, handover)
                return StreamingResponse(_chunks(file), media_type="application/cbor-seq")
            if endpoint == api.WITHDRAW.name:
                wanted = api.Withdraw.decode(body)
                handover = self._handover(
                    party, wanted.experiment, Level.INVESTIGATOR, request.caller
                )
                if wanted.index == 0 or handover.obstacle():
                    await asyncio.to_thread(self._logged, party.name, handover, handover.authorise)
        except DecodeError as error:
            raise RefusedError(Reason.MALFORMED, str(error)) from error
        answer = await self._host.answer(Call(party.name, endpoint, body))
        if isinstance(answer, Exception):
            raise answer
        return Response(answer, media_type=MEDIA_TYPE)

    def _count(self, request: _Asked, party: str | None, by_address: bool) -> None:
        address = request.address if by_address else ""
        self._rate.take(f"{party or ''}@{address}")

    async def _admit_commitment(self, request: _Asked, party: Party, endpoint: str) -> bytes:
        """A commitment is its own credential, and to repeat one is how a client retries."""
        body = await request.body(DOORS[endpoint].body_bytes)
        with suppress(RefusedError, DecodeError):
            request.caller = party.directory.signer(api.Commit.decode(body).commitment).party
        # Others see a client's commitment too, and must not be able to use up its allowance.
        self._count(request, request.caller, by_address=True)
        return body

    async def _admit(self, request: _Asked, party: Party, endpoint: str) -> bytes:
        """The signature is in a header, so a stranger is refused before any body is read."""
        payer = None
        try:
            with _as_stranger():
                signed = access.read_authorization(request.headers.get(b"authorization", b""))
                known = signed.key_id in party.directory.keys or signed.key_id == self._authority_id
                if not known or endpoint in (api.EVIDENCE, api.WITHDRAW.name):
                    await self._host.sync(party)
                caller = access.identify(signed, party.directory)
                request.caller = caller.party
                meant = (signed.record.party, signed.record.endpoint) == (party.name, endpoint)
                require(meant, "the request was signed for another endpoint", Reason.REPLAYED)
                self._nonces.check(signed, party.means.clock_us())
                # Only now: a replay is not charged to the party that signed the original.
                payer = caller.party
        finally:
            self._count(request, payer, by_address=payer is None)
        self._nonces.spend(signed, party.means.clock_us())
        door = DOORS[endpoint]
        require(caller.role in door.roles, f"no {caller.role} may ask this", Reason.FORBIDDEN)
        body = await request.body(door.body_bytes)
        signed_for = sha256(body) == signed.record.body
        require(signed_for, "the body is not the signed one", Reason.BAD_SIGNATURE)
        access.check_subject(caller, endpoint, body, party.directory)
        return body

    def _handover(
        self, party: Party, experiment: bytes, level: Level, caller: str | None
    ) -> Handover:
        assert caller is not None
        charter = party.directory.charters.get(experiment)
        if charter is None:
            raise RefusedError(Reason.UNKNOWN_RUN, "the registry's log has no such run")
        return Handover(self._federation, party.directory, charter, level, caller)

    def _logged(self, custodian: str, handover: Handover, decide: Callable[[str], object]) -> None:
        try:
            decide(custodian)
        finally:
            countersign(self._federation, handover.directory, [custodian])

    def _export(self, custodian: str, handover: Handover) -> IO[bytes]:
        """From a snapshot, on another thread: receipts go on meanwhile."""
        file = tempfile.TemporaryFile(dir=self._federation.home(custodian))  # noqa: SIM115
        try:
            self._logged(custodian, handover, lambda name: handover.write(name, file))
        except BaseException:
            file.close()
            raise
        file.seek(0)
        return file
