"""Carries one party's calls over HTTP, signed, and tries again while a peer is unreachable."""

import base64
import os
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache, partial
from io import BytesIO
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from flforensics.errors import DecodeError, InputError, UnreachableError
from flforensics.records import api, rfc3161
from flforensics.records.base import SECOND_US, Reason, RefusedError
from flforensics.roles.exchange import Answer, Call, Calls, Exchange, run
from flforensics.stores.config import host_and_port, is_loopback
from flforensics.stores.federation import Federation, now_us
from flforensics.wire import cbor, cose
from flforensics.wire.hashing import sha256

T = TypeVar("T")

MEDIA_TYPE = "application/cbor"
SCHEME = "FLF"
TIMEOUT = httpx.Timeout(30, connect=3)
_OTHER_KEY = (Reason.UNKNOWN_KEY, Reason.KEY_NOT_VALID)
_PASSING = (Reason.RATE_LIMITED, Reason.TOO_SLOW)


@cache
def _tls(ca_file: Path | None, is_needed: bool) -> ssl.SSLContext:
    """Loading the system's CAs takes 20 ms, which a client on loopback should not pay."""
    if not is_needed:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"ca_file {ca_file} is not a readable PEM certificate: {error}") from error


def _create_http_client(tls_context: ssl.SSLContext, proxy_url: str | None) -> httpx.Client:
    variables = "HTTPS_PROXY, HTTP_PROXY or ALL_PROXY"
    try:
        return httpx.Client(timeout=TIMEOUT, trust_env=False, proxy=proxy_url, verify=tls_context)
    except ImportError as error:
        raise InputError(f"{variables} has an unusable value: {error}") from error
    except (ValueError, httpx.InvalidURL):
        # The library's message can quote a part of the proxy's password.
        raise InputError(
            f"{variables} has an unusable value: expected http://[USER:PASSWORD@]HOST:PORT, "
            "with USER and PASSWORD percent-encoded"
        ) from None


def _get_proxy_url(url: str) -> str | None:
    """Return the proxy that the environment selects for `url`, or `None` for a direct connection.

    The `trust_env` option of httpx fails on values that do not concern `url`, such as an IPv6
    range in NO_PROXY, or a SOCKS URL in ALL_PROXY beside a usable HTTPS_PROXY.
    """
    parts = urlsplit(url)
    if not _is_remote(url) or any(map(proxy_bypass, (parts.netloc, parts.hostname or ""))):
        return None
    proxy_urls = getproxies()
    proxy_url = proxy_urls.get(parts.scheme) or proxy_urls.get("all")
    return f"http://{proxy_url}" if proxy_url and "://" not in proxy_url else proxy_url


def _is_remote(url: str) -> bool:
    """Whether `url` follows the proxy variables. Plain HTTP to loopback must stay on this host."""
    host = host_and_port(url)[0]
    if url.lower().startswith("https"):
        return host not in ("localhost", "127.0.0.1", "::1")
    return not is_loopback(host)


