"""The private values and retained models of a round, each checked against a signed digest.

Rules AUD-34 and AUD-35. What passes here may ground a `proven` finding.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from flforensics.aggregation.updates import Update
from flforensics.audit.docket import Docket
from flforensics.audit.findings import Rule, Strength
from flforensics.audit.stored import ModelReader
from flforensics.errors import DecodeError
from flforensics.records.ledger import CHECKABLE_REJECTIONS, Disposition, Status, Summary
from flforensics.records.registry import Plan
from flforensics.records.retention import ROOT_SET_SETTING, Owner
from flforensics.records.rounds import Receipt
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import labelled
from flforensics.wire.model import Model, model_digest


def retained_dispositions(summary: Summary) -> Iterator[Disposition]:
    """Those whose committed update the server says that it had in hand."""
    for disposition in () if summary.aborted else summary.dispositions:
        is_valid = disposition.status in (Status.USED, Status.EXCLUDED)
        if is_valid or disposition.reason in CHECKABLE_REJECTIONS:
            yield disposition


def root_set_digest(plan: Plan) -> bytes | None:
    text = plan.setting(ROOT_SET_SETTING) or ""
    return bytes.fromhex(text) if re.fullmatch("[0-9a-f]{64}", text) else None


@dataclass(frozen=True)
class RetainedRound:
    """The inputs of one round's replay. An update or output that is `None` is unavailable."""

    docket: Docket
    summary: Signed[Summary]
    initial_dtypes: Mapping[str, str]
    base: Model
    updates: Sequence[tuple[Disposition, Update | None]]
    output: Model | None
    update_gaps: Sequence[str]  # why updates are unavailable

    def report(
        self,
        rule: Rule,
        message: str,
        client: str | None,
        strength: Strength | None = None,
        *digests: bytes,
    ) -> None:
        """Report a finding against the server, with the summary as its evidence."""
        server = self.docket.terms.server
        self.docket.report(
            rule, server, message, self.summary, *digests, client=client, strength=strength
        )


_OWNER_LABELS = {
    Owner.INITIAL: "the initial model",
    Owner.CLIENT: "an update",
    Owner.OUTPUT: "the output model",
    Owner.ROOT_SET: "the root set",
}


class Exhibits:
    """Each result of `None` adds its cause to `gaps`, and is reported unless it is an erasure."""

    def __init__(self, docket: Docket, reader: ModelReader) -> None:
        self._docket, self._reader = docket, reader
        self.gaps: list[str] = []

    def global_model(self, owner: Owner, digest: bytes) -> Model | None:
        return self._model(owner, None, digest, None)

    def root_set(self) -> Model | None:
        digest = root_set_digest(self._docket.charter.plan)
        return None if digest is None else self.global_model(Owner.ROOT_SET, digest)

    def update(self, disposition: Disposition) -> Update | None:
        docket, client = self._docket, disposition.client
        receipt = docket.by_id(Receipt, disposition.receipt)
        signed = docket.commitment(receipt.record) if receipt else None
        if signed is None:
            self._lacks(Owner.CLIENT, client, f"the commitment of {client}")
            return None
        commitment = signed.record
        model = self._model(Owner.CLIENT, client, commitment.update, commitment.nonce)
        if model is None:
            return None
        numbers: list[float | None] = []
        for digest in (commitment.samples, commitment.loss):
            disclosure = docket.disclosures.get(digest or b"")
            if digest is not None and not (disclosure and disclosure.numbers):
                self._lacks(Owner.CLIENT, client, f"the sample count or loss of {client}")
                return None
            numbers.append(disclosure.number if disclosure else None)
        return Update(client, model, numbers[0] or 0, numbers[1])

    def _model(
        self, owner: Owner, client: str | None, digest: bytes, nonce: bytes | None
    ) -> Model | None:
        docket = self._docket
        what = f"the update of {client}" if client else f"the {owner} model"
        what = "the root set" if owner is Owner.ROOT_SET else what
        located = docket.retained.get((owner, client))
        if located is None:
            self._lacks(owner, client, what)
            return None
        with suppress(DecodeError):
            model = self._reader.model(located)
            found = model_digest(model)
            if digest == (found if nonce is None else labelled("update", nonce, found)):
                return model
        message = f"the retained bytes of {what} are not those that were signed for"
        docket.report(Rule.RETAINED_ALTERED, docket.terms.server, message, digest, client=client)
        self.gaps.append(f"{_OWNER_LABELS[owner]} does not have its signed digest")
        return None

    def _lacks(self, owner: Owner, client: str | None, what: str) -> None:
        docket = self._docket
        at = (docket.charter.experiment, docket.number, docket.view.position)
        if docket.case.directory.is_erased(*at, owner, client):
            self.gaps.append(f"{_OWNER_LABELS[owner]} was erased under a tombstone")
        else:
            self.gaps.append(f"{_OWNER_LABELS[owner]} is absent or incomplete")
            message = f"the server's file lacks {what}, and no tombstone orders its erasure"
            docket.report(Rule.RETENTION_GAP, docket.terms.server, message, client=client)
