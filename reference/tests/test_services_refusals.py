"""Bad requests get a reason code, stalled ones are closed, and the service keeps answering."""

import base64
import os
import socket
from contextlib import ExitStack, suppress

import httpx
import pytest
from deployment import configure, decree, federate, key_of

from flforensics.records import api
from flforensics.records.access import Decision
from flforensics.records.base import SECOND_US, Level, Reason, Role
from flforensics.records.registry import Action, KeyStatement
from flforensics.services.process import serving
from flforensics.stores.config import Serve, host_and_port
from flforensics.stores.federation import now_us
from flforensics.wire import cose
from flforensics.wire.ed25519 import SeedSigner
from flforensics.wire.hashing import sha256

LOG = api.LogQuery(0).encode()
COMMIT = b"POST /v1/witness/commit HTTP/1.1\r\nhost: x\r\n"
STALLS = {
    "silent": b"",
    "in the headers": COMMIT + b"content-le",
    "in the body": COMMIT + b"content-length: 100\r\n\r\nabc",
    "in a refused body": COMMIT + b"content-length: 9999\r\n\r\nabc",
    "in a second request": b"GET /health HTTP/1.1\r\nhost: x\r\n\r\nGET /hea",
}


def connect(federation):
    return socket.create_connection(host_and_port(federation.config.url("witness")), timeout=90)


def drain(connection):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


def signature(signer, path, body, age_s=0):
    request = api.Request(
        *path.split("/"), sha256(body), os.urandom(16), now_us() - age_s * SECOND_US
    )
    return "FLF " + base64.b64encode(cose.sign(request, signer).raw).decode()


