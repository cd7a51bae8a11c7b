"""What is established about one round, once the auditor has been through it."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from flforensics.audit.anchor_checks import Finality, find_finality
from flforensics.audit.docket import Docket
from flforensics.records.anchors import Certificate
from flforensics.records.base import RefusedError
from flforensics.records.ledger import Disposition, Status, Summary
from flforensics.records.rounds import Receipt, Witnessed


class Handled(NamedTuple):
    """An authentic commitment and receipt, and what the round's summary says became of them."""

    witnessed: Witnessed
    disposition: Disposition | None

    @property
    def client(self) -> str:
        return self.witnessed.receipt.record.client

    @property
    def is_used(self) -> bool:
        return self.disposition is not None and self.disposition.status is Status.USED

    def to_json(self) -> dict[str, object]:
        commitment, receipt, told = *vars(self.witnessed).values(), self.disposition
        return {
            "round": receipt.record.round,
            "client": self.client,
            "update": commitment.record.update.hex(),
            "base_model": commitment.record.base_model.hex(),
            "commitment": commitment.id.hex(),
            "receipt": receipt.id.hex(),
            "key": commitment.key_id.hex(),
            "witnessed_us": receipt.record.time_us,
            "status": told.status if told else None,
            "reason": told.reason if told else None,
            "flagged": bool(told and told.flagged),
        }


class Facts:
    def __init__(self, docket: Docket) -> None:
        self.docket, self.number = docket, docket.number
        good = (each for _, each in docket.certificates if self._is_good(each))
        self.certificate = next(good, None)
        seal = self.certificate.proposal.anchor.record.seal if self.certificate else None
        # A server may have signed several. The anchored one is the round's.
        self.summary = min(docket.all(Summary), key=lambda s: s.id != seal, default=None)
        self.anchored = self.summary is not None and self.summary.id == seal

    def _is_good(self, certificate: Certificate) -> bool:
        try:
            self.docket.view.check_certificate(certificate)
        except RefusedError:
            return False
        return certificate.proposal.anchor.raw in self.docket.authors

    @cached_property
    def finality(self) -> Finality | None:
        # The auditor has checked that each file's certificates follow on.
        in_step = {file: self.number - 1 for file, _ in self.docket.certificates}
        return find_finality(self.docket, in_step) if self.certificate else None

    @property
    def dispositions(self) -> tuple[Disposition, ...]:
        return self.summary.record.dispositions if self.summary else ()

    def _pairs(self) -> Iterator[Witnessed]:
        for receipt in self.docket.all(Receipt):
            if (commitment := self.docket.commitment(receipt.record)) is not None:
                pair = Witnessed(commitment, receipt)
                try:
                    self.docket.view.check_witnessed(pair)
                except RefusedError:
                    continue
                yield pair

    @cached_property
    def handled(self) -> list[Handled]:
        # Of two dispositions for one receipt, "used" stands: the update may be in the model.
        ordered = sorted(self.dispositions, key=lambda told: told.status is Status.USED)
        by_receipt = {told.receipt: told for told in ordered}
        return [Handled(pair, by_receipt.get(pair.receipt.id)) for pair in self._pairs()]

    @cached_property
    def unbacked(self) -> list[Disposition]:
        """Those for which no file has an authentic commitment and receipt."""
        backed = {each.witnessed.receipt.id for each in self.handled}
        return [told for told in self.dispositions if told.receipt not in backed]
