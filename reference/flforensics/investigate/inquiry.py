"""An audit that also keeps a little of each round: its model, its anchor and its map."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from flforensics.audit import Audit
from flforensics.audit.auditor import examine
from flforensics.audit.case import Case
from flforensics.audit.docket import Docket
from flforensics.investigate.facts import Facts
from flforensics.investigate.grid import Grid, states
from flforensics.records.directory import Directory
from flforensics.records.evidence import EvidenceFile
from flforensics.records.ledger import End
from flforensics.records.registry import Charter, KeyStatement
from flforensics.records.rounds import Admission


@dataclass(frozen=True)
class Output:
    """The model that a round made, by its summary. An aborted round makes none."""

    round: int
    model: bytes
    anchored: bool
    parent: int | None  # the round that made its base model; 0 for the initial one
    changed: bool  # whether `model` differs from the round's base model


@dataclass(frozen=True)
class Anchoring:
    round: int
    is_end: bool
    closed_us: int | None
    final_us: int | None
    anchor: bytes | None


@dataclass(frozen=True)
class KeyEvent:
    position: int
    time_us: int
    statement: KeyStatement
    from_round: int | None  # the first round that it bears on, if any was opened after it


@dataclass
class Inquiry:
    audit: Audit
    authority: bytes
    charter: Charter | None = None
    outputs: dict[int, Output] = field(default_factory=dict)
    anchorings: list[Anchoring] = field(default_factory=list)
    keys: list[KeyEvent] = field(default_factory=list)
    grid: Grid = field(default_factory=Grid)
    is_whole: bool = False  # an anchored end record follows an anchored summary of every round

    def is_initial_model(self, digest: bytes) -> bool:
        """Whether `digest` is the model that the server chose to start the run with."""
        return self.charter is not None and digest == self.charter.plan.initial_model


def inquire(
    files: Sequence[EvidenceFile],
    authority: bytes,
    replay: bool = False,
    each_round: Callable[[Facts], object] = lambda _: None,
    not_before_us: int | None = None,
) -> Inquiry:
    """Audit the files. `each_round` is shown each round's facts before they are let go.

    `replay` and `not_before_us` are those of `flforensics.audit.audit`.

    Raises:
        InputError: There is no file, the files are not those of one run, or they exceed a limit.
    """
    case = Case(files, authority, not_before_us)
    inquiry = Inquiry(case.result, authority)
    made_by: dict[bytes, int] = {}
    pins: list[tuple[int, int]] = []
    anchored = 0

    def after_round(docket: Docket) -> None:
        nonlocal anchored
        facts, number = Facts(docket), docket.number
        made_by.setdefault(docket.charter.plan.initial_model, 0)
        if facts.summary is not None and not (summary := facts.summary.record).aborted:
            base_model = summary.admission.record.base_model
            parent, changed = made_by.get(base_model), summary.model != base_model
            inquiry.outputs[number] = Output(number, summary.model, facts.anchored, parent, changed)
            made_by[summary.model] = number
        is_round = bool(docket.all(Admission)) or facts.summary is not None
        if is_round:
            pins.append((number, docket.view.position))
            inquiry.grid.add_round(number, dict(states(facts)))
        if is_round or docket.seals or facts.certificate:
            inquiry.anchorings.append(last := _anchoring(facts))
            inquiry.is_whole |= last.is_end and last.anchor is not None and anchored == number - 1
        anchored += facts.anchored
        each_round(facts)

    examine(case, after_round, replay)
    inquiry.charter = case.directory.charters.get(case.experiment)
    inquiry.keys = _key_events(case.directory, pins)
    for finding in case.result.findings:
        inquiry.grid.mark(finding)
    return inquiry


def get_verdict_json(audit: Audit) -> dict[str, Any]:
    """Return the keys that every answer in JSON starts with."""
    value = audit.to_json()
    heading = {key: value[key] for key in ("verdict", "scope", "as_of")}
    return heading | {"experiment": audit.coverage.experiment}


def _anchoring(facts: Facts) -> Anchoring:
    final = facts.finality
    is_end = final.proposal.anchor.record.head is None if final else bool(facts.docket.all(End))
    closed_us = facts.summary.record.manifest.record.closed_us if facts.summary else None
    if final is None:
        return Anchoring(facts.number, is_end, closed_us, None, None)
    closed_us = final.proposal.token.record.time_us if is_end else closed_us
    return Anchoring(facts.number, is_end, closed_us, final.time_us, final.proposal.anchor.id)


def _key_events(directory: Directory, pins: list[tuple[int, int]]) -> list[KeyEvent]:
    events, at = [], 0
    for event in (signed.record for signed in directory.events):
        while at < len(pins) and pins[at][1] < event.position:
            at += 1
        if isinstance(statement := event.statement.record, KeyStatement):
            from_round = pins[at][0] if at < len(pins) else None
            events.append(KeyEvent(event.position, event.time_us, statement, from_round))
    return events
