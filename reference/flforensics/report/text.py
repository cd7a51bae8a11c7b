"""An audit as plain text."""

import textwrap
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flforensics.audit import Audit, Finding, Strength, Verdict
from flforensics.report import run_summary

MEANING = {
    Verdict.VERIFIED: "The records are complete, authentic and consistent.",
    Verdict.UNRESOLVED: "Evidence is missing or accounts conflict.",
    Verdict.VIOLATED: "Someone broke the protocol, or a file was changed.",
}
# Part of the spelling in Persian, Indic, Southeast Asian and Mongolian text: zero-width space,
# non-joiner and joiner, word joiner, vowel separator, and the three implicit direction marks.
_ORTHOGRAPHIC_FORMAT_CHARACTERS = frozenset("\u200b\u200c\u200d\u2060\u180e\u200e\u200f\u061c")
ERASURE_STATUSES = {
    "carried_out": "carried out, according to its signed file",
    "pending": "NOT carried out",
    "held": "suspended by a legal hold",
    "not_shown": "not shown by these files",
}
UNCALIBRATED_NOTE = "The detector is not known to be calibrated, and may flag honest clients."
METRIC_NAMES = {
    "lcr": "LCR",
    "hcir_local": "local HCIR",
    "hcir_external": "external HCIR",
    "bcs": "BCS",
    "eas": "EAS",
}


def meaning(audit: Audit) -> str:
    """Return what the verdict says, and what it leaves unchecked."""
    verified = {
        "anchors": "The anchors form one final chain. What they stand for was not examined.",
        "computation": "The records hold, and every round's model was recomputed from its updates.",
    }
    is_untrained = run_summary.has_no_trained_model(audit.coverage)
    sentences = [MEANING[audit.verdict]]
    if audit.verdict is Verdict.VERIFIED and audit.scope in verified and not is_untrained:
        sentences = [verified[audit.scope]]
    sentences.append(run_summary.describe_computation(audit))
    if is_untrained:
        sentences.append("The run has no trained model.")
    return " ".join(filter(None, sentences))


def printable(text: object) -> str:
    """Escape what could move the cursor, start a line, override text direction or hide in ASCII."""
    string = str(text)
    if string.isprintable():
        return string
    return "".join(
        character if _is_displayable(string, index) else ascii(character)[1:-1]
        for index, character in enumerate(string)
    )


def _is_displayable(string: str, index: int) -> bool:
    character = string[index]
    if character in _ORTHOGRAPHIC_FORMAT_CHARACTERS:
        neighbors = string[max(index - 1, 0) : index + 2]
        return any(other.isprintable() and not other.isascii() for other in neighbors)
    return character.isprintable() or unicodedata.category(character) == "Zs"


def ratio(value: float | None) -> str:
    """Never rounded up to a perfect score."""
    return "n/a" if value is None else f"{value if value == 1 else min(value, 0.999):.3f}"


