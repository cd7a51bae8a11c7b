"""An honest run, record by record. Whatever follows an edit is built on the edited value."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from flforensics.records.anchors import Anchor, Certificate, Endorsement, Proposal, Vote, round_head
from flforensics.records.base import REGISTRY, SECOND_US, Reason, RoundRecord
from flforensics.records.evidence import Body, Kept
from flforensics.records.ledger import (
    Disposed,
    Disposition,
    End,
    Event,
    LedgerEntry,
    LedgerRow,
    ScreeningOverride,
    Sealed,
    Status,
    Summary,
    Tip,
)
from flforensics.records.private import MILLION, Disclosure
from flforensics.records.registry import Plan
from flforensics.records.rounds import (
    Admission,
    Commitment,
    Manifest,
    Opened,
    Opening,
    Receipt,
    TimeToken,
    Witnessed,
)
from flforensics.wire import merkle
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO, sha256
from flforensics.wire.model import Model, layout_digest, model_digest, update_digest
from flforensics_conformance.generate.world.edits import Edit, Slot, changed
from flforensics_conformance.generate.world.federation import (
    EPOCH_US,
    EXPERIMENT,
    SERVER,
    TIME,
    WITNESS,
    Federation,
    filler,
)

T = TypeVar("T")
R = TypeVar("R", bound=RoundRecord)

STRATEGY = "flf.fedavg"
INITIAL = {"weight": np.array([1, 2, 3], np.float32)}
# A client's step. Among all five, no signal of the detector comes near a threshold.
DELTAS = ((4, 3, 2), (2, 5, 3), (3, 2, 6), (6, 5, 2), (2, 6, 6))
# Seconds into a round. The summary, the anchor's token and each vote follow a second apart.
COMMIT_S, CLOSE_S, DEADLINE_S, ROUND_S = 2, 12, 60, 1000


def at_us(number: int, seconds: int = 0) -> int:
    return EPOCH_US + (number * ROUND_S + seconds) * SECOND_US


def plan_of(rounds: int) -> Plan:
    return Plan(STRATEGY, (), rounds, model_digest(INITIAL), None, False)


def _average(base: Model, weighted: Sequence[tuple[int, Model]]) -> Model:
    """AGG-1, one value at a time."""
    total, values = sum(count for count, _ in weighted), []
    for index, start in enumerate(base["weight"].tolist()):
        step = 0.0
        for count, update in weighted:
            step += count / total * (float(update["weight"][index]) - start)
        values.append(start + step)
    return {"weight": np.array(values, np.float32)}


class Run(Federation):
    def __init__(self, *edits: Edit, rounds: int = 2, **federation: Any) -> None:
        super().__init__(**federation)
        self.rounds, self._edits, self._unused = rounds, edits, set(edits)
        self.values: dict[Slot, Any] = {}
        self.kept: dict[str, list[tuple[int, Body]]] = defaultdict(list)  # by custodian
        self.plan = self._edit(plan_of(rounds), "plan")
        self.append(self.sign(REGISTRY, self.charter(self.plan)))
        self.position, self.now_us = self.length, EPOCH_US
        self.model: Model = self._edit(INITIAL, "output", 0)
        self._tip, self._anchored = Tip.genesis(EXPERIMENT), ZERO
        for number in range(1, rounds + 1):
            self._round(number)
        self._end(rounds + 1)
        if self._unused:
            raise ValueError(f"no value has the slots {[edit.slot for edit in self._unused]}")

    def __getitem__(self, slot: Slot) -> Any:
        """A signed record, or any other value, as it came out."""
        return self.values.get(("signed", *slot)) or self.values[slot]

    def working(self) -> dict[str, Any]:
        signed = ((slot[1:], value) for slot, value in self.values.items() if slot[0] == "signed")
        return super().working() | {"ids": {" ".join(map(str, s)): v.id for s, v in signed}}

    def _edit(self, value: T, *slot: str | int) -> T:
        for edit in self._edits:
            if edit.slot == slot:
                self._unused.discard(edit)
                value = edit.apply(value, self)
        self.values[slot] = value
        return value

    def _issue(self, party: str, record: R, *whose: str) -> Signed[R]:
        slot: Slot = (record.tag, record.round, *whose)
        signed = self.sign(self._edit(party, "key", *slot), self._edit(record, *slot))
        return self._edit(signed, "signed", *slot)

    def _keep(self, party: str, number: int, *things: Signed[Any] | Body) -> None:
        self.kept[party] += [(number, Kept(t) if isinstance(t, Signed) else t) for t in things]

    def _stamp(self, number: int, about: str, time_us: int, *subjects: bytes) -> Signed[TimeToken]:
        token = self._issue(TIME, TimeToken(EXPERIMENT, number, subjects, time_us), about)
        self._keep(WITNESS, number, token)
        self.now_us = token.record.time_us
        return token

    def _tick(self) -> int:
        self.now_us += SECOND_US
        return self.now_us

    def _round(self, number: int) -> None:
        self._edit(None, "before", number)
        opened = self._open(number)
        committers = self._edit(list(self.clients), "committers", number)
        pairs = [self._witness(opened, client) for client in committers]
        listed = self._edit(pairs, "listed", number)
        self._keep(WITNESS, number, *listed)
        unlisted = self._edit([pair for pair in pairs if pair not in listed], "unlisted", number)
        manifest = self._close(opened.admission, listed)
        self._anchor(self._summarise(opened, manifest, listed, unlisted))

    def _open(self, number: int) -> Opened:
        base, nonce = (model_digest(self.model), layout_digest(self.model)), filler(number, 16)
        wish = Opening(EXPERIMENT, number, *base, self.clients, at_us(number, DEADLINE_S), nonce)
        opening = self._issue(SERVER, wish)
        token, wish = self._stamp(number, "opening", at_us(number), opening.id), opening.record
        earliest_us = self.now_us + self.terms.shortest_window_us
        latest_us = self.now_us + self.terms.longest_window_us
        times = (self.now_us, sorted([earliest_us, wish.deadline_us, latest_us])[1])
        pin = self._edit(self.length, "pin", number)
        said = (opening.id, wish.base_model, wish.layout, pin, self.head(pin), token.id, *times)
        admission = self._issue(WITNESS, Admission(EXPERIMENT, number, *said))
        self.position = admission.record.registry_position
        self._keep(WITNESS, number, opening, admission)
        return self._edit(Opened(opening, admission), "opened", number)

    def _witness(self, opened: Opened, client: str) -> Witnessed:
        admission, index = opened.admission.record, self.clients.index(client)
        number, weight = admission.round, self.model["weight"]
        delta = np.array(DELTAS[index], np.float32) / 8
        update = self._edit({"weight": weight + delta}, "update", number, client)

        def hidden(field: str, millionths: int) -> bytes:
            disclosure = Disclosure(field, filler((field, number, client), 16), (millionths,))
            return self._edit(disclosure, field, number, client).digest

        time_us = self._edit(at_us(number, COMMIT_S), "clock", number, client)
        nonce = filler((number, client), 16)
        answer = (client, admission.opening, admission.base_model, update_digest(nonce, update))
        private = hidden("samples", (10 + index) * MILLION), hidden("loss", (5 + index) * 100_000)
        record = Commitment(EXPERIMENT, number, *answer, nonce, *private, number, time_us)
        commitment = self._issue(client, record, client)
        token = self._stamp(number, client, time_us, commitment.id)
        seen = (client, commitment.id, sha256(commitment.raw), token.id, self.now_us)
        receipt = self._issue(WITNESS, Receipt(EXPERIMENT, number, *seen), client)
        return self._edit(Witnessed(commitment, receipt), "witnessed", number, client)

    def _close(self, admission: Signed[Admission], listed: list[Witnessed]) -> Signed[Manifest]:
        number, root = admission.record.round, merkle.root_of(pair.receipt.id for pair in listed)
        token = self._stamp(number, "close", at_us(number, CLOSE_S), admission.id)
        closed_us = min(self.now_us, admission.record.deadline_us)
        said = (admission.id, len(listed), root, token.id, closed_us)
        manifest = self._issue(WITNESS, Manifest(EXPERIMENT, number, *said))
        self._keep(WITNESS, number, manifest)
        return manifest

    def _dispose(self, pair: Witnessed, number: int, aborted: bool) -> Disposed:
        client, samples = pair.commitment.record.client, pair.commitment.record.samples
        told = Disposition(pair.receipt.id, client, samples, Status.USED)
        if aborted:
            told = told.replace(status=Status.EXCLUDED, reason=Reason.ROUND_ABORTED)
        return Disposed(pair, self._edit(told, "disposition", number, client))

    def _summarise(
        self,
        opened: Opened,
        manifest: Signed[Manifest],
        listed: list[Witnessed],
        unlisted: list[Witnessed],
    ) -> Signed[Summary]:
        number = opened.admission.record.round
        aborted, override = (self._edit(False, name, number) for name in ("aborted", "override"))
        disposed = [self._dispose(pair, number, aborted) for pair in (*listed, *unlisted)]
        disposed = self._edit(disposed, "disposed", number)
        order = [at for at, d in enumerate(disposed) if d.disposition.status is Status.USED]
        order = self._edit(order, "order", number)
        used = [disposed[at].witnessed.commitment.record.client for at in order]
        weighted = [
            (self["samples", number, c].numbers[0], self["update", number, c]) for c in used
        ]
        weighted = self._edit(weighted, "weighted", number)
        self.model = self._edit(_average(self.model, weighted), "output", number)
        refused: list[Event] = self._edit([], "refused", number)
        events: list[Event] = [opened, *refused, *disposed, *[ScreeningOverride()] * override]
        self._tip = self._edit(self._tip, "start", number)
        for event in self._edit(events, "events", number):
            self._enter(number, event)
        summary = Summary(
            EXPERIMENT,
            number,
            opened.admission,
            manifest,
            tuple(entry.disposition for entry in disposed),
            tuple(pair.receipt for pair in unlisted),
            tuple(order),
            len(refused),
            STRATEGY,
            override,
            aborted,
            self._edit(model_digest(self.model), "digest", number),
            self.length,
            *self._tip,
            self._tick(),
        )
        return self._issue(SERVER, summary)

    def _enter(self, number: int, event: Event) -> None:
        length = self._tip.length
        entry = self._edit(LedgerEntry(*self._tip, number, event), "entry", length)
        data = self._edit(entry.encode(), "entry bytes", length)
        self._tip = Tip(length + 1, sha256(data))
        self._keep(SERVER, number, LedgerRow(data, self._tip.hash))

    def _end(self, number: int) -> None:
        self._edit(None, "before", number)
        self.now_us = at_us(number)
        end = End(
            EXPERIMENT, number, False, None, model_digest(self.model), *self._tip, self.now_us
        )
        self._anchor(self._issue(SERVER, end))

    def _anchor(self, seal: Signed[Summary | End]) -> None:
        number = seal.record.round
        self._enter(number, Sealed(seal))
        draft = Anchor(EXPERIMENT, number, seal.id, round_head(seal.record), ZERO, self._anchored)
        draft = self._edit(draft, "draft", number)
        token = self._stamp(number, "anchor", self._tick(), *draft.subjects)
        anchor = self._issue(SERVER, draft.replace(token=token.id))
        endorsement = self._issue(
            WITNESS, Endorsement(EXPERIMENT, number, anchor.id, self.position)
        )
        voters = self._edit(self.terms.validators[: self.terms.quorum], "voters", number)
        votes = [
            self._issue(v, Vote(EXPERIMENT, number, anchor.id, self._tick()), v) for v in voters
        ]
        certificate = Certificate(Proposal(anchor, token, endorsement), tuple(votes))
        certificate = self._edit(certificate, "certificate", number)
        self._keep(WITNESS, number, seal, anchor, endorsement)
        self._keep(SERVER, number, *votes)
        for validator in self.terms.validators:
            self._keep(validator, number, certificate)
        self._anchored = anchor.id

    def again(self, key: str, *slot: str | int, **fields: Any) -> Signed[Any]:
        """One of the run's records, signed anew with some fields changed."""
        return self.sign(key, changed(self[slot].record, **fields))
