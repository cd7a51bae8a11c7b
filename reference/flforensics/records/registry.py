"""Step 0: keys, policy and charters, and the log that lists them."""

from enum import StrEnum
from typing import Annotated

from flforensics.errors import DecodeError
from flforensics.records.base import MAX_ROUNDS, MAX_VALIDATORS, SECOND_US, Party, Role
from flforensics.records.retention import Hold, Tombstone
from flforensics.wire.cose import Record, Signed
from flforensics.wire.schema import Digest, Id, Limit, Struct, Text, Uint

# In a plan: the least number of clients that a round which changes the model invites (SRV-15).
MIN_INVITED_SETTING = "flf.min_invited"

DurationUs = Annotated[int, Limit(0, 366 * 86_400 * SECOND_US)]


class Action(StrEnum):
    ENROLL = "enroll"
    ROTATE = "rotate"
    REVOKE = "revoke"
    LOST = "lost"


class KeyStatement(Record, author=Role.AUTHORITY):
    """`public_key` starts (enroll, rotate) or ends (revoke, lost) as the party's key."""

    action: Action
    party: Party
    role: Role
    public_key: Digest
    name: Digest | None = None
    compromised_since: Uint | None = None


class Possession(Record, author="applicant"):
    """Signed by the new key itself: nobody can have another's key enrolled as their own."""

    authority: Digest
    party: Party
    role: Role
    public_key: Digest


_NAMED_IN_TERMS = frozenset({Role.SERVER, Role.WITNESS, Role.TIME, Role.ESCROW})


class Terms(Struct):
    """What the authority fixes for every run."""

    server: Party
    witness: Party
    time: Party
    validators: Annotated[tuple[Party, ...], Limit(1, MAX_VALIDATORS)]
    quorum: Uint
    skew_us: DurationUs = 5 * SECOND_US
    shortest_window_us: DurationUs = 10 * SECOND_US
    longest_window_us: DurationUs = 7 * 86_400 * SECOND_US
    anchor_deadline_us: DurationUs = 300 * SECOND_US
    fewest_survivors: Annotated[int, Limit(1, 65_536)] = 2
    retention_days: Annotated[int, Limit(0, 36_600)] = 365  # with 0, no model is retained
    loss_step_ppm: Annotated[int, Limit(1, 10**9)] = 100
    margin_ppb: Annotated[int, Limit(1, 10**8)] = 10_000
    readers: Annotated[tuple[Role, ...], Limit(0, 16)] = (
        Role.AUTHORITY,
        Role.AUDITOR,
        Role.INVESTIGATOR,
        Role.ADMIN,
    )
    # The root certificate, in DER, of an RFC 3161 authority that stamps every anchor too.
    rfc3161_root: Annotated[bytes, Limit(1, 16_384)] | None = None
    escrow: Party | None = None

    def check(self) -> None:
        count = len(self.validators)
        if len(set(self.validators)) != count or count % 3 != 1:
            raise DecodeError("there must be 3f+1 different validators: 1, 4, 7, ...")
        if self.quorum != quorum_of(count):
            raise DecodeError(f"the quorum of {count} validators is {quorum_of(count)}")
        if self.shortest_window_us > self.longest_window_us:
            raise DecodeError("the shortest round window exceeds the longest")

    def allows(self, party: str, role: Role) -> bool:
        if role in _NAMED_IN_TERMS:
            return bool(party == getattr(self, role))
        return party in self.validators or role is not Role.VALIDATOR

    def deadline_us(self, opened_us: int, wanted_us: int) -> int:
        """The server's deadline, moved into the permitted window (WIT-3)."""
        earliest, latest = opened_us + self.shortest_window_us, opened_us + self.longest_window_us
        return max(earliest, min(latest, wanted_us))


def quorum_of(validators: int) -> int:
    return validators - validators // 3


class Policy(Record, author=Role.AUTHORITY):
    serial: Uint
    terms: Terms


class Setting(Struct):
    name: Text
    value: Text


class Plan(Struct):
    """What the server chooses for one run."""

    strategy: Text
    settings: Annotated[tuple[Setting, ...], Limit(0, 256)]
    rounds: Annotated[int, Limit(0, MAX_ROUNDS)]
    initial_model: Digest
    detector: Text | None
    screening: bool

    def check(self) -> None:
        if self.screening and self.detector is None:
            raise DecodeError("screening needs a detector")

    def setting(self, name: str) -> str | None:
        return next((setting.value for setting in self.settings if setting.name == name), None)


class RunRequest(Record, author=Role.SERVER):
    nonce: Id
    plan: Plan


class Charter(Record, author=Role.REGISTRY):
    experiment: Id
    request: Signed[RunRequest]
    terms: Terms

    @property
    def plan(self) -> Plan:
        return self.request.record.plan


class RegistryEvent(Record, author=Role.REGISTRY):
    position: Uint
    previous: Digest
    time_us: Uint
    statement: Signed[KeyStatement | Policy | Charter | Hold | Tombstone]


class Hello(Record, author=Role.CLIENT):
    """Shows the server which client is at the far end of a connection."""

    challenge: Digest
