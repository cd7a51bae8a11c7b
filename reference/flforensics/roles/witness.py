"""The witness: admits openings, closes rounds and endorses anchors (WIT-1 to WIT-12).

Receipts, its busy part, are in `receipts`.
"""

from collections.abc import Iterator
from functools import lru_cache

from flforensics.records import api
from flforensics.records.anchors import Anchor, Endorsement, disposition_hashes, round_head
from flforensics.records.base import Level, Reason, RefusedError, Role
from flforensics.records.checks import RoundView, require
from flforensics.records.directory import Directory
from flforensics.records.evidence import Item, Kept
from flforensics.records.ledger import End, Summary
from flforensics.records.registry import Charter
from flforensics.records.rounds import Admission, Complaint, Manifest, Opened, Opening, Witnessed
from flforensics.roles import access_log
from flforensics.roles.exchange import Exchange
from flforensics.roles.party import Means
from flforensics.roles.receipts import ReceiptDesk
from flforensics.roles.storage import Table
from flforensics.wire import merkle
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO
from flforensics.wire.schema import INT_MAX


class Witness(ReceiptDesk):
    role = Role.WITNESS
    routes = {  # noqa: RUF012
        api.OPEN: "admit",
        api.COMMIT: "commit",
        api.CLOSE: "close",
        api.ENDORSE: "endorse",
        api.COMPLAIN: "hear",
        api.STANDING: "standing",
        api.COUNTERSIGN: "countersign",
    }

    def __init__(self, means: Means, directory: Directory | None = None) -> None:
        super().__init__(means, directory)
        self._unclosed = Table(means.store, "unclosed", Admission)
        # Every client of a round asks about the same summary.
        self._dispositions = lru_cache(maxsize=4)(self._read_dispositions)

    def admit(self, request: api.Open) -> Exchange[Opened]:
        signed, opening = request.opening, request.opening.record
        charter = yield from self.find_charter(opening.experiment)
        token, position = None, -1
        yield from self.sync()
        # Another request may advance our copy of the log, and a pin must never step back.
        while (earlier := self._admitted(charter, signed)) is None:
            view = RoundView(self.directory, charter, opening.round, self.directory.length)
            view.author(signed)
            self._check_next(view, signed)
            if token is not None and position == view.position:
                deadline_us = charter.terms.deadline_us(token.record.time_us, opening.deadline_us)
                message = f"the round's deadline_us is {deadline_us}, expected at most {INT_MAX}"
                require(deadline_us <= INT_MAX, message, Reason.CLOCK_SKEW)
                admission = Admission(
                    opening.experiment,
                    opening.round,
                    signed.id,
                    opening.base_model,
                    opening.layout,
                    position,
                    self.directory.head(position),
                    token.id,
                    token.record.time_us,
                    deadline_us,
                )
                with self.store.transaction():
                    self.archive.keep(signed)
                    self.archive.keep(token, token.id)
                    self.archive.keep(self.sign_in(view, admission))
                    self._unclosed.put(admission, opening.experiment, opening.round)
            else:
                token, position = (yield from self.stamp(view, signed.id)), view.position
        return earlier

    def _admitted(self, charter: Charter, signed: Signed[Opening]) -> Opened | None:
        earlier = self.opened(charter.experiment, signed.record.round)
        if earlier is not None and earlier.opening.record != signed.record:
            self.exhibit(self.view(earlier.admission.record), signed)
            raise RefusedError(Reason.EQUIVOCATION, "this round has another opening")
        return earlier

    def _check_next(self, view: RoundView, signed: Signed[Opening]) -> None:
        experiment = view.charter.experiment
        follows = view.round == 1 or self.archive.kept(Admission, experiment, view.round - 1)
        require(bool(follows), "the round before has not been opened", Reason.OUT_OF_ORDER)
        if view.round > view.charter.plan.rounds or self.archive.kept(End, experiment, view.round):
            self.exhibit(view, signed)
            raise RefusedError(Reason.OUT_OF_ORDER, "the run has no more rounds")

    def close(self, request: api.Close) -> Exchange[api.Closed]:
        wish = request.request.record
        round_ = self.open_round(wish.experiment, wish.round)
        yield from self.learn(request.request)
        round_.view.author(request.request)
        return (yield from self._close(wish.experiment, wish.round, asked=True))

    def close_overdue(self) -> Exchange[None]:
        """Our own clock says when to look; trusted time decides."""
        for admission in list(self._unclosed.scan()):
            if admission.deadline_us <= self.means.clock_us():
                try:
                    yield from self._close(admission.experiment, admission.round, asked=False)
                except RefusedError as refusal:
                    if refusal.reason is not Reason.TOO_EARLY:
                        raise

    def _close(self, experiment: bytes, number: int, asked: bool) -> Exchange[api.Closed]:
        view, signed_admission, invited = self.open_round(experiment, number)
        admission = signed_admission.record
        token = None
        if self.archive.kept(Manifest, experiment, number) is None:
            token = yield from self.stamp(view, signed_admission.id)
        witnessed = tuple(self.archive.scan(Witnessed, experiment, number))
        manifest = self.archive.kept(Manifest, experiment, number)
        if manifest is None:
            assert token is not None
            closed_us = min(token.record.time_us, admission.deadline_us)
            allowed = view.may_close(admission, len(invited), len(witnessed), closed_us)
            due = allowed and (asked or closed_us == admission.deadline_us)
            require(due, "invited clients still have time to commit", Reason.TOO_EARLY)
            root = merkle.root_of(pair.receipt.id for pair in witnessed)
            head = (signed_admission.id, len(witnessed), root, token.id, closed_us)
            manifest = self.sign_in(view, Manifest(experiment, number, *head))
            with self.store.transaction():
                self.archive.keep(token, token.id)
                self.archive.keep(manifest)
                self._unclosed.delete(experiment, number)
        return api.Closed(manifest, witnessed)

    def endorse(self, request: api.Endorse) -> Exchange[api.Endorsed]:
        anchor = request.anchor.record
        experiment, number = anchor.experiment, anchor.round
        charter = yield from self.find_charter(experiment)
        yield from self.learn(request.seal, request.anchor, request.token)
        view = self._anchoring_view(charter, number)
        endorsement = self.archive.kept(Endorsement, experiment, number)
        try:
            self._check_proposal(view, request)
            same = endorsement is None or endorsement.record.anchor == request.anchor.id
            require(same, "this round has another proposal", Reason.EQUIVOCATION)
        except RefusedError:
            self.exhibit(view, request.seal, request.anchor)
            raise
        if endorsement is None:
            record = Endorsement(experiment, number, request.anchor.id, view.position)
            endorsement = self.sign_in(view, record)
            with self.store.transaction():
                self.archive.keep(request.token, request.token.id)
                for signed in (request.seal, request.anchor, endorsement):
                    self.archive.keep(signed)
        return api.Endorsed(endorsement)

    def _anchoring_view(self, charter: Charter, number: int) -> RoundView:
        """The end record has no opening, and takes the position of the round before it."""
        experiment = charter.experiment
        admission = self.archive.kept(Admission, experiment, number)
        if admission is None and number > 1:
            admission = self.open_round(experiment, number - 1).admission
        chartered_at = self.directory.chartered_at[experiment]
        position = admission.record.registry_position if admission else chartered_at
        return RoundView(self.directory, charter, number, position)

    def _check_proposal(self, view: RoundView, request: api.Endorse) -> None:
        """What the summary says is the auditor's to judge: an anchor only notarises it."""
        experiment, anchor, seal = view.charter.experiment, request.anchor.record, request.seal
        view.author(seal)
        view.check_anchor(request.anchor, request.token)
        named = (anchor.seal, anchor.head) == (seal.id, round_head(seal.record))
        require(named, "the anchor is not for this summary or end record")
        if isinstance(seal.record, Summary):
            manifest = self.archive.kept(Manifest, experiment, view.round)
            require(seal.record.manifest == manifest, "the summary is not for our manifest")
        else:
            opened = self.archive.kept(Admission, experiment, view.round)
            require(opened is None, "the end record leaves out an opened round")
        before = self.archive.kept(Anchor, experiment, view.round - 1)
        in_order = view.round == 1 or before is not None
        require(in_order, "the round before has no anchor yet", Reason.OUT_OF_ORDER)
        require(anchor.previous == (before.id if before else ZERO), "the anchor is not linked")

    def standing(self, query: api.StandingQuery) -> api.Standing:
        summary, places, tree = self._dispositions(query.experiment, query.round)
        index = places.get(query.client)
        if index is None:
            return api.Standing(None, 0, ())
        return api.Standing(summary.dispositions[index], index, tuple(tree.proof(index)))

    def _read_dispositions(
        self, experiment: bytes, number: int
    ) -> tuple[Summary, dict[str, int], merkle.Tree]:
        signed = self.archive.kept(Summary, experiment, number)
        if signed is None:
            raise RefusedError(Reason.TOO_EARLY, "no summary of that round has been endorsed")
        places = {d.client: index for index, d in enumerate(signed.record.dispositions)}
        return signed.record, places, merkle.Tree(disposition_hashes(signed.record))

    def countersign(self, request: api.Countersign) -> Exchange[api.Countersigned]:
        authority = self.directory.authority
        yield from self.learn(*(d for d in request.decisions if not d.is_signed_by(authority)))
        record = access_log.take_copy(
            self.store, self.directory, request.decisions, self.means.clock_us()
        )
        return api.Countersigned(self.sign(record))

    def items(self, experiment: bytes, level: Level = Level.AUDITOR) -> Iterator[bytes]:
        """An admin also gets every custodian's access log."""
        for signed in access_log.every_decision(self.store) if level is Level.ADMIN else ():
            yield Item(0, Kept(signed)).encode()
        yield from super().items(experiment, level)

    def hear(self, request: api.Complain) -> Exchange[api.Done]:
        complaint = request.complaint.record
        view = self.open_round(complaint.experiment, complaint.round).view
        yield from self.learn(request.complaint)
        view.author(request.complaint)
        slot = (complaint.client, complaint.reason)
        if self.archive.kept(Complaint, complaint.experiment, complaint.round, *slot) is None:
            self.archive.keep(request.complaint, *slot)
        return api.Done()
