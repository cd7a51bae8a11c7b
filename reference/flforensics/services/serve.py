"""Running trust services: one to a process, or all of a local federation's in one."""

import resource
import signal
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from http import HTTPStatus

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from flforensics.errors import InputError
from flforensics.records import api
from flforensics.records.base import REGISTRY, Reason, Role
from flforensics.roles.authority import service_roles
from flforensics.roles.registry import Registry
from flforensics.roles.services import SERVICES
from flforensics.services.app import Service
from flforensics.services.host import Host
from flforensics.services.monitor import log
from flforensics.services.transport import MEDIA_TYPE, HttpTransport
from flforensics.stores.config import Config, host_and_port, is_loopback
from flforensics.stores.federation import Federation

SHUTDOWN_S = 5
HEAD_BYTES, HEAD_TIMEOUT_S, READER_TIMEOUT_S = 16 << 10, 10, 60


class _Connection(HttpToolsProtocol):
    """uvicorn alone waits for ever for headers, of any size, and for a peer that does not read."""

    _head_bytes = 0
    _waiting_since: float | None = None

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > HEAD_BYTES:
            self._refuse(431, Reason.TOO_LARGE, f"the headers are over {HEAD_BYTES} bytes")

    def on_headers_complete(self) -> None:
        self._head_bytes, self._waiting_since = 0, None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def resume_writing(self) -> None:
        self._waiting_since = None
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, Reason.MALFORMED, "this is not HTTP/1.1")

    def _refuse(self, status: int, reason: Reason, message: str) -> None:
        if self.transport.is_closing():
            return
        body = api.Problem(reason, message).encode()
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            f"content-type: {MEDIA_TYPE}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.transport.close()

    def expire(self, now: float) -> None:
        """Bytes that trickle in, even of a refused body, do not put the deadline off."""
        answering = self.cycle is not None and not self.cycle.response_complete
        if answering and not self.flow.write_paused:
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = now
        elif now - self._waiting_since > READER_TIMEOUT_S:
            self.transport.abort()
        elif now - self._waiting_since > HEAD_TIMEOUT_S and not answering:
            self._refuse(408, Reason.TOO_SLOW, "the request did not arrive in time")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, host: Host) -> None:
        super().__init__(config)
        self._host = host

    async def on_tick(self, counter: int) -> bool:
        """One sweep a second is cheaper than a timer for each request."""
        if counter % 10 == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, _Connection):
                    connection.expire(now)
        return await super().on_tick(counter) or self._host.miscast() is not None


def all_services(federation: Federation) -> dict[str, Role]:
    with federation.party(REGISTRY, "shared") as means:
        policy = Registry(means).directory.policy
    if policy is None:
        raise InputError("the registry has no policy yet, so it is not known what to serve")
    return service_roles(policy.terms)


def only_service(federation: Federation, role: Role, name: str | None) -> dict[str, Role]:
    """By default the party that has the role's name, or else the folder's only service."""
    local = [party for party in federation.local_parties() if party in federation.config.services]
    named = [party for party in local if party.startswith(role)] or local
    if name is None and len(named) != 1:
        raise InputError(
            f"say with --name which {role} to serve: {', '.join(named) or 'none is here'}"
        )
    name = name or named[0]
    if (name == REGISTRY) != (role is Role.REGISTRY):
        raise InputError(f"{name} cannot be served as a {role}")
    return {name: role}


def _address(config: Config, name: str) -> tuple[str, int]:
    serve = config.serve
    host, port = host_and_port(f"//{serve.listen}" if serve.listen else config.url(name))
    if not is_loopback(host) and not (serve.listen and serve.tls_cert):
        raise InputError("to serve beyond loopback, set listen, tls_cert and tls_key under [serve]")
    if not serve.listen and config.url(name).lower().startswith("https") != bool(serve.tls_cert):
        raise InputError(
            f"{name}'s address and tls_cert under [serve] disagree on whether to use TLS"
        )
    return host, port


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}") from error


def serve(
    federation: Federation, roles: Mapping[str, Role], on_ready: Callable[[str], None]
) -> None:
    """Until SIGTERM or SIGINT; requests under way then get a few seconds to finish."""
    settings, folder = federation.config.serve, federation.folder
    addresses = list(dict.fromkeys(_address(federation.config, name) for name in roles))
    with ExitStack() as stack:
        parties = {
            n: SERVICES[r](stack.enter_context(federation.party(n))) for n, r in roles.items()
        }
        remote = {n: stack.enter_context(closing(HttpTransport(federation, n))) for n in roles}
        host = Host(parties, remote)
        if error := host.miscast():
            raise error
        listeners = [stack.enter_context(_listen(*address)) for address in addresses]
        where = ", ".join(f"{name}:{port}" for name, port in addresses)

        def ready() -> None:
            log.info("started", extra={"fields": {"parties": list(roles), "listen": where}})
            on_ready(where)

        config = uvicorn.Config(
            Service(federation, host).app(ready),
            http=_Connection,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            # Longer than httpx keeps a connection, so that we never close one as it is reused.
            timeout_keep_alive=HEAD_TIMEOUT_S,
            timeout_graceful_shutdown=SHUTDOWN_S,
            ssl_certfile=folder / settings.tls_cert if settings.tls_cert else None,
            ssl_keyfile=folder / settings.tls_key if settings.tls_key else None,
        )
        try:
            config.load()
        except (ssl.SSLError, FileNotFoundError) as cause:
            raise InputError(
                f"tls_cert and tls_key are not a PEM certificate and its key: {cause}"
            ) from cause
        _allow_many_connections()
        server = _Server(config, host)
        for stop in (signal.SIGTERM, signal.SIGINT):
            # uvicorn raises the signal again once it has stopped. We still have stores to close.
            signal.signal(stop, server.handle_exit)
        server.run(listeners)
        if error := host.miscast():
            raise error
    log.info("stopped")


def _allow_many_connections() -> None:
    """Under the usual soft limit, a thousand idle connections would lock everyone else out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 16 if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
