"""A server that changes its records: before or after anchoring, with or without re-signing."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Literal

from flforensics.records.base import Reason
from flforensics.records.ledger import (
    Disposed,
    End,
    ScreeningOverride,
    Status,
    Summary,
)
from flforensics.roles.server import Server
from flforensics_sim import changes, forgery
from flforensics_sim.actors import Adversary
from flforensics_sim.forgery import Page
from flforensics_sim.truth import Outcome, never


class Forger(Adversary, abstract=True):
    @property
    def server(self) -> Server:
        server: Server = self.node.party
        return server

    @property
    def clients(self) -> list[str]:
        return self.stage.clients

    def claim(self, number: int) -> bool:
        """Two changes to one round could undo each other."""
        return self.truth.touched.setdefault(number, self) is self

    def rewrite(self, pages: list[Page], resign: bool) -> None:
        before = [page.seal for page in pages]
        forgery.write_ledger(self.server, pages, resign)
        for number, (page, old) in enumerate(zip(pages, before, strict=True), start=1):
            if page.seal is not None and page.seal != old:
                self.truth.seals[number].append(page.seal.raw)
                self.supersede(number)

    def supersede(self, number: int) -> None:
        """An unsigned change to this round is now signed, or gone: the new deed is what counts."""
        for deed in self.truth.deeds:
            if (deed.outcome, deed.party, deed.round) == (Outcome.ALTERED, self.party, number):
                deed.observed = never


class Tampering(Forger, abstract=True):
    when: Literal["before", "after"] = "before"
    resign: bool = True

    # Whether the re-signed summary alone shows the change; if not, the entries are needed too.
    retold: ClassVar[bool] = True
    rehashed: ClassVar[bool] = True

    @classmethod
    def variants(cls) -> Iterator[tuple[str, Mapping[str, Any]]]:
        for when in ("before", "after"):
            yield f"-{when}-signed", {"when": when, "resign": True}
            yield f"-{when}-unsigned", {"when": when, "resign": False}

    def describe(self) -> str:
        signing = "and signs the result" if self.resign else "with no new signature"
        return f"{super().describe()[:-1]}, {self.when} anchoring, {signing}."

    def required(self) -> Outcome:
        return Outcome.PROVEN if self.resign else Outcome.ALTERED

    def change(self, page: Page, entry: Disposed) -> bool | None:
        """Change the page, given one of its used entries. Return False if that cannot be done."""

    def _apply(self, page: Page) -> str | None:
        if page.record.round != self.round or not page.used or not self.claim(self.round):
            return None
        entry = self.rng.choice(page.used)
        if self.change(page, entry) is False:
            return None
        if self.resign and self.retold:
            page.retell()
        return entry.disposition.client

    def draft(self, page: Page) -> Callable[[], object] | None:
        if self.when == "after" or page.record.round != self.round:
            return None
        if not self.resign:
            return self._change_stored
        client = self._apply(page)
        return None if client is None else lambda: self.confess(page, client)

    def after_run(self) -> None:
        if self.when == "after" and self.round in self.truth.certified_us:
            self._change_stored()

    def _change_stored(self) -> None:
        pages = forgery.read_ledger(self.server)
        if len(pages) < self.round:
            return
        page, rows = pages[self.round - 1], forgery.stored_rows(self.server, self.round)
        events = list(page.events)
        if (client := self._apply(page)) is None:
            return
        if self.resign or self.rehashed:
            self.rewrite(pages, self.resign)
        else:
            moved = [rows[events.index(event)] for event in page.events]
            forgery.store_rows(self.server, self.round, [*moved, rows[-1]])
        self.confess(page, client)

    def confess(self, page: Page, client: str) -> None:
        text = f"the server changes its record of {client} in round {self.round}"
        if not self.resign or page.seal is None:
            self.did(text, self.required())
            return
        rows = forgery.stored_rows(self.server, self.round)
        proof = [page.seal.raw] if self.retold else [row.entry for row in rows]
        self.did(text, self.required(), observed=lambda: self.truth.surfaced(*proof))


class Delete(Tampering):
    """The server deletes a client's entry."""

    rehashed = False
    change = changes.delete


