"""The witness's receipts (WIT-4 to WIT-7). A batch shares one time token and one disk commit."""

from collections.abc import Sequence
from typing import NamedTuple

from flforensics.records import api
from flforensics.records.base import Reason, RefusedError
from flforensics.records.checks import RoundView, require
from flforensics.records.directory import Directory
from flforensics.records.rounds import (
    Admission,
    Commitment,
    Manifest,
    Opened,
    Opening,
    Receipt,
    Refusal,
    TimeToken,
    Witnessed,
)
from flforensics.roles.exchange import Exchange
from flforensics.roles.party import Means, Party
from flforensics.roles.storage import Table, key
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import sha256
from flforensics.wire.schema import Struct, Uint

_CACHED_ROUNDS = 64
# With these, nothing shows that the named client sent the commitment.
_ANONYMOUS = (Reason.UNKNOWN_KEY, Reason.BAD_SIGNATURE, Reason.WRONG_SIGNER)


class OpenRound(NamedTuple):
    view: RoundView
    admission: Signed[Admission]
    invited: frozenset[str]


class Latest(Struct):
    """A client's latest witnessed commitment in a run."""

    round: Uint
    sequence: Uint


class ReceiptDesk(Party):
    def __init__(self, means: Means, directory: Directory | None = None) -> None:
        super().__init__(means, directory)
        self._rounds: dict[tuple[bytes, int], OpenRound] = {}
        self._latest = Table(means.store, "latest", Latest)

    def opened(self, experiment: bytes, number: int) -> Opened | None:
        opening = self.archive.kept(Opening, experiment, number)
        admission = self.archive.kept(Admission, experiment, number)
        return Opened(opening, admission) if opening and admission else None

    def open_round(self, experiment: bytes, number: int) -> OpenRound:
        if (experiment, number) not in self._rounds:
            opened = self.opened(experiment, number)
            if opened is None:
                raise RefusedError(Reason.UNKNOWN_ROUND, f"round {number} has not been opened")
            if len(self._rounds) >= _CACHED_ROUNDS:
                self._rounds.clear()
            view, invited = self.view(opened.admission.record), opened.opening.record.invited
            self._rounds[experiment, number] = OpenRound(view, opened.admission, frozenset(invited))
        return self._rounds[experiment, number]

    def commit(self, request: api.Commit) -> Exchange[Witnessed]:
        [answer] = yield from self.commit_batch([request.commitment])
        if isinstance(answer, RefusedError):
            raise answer
        return answer

    def commit_batch(
        self, batch: Sequence[Signed[Commitment]]
    ) -> Exchange[list[Witnessed | RefusedError]]:
        """Answer commitments for one round; there may be `MAX_BATCH` of them."""
        round_ = self.open_round(batch[0].record.experiment, batch[0].record.round)
        # A receipt that exists is handed out again even if the time authority is down.
        answers = [self._screen(round_, signed) for signed in batch]
        fresh = [signed.id for signed, a in zip(batch, answers, strict=True) if a is None]
        token = (yield from self.stamp(round_.view, *fresh)) if fresh else None
        with self.store.transaction():
            view = round_.view
            closed = self.archive.kept(Manifest, view.charter.experiment, view.round) is not None
            final = []
            for signed, answer in zip(batch, answers, strict=True):
                if answer is None:
                    assert token is not None
                    answer = self._witness(round_, signed, token, closed)
                if isinstance(answer, RefusedError):
                    self._record_refusal(round_, signed, answer.reason)
                final.append(answer)
            if token is not None:
                self.archive.keep(token, token.id)
        return final

    def _screen(
        self, round_: OpenRound, signed: Signed[Commitment]
    ) -> Witnessed | RefusedError | None:
        """The answer, if it can be given without trusted time."""
        earlier = self._earlier(round_, signed.record.client)
        if earlier is not None and earlier.commitment.id == signed.id:
            return earlier
        try:
            round_.view.check_commitment(signed, round_.admission.record, round_.invited)
            return earlier and self._repeat(earlier, signed.record)
        except RefusedError as refusal:
            return refusal

    def _earlier(self, round_: OpenRound, client: str) -> Witnessed | None:
        view = round_.view
        return self.archive.get(Witnessed, view.charter.experiment, view.round, client)

    @staticmethod
    def _repeat(earlier: Witnessed, commitment: Commitment) -> Witnessed:
        same = earlier.commitment.record.claim() == commitment.claim()
        require(same, "another update has this round's receipt", Reason.EQUIVOCATION)
        return earlier

    def _witness(
        self, round_: OpenRound, signed: Signed[Commitment], token: Signed[TimeToken], closed: bool
    ) -> Witnessed | RefusedError:
        commitment, time_us = signed.record, token.record.time_us
        experiment, number, client = commitment.experiment, commitment.round, commitment.client
        latest = self._latest.get(experiment, client)
        nonce = key("nonce", experiment, client, commitment.nonce)
        try:
            if latest and latest.round >= number and (earlier := self._earlier(round_, client)):
                return self._repeat(earlier, commitment)
            require(not closed, "the round is closed", Reason.ROUND_CLOSED)
            round_.view.check_timing(commitment, round_.admission.record, time_us)
            newer = not latest or (number > latest.round and commitment.sequence > latest.sequence)
            unused = newer and self.store.get(nonce) is None
            require(unused, "the nonce or sequence number is not fresh", Reason.REPLAYED)
        except RefusedError as refusal:
            return refusal
        envelope = sha256(signed.raw)
        receipt = Receipt(experiment, number, client, signed.id, envelope, token.id, time_us)
        witnessed = Witnessed(signed, self.sign_in(round_.view, receipt))
        self.archive.put(witnessed, experiment, number, client)
        self._latest.put(Latest(number, commitment.sequence), experiment, client)
        self.store.put(nonce, b"")
        return witnessed

    def _record_refusal(self, round_: OpenRound, signed: Signed[Commitment], why: Reason) -> None:
        """The first for each client and reason, so that a flood cannot fill the disk."""
        view, experiment = round_.view, round_.view.charter.experiment
        client = None if why in _ANONYMOUS else signed.record.client
        if signed.record.opening == round_.admission.record.opening:
            self.exhibit(view, signed)
        if self.archive.kept(Refusal, experiment, view.round, client or "", why) is None:
            refusal = Refusal(experiment, view.round, client, why, sha256(signed.raw))
            self.archive.keep(self.sign_in(view, refusal), client or "", why)
