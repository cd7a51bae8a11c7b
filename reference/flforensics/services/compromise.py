"""Choosing the log position from which a key counts as compromised (AUD-7).

A key statement holds a position, not a time, and AUD-7 covers each round pinned at or above it.
For a time T, the position must not exceed the pin of any round that was not yet final at T.
Within that limit it is placed after the events up to T, which excludes the rounds final by then.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

from flforensics.errors import InputError, StoreError, UnreachableError
from flforensics.records import api
from flforensics.records.anchors import Certificate
from flforensics.records.base import RefusedError, Role
from flforensics.records.checks import RoundView
from flforensics.records.directory import Directory, Key
from flforensics.records.registry import Charter
from flforensics.roles.archive import Archive
from flforensics.roles.exchange import ask
from flforensics.services.transport import HttpTransport
from flforensics.stores.federation import Federation

_ROUND_AUTHOR_ROLES = (Role.SERVER, Role.WITNESS, Role.TIME, Role.VALIDATOR, Role.CLIENT)

CertificateLookup = Callable[[bytes, int], Certificate | None]  # by run id and round number


@dataclass(frozen=True)
class RoundStatus:
    """A round, or a run's end record, in which a key may have signed."""

    run_id: bytes
    round_number: int
    is_end_record: bool
    # Without `final_by_us`, a lower bound for this round and for all later ones of the run.
    pinned_position: int
    # The certificate's latest time plus the clock tolerance. `None` if no certificate was found.
    final_by_us: int | None

    def was_final_before(self, time_us: int) -> bool:
        """Whether a verified certificate shows that the round was final before `time_us`."""
        return self.final_by_us is not None and self.final_by_us < time_us


def choose_position(directory: Directory, rounds: list[RoundStatus], time_us: int) -> int:
    """Return the position that covers every round not final before `time_us`, and fewest others."""
    later_events = (e.record for e in directory.events if e.record.time_us > time_us)
    position = next((event.position - 1 for event in later_events), directory.length)
    final_pins = [status.pinned_position for status in rounds if status.was_final_before(time_us)]
    if final_pins:
        # This is at most the position of the revocation itself.
        position = max(position, *final_pins) + 1
    open_pins = (s.pinned_position for s in rounds if not s.was_final_before(time_us))
    return min([position, *open_pins])


class _CertificateFinder:
    """Reads certificates from validators' local stores, and from the validators themselves."""

    def __init__(self, federation: Federation, directory: Directory, stack: ExitStack) -> None:
        self._federation, self._directory, self._stack = federation, directory, stack
        self._transport = stack.enter_context(closing(HttpTransport(federation, Role.AUTHORITY)))
        self._lookups: dict[str, CertificateLookup] = {}
        self.errors: dict[str, str] = {}  # by validator, which is not asked again

    def _create_lookup(self, validator: str) -> CertificateLookup:
        if not (self._federation.home(validator) / "store.db").exists():
            return partial(self._request_certificate, validator)
        store = self._stack.enter_context(self._federation.party(validator, "reader")).store
        return partial(Archive(store).get, Certificate)

    def _request_certificate(
        self, validator: str, run_id: bytes, round_number: int
    ) -> Certificate | None:
        query = api.RoundQuery(run_id, round_number)
        return self._transport.run(ask(validator, api.FINALITY, query)).certificate

    def find_certificate(self, charter: Charter, round_number: int) -> Certificate | None:
        """Return the first certificate of the round that verifies."""
        for validator in (name for name in charter.terms.validators if name not in self.errors):
            try:
                if validator not in self._lookups:
                    self._lookups[validator] = self._create_lookup(validator)
                certificate = self._lookups[validator](charter.experiment, round_number)
            except (InputError, RefusedError, StoreError, UnreachableError) as error:
                self.errors[validator] = str(error)
                continue
            if certificate is not None:
                position = certificate.proposal.endorsement.record.registry_position
                view = RoundView(self._directory, charter, round_number, position)
                with suppress(RefusedError):
                    view.check_certificate(certificate)
                    if position <= self._directory.length:
                        return certificate
        return None


def _read_run(finder: _CertificateFinder, charter: Charter, position: int) -> Iterator[RoundStatus]:
    """Yield each final round, then the end record or the first round that is not final."""
    run_id = charter.experiment
    for round_number in count(1):
        certificate = finder.find_certificate(charter, round_number)
        if certificate is None:
            is_end_record = round_number > charter.plan.rounds
            yield RoundStatus(run_id, round_number, is_end_record, position, None)
            return
        proposal = certificate.proposal
        position = proposal.endorsement.record.registry_position
        # The latest of all times, so that the compromised key alone cannot backdate finality.
        times_us = [signed.record.time_us for signed in certificate.votes]
        final_by_us = max(proposal.token.record.time_us, *times_us) + 2 * charter.terms.skew_us
        is_end_record = proposal.anchor.record.head is None
        yield RoundStatus(run_id, round_number, is_end_record, position, final_by_us)
        if is_end_record:
            return


def _may_have_signed(key: Key, status: RoundStatus) -> bool:
    if key.has_ended_at(status.pinned_position):
        return False
    if key.role is not Role.CLIENT:
        return True
    is_enrolled_later = status.final_by_us is not None and key.since > status.pinned_position
    return not (status.is_end_record or is_enrolled_later)


def survey_rounds(
    federation: Federation, directory: Directory, key: Key
) -> tuple[list[RoundStatus], dict[str, str]]:
    """Return the rounds in which `key` may have signed, and the error of each failed validator."""
    rounds: list[RoundStatus] = []
    with ExitStack() as stack:
        finder = _CertificateFinder(federation, directory, stack)
        for run_id, charter in directory.charters.items():
            if key.role in _ROUND_AUTHOR_ROLES and charter.terms.allows(key.party, key.role):
                statuses = _read_run(finder, charter, directory.chartered_at[run_id])
                rounds += (status for status in statuses if _may_have_signed(key, status))
    return rounds, finder.errors
