"""The server: opens rounds and stores what became of them (SRV-1 to SRV-3, SRV-11, SRV-14).

A server serves one run. `intake` judges a round's replies. `settlement` then writes the ledger
and gets it anchored, at its own pace: training never waits for it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby

from flforensics.errors import InputError
from flforensics.records import api
from flforensics.records.base import MAX_CLIENTS, REGISTRY, Level, Reason, RefusedError, Role
from flforensics.records.base import Party as Pseudonym
from flforensics.records.checks import RoundView, require
from flforensics.records.directory import Directory
from flforensics.records.erasure import find_covering_positions
from flforensics.records.evidence import Item
from flforensics.records.ledger import Disposed, LedgerEntry, LedgerRow, Refused
from flforensics.records.private import Disclosure, hide_text
from flforensics.records.registry import Charter, Hello, Plan, RunRequest
from flforensics.records.retention import Owner
from flforensics.records.rounds import Admission, Opened, Opening, Witnessed
from flforensics.roles.custodian import DataCustodian
from flforensics.roles.exchange import Exchange, ask
from flforensics.roles.party import Means
from flforensics.roles.storage import Table, key
from flforensics.roles.vault import Vault, check_tensor_count
from flforensics.wire.cose import Signed
from flforensics.wire.model import Model, layout_digest, model_digest
from flforensics.wire.schema import Digest, Struct, Uint


class Streak(Struct):
    client: Pseudonym
    rounds: Uint


class Outcome(Struct):
    """All that the ledger will say of a round, stored before the next one opens."""

    model: Digest
    aborted: bool = False
    override: bool = False
    disposed: tuple[Disposed, ...] = ()
    order: tuple[Digest, ...] = ()  # of receipts
    refused: tuple[Refused, ...] = ()
    streaks: tuple[Streak, ...] = ()


class Ending(Struct):
    cause: Digest | None


class Progress(Struct):
    opened: Uint = 0
    concluded: Uint = 0
    ending: Ending | None = None


class Server(DataCustodian):
    role = Role.SERVER

    def __init__(self, means: Means, directory: Directory | None = None) -> None:
        super().__init__(means, directory)
        self._request = Table(means.store, "request", api.Register)
        self._progress = Table(means.store, "progress", Progress)
        self.outcomes = Table(means.store, "outcome", Outcome)
        self.vault = Vault(means.store, means.random)
        self._charter: Charter | None = None
        # The receipts that the open round has seen: an abort must not make them vanish.
        self.unconcluded: Mapping[str, Witnessed] = {}

    def chartered(self) -> Charter | None:
        if self._charter is None and (request := self._request.get()) is not None:
            charters = self.directory.charters.values()
            self._charter = next((c for c in charters if c.request == request.statement), None)
        return self._charter

    @property
    def charter(self) -> Charter:
        charter = self.chartered()
        if charter is None:
            raise InputError("this server has not been given a charter")
        return charter

    @property
    def experiment(self) -> bytes:
        return self.charter.experiment

    @property
    def progress(self) -> Progress:
        return self._progress.get() or Progress()

    def request_charter(self, nonce: bytes, plan: Plan) -> Exchange[Charter]:
        if self._request.get() is None:
            yield from self.sync()
            self._request.put(api.Register(self.sign(RunRequest(nonce, plan))))
        yield from ask(REGISTRY, api.REGISTER, self._request[()])
        yield from self.sync()
        return self.charter

    def identify(self, hello: Signed[Hello], challenge: bytes) -> str:
        """The client that answered our challenge, by the log as we last read it."""
        key = self.directory.signer(hello)
        require(key.role is Role.CLIENT, f"{key.party} is not a client", Reason.WRONG_SIGNER)
        require(hello.record.challenge == challenge, "another challenge", Reason.REPLAYED)
        require(key.until is None, f"that key of {key.party} has ended", Reason.KEY_NOT_VALID)
        return key.party

    def output(self, number: int) -> bytes:
        """The digest of the model after a round; round 0 gives the initial one."""
        return self.outcomes[number,].model if number else self.charter.plan.initial_model

    def index_entry(self, number: int, client: str, position: int) -> None:
        self.store.put(key("position", number, client), key(position))

    def entry(self, number: int, client: str) -> LedgerEntry | None:
        """The ledger's entry for a client's receipt in a round, without reading any other."""
        position = self.store.get(key("position", number, client))
        row = position and self.archive.get(LedgerRow, self.experiment, number, position)
        return LedgerEntry.decode(row.entry) if row else None

    def check_lineage(self, number: int, base_model: bytes) -> None:
        if base_model != self.output(number - 1):
            raise InputError(f"the model for round {number} is not the last round's output")

    def open_round(
        self, number: int, base: Model, invited: Iterable[str], deadline_us: int
    ) -> Exchange[Opened]:
        """Safe to repeat: once an opening is stored, that one is sent."""
        if not self.can_sign():
            yield from self.sync()
        progress, plan = self.progress, self.charter.plan
        if progress.ending or number != progress.concluded + 1 or number > plan.rounds:
            raise InputError(f"round {number} is not the next of this run's {plan.rounds} rounds")
        check_tensor_count(base)
        digest = model_digest(base)
        self.check_lineage(number, digest)
        if progress.opened < number:
            names = tuple(sorted(set(invited)))
            if len(names) > MAX_CLIENTS:
                raise InputError(f"a round can invite at most {MAX_CLIENTS} clients")
            opening = Opening(
                self.experiment,
                number,
                digest,
                layout_digest(base),
                names,
                deadline_us,
                self.means.random(16),
            )
            with self.store.transaction():
                self.archive.keep(self.sign(opening))
                self._progress.put(progress.replace(opened=number))
        return (yield from self.admitted(number))

    def admitted(self, number: int) -> Exchange[Opened]:
        """Our stored opening with the witness's admission, asked for if we have none yet."""
        opening = self.archive.kept(Opening, self.experiment, number)
        assert opening is not None
        if (admission := self.archive.kept(Admission, self.experiment, number)) is not None:
            return Opened(opening, admission)
        witness = self.charter.terms.witness
        try:
            opened = yield from ask(witness, api.OPEN, api.Open(opening))
        except RefusedError as refusal:
            if refusal.reason is not Reason.KEY_NOT_VALID:
                raise
            # Our key was rotated meanwhile. The same payload under the new key is no new claim.
            yield from self.sync()
            opening = self.sign(opening.record)
            self.archive.keep(opening)
            opened = yield from ask(witness, api.OPEN, api.Open(opening))
        try:
            require(opened.opening.record == opening.record, "the witness admitted another opening")
            view = yield from self.check_admission(opened.admission)
            view.check_opened(opened)
        except RefusedError:
            now = RoundView(self.directory, self.charter, number, self.directory.length)
            self.exhibit(now, opened.admission)
            raise
        with self.store.transaction():
            self.archive.keep(opened.opening)
            self.archive.keep(opened.admission)
        return opened

    def round_view(self, number: int) -> RoundView | None:
        admission = self.archive.kept(Admission, self.experiment, number)
        return self.view(admission.record) if admission else None

    def notice(self, witnessed: Witnessed) -> None:
        """Keep what a late or refused reply may prove about its client or the witness."""
        commitment = witnessed.commitment
        admission = self.archive.kept(Admission, self.experiment, commitment.record.round)
        if admission is not None and admission.record.opening == commitment.record.opening:
            self.exhibit(self.view(admission.record), commitment, witnessed.receipt)

    def retain(self, owner: Owner, client: str | None, model: Model) -> None:
        """For the open round, unless the charter keeps nothing."""
        if self.charter.terms.retention_days:
            self.vault.keep(self.progress.opened, owner, client, model)

    def _bind_tombstone_lookup(self, number: int) -> Callable[[Owner, str | None], set[int]]:
        """Return `find_covering_positions` with the arguments of round `number` bound."""
        view = self.round_view(number) or self.round_view(number - 1)
        position = view.position if view else self.directory.chartered_at[self.experiment]
        return partial(find_covering_positions, self.directory, self.experiment, number, position)

    def _list_stored_rounds(self) -> range:
        # The last is the end record's; the one before may have been left open by a crash.
        return range(1, self.progress.opened + 2)

    def list_pending_tombstones(self, experiment: bytes) -> set[int]:
        """Return the log positions of the tombstones that cover a stored model or disclosure."""
        positions = set[int]()
        for number in self._list_stored_rounds():
            find_positions = self._bind_tombstone_lookup(number)
            for retained in self.vault.inventory(number):
                positions |= find_positions(retained.owner, retained.client)
            for client in self.vault.subjects(number):
                positions |= find_positions(Owner.CLIENT, client)
        return positions

    def obey_tombstones(self) -> int:
        """Delete what tombstones cover, unless the run is held. Return the number of models."""
        destroyed_count, vault = 0, self.vault
        if self.directory.is_held(self.experiment):
            return 0
        with self.store.transaction():
            for number in self._list_stored_rounds():
                find_positions = self._bind_tombstone_lookup(number)
                for retained in vault.inventory(number):
                    if find_positions(retained.owner, retained.client):
                        destroyed_count += vault.destroy(number, retained.owner, retained.client)
                for client in vault.subjects(number):
                    if find_positions(Owner.CLIENT, client):
                        vault.disclosures.clear(number, client or "")
        return destroyed_count

    def items(self, experiment: bytes, level: Level = Level.AUDITOR) -> Iterator[bytes]:
        public = super().items(experiment, level)
        if not level.is_private:
            yield from public
            return
        if self.chartered() is not None:
            yield from self.iter_erasure_statements(self.experiment)
        for number, items in groupby(public, key=lambda item: Item.decode(item).round):
            yield from items
            yield from self._iter_private_items(number)

    def _iter_private_items(self, number: int) -> Iterator[bytes]:
        """Omit what a tombstone covers, unless a legal hold suspends the tombstone (SRV-14)."""
        find_positions = self._bind_tombstone_lookup(number)
        is_held = self.directory.is_held(self.experiment)
        for client in sorted(self.vault.subjects(number), key=lambda client: client or ""):
            if is_held or not find_positions(Owner.CLIENT, client):
                disclosures = self.vault.disclosures.scan(number, client or "")
                yield from (Item(number, disclosure).encode() for disclosure in disclosures)
        for retained in self.vault.inventory(number):
            if is_held or not find_positions(retained.owner, retained.client):
                yield Item(number, retained).encode()
                yield from self.vault.chunks(number, retained)

    def conclude(
        self, outcome: Outcome, disclosures: Iterable[tuple[str | None, Disclosure]] = ()
    ) -> None:
        progress = self.progress
        if progress.concluded == progress.opened:
            raise InputError("no round is open")
        with self.store.transaction():
            self.outcomes.put(outcome, progress.opened)
            self._progress.put(progress.replace(concluded=progress.opened))
            for client, disclosure in disclosures:
                self.vault.disclose(progress.opened, client, disclosure)

    def end(self, cause: str | None = None) -> None:
        """Open no more rounds. With a `cause`, or with rounds left, the run counts as aborted."""
        progress = self.progress
        if progress.ending is not None:
            return
        if cause is None and progress.concluded < self.charter.plan.rounds:
            cause = "stopped before the last round"
        hidden = None if cause is None else hide_text("cause", self.means.random, cause)
        with self.store.transaction():
            if progress.concluded < progress.opened:
                for witnessed in self.unconcluded.values():
                    self.notice(witnessed)
                self.conclude(Outcome(self.output(progress.concluded), aborted=True))
            if hidden is not None:
                self.vault.disclose(progress.opened + 1, None, hidden)
            self._progress.put(
                self.progress.replace(ending=Ending(hidden.digest if hidden else None))
            )
