"""What really happened in a run. Only the simulator knows it; the auditor never sees it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from flforensics.records import api
from flforensics.records.anchors import Vote
from flforensics.records.ledger import End, Summary
from flforensics.records.rounds import Witnessed
from flforensics.roles.exchange import Call
from flforensics.wire import cose
from flforensics.wire.cose import Signed


class Outcome(StrEnum):
    """What an audit must make of a deed."""

    PROVEN = "proven"
    ALTERED = "altered"
    DISPUTED = "disputed"
    MISSING = "missing"
    STATISTICAL = "statistical"
    REFUSED = "refused"  # recorded, and kept out of the model
    LISTED = "listed"  # not observable, but the client is listed as invited and absent
    NONE = "none"  # harmless, or not observable


def _always() -> bool:
    return True


def never() -> bool:
    return False


@dataclass
class Deed:
    """`observed` is asked at the end: did the traces reach an honest party, or the files?"""

    actor: str
    outcome: Outcome
    party: str | None
    round: int | None
    client: str | None = None
    observed: Callable[[], bool] = _always


@dataclass
class Conclusion:
    """What the server's training loop did with a round."""

    accepted: set[str]
    flagged: set[str]
    received: set[str]  # whose witnessed commitment came with their reply
    replied: set[str]


@dataclass
class Truth:
    dishonest: set[str] = field(default_factory=set)
    deeds: list[Deed] = field(default_factory=list)
    timeline: list[tuple[float, str]] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    # From the wire.
    witnessed: dict[tuple[int, str], Witnessed] = field(default_factory=dict)
    listed: dict[int, set[str]] = field(default_factory=dict)
    complaints: set[tuple[int, str, str]] = field(default_factory=set)
    closed_us: dict[int, int] = field(default_factory=dict)
    votes: dict[int, dict[bytes, dict[str, int]]] = field(default_factory=lambda: defaultdict(dict))
    vote_records: dict[tuple[bytes, str], bytes] = field(default_factory=dict)  # by anchor, voter
    # From the parties.
    conclusions: dict[int, Conclusion] = field(default_factory=dict)
    seals: dict[int, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    bases: dict[int, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    certified_us: dict[int, int] = field(default_factory=dict)
    opened: int = 0
    ended: bool = False
    spoiled: bool = False  # a file is absent or stale, so other deeds may not show
    has_replay_gap: bool = False  # a tombstone or the plan may make a replay leave out rounds
    not_before_us: int | None = None  # the audit's argument
    invited: dict[int, tuple[str, ...]] = field(default_factory=dict)
    role_errors: list[str] = field(default_factory=list)  # what an honest party had to refuse
    finalized: dict[str, int] = field(default_factory=dict)
    forbidden: set[tuple[int, str]] = field(default_factory=set)  # must not enter the model
    excuses: set[str] = field(default_factory=set)  # why a dispute would be no false alarm
    touched: dict[int, object] = field(default_factory=dict)  # who has tampered with a round
    _seen: list[bytes] = field(default_factory=list)

    def saw(self, party: str, message: bytes) -> None:
        """A custodian has dealt with a message to the end. What a client saw is in its file."""
        if party not in self.dishonest and not party.startswith("client-"):
            self._seen.append(message)

    def reached(self, record: bytes) -> bool:
        return any(record in message for message in self._seen)

    def filed(self, record: bytes) -> bool:
        return any(record in content for content in self.files.values())

    def surfaced(self, *records: bytes) -> bool:
        return all(self.filed(record) or self.reached(record) for record in records)

    def is_summarised(self, number: int) -> bool:
        """A forged end record can take a summary's place, and tells nothing of the round."""
        seals = (cose.parse(raw, Summary, End) for raw in self.seals.get(number, ()))
        return any(seal.of(Summary) and self.surfaced(seal.raw) for seal in seals)

    def accountable(self, number: int) -> set[str]:
        """The clients for whose receipts a summary of a round that was not aborted must answer."""
        known = number in self.conclusions and self.is_summarised(number)
        return self.listed[number] if known else set()

    def is_final(self, number: int) -> bool:
        return any(n >= number for v, n in self.finalized.items() if v not in self.dishonest)

    def voted(self, validator: str, vote: Signed[Vote], now_us: int) -> None:
        voters = self.votes[vote.record.round].setdefault(vote.record.anchor, {})
        voters.setdefault(validator, now_us)
        self.vote_records.setdefault((vote.record.anchor, validator), vote.raw)

    def count_late_votes(self, number: int, anchor: bytes, deadline_us: int) -> int:
        """Count votes cast after `deadline_us`, except those that their own author destroyed."""
        return sum(
            voter not in self.dishonest or self.filed(self.vote_records[anchor, voter])
            for voter, time_us in self.votes[number][anchor].items()
            if time_us > deadline_us
        )

    def tap(self, call: Call, answer: bytes, now_us: int) -> None:
        """Note a service's answer as it leaves, whether or not it will arrive."""
        match call.endpoint:
            case api.COMMIT.name:
                pair = Witnessed.decode(answer)
                self.witnessed[pair.receipt.record.round, pair.receipt.record.client] = pair
            case api.CLOSE.name:
                closed = api.Closed.decode(answer)
                manifest = closed.manifest.record
                self.listed[manifest.round] = {p.receipt.record.client for p in closed.witnessed}
                self.closed_us[manifest.round] = manifest.closed_us
            case api.ENDORSE.name:
                token = api.Endorse.decode(call.body).token.record
                self.closed_us.setdefault(token.round, token.time_us)
            case api.COMPLAIN.name:
                complaint = api.Complain.decode(call.body).complaint.record
                if complaint.client in self.invited.get(complaint.round, ()):
                    self.complaints.add((complaint.round, complaint.client, complaint.reason))
            case api.CANVASS.name:
                if vote := api.Ballot.decode(answer).vote:
                    self.voted(call.party, vote, now_us)
