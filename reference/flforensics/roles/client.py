"""A client: checks the model it is sent, and commits to one update a round (CLI-1 to CLI-7)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from flforensics.aggregation.updates import defect, dtypes
from flforensics.errors import UnreachableError
from flforensics.records import api
from flforensics.records.base import SECOND_US, Reason, RefusedError, Role
from flforensics.records.checks import RoundView, require
from flforensics.records.directory import Directory
from flforensics.records.private import Disclosure, coarsened, hide_numbers
from flforensics.records.registry import Hello
from flforensics.records.retention import Owner
from flforensics.records.rounds import Admission, Commitment, Complaint, Submission, Witnessed
from flforensics.roles.exchange import Exchange, ask
from flforensics.roles.party import Means, Party
from flforensics.roles.storage import Table
from flforensics.roles.time_authority import CLOCK_SUBJECT
from flforensics.roles.update_cache import PURGE_PENDING_KEY, Held, UpdateCache
from flforensics.wire.cose import Signed
from flforensics.wire.model import Model, layout_digest, model_digest, update_digest
from flforensics.wire.schema import Struct

# A commitment is dated again before it is sent, once it has aged by this fraction of `skew_us`.
MAX_AGE_FRACTION = 0.1


class Committed(Struct):
    admission: Admission
    samples: Disclosure | None  # `None` once a tombstone has erased it
    loss: Disclosure | None
    fits: bool  # finite, with the base model's names and shapes


@dataclass(frozen=True)
class Task:
    """A round whose opening and base model have been checked."""

    view: RoundView
    admission: Admission
    base: Model
    clock_offset_us: int = 0  # trusted time minus the local clock

    @property
    def at(self) -> tuple[bytes, int]:
        return self.admission.experiment, self.admission.round


class Client(Party):
    role = Role.CLIENT

    def __init__(self, means: Means, directory: Directory | None = None) -> None:
        super().__init__(means, directory)
        self.committed = Table(means.store, "committed", Committed)
        self.unchecked = Table(means.store, "unchecked", api.RoundQuery)
        self.update_cache = UpdateCache(means)

    def hello(self, challenge: bytes) -> Exchange[Signed[Hello]]:
        yield from self.sync()
        return self.sign(Hello(challenge))

    def accept(self, signed: Signed[Admission], base: Model) -> Exchange[Task]:
        """Check a training request, and delete the private data that it makes obsolete.

        Raises:
            RefusedError: `signed` is not authentic or has expired, or `base` is not its model.
            UnreachableError: Trusted time cannot be measured to within the charter's `skew_us`.
        """
        view = yield from self.check_admission(signed)
        admission, digest = signed.record, model_digest(base)
        if (digest, layout_digest(base)) != (admission.base_model, admission.layout):
            yield from self.complain(view, Reason.WRONG_MODEL, digest)
            raise RefusedError(Reason.WRONG_MODEL, "the model sent is not the witnessed one")
        self.encrypt_plaintext_updates()
        self.apply_tombstones(current=admission)
        time_us, clock_offset_us = yield from self.measure_time(view)
        self.delete_expired_updates(time_us)
        if time_us > admission.deadline_us:
            overdue_s = (time_us - admission.deadline_us) / SECOND_US
            message = f"the admission of round {admission.round} expired {overdue_s:.1f} s ago"
            raise RefusedError(Reason.ROUND_CLOSED, message)
        self.delete_update(admission.experiment, admission.round - 1)
        return Task(view, admission, base, clock_offset_us)

    def measure_time(self, view: RoundView) -> Exchange[tuple[int, int]]:
        """Return trusted time and its offset from the local clock, in microseconds (TIME-3).

        Raises:
            UnreachableError: The offset's error, half the round trip, may exceed `skew_us`.
        """
        sent_us = self.means.clock_us()
        token = yield from self.stamp(view, CLOCK_SUBJECT, self.means.random(32))
        round_trip_us, skew_us = self.means.clock_us() - sent_us, view.charter.terms.skew_us
        if abs(round_trip_us) > 2 * skew_us:
            raise UnreachableError(
                f"the round trip to the time authority took {round_trip_us / SECOND_US:.3f} s, "
                f"expected at most twice the charter's skew of {skew_us / SECOND_US:g} s"
            )
        return token.record.time_us, token.record.time_us - sent_us - round_trip_us // 2

    def complain(self, view: RoundView, reason: Reason, subject: bytes) -> Exchange[None]:
        record = Complaint(view.charter.experiment, view.round, self.name, reason, subject)
        complaint = self.sign_in(view, record)
        self.archive.keep(complaint, reason)
        yield from ask(view.charter.terms.witness, api.COMPLAIN, api.Complain(complaint))

    def kept_update(self, task: Task) -> list[bytes] | None:
        """What `commit` was given for this round. `None` means that it is still to be trained."""
        with self.store.transaction():
            held = self.update_cache.entries.get(task.admission.experiment)
            if held is None or held.round < task.admission.round:
                return None
            current = held.round == task.admission.round and held.parts > 0
            require(current, "the request is for a round that is over", Reason.OUT_OF_ORDER)
            return self.update_cache.get_update(held)

    def commit(
        self, task: Task, update: Model, samples: float, loss: float | None, parts: Sequence[bytes]
    ) -> list[bytes] | None:
        """Sign and store, with `parts`: the update in whatever form the caller will send it.

        If another process got there first, nothing is signed and its parts are returned.
        """
        numbers = not any(math.isnan(value) for value in (samples, loss or 0))
        require(numbers, "the sample count or the loss is NaN", Reason.NON_FINITE)
        random, admission = self.means.random, task.admission
        hidden_loss = (
            None
            if loss is None
            else hide_numbers(
                "loss", random, coarsened(loss, task.view.charter.terms.loss_step_ppm)
            )
        )
        fits = defect(update, task.base, dtypes(update)) is None
        hidden_samples = hide_numbers("samples", random, samples)
        nonce = random(16)
        digest = update_digest(nonce, update)
        with self.store.transaction():
            if (kept := self.kept_update(task)) is not None:
                return kept
            held = self.update_cache.entries.get(admission.experiment)
            commitment = Commitment(
                *task.at,
                client=self.name,
                opening=admission.opening,
                base_model=admission.base_model,
                update=digest,
                nonce=nonce,
                samples=hidden_samples.digest,
                loss=hidden_loss.digest if hidden_loss else None,
                sequence=held.sequence + 1 if held else 1,
                time_us=self._get_trusted_time_us(task.clock_offset_us),
            )
            signed = self.sign_in(task.view, commitment)
            self.archive.keep(signed)
            self.committed.put(Committed(admission, hidden_samples, hidden_loss, fits), *task.at)
            entry = Held(*task.at, commitment.sequence, admission.deadline_us, len(parts))
            self.update_cache.put_update(entry, parts, signed.key_id)
        return None

    def submission(self, task: Task) -> Exchange[Submission]:
        """Have the stored commitment witnessed. Safe to repeat."""
        private = self.committed[task.at]
        if private.samples is None:
            message = f"a tombstone has erased the update of round {task.admission.round}"
            raise RefusedError(Reason.AGAINST_POLICY, message)
        witnessed = self.archive.get(Witnessed, *task.at)
        if witnessed is None:
            try:
                witnessed = yield from self._request_receipt(task)
            except RefusedError as refusal:
                if refusal.reason is Reason.ROUND_CLOSED:
                    self.delete_update(*task.at)
                raise
            with self.store.transaction():
                self.archive.put(witnessed, *task.at)
                self.unchecked.put(api.RoundQuery(*task.at), task.admission.opened_us, *task.at)
        return Submission(witnessed, private.samples, private.loss)

    def delete_update(self, experiment: bytes, last_round: int) -> None:
        """Delete the run's cached update, unless it is of a round after `last_round`."""
        with self.store.transaction():
            entry = self.update_cache.entries.get(experiment)
            if entry is not None and entry.round <= last_round:
                self.update_cache.delete_update(entry)

    def delete_expired_updates(self, time_us: int) -> None:
        """Delete each cached update whose round's deadline is before trusted time `time_us`."""
        for entry in self.update_cache.list_cached():
            if entry.deadline_us < time_us:
                self.delete_update(entry.experiment, entry.round)

    def encrypt_plaintext_updates(self) -> None:
        """Migrate cached updates that an earlier release stored in plaintext."""
        cache = self.update_cache
        with self.store.transaction():
            for entry in cache.list_cached():
                if not cache.is_encrypted(entry):
                    cache.put_update(entry, cache.get_update(entry), self._get_newest_key_id())

    def apply_tombstones(self, current: Admission | None = None) -> int:
        """Erase the update, sample count and loss of each covered round that has no legal hold.

        Skips the round of `current`, which is being answered. Returns the number of rounds erased.
        """
        directory, erased_count = self.directory, 0
        if not any(tombstone.client in (None, self.name) for _, tombstone in directory.tombstones):
            return 0
        with self.store.transaction():
            for committed in list(self.committed.scan()):
                admission = committed.admission
                round_key = (admission.experiment, admission.round)
                if (
                    committed.samples is not None
                    and admission != current
                    and directory.is_erased(
                        *round_key, admission.registry_position, Owner.CLIENT, self.name
                    )
                    and not directory.is_held(admission.experiment)
                ):
                    self.committed.put(committed.replace(samples=None, loss=None), *round_key)
                    self.delete_update(*round_key)
                    self.store.put(PURGE_PENDING_KEY, b"")
                    erased_count += 1
        return erased_count

    def _get_newest_key_id(self) -> bytes:
        for key in reversed(self._keys()):
            if self.means.keyring(key.id) is not None:
                return key.id
        raise RefusedError(Reason.KEY_NOT_VALID, f"{self.name} holds no enrolled key")

    def _get_trusted_time_us(self, clock_offset_us: int) -> int:
        return max(0, self.means.clock_us() + clock_offset_us)

    def _request_receipt(self, task: Task) -> Exchange[Witnessed]:
        try:
            return (yield from self._offer(task, task.clock_offset_us))
        except RefusedError as refusal:
            if refusal.reason is not Reason.CLOCK_SKEW:
                raise
        # The local clock has stepped since `accept`, or the request was delayed in transit.
        _, clock_offset_us = yield from self.measure_time(task.view)
        return (yield from self._offer(task, clock_offset_us))

    def _offer(self, task: Task, clock_offset_us: int) -> Exchange[Witnessed]:
        commitment = self.archive.kept(Commitment, *task.at)
        assert commitment is not None
        time_us = self._get_trusted_time_us(clock_offset_us)
        max_age_us = task.view.charter.terms.skew_us * MAX_AGE_FRACTION
        if abs(time_us - commitment.record.time_us) > max_age_us:
            # CLI-4: only the time changes, so this is no conflict and need not be stored first.
            commitment = self.sign_in(task.view, commitment.record.replace(time_us=time_us))
        witness = task.view.charter.terms.witness
        witnessed = yield from ask(witness, api.COMMIT, api.Commit(commitment))
        task.view.check_witnessed(witnessed)
        ours = witnessed.commitment.record.replace(time_us=commitment.record.time_us)
        require(ours == commitment.record, "the receipt is for another update")
        return witnessed