class HttpTransport:
    """Threads that share a role share its `lock`, which is let go while a call is under way."""

    def __init__(
        self, federation: Federation, caller: str, lock: "threading.RLock | None" = None
    ) -> None:
        self.lock = lock or threading.RLock()
        self._config, self._keys = federation.config, federation.keys(caller)
        self.patience_s = self._config.patience_s
        self._accepted: bytes | None = None
        ca_file = federation.folder / self._config.ca_file if self._config.ca_file else None
        secure = any(url.lower().startswith("https") for url in self._config.services.values())
        self._proxy_urls = {url: _get_proxy_url(url) for url in self._config.services.values()}
        self._http_clients = {
            proxy_url: _create_http_client(_tls(ca_file, secure), proxy_url)
            for proxy_url in set(self._proxy_urls.values())
        }
        # Only a client corrects its clock: other parties sign records with their own time.
        self._corrects_clock = caller in self._config.clients
        self._clock_offsets_us: dict[str, int] = {}
        self._threads = ThreadPoolExecutor(64)

    def __call__(self, calls: Calls) -> list[Answer]:
        if len(calls.calls) == 1:
            return [self.post(calls.calls[0])]
        futures = [self._threads.submit(self.post, call) for call in calls.calls]
        answered = 0
        for future in as_completed(futures):
            answered += isinstance(future.result(), bytes)
            if answered >= calls.enough:
                break
        return [f.result() if f.done() else UnreachableError("not waited for") for f in futures]

    def post(self, call: Call) -> Answer:
        answer = BytesIO()
        try:
            self.download(call, answer, cbor.MAX_BYTES)
        except (RefusedError, UnreachableError) as error:
            return error
        return answer.getvalue()

    def download(self, call: Call, sink: IO[bytes], limit: float = float("inf")) -> None:
        """Only the registry knows which of our keys is valid now, so each is tried in turn."""
        send = partial(self._send, call, sink, limit)
        if call.party == rfc3161.PEER:
            return send({"content-type": rfc3161.MEDIA_TYPE})
        if call.endpoint == api.COMMIT.name:
            return send({"content-type": MEDIA_TYPE})
        refusal: Exception = InputError(f"{self._keys.folder} holds no key")
        for candidates in (lambda: filter(None, [self._accepted]), self._keys.ids):
            for key_id in candidates():
                try:
                    self._send_signed(send, call, key_id)
                except _KeyRefusedError as error:
                    refusal = error
                else:
                    self._accepted = key_id
                    return None
        raise refusal

    def _send_signed(
        self, send: Callable[[dict[str, str]], None], call: Call, key_id: bytes
    ) -> None:
        try:
            send({"content-type": MEDIA_TYPE, "authorization": self._sign(call, key_id)})
        except _RequestTimeError as error:
            if not self._corrects_clock:
                raise
            # HTTP-7. A request names its peer, so a false `Date` affects no other service.
            self._clock_offsets_us[call.party] = error.peer_time_us - now_us()
            send({"content-type": MEDIA_TYPE, "authorization": self._sign(call, key_id)})

    def _sign(self, call: Call, key_id: bytes) -> str:
        signer = self._keys.get(key_id)
        if signer is None:
            raise _KeyRefusedError(Reason.UNKNOWN_KEY, "a key file has gone")
        time_us = max(0, now_us() + self._clock_offsets_us.get(call.party, 0))
        request = api.Request(call.party, call.endpoint, sha256(call.body), os.urandom(16), time_us)
        return f"{SCHEME} {base64.b64encode(cose.sign(request, signer).raw).decode()}"

    def _send(self, call: Call, sink: IO[bytes], limit: float, headers: dict[str, str]) -> None:
        if call.party not in self._config.services:
            raise UnreachableError(f"the {call.party} has no address under [services] in flf.toml")
        base = self._config.url(call.party)
        url = f"{base.rstrip('/')}/v1/{call.party}/{call.endpoint}" if call.endpoint else base
        unreachable = f"the {call.party} at {base} is unreachable"
        headers["accept-encoding"] = "identity"
        http_client = self._http_clients[self._proxy_urls[base]]
        try:
            with http_client.stream("POST", url, content=call.body, headers=headers) as response:
                if response.is_success:
                    return _copy(response, sink, limit)
                _copy(response, said := BytesIO(), 1 << 16)
        except httpx.RequestError as error:
            why = str(error) or type(error).__name__
            raise UnreachableError(f"{unreachable} ({why})") from error
        try:
            problem = api.Problem.decode(said.getvalue())
        except DecodeError:
            text = said.getvalue()[:200].decode(errors="replace")
            raise UnreachableError(f"{unreachable} ({response.status_code} {text!r})") from None
        if problem.reason in _PASSING or not response.is_client_error:
            raise UnreachableError(f"{unreachable} ({problem.message})")
        raise _create_refusal(call.party, problem, response)

    def run(self, exchange: Exchange[T]) -> T:
        def unlocked(calls: Calls) -> list[Answer]:
            self.lock.release()
            try:
                return self(calls)
            finally:
                self.lock.acquire()

        with self.lock:
            return run(exchange, unlocked)

    def insist(self, start: Callable[[], Exchange[T]]) -> T:
        """Run an exchange that is safe to repeat, until it is answered or our patience ends."""
        deadline, pause_s = time.monotonic() + self.patience_s, 0.05
        while True:
            try:
                return self.run(start())
            except UnreachableError as error:
                if time.monotonic() + pause_s > deadline:
                    hint = f"gave up after {self.patience_s:g} s. Is `flf serve` running?"
                    raise UnreachableError(f"{error}; {hint}") from error
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 1)

    def close(self) -> None:
        """A slow validator that nobody waits for must not hold up the caller here either."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for http_client in self._http_clients.values():
            http_client.close()


class _KeyRefusedError(RefusedError):
    """The peer does not take the key that signed the request. Another of ours may do."""


class _RequestTimeError(RefusedError):
    """The request's time is outside the peer's freshness window (HTTP-3)."""

    def __init__(self, message: str, peer_time_us: int) -> None:
        super().__init__(Reason.CLOCK_SKEW, message)
        self.peer_time_us = peer_time_us


def _create_refusal(party: str, problem: api.Problem, response: httpx.Response) -> RefusedError:
    message = f"{party} refused: {problem.message}"
    if response.status_code == httpx.codes.UNAUTHORIZED:
        if problem.reason in _OTHER_KEY:
            return _KeyRefusedError(problem.reason, message)
        if problem.reason is Reason.CLOCK_SKEW:
            with suppress(ValueError, OverflowError):  # `Date` is absent or malformed
                peer_time = parsedate_to_datetime(response.headers.get("date", ""))
                return _RequestTimeError(message, round(peer_time.timestamp() * SECOND_US))
    return RefusedError(problem.reason, message)


def _copy(response: httpx.Response, sink: IO[bytes], limit: float) -> None:
    """A bounded answer must also come in bounded time, however slowly a peer feeds it."""
    size, deadline = 0, time.monotonic() + limit / (1 << 20) + 30
    for chunk in response.iter_raw():
        size += len(chunk)
        if size > limit or time.monotonic() > deadline:
            raise httpx.ReadError("its answer is too long or too slow")
        sink.write(chunk)
