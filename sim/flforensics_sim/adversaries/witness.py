"""A dishonest witness, beside an honest server."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

from flforensics.records import api
from flforensics.records.base import Role, RoundRecord
from flforensics.records.checks import RoundView
from flforensics.records.ledger import Status, Summary
from flforensics.records.rounds import Admission, Manifest, TimeToken, Witnessed
from flforensics.roles.exchange import Answer, Call, Exchange
from flforensics.roles.witness import Witness
from flforensics.wire import merkle
from flforensics.wire.cose import Signed
from flforensics_sim.actors import Adversary
from flforensics_sim.network import Process
from flforensics_sim.token_prediction import predict_token
from flforensics_sim.truth import Outcome, never

_TOKEN_DELAY_S = 3  # within the skew that a commitment's time may have
_TIME_FIELDS = {"admission": "opened_us", "receipt": "time_us", "manifest": "closed_us"}


class WitnessAdversary(Adversary, abstract=True):
    role = Role.WITNESS
    outcome = Outcome.PROVEN

    @property
    def witness(self) -> Witness:
        witness: Witness = self.node.party
        return witness

    @property
    def at(self) -> tuple[bytes, int]:
        return next(iter(self.witness.directory.charters), b""), self.round

    def remove_receipt(self, client: str | None = None) -> Witnessed | None:
        pairs = list(self.witness.archive.scan(Witnessed, *self.at))
        pairs = [pair for pair in pairs if client in (None, pair.receipt.record.client)]
        if not pairs:
            return None
        pair = self.rng.choice(pairs)
        with self.node.disk.steady():
            self.witness.archive.items.delete(*self.at, Witnessed.tag, pair.receipt.record.client)
        return pair


class OmitReceipt(WitnessAdversary):
    """The witness leaves a receipt that it gave out of the manifest."""

    def answer(self, call: Call, honest: Callable[[Call], Process[Answer]]) -> Process[Answer]:
        closing = call.endpoint == api.CLOSE.name and not self.has_acted
        ours = closing and api.Close.decode(call.body).request.record.round == self.round
        if ours and self.witness.archive.kept(Manifest, *self.at) is None:
            self.omit()
        return honest(call)

    def omit(self) -> None:
        if (pair := self.remove_receipt()) is not None:
            truth, client = self.truth, pair.receipt.record.client
            self.act(
                f"the witness drops its receipt for {client}",
                client=client,
                observed=lambda: (
                    truth.surfaced(pair.receipt.raw) and truth.is_summarised(self.round)
                ),
            )


class TwoManifests(WitnessAdversary):
    """The witness signs a second, empty manifest for a round, and keeps that one."""

    def after_run(self) -> None:
        first = self.witness.archive.kept(Manifest, *self.at)
        if first is not None and first.record.size:
            second = self.witness.sign(first.record.replace(size=0, root=merkle.root([])))
            self.witness.archive.keep(second)
            text = "the witness signs a second manifest"
            self.act(text, observed=lambda: self.truth.filed(first.raw))


class Misdate(WitnessAdversary):
    """The witness signs another time than its time token gives."""

    record: Literal["admission", "receipt", "manifest"] = "receipt"

    @classmethod
    def variants(cls) -> Iterator[tuple[str, Mapping[str, Any]]]:
        return ((f"-{tag}", {"record": tag}) for tag in _TIME_FIELDS)

    def describe(self) -> str:
        return f"In one round's {self.record}, the witness signs another time than its token gives."

    def misstate(self, record: RoundRecord) -> RoundRecord | None:
        if (record.tag, record.round) != (self.record, self.round):
            return None
        field = _TIME_FIELDS[self.record]
        return record.replace(**{field: getattr(record, field) - 1})


class NameLaterToken(WitnessAdversary):
    """The witness's receipts name time tokens that it obtains only after the next round opens."""

    outcome = Outcome.DISPUTED
    earliest_round = 2  # the round that opens too early; the receipts are of the one before

    def patch_party(self, party: Any) -> None:
        party.stamp = partial(self._stamp, party.stamp)

    def _stamp(
        self, stamp: Callable[..., Exchange[Signed[TimeToken]]], view: RoundView, *subjects: bytes
    ) -> Exchange[Signed[TimeToken]]:
        opened = self.witness.opened(view.charter.experiment, view.round)
        if view.round != self.round - 1 or opened is None or opened.admission.id in subjects:
            return (yield from stamp(view, *subjects))
        token = predict_token(self.node, view, subjects, _TOKEN_DELAY_S)
        self.act(
            "the witness names a time token that does not exist yet",
            party=self.stage.terms.server,
            observed=partial(self._is_after_next_opening, token),
        )
        text = "the receipt may be dated after the round closed"
        self.did(text, Outcome.PROVEN, round=view.round, observed=never)
        return token

    def _is_after_next_opening(self, token: Signed[TimeToken]) -> bool:
        """Whether `token` was issued, for a used update, after the next round's opening."""
        archive, (experiment, number) = self.witness.archive, self.at
        stored = archive.kept(TimeToken, experiment, number - 1, token.id)
        summary = archive.kept(Summary, experiment, number - 1)
        admission = archive.kept(Admission, experiment, number)
        if stored in (None, token) or summary is None or admission is None:
            return False
        used = {d.receipt for d in summary.record.dispositions if d.status is Status.USED}
        receipts = (pair.receipt for pair in archive.scan(Witnessed, experiment, number - 1))
        is_used = any(r.id in used and r.record.token == token.id for r in receipts)
        return is_used and admission.record.opened_us < token.record.time_us


class DeleteReceipt(WitnessAdversary):
    """The witness deletes a receipt from its store, after the round closed."""

    outcome = Outcome.ALTERED

    def after_run(self) -> None:
        closed = self.witness.archive.kept(Manifest, *self.at) is not None
        if closed and (pair := self.remove_receipt()) is not None:
            self.act(f"the witness deletes its receipt for {pair.receipt.record.client}")
