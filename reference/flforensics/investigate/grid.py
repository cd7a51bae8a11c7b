"""What became of each client in each round, at one byte a cell."""

from bisect import bisect_left
from collections.abc import Iterator
from enum import IntEnum

from flforensics.audit import Finding, Strength
from flforensics.investigate.facts import Facts
from flforensics.records.rounds import Opening, Refusal

# Added to a cell's state.
FLAGGED, IN_FINDING = 16, 32


class State(IntEnum):
    """In rising order of concern."""

    NOT_INVITED = 0
    USED = 1
    ABSENT = 2
    EXCLUDED = 3
    REFUSED = 4
    REJECTED = 5
    NOT_RECEIVED = 6
    UNACCOUNTED = 7
    UNBACKED = 8


def states(facts: Facts) -> Iterator[tuple[str, int]]:
    """A client's last cell is the one that stands."""
    docket = facts.docket
    for opening in docket.all(Opening):
        yield from ((client, State.ABSENT) for client in opening.record.invited)
    refusals = (signed.record for signed in docket.all(Refusal))
    yield from ((refusal.client, State.REFUSED) for refusal in refusals if refusal.client)
    yield from ((told.client, State.UNBACKED) for told in facts.unbacked)
    for each in facts.handled:
        told = each.disposition
        cell = State[told.status.name] + FLAGGED * told.flagged if told else State.UNACCOUNTED
        yield each.client, cell


class Grid:
    def __init__(self) -> None:
        self.rounds: list[int] = []
        self._rows: dict[str, bytearray] = {}

    def add_round(self, number: int, cells: dict[str, int]) -> None:
        self.rounds.append(number)
        for client, cell in cells.items():
            self._reach(client, len(self.rounds))[-1] = cell

    def _reach(self, client: str, length: int) -> bytearray:
        row = self._rows.setdefault(client, bytearray())
        row.extend(bytes(max(0, length - len(row))))
        return row

    def mark(self, finding: Finding) -> None:
        client, number = finding.client or finding.party, finding.round
        if client not in self._rows or number is None or finding.strength is Strength.STATISTICAL:
            return
        column = bisect_left(self.rounds, number)
        if self.rounds[column : column + 1] == [number]:
            self._reach(client, column + 1)[column] |= IN_FINDING

    @property
    def clients(self) -> list[str]:
        """With client-2 before client-10."""
        return sorted(self._rows, key=lambda name: (name.rstrip("0123456789"), len(name), name))

    def row(self, client: str) -> bytes:
        return bytes(self._rows.get(client, b"")).ljust(len(self.rounds), b"\0")
