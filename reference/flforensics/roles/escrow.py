"""The escrow keeps updates that it cannot read, apart from the server (ESC-1, ESC-2)."""

from collections.abc import Iterator, Sequence
from io import BytesIO

from flforensics.records import api
from flforensics.records.base import Level, Reason, RefusedError, Role
from flforensics.records.checks import require
from flforensics.records.directory import Directory
from flforensics.records.erasure import find_covering_positions
from flforensics.records.evidence import Item
from flforensics.records.retention import Owner
from flforensics.records.rounds import Admission, Submission
from flforensics.roles.client import Client, Task
from flforensics.roles.custodian import DataCustodian
from flforensics.roles.exchange import Exchange, ask
from flforensics.roles.party import Means
from flforensics.roles.storage import Table
from flforensics.roles.vault import describe
from flforensics.wire.cose import Signed
from flforensics.wire.model import Model, chunks_of
from flforensics.wire.schema import Struct, Uint
from flforensics.wire.sealed import sealing


class Shelf(Struct):
    place: api.Withdraw
    position: Uint
    parts: Uint
    is_complete: bool


class Escrow(DataCustodian):
    role = Role.ESCROW
    routes = {api.DEPOSIT: "deposit", api.WITHDRAW: "withdraw"}  # noqa: RUF012

    def __init__(self, means: Means, directory: Directory | None = None) -> None:
        super().__init__(means, directory)
        self._shelves = Table(means.store, "shelf", Shelf)
        self._parts = Table(means.store, "part", api.Part)

    def deposit(self, request: api.Deposit) -> Exchange[api.Done]:
        """A deposit may start again until it is complete, and then never changes."""
        view = yield from self.check_admission(request.admission)
        at = (view.charter.experiment, view.round, request.client)
        shelf = self._shelves.get(*at)
        erased = self.directory.is_erased(*at[:2], view.position, Owner.CLIENT, request.client)
        if not erased and not (shelf and shelf.is_complete):
            in_order = request.index <= (shelf.parts if shelf else 0)
            require(in_order, "an earlier part has not come", Reason.OUT_OF_ORDER)
            shelf = Shelf(
                api.Withdraw(*at, 0), view.position, request.index + 1, request.part.is_last
            )
            with self.store.transaction():
                self._parts.put(request.part, *at, request.index)
                self._shelves.put(shelf, *at)
        return api.Done()

    def withdraw(self, request: api.Withdraw) -> api.Part:
        at = (request.experiment, request.round, request.client)
        shelf = self._shelves.get(*at)
        if shelf is None or not shelf.is_complete or request.index >= shelf.parts:
            raise RefusedError(Reason.UNKNOWN_ROUND, "there is no such deposit")
        if self._find_covering_positions(shelf) and not self.directory.is_held(request.experiment):
            raise RefusedError(Reason.UNKNOWN_ROUND, "a tombstone covers that deposit")
        return self._parts[*at, request.index]

    def _find_covering_positions(self, shelf: Shelf) -> set[int]:
        key = shelf.place
        return find_covering_positions(
            self.directory, key.experiment, key.round, shelf.position, Owner.CLIENT, key.client
        )

    def list_pending_tombstones(self, experiment: bytes) -> set[int]:
        """Return the log positions of the tombstones that cover a stored deposit of the run."""
        shelves = self._shelves.scan(experiment)
        return {position for shelf in shelves for position in self._find_covering_positions(shelf)}

    def obey_tombstones(self) -> int:
        """Delete the deposits that tombstones cover, except in held runs. Return their number."""
        destroyed_count = 0
        for shelf in list(self._shelves.scan()):
            key = (shelf.place.experiment, shelf.place.round, shelf.place.client)
            if self._find_covering_positions(shelf) and not self.directory.is_held(key[0]):
                with self.store.transaction():
                    self._parts.clear(*key)
                    self._shelves.delete(*key)
                destroyed_count += 1
        return destroyed_count

    def items(self, experiment: bytes, level: Level = Level.AUDITOR) -> Iterator[bytes]:
        """A private file has the erasure statements, and no file has a deposit."""
        if level.is_private:
            yield from self.iter_erasure_statements(experiment)


def readers(directory: Directory, task: Task) -> list[bytes]:
    """The keys that a deposit is encrypted to: those that may read private evidence now."""
    terms, private = task.view.charter.terms, (Role.INVESTIGATOR, Role.ADMIN)
    keys = (
        key for key in directory.keys.values() if key.role in private and key.role in terms.readers
    )
    return [key.public_key for key in keys if key.is_valid_at(task.view.position)]


def deposit(
    client: Client, task: Task, admission: Signed[Admission], submission: Submission, update: Model
) -> Exchange[None]:
    """The client's half: its own evidence file for this round, with the update in it."""
    escrow, number = task.view.charter.terms.escrow, task.view.round
    if escrow is None:
        return
    public_keys = readers(client.directory, task)
    require(bool(public_keys), "no investigator or admin is enrolled, to encrypt the deposit to")
    bodies = (submission.witnessed, submission.samples, submission.loss)
    frames = [Item(number, body).encode() for body in bodies if body]
    frames.append(Item(number, describe(Owner.CLIENT, client.name, update)).encode())
    file = BytesIO()
    with sealing(file, public_keys, client.means.random) as stream:
        client.export(task.at[0], stream, _followed(frames, update), Level.INVESTIGATOR)
    data = file.getbuffer()
    for index, start in enumerate(range(0, len(data), api.PART_BYTES)):
        part = api.Part(
            bytes(data[start : start + api.PART_BYTES]), start + api.PART_BYTES >= len(data)
        )
        yield from ask(escrow, api.DEPOSIT, api.Deposit(admission, client.name, index, part))


def _followed(frames: Sequence[bytes], update: Model) -> Iterator[bytes]:
    yield from frames
    for tensor in update.values():
        yield from map(bytes, chunks_of(tensor))
