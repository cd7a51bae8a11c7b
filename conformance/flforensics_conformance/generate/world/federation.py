"""Keys from fixed seeds, and a registry's log that takes whatever it is given."""

from hashlib import sha256
from typing import Any, TypeVar

import cbor2

from flforensics.records import api
from flforensics.records.base import REGISTRY, SECOND_US, Role
from flforensics.records.registry import (
    Action,
    Charter,
    KeyStatement,
    Plan,
    Policy,
    RegistryEvent,
    RunRequest,
    Terms,
)
from flforensics.wire import cose
from flforensics.wire.cose import Record, Signed
from flforensics.wire.ed25519 import SeedSigner
from flforensics.wire.hashing import ZERO
from flforensics_conformance.generate.plain import edwards
from flforensics_conformance.vector import Attachment

R = TypeVar("R", bound=Record)

EPOCH_US = 1_800_000_000 * SECOND_US
AUTHORITY, SERVER, WITNESS, TIME = "authority", "server", "witness", "time"
STRANGER = "stranger"  # holds a key that nobody enrolled


def filler(label: object, size: int = 32) -> bytes:
    """Stands in for random bytes."""
    return sha256(f"flf conformance {label}".encode()).digest()[:size]


OTHER = filler("something else")
EXPERIMENT, OTHER_RUN = filler("experiment", 16), filler("another experiment", 16)


def spoiled(signed: Signed[R]) -> Signed[R]:
    """The same id, under a signature that does not hold."""
    raw = signed.raw
    return cose.parse(raw[:-32] + bytes([raw[-32] ^ 1]) + raw[-31:], type(signed.record))


class Federation:
    """A key is named by its party, for the newest one, or as `party#0` for the first."""

    def __init__(self, clients: int = 3, validators: int = 4, **terms: Any) -> None:
        self.events: list[Signed[RegistryEvent]] = []
        self.generations: dict[str, int] = {}
        self.clients = tuple(f"client-{index}" for index in range(clients))
        names = tuple(f"validator-{index}" for index in range(validators))
        self.terms = Terms(SERVER, WITNESS, TIME, names, 2 * (validators // 3) + 1, **terms)
        for party in (REGISTRY, TIME, WITNESS, *names, SERVER, *self.clients):
            self.enroll(party)
        self.append(self.sign(AUTHORITY, Policy(1, self.terms)))

    def seed(self, key: str) -> bytes:
        return filler(key if "#" in key else f"{key}#{self.generations.get(key, 0)}")

    def public_key(self, key: str) -> bytes:
        return SeedSigner(self.seed(key)).public_key

    def sign(self, key: str, record: R) -> Signed[R]:
        return cose.sign(record, SeedSigner(self.seed(key)))

    def sign_again(self, key: str, signed: Signed[R]) -> Signed[R]:
        """The same id, under another good signature."""
        protected, _, payload, _ = cbor2.loads(signed.raw)
        message = cose.to_be_signed(protected, payload)
        signature = edwards.sign(edwards.key_of(self.seed(key)), message, r=7)
        return cose.parse(signed.raw[:-64] + signature, type(signed.record))

    @property
    def length(self) -> int:
        return len(self.events)

    def head(self, position: int) -> bytes:
        return self.events[position - 1].id if 0 < position <= self.length else ZERO

    def append(self, statement: Signed[Any], by: str = REGISTRY, **changes: Any) -> None:
        event = RegistryEvent(self.length + 1, self.head(self.length), EPOCH_US, statement)
        self.events.append(self.sign(by, event.replace(**changes)))

    def statement(self, action: Action, key: str, **changes: Any) -> KeyStatement:
        """A party's name starts with its role."""
        party = key.partition("#")[0]
        role = Role(party.partition("-")[0])
        return KeyStatement(action, party, role, self.public_key(key)).replace(**changes)

    def order(self, record: Record) -> None:
        self.append(self.sign(AUTHORITY, record))

    def enroll(self, party: str, action: Action = Action.ENROLL) -> None:
        self.generations[party] = self.generations.get(party, -1) + 1
        self.order(self.statement(action, party))

    def rotate(self, party: str) -> None:
        self.enroll(party, Action.ROTATE)

    def revoke(self, key: str, compromised_since: int | None = None) -> None:
        self.order(self.statement(Action.REVOKE, key, compromised_since=compromised_since))

    def charter(self, plan: Plan, experiment: bytes = EXPERIMENT, by: str = SERVER) -> Charter:
        request = self.sign(by, RunRequest(filler(("request", experiment), 16), plan))
        return Charter(experiment, request, self.terms)

    def working(self) -> dict[str, Any]:
        """What a positive vector gives, to help find a mistake."""
        keys = [f"{party}#{n}" for party, last in self.generations.items() for n in range(last + 1)]
        return {"seeds": {key: self.seed(key) for key in (AUTHORITY, *keys)}}

    def trust(self) -> dict[str, Any]:
        """The part of a request that gives the authority's key and the log."""
        log = Attachment("log.cbor", api.LogPage(tuple(self.events)).encode())
        return {"authority": self.public_key(AUTHORITY), "log": log}
