"""A run's retained models, round by round, each checked against its signed digest."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from flforensics.aggregation.updates import Update, defect, dtypes
from flforensics.audit.exhibits import Exhibits
from flforensics.audit.stored import ModelReader
from flforensics.errors import InputError
from flforensics.investigate.facts import Facts, Handled
from flforensics.investigate.inquiry import Inquiry, inquire
from flforensics.records.base import Role
from flforensics.records.evidence import EvidenceFile
from flforensics.records.ledger import Status
from flforensics.records.registry import Plan
from flforensics.records.retention import Owner
from flforensics.wire.model import Model, loaded


@dataclass(frozen=True)
class RetainedRound:
    """The updates' tensors are read on demand, and only until the audit ends."""

    facts: Facts
    plan: Plan
    base: Model
    output: Model
    initial_dtypes: Mapping[str, str]
    root_set: Model | None
    updates: list[tuple[Handled, Update]]  # the valid ones that are still there


class _Walk:
    def __init__(self, reader: ModelReader, visit: Callable[[RetainedRound], object]) -> None:
        self._reader, self._visit = reader, visit
        self._latest: dict[bytes, Model] = {}
        self._initial_dtypes: Mapping[str, str] = {}
        self._root_set: Model | None = None

    def __call__(self, facts: Facts) -> None:
        if facts.summary is None or (summary := facts.summary.record).aborted:
            return
        exhibits, plan = Exhibits(facts.docket, self._reader), facts.docket.charter.plan
        if facts.number == 1:
            self._root_set = (samples := exhibits.root_set()) and loaded(samples)
            if initial := exhibits.global_model(Owner.INITIAL, plan.initial_model):
                self._latest = {plan.initial_model: loaded(initial)}
                self._initial_dtypes = dtypes(initial)
        base = self._latest.get(summary.admission.record.base_model)
        if summary.model not in self._latest:
            stored = exhibits.global_model(Owner.OUTPUT, summary.model)
            self._latest = {} if stored is None else {summary.model: loaded(stored)}
        if base is None or not self._latest:
            return
        updates = [
            (each, update)
            for each in facts.handled
            if each.disposition and each.disposition.status in (Status.USED, Status.EXCLUDED)
            if (update := exhibits.update(each.disposition)) is not None
            if defect(update.model, base, self._initial_dtypes) is None
        ]
        known = (self._initial_dtypes, self._root_set)
        self._visit(RetainedRound(facts, plan, base, self._latest[summary.model], *known, updates))


def walk_retained(
    files: Sequence[EvidenceFile],
    authority: bytes,
    visit: Callable[[RetainedRound], object],
    replay: bool = False,
    not_before_us: int | None = None,
) -> Inquiry:
    """Audit the files, and `visit` each round whose base model and output are both there."""
    private = (f for f in files if f.header.role is Role.SERVER and f.level.is_private)
    if (file := next(private, None)) is None:
        raise InputError("this needs the server's file at the investigator or admin level")
    with ExitStack() as stack:
        walk = _Walk(ModelReader(stack.enter_context(file.open())), visit)
        return inquire(files, authority, replay, walk, not_before_us)
