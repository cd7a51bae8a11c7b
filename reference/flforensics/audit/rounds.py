"""One round after another, in the order of `spec/audit.md`."""

from collections.abc import Sequence

from flforensics.audit import anchor_checks, ledger_checks, tally, witness_checks
from flforensics.audit.anchor_checks import Finality
from flforensics.audit.case import Case
from flforensics.audit.compromised_keys import discard_superseded_records, mark_compromised_records
from flforensics.audit.docket import Docket
from flforensics.audit.file_checks import check_trailers
from flforensics.audit.findings import Rule
from flforensics.audit.sections import Section
from flforensics.audit.summary_checks import check_summary
from flforensics.records.anchors import Anchor, Endorsement
from flforensics.records.base import Role, RoundRecord
from flforensics.records.evidence import EvidenceFile
from flforensics.records.ledger import End, Status, Summary, Tip
from flforensics.records.registry import Charter
from flforensics.records.rounds import Admission, Complaint, Manifest, Opening, Receipt, TimeToken
from flforensics.wire.cose import Signed


def _last_used(docket: Docket) -> Signed[TimeToken] | None:
    """The latest token among the receipts of the updates that a summary says it used."""
    dispositions = (d for summary in docket.all(Summary) for d in summary.record.dispositions)
    receipts = (docket.by_id(Receipt, d.receipt) for d in dispositions if d.status is Status.USED)
    tokens = (docket.by_id(TimeToken, receipt.record.token) for receipt in receipts if receipt)
    return max(filter(None, tokens), key=lambda token: token.record.time_us, default=None)


def _discard_uninvited_complaints(docket: Docket) -> None:
    """A client that had no part in a round must not be able to make the run `unresolved`."""
    complaints = docket.envelopes(Complaint)
    if not complaints:
        return
    invited = {client for opening in docket.all(Opening) for client in opening.record.invited}
    for complaint in complaints:
        client = complaint.record.client
        enrolled_at = docket.case.directory.parties[client][0].since
        if client not in invited or enrolled_at > docket.view.position:
            docket.discard(complaint)
            docket.case.skip(f"the complaint of {client} about {docket.label}: it was not invited")


