"""The requests that services answer, whatever carries them."""

from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

from flforensics.records.access import Countersignature, Decision
from flforensics.records.anchors import Anchor, Certificate, Endorsement, Proposal, Vote
from flforensics.records.base import MAX_CLIENTS, Level, Party, Reason, Round
from flforensics.records.ledger import Disposition, End, Summary
from flforensics.records.registry import KeyStatement, Policy, RegistryEvent, RunRequest
from flforensics.records.retention import Hold, Tombstone
from flforensics.records.rounds import (
    Admission,
    CloseRequest,
    Commitment,
    Complaint,
    Manifest,
    Opened,
    Opening,
    Subjects,
    TimeToken,
    Witnessed,
)
from flforensics.wire.cose import Record, Signed
from flforensics.wire.schema import Digest, Id, Limit, Struct, Text, Uint

PAGE = 1024
PART_BYTES, MAX_PARTS = 4 << 20, 4096
CERTIFICATE_PAGE = 64

Q = TypeVar("Q", bound=Struct)
A = TypeVar("A", bound=Struct)


@dataclass(frozen=True, eq=False)
class Endpoint(Generic[Q, A]):
    name: str
    request: type[Q]
    answer: type[A]


class Problem(Struct):
    """The answer to a refused request."""

    reason: Reason
    message: Text


class Done(Struct):
    pass


class LogQuery(Struct):
    after: Uint


class LogPage(Struct):
    events: Annotated[tuple[Signed[RegistryEvent], ...], Limit(0, PAGE)]


class Register(Struct):
    statement: Signed[KeyStatement | Policy | RunRequest | Hold | Tombstone]


class Registered(Struct):
    event: Signed[RegistryEvent]


class Stamp(Struct):
    experiment: Id
    round: Round
    registry_position: Uint
    subjects: Subjects


class Stamped(Struct):
    token: Signed[TimeToken]


class Open(Struct):
    opening: Signed[Opening]


class Commit(Struct):
    commitment: Signed[Commitment]


class Close(Struct):
    request: Signed[CloseRequest]


class Closed(Struct):
    manifest: Signed[Manifest]
    witnessed: Annotated[tuple[Witnessed, ...], Limit(0, MAX_CLIENTS)]


class Endorse(Struct):
    seal: Signed[Summary | End]
    anchor: Signed[Anchor]
    token: Signed[TimeToken]


class Endorsed(Struct):
    endorsement: Signed[Endorsement]


class Complain(Struct):
    complaint: Signed[Complaint]


class Canvass(Struct):
    """Certificates that a validator may lack, and perhaps the next proposal."""

    experiment: Id
    certificates: Annotated[tuple[Certificate, ...], Limit(0, CERTIFICATE_PAGE)]
    proposal: Proposal | None


class Ballot(Struct):
    finalized: Uint
    vote: Signed[Vote] | None


class RoundQuery(Struct):
    experiment: Id
    round: Round


class Finality(Struct):
    certificate: Certificate | None


class StandingQuery(RoundQuery):
    client: Party


class Standing(Struct):
    """A client's disposition in the endorsed summary, if it has one, with its inclusion proof."""

    disposition: Disposition | None
    index: Uint
    proof: Annotated[tuple[Digest, ...], Limit(0, 32)]


class EvidenceQuery(Struct):
    experiment: Id
    level: Level = Level.AUDITOR


class Countersign(Struct):
    decisions: Annotated[tuple[Signed[Decision], ...], Limit(1, PAGE)]


class Countersigned(Struct):
    countersignature: Signed[Countersignature]


class Part(Struct):
    data: Annotated[bytes, Limit(1, PART_BYTES)]
    is_last: bool


class Deposit(Struct):
    admission: Signed[Admission]
    client: Party
    index: Annotated[int, Limit(0, MAX_PARTS - 1)]
    part: Part


class Withdraw(RoundQuery):
    client: Party
    index: Uint


class Request(Record, author="caller"):
    """Signs one HTTP request (HTTP-2)."""

    party: Party
    endpoint: Text
    body: Digest
    nonce: Id
    time_us: Uint


LOG = Endpoint("log", LogQuery, LogPage)
REGISTER = Endpoint("register", Register, Registered)
STAMP = Endpoint("stamp", Stamp, Stamped)
OPEN = Endpoint("open", Open, Opened)
COMMIT = Endpoint("commit", Commit, Witnessed)
CLOSE = Endpoint("close", Close, Closed)
ENDORSE = Endpoint("endorse", Endorse, Endorsed)
COMPLAIN = Endpoint("complain", Complain, Done)
CANVASS = Endpoint("canvass", Canvass, Ballot)
FINALITY = Endpoint("finality", RoundQuery, Finality)
STANDING = Endpoint("standing", StandingQuery, Standing)
EVIDENCE = "evidence"  # takes an `EvidenceQuery`, and answers with a file
COUNTERSIGN = Endpoint("countersign", Countersign, Countersigned)
DEPOSIT = Endpoint("deposit", Deposit, Done)
WITHDRAW = Endpoint("withdraw", Withdraw, Part)
