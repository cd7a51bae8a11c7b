"""What the server's ledger lacks, rebuilt from the witness's evidence."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flforensics.audit import Audit
from flforensics.audit.findings import Rule
from flforensics.errors import InputError
from flforensics.investigate.facts import Facts, Handled
from flforensics.investigate.inquiry import get_verdict_json, inquire
from flforensics.records.base import Role
from flforensics.records.evidence import EvidenceFile
from flforensics.records.ledger import Disposed, Disposition, Summary
from flforensics.records.rounds import Commitment, Witnessed
from flforensics.wire.cose import Signed

INDEX_FILE = "recovered.json"
_SPOILT = (Rule.RETENTION_GAP.code, Rule.RETAINED_ALTERED.code)


@dataclass(frozen=True)
class Lost:
    witnessed: Witnessed
    disposition: Disposition | None  # `None` if no anchored summary has one
    summary: Signed[Summary] | None  # the round's anchored summary

    @property
    def stem(self) -> str:
        """Where its files go. A faulty witness may have given one client two receipts."""
        receipt = self.witnessed.receipt
        return f"round-{receipt.record.round}/{receipt.record.client}-{receipt.id.hex()[:12]}"

    def to_json(self) -> dict[str, object]:
        summary = self.summary.id.hex() if self.summary else None
        facts = Handled(self.witnessed, self.disposition).to_json()
        return facts | {"anchored_summary": summary, "files": self.stem}


@dataclass(frozen=True)
class Recovery:
    audit: Audit
    lost: list[Lost]
    escrow: str | None
    # The lost updates, and those whose retained bytes are absent or altered.
    wanted: list[Commitment]

    def to_json(self) -> dict[str, Any]:
        return get_verdict_json(self.audit) | {"recovered": [lost.to_json() for lost in self.lost]}


def lost_pairs(facts: Facts) -> list[Witnessed]:
    """The round's authentic pairs that the server's ledger does not hold, byte for byte."""
    entered = {event.witnessed for event in facts.docket.events if isinstance(event, Disposed)}
    return [each.witnessed for each in facts.handled if each.witnessed not in entered]


def recover(
    files: Sequence[EvidenceFile],
    authority: bytes,
    replay: bool = False,
    not_before_us: int | None = None,
) -> Recovery:
    """Find the commitments, receipts and retained updates that the server's file lacks.

    Raises:
        InputError: The witness's file is absent, or the registry's log does not have the run.
    """
    if not any(file.header.role is Role.WITNESS for file in files):
        raise InputError("a recovery needs the witness's file, at the auditor level or above")
    lost: list[Lost] = []
    wanted: dict[Commitment, None] = {}

    seen = 0

    def keep(facts: Facts) -> None:
        nonlocal seen
        told = dict(facts.handled) if facts.anchored else {}
        summary = facts.summary if facts.anchored else None
        lost.extend(Lost(pair, told.get(pair), summary) for pair in lost_pairs(facts))
        findings = facts.docket.case.result.findings
        spoilt = {f.client for f in findings[seen:] if f.code in _SPOILT}
        seen = len(findings)
        pairs = (each.witnessed for each in facts.handled)
        gone = [*lost_pairs(facts), *(p for p in pairs if p.receipt.record.client in spoilt)]
        wanted.update((pair.commitment.record, None) for pair in gone)

    inquiry = inquire(files, authority, replay, keep, not_before_us)
    if inquiry.charter is None:
        raise InputError(
            "nothing can be authenticated: no registry's log under this key has the run"
        )
    return Recovery(inquiry.audit, lost, inquiry.charter.terms.escrow, list(wanted))


def write_recovery(recovery: Recovery, out: Path) -> None:
    """Each record in its signed bytes, and an index. Nothing is ever overwritten."""
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty; choose another folder")
    out.mkdir(parents=True, exist_ok=True)
    for lost in recovery.lost:
        stem = out / lost.stem
        stem.parent.mkdir(exist_ok=True)
        stem.with_suffix(".commitment.cose").write_bytes(lost.witnessed.commitment.raw)
        stem.with_suffix(".receipt.cose").write_bytes(lost.witnessed.receipt.raw)
        if lost.summary is not None and not (path := stem.with_name("summary.cose")).exists():
            path.write_bytes(lost.summary.raw)
    (out / INDEX_FILE).write_text(json.dumps(recovery.to_json(), indent=1) + "\n")
