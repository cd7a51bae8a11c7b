"""What the supplied files show of each tombstone, for each custodian (AUD-41).

A tombstone is only an order. A custodian's private file shows what became of it, provided that
the trailer's `registry_length` includes the tombstone. Any other file shows nothing.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum
from functools import partial

from flforensics.audit.case import Case
from flforensics.audit.docket import Docket
from flforensics.audit.findings import Rule, Strength
from flforensics.audit.sections import Section
from flforensics.records.base import RefusedError, Role
from flforensics.records.erasure import (
    find_covering_positions,
    is_held_at,
    list_tombstones,
    parse_statement,
)
from flforensics.records.evidence import EvidenceFile, Located
from flforensics.records.ledger import Disposed, Refused, Status, Summary
from flforensics.records.private import Disclosure
from flforensics.records.registry import Charter
from flforensics.records.retention import Owner
from flforensics.records.rounds import Commitment


class ErasureStatus(StrEnum):
    """The values of `coverage.erased[].custodians`."""

    CARRIED_OUT = "carried_out"
    PENDING = "pending"
    HELD = "held"
    NOT_SHOWN = "not_shown"


def _map_disclosure_subjects(docket: Docket) -> dict[bytes | None, set[str | None]]:
    """Return the clients that each salted digest of the round is about."""
    subjects = defaultdict[bytes | None, set[str | None]](set)
    for signed in docket.all(Commitment):
        for digest in (signed.record.samples, signed.record.loss):
            subjects[digest].add(signed.record.client)
    for row in docket.rows:
        match row.entry.event if row.entry else None:
            case Disposed(_, disposition):
                subjects[disposition.scores].add(disposition.client)
            case Refused(client, _, detail):
                subjects[detail].add(client)
    return subjects


class ErasureAuditor:
    """Call `check_round` for each round, then `finish`."""

    def __init__(self, case: Case, charter: Charter) -> None:
        self._case, self._charter = case, charter
        self._tombstones = list_tombstones(case.directory, charter.experiment)
        # The keys of these two are a file and a tombstone's position.
        self._undeleted: set[tuple[EvidenceFile, int]] = set()
        self._statements: dict[tuple[EvidenceFile, int], bool] = {}
        self._derivable_rounds = defaultdict[int, set[int]](set)

    def check_round(self, docket: Docket, sections: Sequence[Section]) -> None:
        """Record each file's erasure statements and the covered data that it contains."""
        if not self._tombstones:
            return
        round_key = (self._charter.experiment, docket.number, docket.view.position)
        find_positions = partial(find_covering_positions, self._case.directory, *round_key)
        subjects = _map_disclosure_subjects(docket)
        for _, file, bodies in sections:
            for body in bodies:
                positions = set[int]()
                if isinstance(body, Located):
                    positions = find_positions(body.owner, body.client)
                elif isinstance(body, Disclosure) and (statement := parse_statement(body)):
                    key = (file, statement[0])
                    self._statements[key] = statement[1] and self._statements.get(key, True)
                elif isinstance(body, Disclosure):
                    # A client can commit to another's digest, so every subject must be covered.
                    clients = subjects.get(body.digest, {None})
                    positions = set.intersection(
                        *(find_positions(Owner.CLIENT, client) for client in clients)
                    )
                self._undeleted.update((file, position) for position in positions)
        if not find_positions(Owner.OUTPUT, None):
            dispositions = (d for s in docket.all(Summary) for d in s.record.dispositions)
            for disposition in (d for d in dispositions if d.status is Status.USED):
                for position in find_positions(Owner.CLIENT, disposition.client):
                    self._derivable_rounds[position].add(docket.number)

    def finish(self) -> None:
        """Set `coverage.erased`, and report each custodian with a pending tombstone."""
        terms = self._charter.terms
        custodians = [terms.server, *filter(None, [terms.escrow])]
        files = {custodian: self._list_private_files(custodian) for custodian in custodians}
        for position, tombstone in self._tombstones.items():
            statuses = dict.fromkeys(custodians, ErasureStatus.NOT_SHOWN)
            for custodian in custodians:
                for log_length, file in files[custodian]:
                    if log_length >= position:
                        statuses[custodian] = self._check_file(file, log_length, position)
            self._case.result.coverage.erased.append(
                {
                    "round": tombstone.round,
                    "client": tombstone.client,
                    "time_us": tombstone.time_us,
                    "position": position,
                    "custodians": statuses,
                    "derivable_rounds": sorted(self._derivable_rounds[position]),
                }
            )

    def _list_private_files(self, custodian: str) -> list[tuple[int, EvidenceFile]]:
        """Return the intact private files that `custodian` signed, with their log lengths."""
        trailers = []
        for file in self._case.files:
            if file.header.custodian != custodian or file.trailer is None or file.damage:
                continue
            try:
                key = self._case.directory.signer(file.trailer)
            except RefusedError:
                continue
            if (key.party, key.role) == (custodian, file.header.role) and file.level.is_private:
                trailers.append((file.trailer.record, file))
        trailers.sort(key=lambda pair: (pair[0].registry_length, pair[0].time_us))
        return [(trailer.registry_length, file) for trailer, file in trailers]

    def _check_file(self, file: EvidenceFile, log_length: int, position: int) -> ErasureStatus:
        case, custodian = self._case, file.header.custodian
        statement = self._statements.get((file, position))
        has_data = (file, position) in self._undeleted
        if not has_data and statement is not False:
            # A server's file contains all that it stores. An escrow's contains no deposit.
            is_shown = statement or file.header.role is Role.SERVER
            is_reliable = not any(
                finding.party == custodian and finding.strength is Strength.ALTERED
                for finding in case.result.findings
            ) and not (file.trailer and file.trailer.key_id in case.compromised_keys)
            if is_shown and is_reliable:
                return ErasureStatus.CARRIED_OUT
            return ErasureStatus.NOT_SHOWN
        if not case.reaches(log_length):
            return ErasureStatus.NOT_SHOWN  # the absent events may include a hold
        if is_held_at(case.directory, self._charter.experiment, log_length):
            return ErasureStatus.HELD
        evidence = "still contains" if has_data else "withholds, and has not destroyed,"
        message = (
            f"{file.name} {evidence} data that a tombstone covers, although {custodian} had read "
            "the tombstone; run `flf erase DIR` in its directory and export again"
        )
        case.report(Rule.ERASURE_PENDING, custodian, message)
        return ErasureStatus.PENDING