class Rewrite(Tampering):
    """The server puts another update digest in a commitment, and rehashes the chain."""

    retold = False
    change = changes.rewrite


class Reorder(Tampering):
    """The server swaps two entries."""

    rehashed = False
    change = changes.reorder


class Duplicate(Tampering):
    """The server enters one update twice."""

    change = changes.duplicate


class Fabricate(Tampering):
    """The server invents an update, with a commitment and a receipt under a made-up key."""

    change = changes.fabricate


class SubstituteSignature(Tampering):
    """The server puts another signature on a client's commitment."""

    retold = False
    change = changes.substitute_signature


class ReplayEntry(Tampering):
    """The server enters an update from the round before once more."""

    earliest_round = 2
    change = changes.replay_entry


class AlterTimestamp(Tampering):
    """The server backdates a receipt."""

    retold = False
    change = changes.alter_timestamp


class AlterSummary(Tampering):
    """The server names another model as a round's output."""

    def change(self, page: Page, entry: Disposed) -> None:
        changes.alter_summary(self, page, entry)
        if page.seal is not None and not self.resign:
            page.seal = forgery.with_payload(page.seal, model=page.record.model)

    def confess(self, page: Page, client: str) -> None:
        text, seal = f"the server changes the output of round {self.round}", page.seal
        if not self.resign or self.when == "after" or seal is None:
            super().confess(page, client)
            return
        # The only summary there is: the lie shows when the next record names the true model.
        truth, after = self.truth, self.round + 1
        self.did(
            text,
            Outcome.PROVEN,
            round=after,
            observed=lambda: (
                truth.surfaced(seal.raw) and any(map(truth.surfaced, truth.bases[after]))
            ),
        )


class Reweight(Tampering):
    """The server gives an update another sample count."""

    def change(self, page: Page, entry: Disposed) -> None:
        page.amend(entry, samples=self.rng.randbytes(32))


class Excuse(Tampering, abstract=True):
    """Lies that only exist once signed."""

    @classmethod
    def variants(cls) -> Iterator[tuple[str, Mapping[str, Any]]]:
        yield "", {}

    def describe(self) -> str:
        return Adversary.describe(self)


class InventExclusion(Excuse):
    """The server says that it screened out an update that its detector had not flagged."""

    def change(self, page: Page, entry: Disposed) -> None:
        page.amend(entry, status=Status.EXCLUDED, reason=Reason.SCREENED, flagged=False)


class AbuseOverride(Excuse):
    """The server declares a screening override, to use flagged updates, though none is due."""

    def change(self, page: Page, entry: Disposed) -> bool:
        if not isinstance(page.record, Summary) or page.record.override:
            return False
        for other in page.disposed:
            if other.disposition.reason is Reason.SCREENED:
                page.amend(other, status=Status.USED, reason=None)
        page.events.append(ScreeningOverride())
        page.record = page.record.replace(override=True)
        return True


class CutOff(Forger):
    """The server drops the last rounds from its ledger."""

    resign: bool = False

    @classmethod
    def variants(cls) -> Iterator[tuple[str, Mapping[str, Any]]]:
        yield "-unsigned", {}
        yield "-signed", {"resign": True}

    def describe(self) -> str:
        return super().describe() + " It signs a new, earlier end record." * self.resign

    def required(self) -> Outcome:
        return Outcome.PROVEN if self.resign else Outcome.ALTERED

    def after_run(self) -> None:
        pages, truth, number = forgery.read_ledger(self.server), self.truth, self.round
        if len(pages) < number or not isinstance(pages[number - 1].record, Summary):
            return
        for dropped in range(number, len(pages) + 1):
            self.server.archive.items.clear(self.server.experiment, dropped)
            self.supersede(dropped)
        text = f"the server drops everything from round {number} on"
        if not self.resign:
            self.did(text, Outcome.ALTERED, observed=lambda: truth.is_final(number))
            return
        model, now_us = self.server.output(number - 1), self.node.clock_us()
        end = Page([], End(self.server.experiment, number, True, None, model, 0, model, now_us))
        self.rewrite([*pages[: number - 1], end], resign=True)
        seal, truth.ended = truth.seals[number].pop(), True
        self.did(text, Outcome.PROVEN, observed=lambda: truth.filed(seal))
