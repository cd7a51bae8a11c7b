"""Service roles that live in one process, and the calls between them."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from flforensics.errors import DecodeError, ForensicsError, InputError, StoreError, UnreachableError
from flforensics.records import api
from flforensics.records.anchors import Certificate
from flforensics.records.base import Reason, RefusedError, Role
from flforensics.records.rounds import MAX_BATCH, Commitment, Witnessed
from flforensics.roles.escrow import Escrow
from flforensics.roles.exchange import Answer, Call, Exchange, ask
from flforensics.roles.party import Party
from flforensics.roles.validator import Validator
from flforensics.roles.witness import Witness
from flforensics.services.transport import HttpTransport
from flforensics.stores.sqlite import SqliteStore
from flforensics.wire.cose import Signed

T = TypeVar("T")
Waiting = tuple[Signed[Commitment], "asyncio.Future[Witnessed]"]

SYNC_GAP_S, HOUSEKEEPING_S, CATCH_UP_S = 0.05, 2, 30

log = logging.getLogger("flforensics")


def _copy_chain(validator: Validator, peer: str, experiment: bytes) -> Exchange[None]:
    """Certificates are checked as those from a server are."""
    while True:
        held = validator.chain(experiment).finalized
        last = validator.archive.get(Certificate, experiment, held)
        if last is not None and last.proposal.anchor.record.head is None:  # the end record's
            return
        answer = yield from ask(peer, api.FINALITY, api.RoundQuery(experiment, held + 1))
        if answer.certificate is None:
            return
        ballot = yield from validator.canvass(api.Canvass(experiment, (answer.certificate,), None))
        if ballot.finalized == held:
            return


class Host:
    """All roles run on the event loop, so each step between two calls is atomic."""

    def __init__(self, parties: Mapping[str, Party], remote: Mapping[str, HttpTransport]) -> None:
        """`remote` carries each party's calls to those that live elsewhere."""
        self.parties, self._remote = parties, remote
        self._erased_at, self._needs_scrub = 0, True  # we may have crashed before one
        self._syncs: dict[str, asyncio.Task[None]] = {}
        self._synced_at = dict.fromkeys(parties, -math.inf)
        self._waiting: dict[tuple[bytes, int], list[Waiting]] = defaultdict(list)
        self._batcher: asyncio.Task[None] | None = None

    async def answer(self, call: Call) -> Answer:
        party = self.parties[call.party]
        try:
            if isinstance(party, Witness) and call.endpoint == api.COMMIT.name:
                return (await self._commit(party, call.body)).encode()
            return await self.drive(party, party.handle(call.endpoint, call.body))
        except (RefusedError, UnreachableError) as error:
            return error
        except DecodeError as error:
            return RefusedError(Reason.MALFORMED, str(error))
        except (StoreError, InputError, OSError) as error:
            # Only the operator can mend a store or a key file, and only they may see its path.
            log.error("%s cannot answer: %s", call.party, error)
            return UnreachableError(f"{call.party} cannot use its store or key; its log says why")

    async def _ask(self, caller: Party, call: Call) -> Answer:
        if call.party in self.parties:
            return await self.answer(call)
        answer = await asyncio.to_thread(self._remote[caller.name].post, call)
        # That our own peer refuses us is an outage to whoever asked us.
        return UnreachableError(str(answer)) if isinstance(answer, RefusedError) else answer

    async def drive(self, party: Party, exchange: Exchange[T]) -> T:
        try:
            calls = next(exchange)
            while True:
                calls = exchange.send([await self._ask(party, call) for call in calls.calls])
        except StopIteration as stop:
            result: T = stop.value
            return result

    async def _commit(self, witness: Witness, body: bytes) -> Witnessed:
        """Commitments that arrive together share a time token and a disk commit."""
        signed = api.Commit.decode(body).commitment
        future: asyncio.Future[Witnessed] = asyncio.get_running_loop().create_future()
        self._waiting[signed.record.experiment, signed.record.round].append((signed, future))
        if self._batcher is None or self._batcher.done():
            self._batcher = asyncio.create_task(self._drain(witness))
        return await future

    async def _drain(self, witness: Witness) -> None:
        while self._waiting:
            waiting = self._waiting.pop(next(iter(self._waiting)))
            for start in range(0, len(waiting), MAX_BATCH):
                batch, futures = zip(*waiting[start : start + MAX_BATCH], strict=True)
                answers: list[Witnessed | Exception]
                try:
                    answers = list(await self.drive(witness, witness.commit_batch(batch)))
                except Exception as error:
                    answers = [error] * len(batch)
                for future, answer in zip(futures, answers, strict=True):
                    if future.cancelled():
                        continue
                    if isinstance(answer, Exception):
                        future.set_exception(answer)
                    else:
                        future.set_result(answer)

    async def sync(self, party: Party) -> None:
        """Read the registry afresh. All who wait share one read, and reads are spaced out."""
        if party.role is Role.REGISTRY:
            return
        if party.name not in self._syncs:
            self._syncs[party.name] = asyncio.create_task(self._sync(party))
        await asyncio.shield(self._syncs[party.name])

    async def _sync(self, party: Party) -> None:
        await asyncio.sleep(max(0, self._synced_at[party.name] + SYNC_GAP_S - time.monotonic()))
        del self._syncs[party.name]
        self._synced_at[party.name] = time.monotonic()
        await self.drive(party, party.sync())

    def miscast(self) -> InputError | None:
        """A new store learns its party's role only when it first reads the log."""
        for name, party in self.parties.items():
            if (keys := party.directory.parties.get(name)) and keys[0].role is not party.role:
                return InputError(f"{name} is enrolled as {keys[0].role}, not as {party.role}")
        return None

    async def warm_up(self) -> None:
        """Read the log before we say that we are ready, unless the registry is down or slow."""
        with suppress(ForensicsError, OSError):
            async with asyncio.timeout(HOUSEKEEPING_S):
                for party in self.parties.values():
                    await self.sync(party)

    async def keep_house(self, party: Party) -> None:
        """Learn of revocations, and close rounds at their deadline if the server never asks."""
        # Apart, so that a time authority that is down does not keep a revoked key alive.
        chores = [self._repeat(party, lambda: self.sync(party))]
        if isinstance(party, Witness):
            chores.append(self._repeat(party, lambda: self.drive(party, party.close_overdue())))
        if isinstance(party, Validator):
            chores.append(self._repeat(party, lambda: self._catch_up(party)))
        if isinstance(party, Escrow):
            chores.append(self._repeat(party, lambda: self._erase(party)))
        await asyncio.gather(*chores)

    async def _erase(self, escrow: Escrow) -> None:
        """Whenever the log has grown: a tombstone may have come, or a hold been lifted."""
        length = escrow.directory.length
        if escrow.directory.tombstones and length != self._erased_at:
            directory, store = escrow.directory, escrow.store
            assert isinstance(store, SqliteStore)
            active_runs = (run for run in directory.charters if not directory.is_held(run))
            if self._needs_scrub or any(map(escrow.list_pending_tombstones, active_runs)):
                self._needs_scrub = True
                with store.purge_after():
                    escrow.obey_tombstones()
            self._needs_scrub = False
            self._erased_at = length

    async def _catch_up(self, validator: Validator) -> None:
        """A server sends a validator what it missed only while the run lasts, so ask peers too."""
        await self.sync(validator)
        passed_over = {validator.name}
        for charter in list(validator.directory.charters.values()):
            peers = charter.terms.validators if validator.name in charter.terms.validators else ()
            for peer in (peer for peer in peers if peer not in passed_over):
                try:
                    await self.drive(validator, _copy_chain(validator, peer, charter.experiment))
                except (RefusedError, UnreachableError):
                    passed_over.add(peer)
            await asyncio.sleep(0)  # requests go first, however many runs there are
        await asyncio.sleep(CATCH_UP_S)

    async def _repeat(self, party: Party, chore: Callable[[], Awaitable[None]]) -> None:
        complaint = None
        while True:
            try:
                await chore()
                complaint = None
            except (ForensicsError, OSError) as error:
                if str(error) != complaint:
                    log.info("%s will try again: %s", party.name, complaint := str(error))
            await asyncio.sleep(HOUSEKEEPING_S)
