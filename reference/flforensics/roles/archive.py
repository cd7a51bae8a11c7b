"""The evidence that a party keeps, in the order in which it exports it."""

from collections.abc import Iterator
from typing import TypeVar

from flforensics.records.base import RoundRecord
from flforensics.records.evidence import Body, Item, Kept
from flforensics.records.rounds import Receipt
from flforensics.roles.storage import KeyPart, Store, Table
from flforensics.wire.cose import Signed

R = TypeVar("R", bound=RoundRecord)
B = TypeVar("B", bound=Body)


class Archive:
    """Items by run, round and slot. A party's main record of a type has the type's tag as slot."""

    def __init__(self, store: Store) -> None:
        self.items = Table(store, "evidence", Item)

    def put(self, body: Body, experiment: bytes, round_: int, *slot: KeyPart) -> None:
        self.items.put(Item(round_, body), experiment, round_, body.tag, *slot)

    def get(self, cls: type[B], experiment: bytes, round_: int, *slot: KeyPart) -> B | None:
        item = self.items.get(experiment, round_, cls.tag, *slot)
        return item.body if item is not None and isinstance(item.body, cls) else None

    def scan(self, cls: type[B], experiment: bytes, round_: int, *slot: KeyPart) -> Iterator[B]:
        items = self.items.scan(experiment, round_, cls.tag, *slot)
        return (item.body for item in items if isinstance(item.body, cls))

    def keep(self, signed: Signed[RoundRecord], *slot: KeyPart) -> None:
        record = signed.record
        self.put(Kept(signed), record.experiment, record.round, record.tag, *slot)

    def kept(
        self, cls: type[R], experiment: bytes, round_: int, *slot: KeyPart
    ) -> Signed[R] | None:
        kept = self.get(Kept, experiment, round_, cls.tag, *slot)
        return kept.record.of(cls) if kept else None

    def exhibit(self, signed: Signed[RoundRecord], author: str) -> None:
        """Keep what may prove a deviation. Two answers prove it, so a third is not kept."""
        record = signed.record
        about = record.client if isinstance(record, Receipt) else author
        slot = (record.experiment, record.round, record.tag, "exhibit", about)
        held = [kept.record.record for kept in self.scan(Kept, *slot)]
        claims = [other.claim() for other in held if isinstance(other, RoundRecord)]
        if len(claims) < 2 and record.claim() not in claims:
            self.keep(signed, "exhibit", about, len(claims))
