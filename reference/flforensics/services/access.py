"""Who may ask a service what, and how often (HTTP-2 to HTTP-5)."""

import base64
import time
from collections import OrderedDict
from dataclasses import dataclass

from flforensics.errors import DecodeError
from flforensics.records import api
from flforensics.records.base import SECOND_US, Reason, RefusedError, Role
from flforensics.records.checks import require
from flforensics.records.directory import Directory
from flforensics.roles.time_authority import is_clock_query
from flforensics.services.transport import SCHEME
from flforensics.wire import cbor, cose
from flforensics.wire.cose import Signed

FRESH_US = 300 * SECOND_US
SMALL_BODY, LARGE_BODY = 4096, cbor.MAX_BYTES
_BUCKETS = 100_000


@dataclass(frozen=True)
class Door:
    roles: frozenset[Role]
    body_bytes: int = SMALL_BODY


_ANYONE = frozenset(Role)
_RELAYS = frozenset({Role.SERVER, Role.WITNESS, Role.VALIDATOR})
DOORS = {
    api.LOG.name: Door(_ANYONE),
    api.REGISTER.name: Door(frozenset({Role.AUTHORITY, Role.SERVER}), 1 << 20),
    api.STAMP.name: Door(frozenset({Role.SERVER, Role.WITNESS, Role.CLIENT}), 1 << 16),
    api.OPEN.name: Door(frozenset({Role.SERVER}), 8 << 20),
    api.COMMIT.name: Door(frozenset({Role.CLIENT})),
    api.CLOSE.name: Door(frozenset({Role.SERVER})),
    api.ENDORSE.name: Door(_RELAYS, LARGE_BODY),
    api.COMPLAIN.name: Door(frozenset({Role.CLIENT})),
    api.STANDING.name: Door(frozenset({Role.CLIENT})),
    api.CANVASS.name: Door(_RELAYS, 8 << 20),
    api.FINALITY.name: Door(_ANYONE),
    api.COUNTERSIGN.name: Door(_ANYONE, 1 << 20),
    api.DEPOSIT.name: Door(frozenset({Role.CLIENT}), api.PART_BYTES + SMALL_BODY),
    # For these the run's charter decides, and the decision is logged.
    api.EVIDENCE: Door(_ANYONE),
    api.WITHDRAW.name: Door(_ANYONE),
}


@dataclass(frozen=True)
class Caller:
    party: str
    role: Role


def read_authorization(header: bytes) -> Signed[api.Request]:
    scheme, _, credentials = header.decode("latin-1").partition(" ")
    require(scheme.upper() == SCHEME, "the request is not signed", Reason.UNSIGNED)
    try:
        return cose.parse(base64.b64decode(credentials, validate=True), api.Request)
    except (ValueError, DecodeError) as error:
        raise RefusedError(Reason.UNSIGNED, f"the signature is unreadable: {error}") from error


def identify(signed: Signed[api.Request], directory: Directory) -> Caller:
    if signed.is_signed_by(directory.authority):
        return Caller(Role.AUTHORITY, Role.AUTHORITY)
    key = directory.signer(signed)
    require(key.until is None, f"that key of {key.party} has ended", Reason.KEY_NOT_VALID)
    return Caller(key.party, key.role)


def check_subject(caller: Caller, endpoint: str, body: bytes, directory: Directory) -> None:
    """A client speaks only of itself, and a custodian only of its own access log."""
    if endpoint == api.COUNTERSIGN.name:
        # Or whoever stole a key that has since been revoked could fork its owner's log.
        own = directory.custodian(api.Countersign.decode(body).decisions[0]) == caller.party
        require(own, "a custodian may send only its own access log", Reason.FORBIDDEN)
    if endpoint == api.STAMP.name and caller.role is Role.CLIENT:
        is_allowed = is_clock_query(api.Stamp.decode(body))
        require(is_allowed, "a client may send only a clock query to `stamp`", Reason.FORBIDDEN)
    if endpoint in (api.STANDING.name, api.DEPOSIT.name):
        request = api.StandingQuery if endpoint == api.STANDING.name else api.Deposit
        own = request.decode(body).client == caller.party
        require(own, "a client may do this only for itself", Reason.FORBIDDEN)


class Nonces:
    """Remembers each request for as long as its time would still pass as fresh."""

    def __init__(self) -> None:
        self._seen: OrderedDict[bytes, int] = OrderedDict()

    def check(self, signed: Signed[api.Request], now_us: int) -> None:
        off_s = (signed.record.time_us - now_us) / SECOND_US
        fresh = abs(off_s) <= FRESH_US / SECOND_US
        require(fresh, f"the request's time is {off_s:+.0f} s from ours", Reason.CLOCK_SKEW)
        while self._seen and next(iter(self._seen.values())) < now_us:
            self._seen.popitem(last=False)
        require(signed.id not in self._seen, "this request has been made before", Reason.REPLAYED)

    def spend(self, signed: Signed[api.Request], now_us: int) -> None:
        """Only for requests within the rate, which so bounds our memory."""
        self._seen[signed.id] = now_us + 2 * FRESH_US


class RateLimit:
    """A token bucket for each party, and for each address that sends what no party signed."""

    def __init__(self, per_s: float) -> None:
        self._per_s = per_s
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def take(self, who: str) -> None:
        now = time.monotonic()
        tokens, then = self._buckets.pop(who, (self._per_s, now))
        tokens = min(self._per_s, tokens + (now - then) * self._per_s)
        self._buckets[who] = (tokens - 1 if tokens >= 1 else tokens, now)
        if len(self._buckets) > _BUCKETS:
            self._buckets.popitem(last=False)
        if tokens < 1:
            raise RefusedError(Reason.RATE_LIMITED, f"over {self._per_s:g} requests a second")
