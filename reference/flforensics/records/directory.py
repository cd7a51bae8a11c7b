"""The registry's log, verified from the authority's key: where public keys become trusted."""

from collections.abc import Callable
from dataclasses import dataclass

from flforensics.records.base import REGISTRY, Reason, RefusedError, Role
from flforensics.records.registry import Action, Charter, KeyStatement, Policy, RegistryEvent
from flforensics.records.retention import Hold, Owner, Tombstone
from flforensics.wire import ed25519
from flforensics.wire.cose import Record, Signed
from flforensics.wire.hashing import ZERO


@dataclass
class Key:
    """Valid from position `since` up to, but not at, position `until`."""

    party: str
    role: Role
    public_key: bytes
    since: int
    name: bytes | None = None  # the salted digest of the party's real name
    until: int | None = None
    ended_by: Action | None = None
    compromised_since: int | None = None

    @property
    def id(self) -> bytes:
        return ed25519.key_id(self.public_key)

    def has_ended_at(self, position: int) -> bool:
        return self.until is not None and self.until <= position

    def is_valid_at(self, position: int) -> bool:
        return self.since <= position and not self.has_ended_at(position)


def _refuse(message: str) -> RefusedError:
    return RefusedError(Reason.AGAINST_POLICY, message)


class Directory:
    def __init__(self, authority: bytes) -> None:
        self.authority = authority
        self.events: list[Signed[RegistryEvent]] = []
        self.keys: dict[bytes, Key] = {}
        self.parties: dict[str, list[Key]] = {}
        self.policy: Policy | None = None
        self.charters: dict[bytes, Charter] = {}
        self.chartered_at: dict[bytes, int] = {}
        self.holds: dict[bytes | None, Hold] = {}
        self.tombstones: list[tuple[int, Tombstone]] = []

    @property
    def length(self) -> int:
        return len(self.events)

    def head(self, position: int) -> bytes:
        return self.events[position - 1].id if position else ZERO

    def has_event(self, position: int, event_id: bytes) -> bool:
        """Whether the log has the event `event_id` at `position`, and so the same ones before."""
        return position <= self.length and self.head(position) == event_id

    def signer(self, signed: Signed[Record]) -> Key:
        """The key that made this signature, whether or not it is still valid."""
        key = self.keys.get(signed.key_id)
        if key is None:
            raise RefusedError(Reason.UNKNOWN_KEY, f"the {signed.record.tag}'s key is not enrolled")
        if not signed.is_signed_by(key.public_key):
            raise RefusedError(Reason.BAD_SIGNATURE, f"the {signed.record.tag}'s signature is bad")
        return key

    def custodian(self, signed: Signed[Record]) -> str:
        """Who signed this: the authority, or an enrolled party."""
        return Role.AUTHORITY if signed.is_signed_by(self.authority) else self.signer(signed).party

    def is_held(self, experiment: bytes | None) -> bool:
        """`None` asks whether any run is."""
        scopes = self.holds if experiment is None else {None, experiment} & self.holds.keys()
        return any(self.holds[scope].active for scope in scopes)

    def is_erased(
        self, experiment: bytes, round_: int, position: int, owner: Owner, client: str | None
    ) -> bool:
        """A tombstone covers only rounds that were opened before it, at `position`."""
        later = (tombstone for at, tombstone in self.tombstones if at > position)
        return any(tombstone.covers(experiment, round_, owner, client) for tombstone in later)

    def append(self, event: Signed[RegistryEvent]) -> None:
        self.prepare(event)()

    def prepare(self, event: Signed[RegistryEvent]) -> Callable[[], None]:
        """Check the next event (REG-1 to REG-5) and return the step that applies it."""
        position, statement = self.length + 1, event.record.statement
        if (event.record.position, event.record.previous) != (position, self.head(self.length)):
            raise RefusedError(Reason.OUT_OF_ORDER, f"this is not event {position} of the log")
        record = statement.record
        registry_keys = [k.public_key for k in self.parties.get(REGISTRY, ()) if k.until is None]
        authors = registry_keys if isinstance(record, Charter) else [self.authority]
        if not any(map(statement.is_signed_by, authors)):
            raise RefusedError(Reason.BAD_SIGNATURE, f"the {record.author} did not sign this")
        match record:
            case KeyStatement():
                change = self._prepare_key(record, position)
                if record.party == REGISTRY and record.action in (Action.ENROLL, Action.ROTATE):
                    registry_keys.append(record.public_key)
            case Policy():
                change = self._prepare_policy(record)
            case Charter():
                change = self._prepare_charter(record, position)
            case Hold() | Tombstone():
                change = self._prepare_retention(record, position)
        if not any(map(event.is_signed_by, registry_keys)):
            raise RefusedError(Reason.BAD_SIGNATURE, f"the registry did not sign event {position}")

        def apply() -> None:
            change()
            self.events.append(event)

        return apply

    def _prepare_key(self, statement: KeyStatement, position: int) -> Callable[[], None]:
        party, action = statement.party, statement.action
        history = self.parties.get(party, [])
        live = history[-1] if history and history[-1].until is None else None
        named = self.keys.get(ed25519.key_id(statement.public_key))
        if (party == REGISTRY) != (statement.role is Role.REGISTRY):
            raise _refuse(f"the registry, and no other party, is named {REGISTRY!r}")
        if Role.AUTHORITY in (party, statement.role):
            raise _refuse("the authority is not enrolled: its key is the trust root")
        if history and history[0].role is not statement.role:
            raise _refuse(f"{party} is enrolled as {history[0].role}")

        def end(key: Key) -> None:
            if key.until is None:
                key.until, key.ended_by = position, action

        if action in (Action.REVOKE, Action.LOST):
            if named is None or named.party != party:
                raise _refuse(f"that is not a key of {party}")
            since = statement.compromised_since
            if named is not live and (since is None or named.compromised_since is not None):
                raise _refuse(f"that key of {party} has already ended")

            def revoke() -> None:
                end(named)
                named.compromised_since = since

            return revoke

        if named is not None or not ed25519.is_valid_key(statement.public_key):
            raise _refuse("that key has been enrolled before, or is not a valid Ed25519 key")
        if (live is None) != (action is Action.ENROLL):
            raise _refuse(f"{party} {'already has a' if live else 'has no'} valid key")

        def start() -> None:
            if live is not None:
                end(live)
            key = Key(party, statement.role, statement.public_key, position, statement.name)
            self.keys[key.id] = key
            self.parties.setdefault(party, []).append(key)

        return start

    def _prepare_policy(self, policy: Policy) -> Callable[[], None]:
        if self.policy is not None and policy.serial <= self.policy.serial:
            raise _refuse(f"the policy's serial must exceed {self.policy.serial}")
        terms = policy.terms
        named = [(terms.server, Role.SERVER), (terms.witness, Role.WITNESS)]
        named += [(terms.time, Role.TIME), *((name, Role.VALIDATOR) for name in terms.validators)]
        named += [(terms.escrow, Role.ESCROW)] if terms.escrow else []
        for party, role in named:
            if party not in self.parties or self.parties[party][0].role is not role:
                raise _refuse(f"{party} is not enrolled as {role}")

        def adopt() -> None:
            self.policy = policy

        return adopt

    def _prepare_retention(self, order: Hold | Tombstone, position: int) -> Callable[[], None]:
        if order.experiment is not None and order.experiment not in self.charters:
            raise RefusedError(Reason.UNKNOWN_RUN, "the log has no such run")
        if isinstance(order, Hold):
            return lambda: self.holds.update({order.experiment: order})
        if order.experiment is None and (order.round is not None or order.client is None):
            raise _refuse("a tombstone for every run must name a client, and no round")
        if self.is_held(order.experiment):
            raise _refuse("nothing may be erased under a legal hold")
        return lambda: self.tombstones.append((position, order))

    def _prepare_charter(self, charter: Charter, position: int) -> Callable[[], None]:
        if self.policy is None or charter.terms != self.policy.terms:
            raise _refuse("the charter's terms are not the policy's")
        if charter.experiment in self.charters:
            raise _refuse("that run already has a charter")
        key = self.signer(charter.request)
        if key.party != charter.terms.server or key.until is not None:
            raise RefusedError(Reason.KEY_NOT_VALID, "only the server's valid key starts a run")

        def issue() -> None:
            self.charters[charter.experiment] = charter
            self.chartered_at[charter.experiment] = position

        return issue