class Peer:
    def __init__(self, federation, http):
        self.federation, self.http = federation, http

    def post(self, path, body, header=None, method="POST"):
        url = f"{self.federation.config.url('witness')}/v1/{path}"
        headers = {"authorization": header} if header else {}
        answer = self.http.request(method, url, content=body, headers=headers)
        reason = None if answer.is_success else api.Problem.decode(answer.content).reason
        return answer.status_code, reason

    def sign(self, party, path="registry/log", body=LOG, age_s=0):
        return signature(key_of(self.federation, party), path, body, age_s)

    def ask(self, party, path="registry/log", body=LOG):
        return self.post(path, body, self.sign(party, path, body))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Every test here runs while the stalled connections are open."""
    federation = federate(tmp_path_factory.mktemp("refusals"), 3)
    with serving(federation.folder), httpx.Client(trust_env=False) as http, ExitStack() as stack:
        stalled = {name: stack.enter_context(connect(federation)) for name in STALLS}
        for name, connection in stalled.items():
            connection.sendall(STALLS[name])
        yield Peer(federation, http), stalled


@pytest.fixture
def peer(served):
    yield served[0]
    assert served[0].ask("client-0") == (200, None)


@pytest.mark.parametrize(
    "body", [b"", b"\xff", LOG + b"\0", b"\x81" * 4000, b"\xc0" * 4000, b"\x9b" + b"\x7f" * 8]
)
def test_malformed_and_deeply_nested_bodies(peer, body):
    assert peer.ask("client-0", body=body) == (400, Reason.MALFORMED)
    assert peer.post("witness/commit", body) == (400, Reason.MALFORMED)
    assert peer.ask("client-0", "witness/standing", body) == (400, Reason.MALFORMED)
    assert peer.ask("authority", "witness/evidence", body) == (400, Reason.MALFORMED)


def test_oversized_bodies_whether_announced_or_not(peer):
    assert peer.ask("client-0", body=bytes(4097)) == (413, Reason.TOO_LARGE)
    assert peer.post("witness/commit", bytes(8 << 20)) == (413, Reason.TOO_LARGE)
    assert peer.post("witness/commit", iter([bytes(3000)] * 9)) == (413, Reason.TOO_LARGE)


@pytest.mark.parametrize(
    ("sent", "status", "reason"),
    [
        (b"\x16\x03\x01 hello", b"400", Reason.MALFORMED),
        (COMMIT + b"content-length: -1\r\n\r\n", b"400", Reason.MALFORMED),
        (COMMIT + b"x: " + b"y" * 20_000, b"431", Reason.TOO_LARGE),
    ],
    ids=["not http", "negative length", "endless header"],
)
def test_what_is_not_http(peer, sent, status, reason):
    with connect(peer.federation) as connection:
        connection.sendall(sent)
        head, body = drain(connection).split(b"\r\n\r\n", 1)
    assert (head.split()[1], api.Problem.decode(body).reason) == (status, reason)


def test_wrong_paths_and_methods(peer):
    assert peer.post("witness/log", LOG) == peer.post("a/b/c", LOG) == (404, Reason.MALFORMED)
    assert peer.post("registry/log", b"", method="GET") == (405, Reason.MALFORMED)


@pytest.mark.parametrize("header", [None, "Bearer x", "FLF", "FLF !", "FLF AAAA", b"FLF \xe9"])
def test_unsigned_requests(peer, header):
    assert peer.post("registry/log", LOG, header) == (401, Reason.UNSIGNED)


def test_a_signature_is_good_once_and_for_one_request(peer):
    header = peer.sign("server")
    assert peer.post("validator-0/finality", LOG, header) == (401, Reason.REPLAYED)
    assert peer.post("registry/log", LOG, header) == (200, None)
    assert peer.post("registry/log", LOG, header) == (401, Reason.REPLAYED)
    assert peer.post("registry/log", b"other", peer.sign("server")) == (400, Reason.BAD_SIGNATURE)
    for age_s in (600, -600):
        header = peer.sign("server", age_s=age_s)
        assert peer.post("registry/log", LOG, header) == (401, Reason.CLOCK_SKEW)


def test_unknown_and_revoked_keys(peer):
    header = signature(SeedSigner(bytes(32)), "registry/log", LOG)
    assert peer.post("registry/log", LOG, header) == (401, Reason.UNKNOWN_KEY)
    assert peer.ask("client-2") == (200, None)
    key = key_of(peer.federation, "client-2").public_key
    decree(peer.federation, KeyStatement(Action.REVOKE, "client-2", Role.CLIENT, key))
    query = api.EvidenceQuery(bytes(16)).encode()
    assert peer.ask("client-2") == (401, Reason.KEY_NOT_VALID)
    assert peer.ask("client-2", "witness/evidence", query) == (401, Reason.KEY_NOT_VALID)


def test_wrong_roles(peer):
    for path in ("registry/register", "witness/open", "validator-0/canvass"):
        assert peer.ask("client-0", path) == (403, Reason.FORBIDDEN)
    stamp = api.Stamp(bytes(16), 1, 0, (bytes(32),)).encode()
    assert peer.ask("client-0", "time/stamp", stamp) == (403, Reason.FORBIDDEN)
    assert peer.ask("server", "witness/complain") == (403, Reason.FORBIDDEN)
    query = api.StandingQuery(bytes(16), 1, "client-1").encode()
    assert peer.ask("client-0", "witness/standing", query) == (403, Reason.FORBIDDEN)


def test_only_a_custodian_sends_its_access_log(peer):
    decision = Decision(1, bytes(32), bytes(16), None, Level.PUBLIC, True, 0)
    body = api.Countersign((cose.sign(decision, key_of(peer.federation, "server")),)).encode()
    assert peer.ask("client-0", "witness/countersign", body) == (403, Reason.FORBIDDEN)
    assert peer.ask("server", "witness/countersign", body) == (200, None)


def test_a_flood_is_limited_and_costs_nobody_else(tmp_path):
    federation = configure(federate(tmp_path), serve=Serve(rate_per_s=3))
    with serving(tmp_path), httpx.Client(trust_env=False) as http:
        peer, limited = Peer(federation, http), (429, Reason.RATE_LIMITED)
        assert any(peer.ask("client-0") == limited for _ in range(200))
        overheard = peer.sign("client-1")
        assert any(peer.post("registry/log", LOG, overheard) == limited for _ in range(200))
        assert peer.ask("client-1") == (200, None)


@pytest.mark.parametrize("name", STALLS)
def test_a_stalled_connection_is_told_why_and_closed(served, name):
    told = {"in a refused body": b"too_large", "in a second request": b"200 OK"}
    assert told.get(name, b"too_slow") in drain(served[1][name])
