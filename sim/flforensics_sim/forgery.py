"""What a dishonest server can do to its ledger, with no key but its own."""

from dataclasses import dataclass, replace

from flforensics.records.ledger import (
    Disposed,
    Disposition,
    End,
    Event,
    LedgerEntry,
    LedgerRow,
    Sealed,
    Status,
    Summary,
    Tip,
)
from flforensics.records.registry import Charter
from flforensics.roles.server import Server
from flforensics.roles.storage import MemoryStore, Store, key
from flforensics.stores.federation import Federation
from flforensics.wire import cbor, cose
from flforensics.wire.cose import R, Signed


@dataclass
class Page:
    """One round of the ledger: its entries, and what is to be signed for them."""

    events: list[Event]
    record: Summary | End
    seal: Signed[Summary | End] | None = None

    @property
    def disposed(self) -> list[Disposed]:
        return [event for event in self.events if isinstance(event, Disposed)]

    @property
    def used(self) -> list[Disposed]:
        return [entry for entry in self.disposed if entry.disposition.status is Status.USED]

    def swap(self, entry: Event, *replacements: Event) -> None:
        at = self.events.index(entry)
        self.events[at : at + 1] = replacements

    def amend(self, entry: Disposed, **changes: object) -> None:
        self.swap(entry, entry.replace(disposition=entry.disposition.replace(**changes)))

    def retell(self) -> None:
        """Make the summary agree with the entries."""
        if isinstance(self.record, Summary):
            told: tuple[Disposition, ...] = tuple(entry.disposition for entry in self.disposed)
            order = tuple(at for at, d in enumerate(told) if d.status is Status.USED)
            self.record = self.record.replace(dispositions=told, order=order)


def copy_of_store(store: Store) -> MemoryStore:
    """Without the retained models."""
    copy, chunks = MemoryStore(), key("chunk")
    copy.rows.update(row for row in store.scan(b"") if not row[0].startswith(chunks))
    return copy


def copy_of_server(federation: Federation, charter: Charter) -> Server:
    with federation.run(charter.terms.server, federation.charter_path(charter), "reader") as means:
        return Server(replace(means, store=copy_of_store(means.store)))


def stored_rows(server: Server, number: int) -> list[LedgerRow]:
    return list(server.archive.scan(LedgerRow, server.experiment, number))


def read_ledger(server: Server) -> list[Page]:
    pages: list[Page] = []
    while rows := stored_rows(server, len(pages) + 1):
        *events, sealed = (LedgerEntry.decode(row.entry).event for row in rows)
        assert isinstance(sealed, Sealed)
        pages.append(Page(events, sealed.seal.record, sealed.seal))
    return pages


def store_rows(server: Server, number: int, rows: list[LedgerRow]) -> None:
    server.archive.items.clear(server.experiment, number, LedgerRow.tag)
    for index, row in enumerate(rows):
        server.archive.put(row, server.experiment, number, index)


def write_ledger(server: Server, pages: list[Page], resign: bool) -> None:
    """Store the pages under fresh hashes; with `resign`, under fresh signatures too."""
    tip = Tip.genesis(server.experiment)
    for number, page in enumerate(pages, start=1):
        rows = []
        for event in page.events:
            row, tip = tip.extend(number, event)
            rows.append(row)
        record = page.record.replace(ledger_length=tip.length, ledger_tip=tip.hash)
        if page.seal is None or (resign and record != page.seal.record):
            page.seal = server.sign(record)
        row, tip = tip.extend(number, Sealed(page.seal))
        store_rows(server, number, [*rows, row])


def with_payload(signed: Signed[R], **changes: object) -> Signed[R]:
    """Other content under the old signature, which no longer fits it."""
    protected, _, _, signature = cbor.decode(signed.raw, list)
    payload = signed.record.replace(**changes).encode()
    return cose.parse(cbor.encode([protected, {}, payload, signature]), type(signed.record))