class Rounds:
    """What one round's audit hands to the next."""

    def __init__(self, case: Case, charter: Charter) -> None:
        self.case, self.charter, self.server = case, charter, charter.terms.server
        self.number = self.rounds = 0
        self.position = case.directory.chartered_at[charter.experiment]
        self.stored_tip = Tip.genesis(charter.experiment)
        self.summaries: list[Signed[Summary]] = []
        self.starts = [self.stored_tip]
        self.anchors: list[Signed[Anchor]] = []
        self.admissions: list[Signed[Admission]] = []
        self.last_used: Signed[TimeToken] | None = None
        self.end: Signed[End] | None = None
        self.freshness = witness_checks.Freshness()
        self.certified: dict[EvidenceFile, int] = {}
        self.invited: set[str] = set()

    def audit_round(self, number: int, held: Sequence[Section]) -> Docket:
        case = self.case
        if number != self.number + 1:
            self.summaries, self.anchors, self.admissions, self.last_used = [], [], [], None
            self.starts = []
        if number != self.number + 1 and self.end is None:
            extent = (
                "this round"
                if number == self.number + 2
                else f"rounds {self.number + 1} to {number - 1}"
            )
            message = f"no file holds anything on {extent}"
            case.report(Rule.RECORD_MISSING, None, message, round_=self.number + 1)
        docket = Docket(case, self.charter, number, self.position, held)
        self.stored_tip = ledger_checks.check_links(docket, self.stored_tip)
        if case.reaches(docket.view.position):
            self._check(docket)
            self.position = max(self.position, docket.view.position)
        else:
            self.certified.update((file, number) for file, _ in docket.certificates)
            case.skip(f"{docket.label}: its keys are not in the registry's file")
        if docket.is_end_record:
            case.result.coverage.end_round = case.result.coverage.end_round or number
        self.number, self.summaries, self.anchors = number, docket.all(Summary), docket.all(Anchor)
        self.admissions, self.last_used = docket.all(Admission), _last_used(docket)
        self.starts = [Tip.after(signed) for signed in docket.envelopes(Summary)]
        return docket

    def _check(self, docket: Docket) -> None:
        # 1. Keep what is authentic, and look for parties that contradict themselves.
        docket.authenticate()
        _discard_uninvited_complaints(docket)
        mark_compromised_records(docket)
        docket.check_equivocation()
        discard_superseded_records(docket)
        # 2. The witness.
        witness_checks.check_conduct(docket, self.position, self.freshness)
        witness_checks.check_endorsements(docket, self.admissions)
        receipts_kept = witness_checks.check_receipts_kept(docket)
        for complaint in docket.all(Complaint):
            client, reason = complaint.record.client, complaint.record.reason
            message = f"{client} complained to the witness about {self.server}: {reason}"
            docket.report(Rule.COMPLAINT, self.server, message, complaint, client=client)
        # 3. The server.
        self._check_lineage(docket)
        self._check_opening_time(docket)
        self._check_ending(docket)
        for summary in docket.all(Summary):
            check_summary(docket, summary)
        is_start_forgeable = all(s.key_id in self.case.compromised_keys for s in self.summaries)
        ledger_checks.check_ledger(docket, self.starts, is_start_forgeable and docket.number > 1)
        # 4. The anchor.
        is_past_end = self.end is not None and docket.number > self.end.record.round
        anchor_checks.check_anchors(docket, self.anchors, is_past_end)
        if is_past_end and not docket.all(Opening) and not docket.seals:
            return  # anyone can name a round that never was; nothing is missing from it
        finality = anchor_checks.find_finality(docket, self.certified)
        if finality is not None:
            anchor_checks.check_times(docket, finality)
        # 5. What should be there, and the count.
        self._check_presence(docket, finality)
        if any(map(docket.all, (Admission, Summary))):
            self.rounds += 1
            tally.count_round(docket, finality, receipts_kept)
            tally.describe_round(docket, finality, self.invited)
        elif docket.all(End) and self.end is not None and self.end.record.round == docket.number:
            tally.count_end(docket, finality)

    def _check_lineage(self, docket: Docket) -> None:
        outputs = [summary.record.model for summary in self.summaries]
        if docket.number == 1:
            outputs = [self.charter.plan.initial_model]
        models: list[tuple[Signed[RoundRecord], bytes]] = []
        models += [(opening, opening.record.base_model) for opening in docket.all(Opening)]
        models += [(end, end.record.model) for end in docket.all(End)]
        for signed, model in models:
            if outputs and model not in outputs:
                tag = signed.record.tag
                message = f"{self.server}'s {tag} names a model that the round before did not make"
                docket.report(Rule.LINEAGE_BROKEN, self.server, message, signed, *self.summaries)

    def _check_opening_time(self, docket: Docket) -> None:
        """Never `proven`: a receipt can name a token that did not exist when the server saw it."""
        for opening in docket.all(Opening):
            for token in docket.all(TimeToken):
                sooner = self.last_used and token.record.time_us < self.last_used.record.time_us
                if self.last_used and sooner and opening.id in token.record.subjects:
                    message = (
                        f"{self.server}'s opening is dated before the receipt of an update in its "
                        "model; the server, the witness or the time authority may be the cause"
                    )
                    docket.report(Rule.CLOCK_DISPUTED, self.server, message, token, self.last_used)

    def _check_ending(self, docket: Docket) -> None:
        def contradicts(how: str, *evidence: Signed[RoundRecord]) -> None:
            docket.report(Rule.END_CONTRADICTS, self.server, f"{self.server} {how}", *evidence)

        ends, planned = docket.all(End), self.charter.plan.rounds
        aborted = [summary for summary in self.summaries if summary.record.aborted]
        self.end = self.end or next(iter(ends), None)
        later: list[Signed[RoundRecord]] = [*docket.all(Opening), *docket.all(Summary)]
        if self.end is not None and docket.number > self.end.record.round:
            later += [*ends, *docket.all(Anchor)]
        # A compromised record must not be cited where uncompromised ones give the same finding.
        endings: list[Signed[RoundRecord]] = [*filter(None, [self.end]), *aborted]
        uncompromised = [s for s in endings if s.id not in self.case.compromised_records]
        for signed in later:
            is_training = isinstance(signed.record, Opening | Summary)
            if is_training and docket.number > planned and not uncompromised:
                contradicts("signed a round beyond the charter's last", signed)
            elif endings:
                last = (uncompromised or endings)[0]
                contradicts("signed that the run was over, and a later round too", last, signed)
        for end in ends:
            if not end.record.aborted and (aborted or docket.number != planned + 1):
                contradicts("signed that the run was complete, with rounds left undone", end)

    def _check_presence(self, docket: Docket, finality: Finality | None) -> None:
        """A file may just be older than the record. Only a later export must have held it."""

        def lacks(role: Role, what: str) -> None:
            file = self.case.sole[role]
            if file is None:
                return
            exported_us = file.trailer.record.time_us if file.trailer else 0
            since_us = finality and finality.time_us + 2 * docket.terms.skew_us
            if since_us is not None and exported_us > since_us and self.case.knows_all_keys:
                message = f"{file.name} was exported after this round was final, yet has no {what}"
                docket.report(Rule.RECORD_DELETED, file.header.custodian, message)
            else:
                message = f"{file.name} has no {what}; it may have been exported too early"
                docket.report(Rule.RECORD_MISSING, file.header.custodian, message)

        if not docket.rows:
            lacks(Role.SERVER, "ledger entries")
        expected: list[type[RoundRecord]] = [Opening, Admission, Manifest, Summary]
        if docket.all(End) and not docket.all(Admission):
            expected = [End]
        if finality is not None:
            expected += [Anchor, Endorsement]
        elif not docket.all(Endorsement):
            # The witness first sees a summary or end record when it is asked to endorse.
            expected.pop()
        if absent := [cls.tag for cls in expected if not docket.held(cls, Role.WITNESS)]:
            lacks(Role.WITNESS, " or ".join(absent))

    def finish(self) -> None:
        case, coverage, plan = self.case, self.case.result.coverage, self.charter.plan
        check_trailers(case, self.charter, self.position)
        if self.end is None:
            message = "the run has no end record: it is unfinished, or its last rounds were cut off"
            case.report(Rule.END_MISSING, self.server, message)
        else:
            coverage.status = "aborted" if self.end.record.aborted else "completed"
            if self.end.record.model != plan.initial_model:
                coverage.final_model = self.end.record.model.hex()
        due = (
            self.end.record.round - 1 if coverage.status == "aborted" and self.end else plan.rounds
        )
        tally.count_unseen(case.result.metrics, max(0, due - self.rounds), self.end is None)
        case.describe(self.charter)
        coverage.rounds = self.rounds
        coverage.never_invited = [
            party
            for party, keys in case.directory.parties.items()
            if keys[0].role is Role.CLIENT and keys[0].since <= self.position
            if party not in self.invited
        ]
