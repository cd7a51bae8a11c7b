"""All that the files hold on one round, authenticated (AUD-5, AUD-6)."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from flforensics.audit.case import Case
from flforensics.audit.findings import Rule, Strength
from flforensics.audit.sections import Section, signed_in
from flforensics.errors import DecodeError
from flforensics.records.anchors import Anchor, Certificate
from flforensics.records.base import Reason, RefusedError, Role, RoundRecord
from flforensics.records.checks import RoundView
from flforensics.records.evidence import Body, EvidenceFile, Located
from flforensics.records.ledger import End, Event, LedgerEntry, LedgerRow, Sealed, Summary
from flforensics.records.private import Disclosure
from flforensics.records.registry import Charter
from flforensics.records.retention import Owner
from flforensics.records.rounds import (
    Admission,
    Commitment,
    Manifest,
    Opening,
    Receipt,
    Witnessed,
)
from flforensics.wire import merkle
from flforensics.wire.cose import Record, Signed
from flforensics.wire.hashing import sha256

R = TypeVar("R", bound=RoundRecord)

# A finding under one of these rules also rests on records of these types that it does not cite.
_WITNESS_CONTEXT = (Admission, Receipt)
_CONTEXT_TYPES: dict[Rule, tuple[type[Record], ...]] = {
    Rule.ADMISSION_IMPROPER: _WITNESS_CONTEXT,
    Rule.RECEIPT_IMPROPER: _WITNESS_CONTEXT,
    Rule.MANIFEST_IMPROPER: _WITNESS_CONTEXT,
    Rule.LEDGER_CONTRADICTS: (Summary,),
    Rule.FLAG_FALSE: (Summary,),
    Rule.AGGREGATION_FALSE: (Summary,),
}


class Row(NamedTuple):
    stored: LedgerRow
    hash: bytes
    entry: LedgerEntry | None


class Docket:
    def __init__(
        self, case: Case, charter: Charter, number: int, position: int, held: Sequence[Section]
    ) -> None:
        """`position` is that of the round before; it stands unless this round pins another."""
        self.case, self.charter, self.number = case, charter, number
        self.terms = charter.terms
        self.rows: list[Row] = []
        self.witnessed: list[Witnessed] = []
        self.certificates: list[tuple[EvidenceFile, Certificate]] = []
        self.disclosures: dict[bytes, Disclosure] = {}  # by digest
        self.retained: dict[tuple[Owner, str | None], Located] = {}
        self._repeated_retained: dict[tuple[Owner, str | None], EvidenceFile] = {}
        # By their bytes. No custodian answers for what is inside a summary.
        self._offered: dict[bytes, tuple[Signed[Any], list[EvidenceFile]]] = {}
        for _, file, bodies in held:
            for body in bodies:
                self._collect(file, body)
        for key in self._repeated_retained:
            del self.retained[key]
        self.view = RoundView(case.directory, charter, number, self._pinned(position))
        self.authors: dict[bytes, str] = {}
        self._holders: dict[bytes, list[EvidenceFile]] = defaultdict(list)  # by record id
        self._records: dict[type[Record], dict[bytes, Signed[Any]]] = defaultdict(dict)

    def _collect(self, file: EvidenceFile, body: Body | Located) -> None:
        records = signed_in(body)
        if isinstance(body, Witnessed) and file.header.role is Role.WITNESS:
            self.witnessed.append(body)
        elif isinstance(body, Disclosure):
            self.disclosures[body.digest] = body
        elif isinstance(body, Located) and file.header.role is Role.SERVER:
            key = (body.owner, body.client)
            if self.retained.setdefault(key, body) is not body:
                self._repeated_retained[key] = file
        elif isinstance(body, Certificate):
            self.certificates.append((file, body))
        elif isinstance(body, LedgerRow) and file.header.role is Role.SERVER:
            try:
                entry = LedgerEntry.decode(body.entry)
            except DecodeError:
                entry = None
                self.case.limits.count_undecodable_entry(file, len(body.entry))
            self.rows.append(Row(body, sha256(body.entry), entry))
            records = signed_in(entry.event) if entry else ()
        for signed in records:
            self._offered.setdefault(signed.raw, (signed, []))[1].append(file)
            if isinstance(summary := signed.record, Summary):
                for inner in (summary.admission, summary.manifest, *summary.unlisted):
                    self._offered.setdefault(inner.raw, (inner, []))

    def _pinned(self, before: int) -> int:
        """The lowest pin of the best rank: every other admission then shows as an equivocation."""
        offered = [signed for signed, _ in self._offered.values()]
        by_server = [s for s in offered if isinstance(s.record, Opening | Summary)]
        by_server = [s for s in by_server if self._is_authentic(s, before)]
        # The witness alone must not be able to move a round's keys.
        openings = {s.id if s.of(Opening) else s.record.admission.record.opening for s in by_server}
        admissions = (s for s in offered if isinstance(s.record, Admission))
        carried_ids = {s.record.admission.id for s in by_server if s.of(Summary)}
        ranked_pins = [
            (self._rank_admission(signed, carried_ids), signed.record.registry_position)
            for signed in admissions
            if signed.record.opening in openings
            if self._is_authentic(signed, max(before, signed.record.registry_position))
        ]
        return int(min(ranked_pins)[1]) if ranked_pins else before

    def _rank_admission(
        self, signed: Signed[Admission], carried_ids: set[bytes]
    ) -> tuple[bool, bool, bool]:
        """Return a sort key that is lower for an admission that honest parties can have used.

        A lower pin invalidates every key enrolled after it, and so the proofs under those keys.
        `carried_ids` are the ids of the admissions inside the server's summaries.
        """
        charter_position = self.case.directory.chartered_at[self.charter.experiment]
        precedes_charter = signed.record.registry_position < charter_position
        is_key_reported = signed.key_id in self.case.compromised_keys
        return precedes_charter, is_key_reported, is_key_reported and signed.id not in carried_ids

    def _is_authentic(self, signed: Signed[RoundRecord], position: int) -> bool:
        try:
            RoundView(self.case.directory, self.charter, self.number, position).author(signed)
        except RefusedError:
            return False
        return True

    def _detect_forked_log(self) -> None:
        """The witness or the registry deviated, and nothing signed shows which (AUD-8)."""
        case, directory = self.case, self.case.directory
        chartered_at = directory.chartered_at[self.charter.experiment]
        admissions = (s for s, _ in self._offered.values() if isinstance(s.record, Admission))
        for signed in admissions:
            position, head = signed.record.registry_position, signed.record.registry_head
            differs = position <= directory.length and not directory.has_event(position, head)
            if differs and self._is_authentic(signed, chartered_at):
                case.is_log_forked, case.knows_all_keys = True, False
                message = (
                    f"the witness pinned another event at position {position} than the registry's "
                    "file holds; a registry restored from a backup would look the same"
                )
                witness, strength = self.terms.witness, Strength.DISPUTED
                self.report(Rule.ADMISSION_IMPROPER, witness, message, signed, strength=strength)

    def authenticate(self) -> None:
        self._detect_forked_log()
        for (owner, client), file in self._repeated_retained.items():
            message = f"{file.name} holds more than one retained model of {client or owner}"
            self.report(Rule.RECORD_INVALID, file.header.custodian, message, client=client)
        for signed, files in self._offered.values():
            if not self.case.relies_on(type(signed.record)):
                continue
            try:
                if not isinstance(signed.record, RoundRecord):
                    raise RefusedError(Reason.MALFORMED, "a registry event belongs to no round")
                key = self.view.author(signed)
            except RefusedError as refusal:
                # An honest file may hold a record that a rotation overtook. It is not evidence.
                if refusal.reason is not Reason.KEY_NOT_VALID and self.is_certain(refusal):
                    for file in files:
                        message = f"{file.name}: {refusal.message}"
                        self.report(Rule.RECORD_INVALID, file.header.custodian, message, signed)
                continue
            self.authors[signed.raw] = key.party
            self._holders[signed.id] += files
            self._records[type(signed.record)].setdefault(signed.id, signed)
        if not self.authors:
            self.case.limits.count_unauthenticated_round(self.number)

    def discard(self, signed: Signed[RoundRecord]) -> None:
        """Treat an authentic record as absent from here on."""
        del self.authors[signed.raw]
        self._records[type(signed.record)].pop(signed.id, None)
        for cached_name in ("seals", "ledger_seal", "_leaves"):
            vars(self).pop(cached_name, None)

    def is_certain(self, refusal: RefusedError) -> bool:
        if refusal.reason is Reason.KEY_NOT_VALID:
            return not self.case.is_log_forked
        return refusal.reason is not Reason.UNKNOWN_KEY or self.case.knows_all_keys

    def check_equivocation(self) -> None:
        compromised_ids = self.case.compromised_records
        for cls, records in self._records.items():
            first: dict[object, tuple[object, Signed[Any]]] = {}
            # Compromised records come last, so that two others that conflict are cited together.
            for signed in sorted(records.values(), key=lambda s: s.id in compromised_ids):
                if (claim := signed.record.claim()) is not None:
                    party = self.authors[signed.raw]
                    answer, earlier = first.setdefault((party, claim[0]), (claim[1], signed))
                    if earlier is not signed and answer != claim[1]:
                        message = f"{party} signed two conflicting {cls.tag} records"
                        self.report(Rule.EQUIVOCATION, party, message, earlier, signed)

    def report(
        self,
        rule: Rule,
        party: str | None,
        message: str,
        *evidence: Signed[Record] | bytes,
        client: str | None = None,
        strength: Strength | None = None,
    ) -> None:
        strength = strength or rule.strength
        if strength is Strength.PROVEN and self._rests_on_compromised_key(rule, party, evidence):
            strength, message = Strength.DISPUTED, f"{message}, but its key was compromised"
        self.case.report(
            rule, party, message, *evidence, round_=self.number, client=client, strength=strength
        )

    def _rests_on_compromised_key(
        self, rule: Rule, party: str | None, evidence: Sequence[Signed[Record] | bytes]
    ) -> bool:
        case = self.case
        cited_ids = (each.id for each in evidence if isinstance(each, Signed))
        if any(case.compromised_records.get(id_, "") == party for id_ in cited_ids):
            return True
        return any((party, cls) in case.compromised_types for cls in _CONTEXT_TYPES.get(rule, ()))

    @property
    def is_end_record(self) -> bool:
        """Whether this round number stands for the end of the run, rather than for training."""
        if self._records.get(Opening) or self._records.get(Summary):
            return False
        anchors = self.all(Anchor)
        if self.all(End) or anchors:
            return all(anchor.record.head is None for anchor in anchors)
        return self.number == self.charter.plan.rounds + 1

    @property
    def label(self) -> str:
        """The name of this round in a message."""
        return "the end record" if self.is_end_record else f"round {self.number}"

    def all(self, cls: type[R]) -> list[Signed[R]]:
        return list(self._records[cls].values())

    def envelopes(self, cls: type[R]) -> list[Signed[R]]:
        """Each authentic record of a type, under every good signature."""
        signed = (self._offered[raw][0] for raw in self.authors)
        return [each for each in signed if isinstance(each.record, cls)]

    def by_id(self, cls: type[R], id_: bytes) -> Signed[R] | None:
        return self._records[cls].get(id_)

    def held(self, cls: type[R], role: Role) -> list[Signed[R]]:
        return [s for s in self.all(cls) if self.case.sole[role] in self._holders[s.id]]

    @cached_property
    def seals(self) -> list[Signed[Summary | End]]:
        return [*self.all(Summary), *self.all(End)]

    @cached_property
    def events(self) -> list[Event]:
        return [row.entry.event for row in self.rows if row.entry is not None]

    @cached_property
    def ledger_seal(self) -> Signed[Summary | End] | None:
        seals = (event.seal for event in self.events if isinstance(event, Sealed))
        return next((seal for seal in seals if seal.raw in self.authors), None)

    @cached_property
    def _commitments(self) -> dict[bytes, Signed[Commitment]]:
        offered = self._offered.items()
        return {sha256(raw): s for raw, (s, _) in offered if isinstance(s.record, Commitment)}

    def commitment(self, receipt: Receipt) -> Signed[Commitment] | None:
        """The very bytes that the receipt is for, authentic or not."""
        return self._commitments.get(receipt.envelope)

    @cached_property
    def _leaves(self) -> dict[tuple[int, bytes], list[bytes]]:
        lists = {(), tuple(pair.receipt.id for pair in self.witnessed)}
        for summary in (signed.record for signed in self.all(Summary)):
            listed = summary.dispositions[: summary.manifest.record.size]
            lists.add(tuple(disposition.receipt for disposition in listed))
        return {(len(ids), merkle.root_of(ids)): list(ids) for ids in lists}

    def leaves(self, manifest: Manifest) -> list[bytes] | None:
        """The receipt ids behind a manifest's root, if anyone's list hashes to it."""
        return self._leaves.get((manifest.size, manifest.root))
