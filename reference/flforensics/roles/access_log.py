"""A custodian's chained log of access decisions, and the witness's copy of it (ACC-2, ACC-3)."""

from collections.abc import Callable

from flforensics.records import api
from flforensics.records.access import Countersignature, Decision
from flforensics.records.base import Level, Reason, RefusedError
from flforensics.records.checks import require
from flforensics.records.directory import Directory
from flforensics.roles.exchange import Exchange, ask
from flforensics.roles.storage import Store, Table
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO
from flforensics.wire.schema import Struct


class Logged(Struct):
    decision: Signed[Decision]


class Chain:
    def __init__(self, store: Store, custodian: str) -> None:
        self._store, self._custodian = store, custodian
        self._rows, self._last = Table(store, "access", Logged), Table(store, "access-end", Logged)

    def next_link(self) -> tuple[int, bytes]:
        last = self._last.get(self._custodian)
        return (last.decision.record.position + 1, last.decision.id) if last else (1, ZERO)

    def at(self, position: int) -> Signed[Decision] | None:
        row = self._rows.get(self._custodian, position)
        return row.decision if row else None

    def append(self, signed: Signed[Decision]) -> None:
        link = (signed.record.position, signed.record.previous)
        require(link == self.next_link(), "the access log forks or skips", Reason.EQUIVOCATION)
        with self._store.transaction():
            self._rows.put(Logged(signed), self._custodian, signed.record.position)
            self._last.put(Logged(signed), self._custodian)

    def decisions(self) -> list[Signed[Decision]]:
        return [row.decision for row in self._rows.scan(self._custodian)]


def every_decision(store: Store) -> list[Signed[Decision]]:
    """By custodian, each in order."""
    return [row.decision for row in Table(store, "access", Logged).scan()]


class AccessLog:
    """An export never waits for the witness: what it has not countersigned is sent next time."""

    def __init__(
        self, store: Store, custodian: str, sign: Callable[[Decision], Signed[Decision]]
    ) -> None:
        self._store, self._custodian, self._sign = store, custodian, sign
        self.chain = Chain(store, custodian)
        self._countersigned = Table(store, "countersigned", api.Countersigned)

    def decide(
        self, experiment: bytes, recipient: str | None, level: Level, granted: bool, time_us: int
    ) -> Signed[Decision]:
        with self._store.transaction():
            decision = Decision(
                *self.chain.next_link(), experiment, recipient, level, granted, time_us
            )
            self.chain.append(signed := self._sign(decision))
        return signed

    @property
    def countersigned(self) -> int:
        held = self._countersigned.get()
        return held.countersignature.record.position if held else 0

    def send(self, witness: str, directory: Directory) -> Exchange[None]:
        while page := tuple(
            filter(
                None,
                map(self.chain.at, range(self.countersigned + 1, self.countersigned + api.PAGE)),
            )
        ):
            answer = yield from ask(witness, api.COUNTERSIGN, api.Countersign(page))
            signed, last = answer.countersignature, page[-1]
            said = (signed.record.custodian, signed.record.position, signed.record.decision)
            ours = (self._custodian, last.record.position, last.id)
            if directory.signer(signed).party != witness or said != ours:
                raise RefusedError(Reason.MISMATCH, "the witness countersigned something else")
            self._countersigned.put(answer)


def take_copy(
    store: Store, directory: Directory, decisions: tuple[Signed[Decision], ...], time_us: int
) -> Countersignature:
    """The witness's half. A custodian that rewrites or shortens its log is refused from then on."""
    custodian = directory.custodian(decisions[0])
    chain = Chain(store, custodian)
    with store.transaction():
        for signed in decisions:
            require(directory.custodian(signed) == custodian, "two custodians' decisions")
            held = chain.at(signed.record.position)
            if held is None or held.id != signed.id:
                chain.append(signed)
    return Countersignature(custodian, decisions[-1].record.position, decisions[-1].id, time_us)
