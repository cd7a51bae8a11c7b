"""Is the stored ledger the signed one, and does the signed one match its summary? (AUD-21, 22)"""

from collections.abc import Iterator, Sequence

from flforensics.audit.docket import Docket
from flforensics.audit.findings import Rule, Strength
from flforensics.audit.summary_checks import judge_refusal, restate_at_pin, signers_view
from flforensics.records.base import Reason, RefusedError
from flforensics.records.checks import RoundView, require
from flforensics.records.ledger import (
    Disposed,
    Disposition,
    End,
    Event,
    Refused,
    ScreeningOverride,
    Summary,
    Tip,
)
from flforensics.records.rounds import Opened
from flforensics.wire.cose import Signed

Expected = Disposition | type[Refused] | type[ScreeningOverride] | type[Opened]


class _StartHashError(RefusedError):
    """A round's first entry has the expected position, and an unexpected `previous` hash."""


def check_links(docket: Docket, tip: Tip) -> Tip:
    """Local HCIR, which a rewrite with fresh hashes passes. Returns the last stored row's tip."""
    broken = 0
    for row in docket.rows:
        linked = row.entry is not None and (row.entry.position, row.entry.previous) == tip
        broken += not linked or row.stored.hash != row.hash
        tip = Tip(row.entry.position + 1 if row.entry else tip.length + 1, row.stored.hash)
    docket.case.result.metrics.hcir_local.add(len(docket.rows) - broken, len(docket.rows))
    if broken:
        message = f"the hash chain in the server's file breaks at {broken} of this round's entries"
        docket.report(Rule.LEDGER_ALTERED, docket.terms.server, message)
    return tip


def check_ledger(docket: Docket, starts: Sequence[Tip], is_start_forgeable: bool) -> None:
    """`starts` is where the round before ended, by each of its summaries that we have seen.

    A start's hash covers the summary's signature, which no anchor binds. `is_start_forgeable`
    says that their keys are reported compromised, so a thief may have replaced the signatures.
    """
    server, seal = docket.terms.server, docket.ledger_seal or next(iter(docket.seals), None)
    chain = None
    if seal is not None:
        summary = seal.of(Summary)
        if summary and not docket.case.reaches(signers_view(docket, summary.record).position):
            return
        try:
            chain = _signed_chain(docket, seal, starts)
        except RefusedError as refusal:
            strength = (
                judge_refusal(docket, summary.record, refusal) if summary else Strength.PROVEN
            )
            if is_start_forgeable and isinstance(refusal, _StartHashError):
                strength = Strength.DISPUTED
            if strength is not None:
                message = f"{server} signed a ledger that contradicts its own {seal.record.tag}"
                message += f": {refusal.message}"
                docket.report(Rule.LEDGER_CONTRADICTS, server, message, seal, strength=strength)
            return
    decidable = seal is not None or docket.case.knows_all_keys
    if decidable and docket.rows and chain != [row.hash for row in docket.rows]:
        message = "the ledger entries in the server's file are not those that it signed for"
        docket.report(Rule.LEDGER_ALTERED, server, message, *filter(None, [seal]))


def _expected_backwards(seal: Summary | End) -> Iterator[Expected]:
    if isinstance(seal, Summary):
        yield from [ScreeningOverride] * seal.override
        yield from reversed(seal.dispositions)
        yield from (Refused for _ in range(seal.refused))
        yield Opened


def _signed_chain(
    docket: Docket, seal: Signed[Summary | End], starts: Sequence[Tip]
) -> list[bytes] | None:
    """Follow hashes back from the signed tip: whatever they reach, the server has signed."""
    record = seal.record
    entries = {row.hash: row.entry for row in docket.rows}
    tip, chain = Tip(record.ledger_length, record.ledger_tip), [Tip.after(seal).hash]
    view = signers_view(docket, record) if isinstance(record, Summary) else docket.view
    for expected in _expected_backwards(record):
        require(all(tip.hash != start.hash for start in starts), "entries are left out")
        if tip.hash not in entries:
            return None
        entry = entries[tip.hash]
        placed = entry and (entry.position + 1, entry.round) == (tip.length, docket.number)
        require(bool(placed), f"entry {tip.length - 1} is unreadable or out of place")
        assert entry is not None and isinstance(record, Summary)
        _check_event(view, record, entry.event, expected)
        chain.append(tip.hash)
        tip = Tip(entry.position, entry.previous)
    if starts and tip not in starts:
        has_start_length = any(tip.length == start.length for start in starts)
        error_type = _StartHashError if has_start_length else RefusedError
        raise error_type(Reason.MISMATCH, "it does not continue the ledger of the round before")
    return chain[::-1]


def _check_event(view: RoundView, summary: Summary, event: Event, expected: Expected) -> None:
    if isinstance(expected, Disposition):
        if not isinstance(event, Disposed) or event.disposition != expected:
            raise RefusedError(Reason.MISMATCH, f"it has no matching entry for {expected.client}")
        require(event.witnessed.receipt.id == expected.receipt, "an entry holds another receipt")
        try:
            view.check_witnessed(event.witnessed)
        except RefusedError as refusal:
            raise restate_at_pin(refusal, f"in the entry for {expected.client}") from refusal
        return
    require(isinstance(event, expected), f"an entry is not the expected {expected.tag}")
    if isinstance(event, Opened):
        require(event.admission == summary.admission, "it holds another admission")
        view.check_opened(event)