def spans(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def in_rounds(numbers: Iterable[int]) -> str:
    distinct = set(numbers)
    return f"round{'s' * (len(distinct) > 1)} {spans(distinct)}"


def format_finding_rounds(
    audit: Audit, numbers: list[int], format_spans: Callable[[list[int]], str] = spans
) -> str:
    """Return the rounds of a finding in words. The end record is not a round of training."""
    end_round = audit.coverage.end_round
    rounds = [number for number in numbers if number != end_round]
    parts = [f"round{'s' * (len(set(rounds)) > 1)} {format_spans(rounds)}"] if rounds else []
    return " and ".join(parts + ["the end record"] * (end_round in numbers))


def grouped(findings: Iterable[Finding]) -> list[tuple[Finding, list[int]]]:
    """Strongest first; a finding that repeats stands once, with its rounds."""
    groups: dict[tuple[str, str], tuple[Finding, list[int]]] = {}
    for finding in findings:
        _, rounds = groups.setdefault((finding.code, finding.message), (finding, []))
        rounds += filter(None, [finding.round])
    order = list(Strength)
    return sorted(groups.values(), key=lambda g: (order.index(g[0].strength), len(g[1])))


def field(label: str, text: str) -> str:
    return textwrap.fill(
        printable(text),
        100,
        initial_indent=f"{label:<14}",
        subsequent_indent=" " * 14,
        break_on_hyphens=False,
        break_long_words=False,
    )


def verdict_line(audit: Audit) -> str:
    return f"{audit.verdict.upper()} (scope: {audit.scope}). {meaning(audit)}"


def erasure(order: dict[str, Any]) -> str:
    whose = f"{order['client']}'s updates" if order["client"] else "the updates and models"
    where = f"round {order['round']}" if order["round"] else "every round"
    statuses = (f"{name}: {ERASURE_STATUSES[s]}" for name, s in order["custodians"].items())
    text = f"{whose} in {where}: ordered by the authority; {'; '.join(statuses)}."
    if rounds := order["derivable_rounds"]:
        text += f" No tombstone covers the rest of {in_rounds(rounds)}, which reveals the update."
    return text


def accusation(accused: dict[str, Any]) -> str:
    """What follows the client's name."""
    rounds = accused["rounds"]
    reasons = "; ".join(f"in {count}, {why}" for why, count in accused["reasons"].items())
    count = f"was flagged in {len(rounds)} of its {accused['assessed']} rounds ({spans(rounds)})"
    return f"{count}{': ' if reasons else ''}{reasons}. That is a statistic, and no proof."


def set_aside(audit: Audit) -> dict[str, list[int]]:
    aside: dict[str, list[int]] = defaultdict(list)
    for entry in audit.coverage.set_aside:
        who = entry["client"] or "an unknown sender"
        what = f"{who} {entry['status']} by {entry['by']} ({entry['reason']})"
        aside[what].append(entry["round"])
    return aside


def audit_lines(audit: Audit, *after_verdict: str) -> Iterator[str]:
    coverage = audit.coverage
    yield verdict_line(audit)
    yield from after_verdict
    yield ""
    for finding, rounds in grouped(audit.findings):
        where = f"{format_finding_rounds(audit, rounds)}: " if rounds else ""
        yield field(finding.strength, f"{where}{finding.message} [{finding.rule} {finding.code}]")
    if audit.findings:
        yield ""
    if coverage.experiment is not None:
        progress = run_summary.describe_progress(audit)
        yield field("Run", f"{coverage.experiment}: {coverage.strategy}, {progress}")
        counts = "".join(f", {count} {status}" for status, count in coverage.dispositions.items())
        yield field("Updates", f"{coverage.receipts} witnessed{counts}")
    if coverage.smallest_round is not None:
        yield field("Smallest", run_summary.describe_smallest_round(coverage.smallest_round))
    if run_summary.has_no_trained_model(coverage):
        yield field("Not trained", f"the run ends with {run_summary.INITIAL_MODEL}")
    elif coverage.final_model is not None and coverage.status == "aborted":
        yield field("Last model", f"{coverage.final_model} (before the abort)")
    elif coverage.final_model is not None:
        yield field("Final model", coverage.final_model)
    yield field("As of", run_summary.describe_as_of(audit))
    if coverage.absent_validators:
        yield field("Validators", f"no usable file from {', '.join(coverage.absent_validators)}")
    values = audit.metrics.values().items()
    yield field("Metrics", ", ".join(f"{METRIC_NAMES[k]} {ratio(v)}" for k, v in values))
    for accused in coverage.accused:
        yield field("Accused", f"{accused['client']} {accusation(accused)}")
    for entry in coverage.uncalibrated_flags:
        yield field("Flagged", f"{entry['client']} {accusation(entry)} {UNCALIBRATED_NOTE}")
    for what, rounds in set_aside(audit).items():
        yield field("Set aside", f"{what} in {in_rounds(rounds)}")
    for client, rounds in run_summary.get_absences(coverage).items():
        yield field("Absent", f"{client} was invited and has no receipt in {in_rounds(rounds)}")
    if coverage.overrides:
        yield field("Override", f"screening left too few in {in_rounds(coverage.overrides)}")
    if coverage.never_invited:
        yield field("Never invited", ", ".join(coverage.never_invited))
    if coverage.replayed:
        yield field("Replayed", in_rounds(coverage.replayed))
    if coverage.replayed or coverage.largest_deviation:
        yield field("Deviation", run_summary.describe_deviation(coverage))
    for order in coverage.erased:
        yield field("Erasure", erasure(order))
    if coverage.names:
        yield field("Names", ", ".join(f"{who} is {name}" for who, name in coverage.names.items()))
    if coverage.other_runs:
        yield field("Other runs", ", ".join(run[:12] for run in coverage.other_runs))
    for check in Counter(coverage.not_checked):
        yield field("Not checked", check)
