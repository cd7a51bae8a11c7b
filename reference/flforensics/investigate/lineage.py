"""Which updates made a model, and which models a client's updates reached.

Models are linked by signed digests, not by round numbers: a server may have broken the lineage.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flforensics.audit import Audit
from flforensics.errors import ForensicsError, InputError
from flforensics.investigate.facts import Facts, Handled
from flforensics.investigate.grid import FLAGGED, State
from flforensics.investigate.inquiry import Inquiry, KeyEvent, Output, inquire
from flforensics.records.base import Role
from flforensics.records.evidence import EvidenceFile
from flforensics.records.ledger import Status
from flforensics.records.rounds import Commitment, Complaint, Receipt, Refusal
from flforensics.wire.cose import Record, Signed


class Used(NamedTuple):
    client: str
    update: bytes
    receipt: bytes
    flagged: bool


@dataclass(frozen=True)
class Step:
    output: Output
    used: list[Used]
    unbacked: list[str]  # clients that the summary says it used, with no authentic receipt


@dataclass(frozen=True)
class ModelTrace:
    audit: Audit
    steps: list[Step]  # oldest first; the last has the model as its output
    is_initial: bool  # the model is the server's own initial model, which no update changed

    @property
    def is_complete(self) -> bool:
        """Whether the steps lead back to the charter's initial model."""
        return self.steps[0].output.parent == 0


@dataclass(frozen=True)
class Turn:
    """One round of a client's history."""

    round: int
    state: State
    anchored: bool
    updates: list[Handled]
    records: list[Signed[Record]]  # every authentic one that is by or about the client


@dataclass(frozen=True)
class ClientTrace:
    audit: Audit
    client: str
    keys: list[KeyEvent]
    history: list[Turn]
    inherited: list[Output]
    undetermined: list[Output]  # of unknown descent, or said to use an update with no receipt


def _require_rounds(inquiry: Inquiry) -> None:
    if not inquiry.grid.rounds:
        raise ForensicsError(
            f"the evidence shows no authentic round (verdict: {inquiry.audit.verdict}, scope: "
            f"{inquiry.audit.scope}); a trace needs an export of the auditor level or above"
        )


def trace_model(
    files: Sequence[EvidenceFile],
    authority: bytes,
    model: int | bytes | None = None,
    replay: bool = False,
    not_before_us: int | None = None,
) -> ModelTrace:
    """Trace `model`, a round's number or a model digest; by default, the last round's output.

    Raises:
        ForensicsError: No authentic summary has that model as its output.
    """
    found: dict[int, tuple[list[Used], list[str]]] = {}

    def keep(facts: Facts) -> None:
        used = [
            Used(each.client, pair.commitment.record.update, pair.receipt.id, told.flagged)
            for each in facts.handled
            for pair, told in [each]
            if told and each.is_used
        ]
        found[facts.number] = used, [d.client for d in facts.unbacked if d.status is Status.USED]

    inquiry = inquire(files, authority, replay, keep, not_before_us)
    named = [o for o in inquiry.outputs.values() if model in (None, o.round, o.model)]
    if not named and isinstance(model, bytes) and inquiry.is_initial_model(model):
        raise ForensicsError(
            "that is the server's own initial model, which no update changed "
            f"(verdict: {inquiry.audit.verdict})"
        )
    _require_rounds(inquiry)
    if not named:
        what = f"a model of round {model}" if isinstance(model, int) else "such a model"
        raise ForensicsError(
            f"no authentic summary names {what} (verdict: {inquiry.audit.verdict})"
        )
    steps: list[Step] = []
    output: Output | None = named[-1]
    while output is not None:
        steps.append(Step(output, *found[output.round]))
        output = inquiry.outputs.get(output.parent or 0)
    return ModelTrace(inquiry.audit, steps[::-1], inquiry.is_initial_model(named[-1].model))


def trace_client(
    files: Sequence[EvidenceFile],
    authority: bytes,
    client: str,
    replay: bool = False,
    not_before_us: int | None = None,
) -> ClientTrace:
    """Trace the updates of the client with the pseudonym `client`.

    Raises:
        ForensicsError: The evidence has no authentic round, or `client` is not enrolled.
    """
    found: dict[int, tuple[bool, list[Handled], list[Signed[Record]]]] = {}

    def keep(facts: Facts) -> None:
        kinds: tuple[Any, ...] = (Commitment, Receipt, Refusal, Complaint)
        records = [s for cls in kinds for s in facts.docket.all(cls) if s.record.client == client]
        updates = [each for each in facts.handled if each.client == client]
        found[facts.number] = facts.anchored, updates, records

    inquiry = inquire(files, authority, replay, keep, not_before_us)
    _require_rounds(inquiry)
    keys = [event for event in inquiry.keys if event.statement.party == client]
    if not keys or keys[0].statement.role is not Role.CLIENT:
        raise InputError(f"{client} is not the pseudonym of an enrolled client")
    cells = dict(zip(inquiry.grid.rounds, inquiry.grid.row(client), strict=True))
    turns = (Turn(n, State(cells.get(n, 0) % FLAGGED), *kept) for n, kept in found.items())
    history = [turn for turn in turns if turn.state or turn.records]
    used = {turn.round for turn in history if any(each.is_used for each in turn.updates)}
    claimed = {turn.round for turn in history if turn.state is State.UNBACKED}
    inherited: dict[int, Output] = {}
    undetermined: dict[int, Output] = {}
    for number, output in inquiry.outputs.items():
        if number in used or output.parent in inherited:
            inherited[number] = output
        elif number in claimed or output.parent is None or output.parent in undetermined:
            undetermined[number] = output
    reached = list(inherited.values()), list(undetermined.values())
    return ClientTrace(inquiry.audit, client, keys, history, *reached)
