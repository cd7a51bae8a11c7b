"""The server's backlog: close each concluded round, enter it in the ledger, end the run.

Rules SRV-8, SRV-9 and SRV-11. `anchoring` takes it from there.
"""

from collections.abc import Callable, Iterable

from flforensics.errors import ForensicsError
from flforensics.records import api
from flforensics.records.base import Reason, RefusedError
from flforensics.records.checks import RoundView, require
from flforensics.records.ledger import (
    Disposed,
    End,
    Event,
    ScreeningOverride,
    Sealed,
    Status,
    Summary,
    Tip,
)
from flforensics.records.rounds import CloseRequest, Opened
from flforensics.roles.anchoring import Anchoring
from flforensics.roles.exchange import Exchange, ask
from flforensics.roles.intake import disposition
from flforensics.roles.server import Server
from flforensics.roles.storage import Table
from flforensics.wire import merkle
from flforensics.wire.cose import Signed

ABORTED, NOT_RECEIVED = (Status.EXCLUDED, Reason.ROUND_ABORTED), (Status.NOT_RECEIVED, None)


class Settlement:
    """Only one may work on a run at a time."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.seals = Table(server.store, "seal", Sealed)
        self.anchoring = Anchoring(server)
        self._sealed = 0
        while self.seals.get(self._sealed + 1) is not None:
            self._sealed += 1

    def advance(self) -> Exchange[bool]:
        """Do what can be done now. True if nothing is left to do, until the server moves on."""
        yield from self.seal_backlog()
        try:
            while (seal := self.unanchored()) is not None:
                yield from self.anchoring.finalize(seal)
        except ForensicsError:
            # What is final must reach the validators, even if the next round is stuck.
            yield from self.anchoring.publish()
            raise
        yield from self.anchoring.publish()
        return self.is_current()

    def seal_backlog(self) -> Exchange[None]:
        server = self.server
        if not server.can_sign():
            yield from server.sync()
        try:
            while self._sealed < server.progress.concluded:
                yield from self._summarise(self._sealed + 1)
        except RefusedError as refusal:
            if refusal.reason is not Reason.TOO_EARLY:
                raise
        progress = server.progress
        if progress.ending is not None and self._sealed == progress.concluded:
            self._seal_run(progress.ending.cause)

    def unanchored(self) -> Signed[Summary | End] | None:
        sealed = self.seals.get(self.anchoring.finalized + 1)
        return sealed.seal if sealed else None

    def is_current(self) -> bool:
        progress = self.server.progress
        return self._sealed == progress.concluded + (progress.ending is not None)

    def _summarise(self, number: int) -> Exchange[None]:
        server = self.server
        opened = yield from server.admitted(number)
        view = server.view(opened.admission.record)
        request = api.Close(server.sign_in(view, CloseRequest(server.experiment, number)))
        closed = yield from ask(server.charter.terms.witness, api.CLOSE, request)
        yield from server.learn(closed.manifest)
        try:
            _check_closed(view, opened, closed)
        except RefusedError:
            held = (entry.witnessed.receipt for entry in server.outcomes[number,].disposed)
            with server.store.transaction():
                server.exhibit(view, closed.manifest, *held)
            raise
        outcome = server.outcomes[number,]
        judged = {entry.disposition.receipt: entry for entry in outcome.disposed}
        unseen = ABORTED if outcome.aborted else NOT_RECEIVED
        disposed = [
            judged.pop(pair.receipt.id, Disposed(pair, disposition(pair, *unseen)))
            for pair in closed.witnessed
        ]
        # What is left has a receipt that the manifest leaves out, which convicts the witness.
        disposed += judged.values()
        index = {entry.disposition.receipt: at for at, entry in enumerate(disposed)}

        def summary(tip: Tip) -> Summary:
            return Summary(
                server.experiment,
                number,
                admission=opened.admission,
                manifest=closed.manifest,
                dispositions=tuple(entry.disposition for entry in disposed),
                unlisted=tuple(entry.witnessed.receipt for entry in judged.values()),
                order=tuple(index[receipt] for receipt in outcome.order),
                refused=len(outcome.refused),
                strategy=server.charter.plan.strategy,
                override=outcome.override,
                aborted=outcome.aborted,
                model=outcome.model,
                registry_length=server.directory.length,
                ledger_length=tip.length,
                ledger_tip=tip.hash,
                time_us=server.means.clock_us(),
            )

        override = [ScreeningOverride()] if outcome.override else []
        self.enter(view, [opened, *outcome.refused, *disposed, *override], summary)

    def _seal_run(self, cause: bytes | None) -> None:
        server, last = self.server, self._sealed
        model, time_us = server.output(last), server.means.clock_us()
        head = (server.experiment, last + 1, cause is not None, cause, model)
        view = self.anchoring.view(last + 1)
        self.enter(view, [], lambda tip: End(*head, tip.length, tip.hash, time_us))

    def enter(
        self, view: RoundView, events: Iterable[Event], seal_at: Callable[[Tip], Summary | End]
    ) -> None:
        """Append a round's entries and the record that seals them: all, or nothing."""
        server, number = self.server, view.round
        before = self.seals.get(number - 1)
        tip = Tip.after(before.seal) if before else Tip.genesis(server.experiment)

        def append(event: Event) -> Tip:
            row, extended = tip.extend(number, event)
            server.archive.put(row, server.experiment, number, tip.length)
            if isinstance(event, Disposed):
                server.index_entry(number, event.disposition.client, tip.length)
            return extended

        with server.store.transaction():
            for event in events:
                tip = append(event)
            seal: Signed[Summary | End] = server.sign_in(view, seal_at(tip))
            append(Sealed(seal))
            self.seals.put(Sealed(seal), number)
        self._sealed = number


def _check_closed(view: RoundView, opened: Opened, closed: api.Closed) -> None:
    """Whatever we put in the ledger will be held against us, so check all of it first."""
    view.author(closed.manifest)
    manifest, invited = closed.manifest.record, frozenset(opened.opening.record.invited)
    for pair in closed.witnessed:
        view.check_commitment(pair.commitment, opened.admission.record, invited)
        view.check_witnessed(pair)
    ids = [pair.receipt.id for pair in closed.witnessed]
    listed = (opened.admission.id, len(ids), merkle.root_of(ids))
    complete = listed == (manifest.admission, manifest.size, manifest.root)
    require(complete and len(set(ids)) == len(ids), "the witness's receipts are not its manifest")
