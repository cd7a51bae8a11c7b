"""The HTTP transport: proxies, and a client's clock offset (HTTP-7, TIME-3)."""

import os
import socketserver
import threading
import traceback
from contextlib import closing

import pytest
from deployment import configure, federate, plan
from world import refused

from flforensics.errors import InputError, UnreachableError
from flforensics.records import api
from flforensics.records.base import REGISTRY, SECOND_US, Reason
from flforensics.roles.exchange import ask
from flforensics.roles.time_authority import CLOCK_SUBJECT
from flforensics.services import transport
from flforensics.services.process import serving
from flforensics.services.run import start_run
from flforensics.stores.federation import now_us


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    federation = federate(tmp_path_factory.mktemp("transport"))
    with serving(federation.folder):
        yield federation


@pytest.fixture
def proxy_requests(monkeypatch):
    """The request lines that a mock proxy on loopback receives. It forwards nothing."""
    request_lines = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            request_lines.append(self.rfile.readline().decode().strip())
            self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\ncontent-length: 0\r\n\r\n")

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for name in ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_address[1]}")
        yield request_lines
        server.shutdown()


def send_request(federation, caller, party, endpoint, request):
    with closing(transport.HttpTransport(federation, caller)) as http:
        return http.run(ask(party, endpoint, request))


def read_log(federation, caller="client-0"):
    return send_request(federation, caller, REGISTRY, api.LOG, api.LogQuery(0)).events


def test_only_remote_requests_use_the_proxy(federation, proxy_requests):
    services = federation.config.services
    mixed = configure(federation, services=services | {"witness": "https://witness.invalid"})
    configure(federation, services=services)
    assert read_log(mixed)
    assert proxy_requests == []
    with pytest.raises(UnreachableError, match="502 Bad Gateway"):
        send_request(mixed, "client-0", "witness", api.STANDING, api.LogQuery(0))
    assert proxy_requests == ["CONNECT witness.invalid:443 HTTP/1.1"]


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("NO_PROXY", "localhost,10.0.0.0/8,fd00::/8"),
        ("NO_PROXY", "[::1],other.invalid"),
        ("ALL_PROXY", "socks://127.0.0.1"),
        ("HTTP_PROXY", "ftp://127.0.0.1"),
    ],
)
def test_values_for_other_hosts_and_schemes_are_ignored(
    tmp_path, proxy_requests, monkeypatch, variable, value
):
    federation = configure(federate(tmp_path), services={REGISTRY: "https://registry.invalid"})
    monkeypatch.setenv(variable, value)
    monkeypatch.setenv("HTTPS_PROXY", os.environ["HTTPS_PROXY"].removeprefix("http://"))
    with pytest.raises(UnreachableError, match="502 Bad Gateway"):
        read_log(federation)
    assert proxy_requests == ["CONNECT registry.invalid:443 HTTP/1.1"]


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_direct"),
    [
        ("https://a.site.invalid:8443", "site.invalid", True),
        ("https://a.site.invalid:8443", "other.invalid, .site.invalid", True),
        ("https://a.site.invalid:8443", "a.site.invalid:8443", True),
        ("https://a.site.invalid:8443", "*", True),
        ("https://[2001:db8::1]:8443", "2001:db8::1", True),
        ("https://[2001:db8::1]:8443", "[2001:db8::1]", True),
        ("https://a.site.invalid:8443", "a.site.invalid:443", False),
        ("https://website.invalid", "site.invalid", False),
    ],
)
@pytest.mark.usefixtures("proxy_requests")
def test_no_proxy_selects_a_direct_connection(monkeypatch, url, no_proxy, is_direct):
    monkeypatch.setenv("no_proxy", no_proxy)
    assert transport._get_proxy_url(url) == (None if is_direct else os.environ["HTTPS_PROXY"])


@pytest.mark.parametrize("proxy_url", ["ftp://127.0.0.1", "http://user:hunter#2@127.0.0.1"])
@pytest.mark.usefixtures("proxy_requests")
def test_an_unusable_proxy_variable_is_named_without_its_value(tmp_path, monkeypatch, proxy_url):
    federation = configure(federate(tmp_path), services={REGISTRY: "https://registry.invalid"})
    monkeypatch.setenv("https_proxy", proxy_url)
    with pytest.raises(InputError, match=r"HTTPS_PROXY.* has an unusable value") as raised:
        transport.HttpTransport(federation, "client-0")
    assert "hunter" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("offset_s", [-900, 900])
def test_only_a_client_corrects_its_request_time(federation, monkeypatch, offset_s):
    monkeypatch.setattr(transport, "now_us", lambda: now_us() + offset_s * SECOND_US)
    assert read_log(federation)
    with refused(Reason.CLOCK_SKEW):
        read_log(federation, "server")


def test_a_client_may_send_only_clock_queries(federation):
    with start_run(federation, plan(1)) as run:
        query = api.Stamp(run.server.experiment, 1, 0, (CLOCK_SUBJECT, bytes(32)))
    token = send_request(federation, "client-0", "time", api.STAMP, query).token
    assert abs(token.record.time_us - now_us()) < 60 * SECOND_US
    with refused(Reason.FORBIDDEN):
        send_request(
            federation, "client-0", "time", api.STAMP, query.replace(subjects=(bytes(32),))
        )
