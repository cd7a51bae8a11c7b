"""An audit as one offline page.

The map travels as one compressed byte for each cell, and a small script draws the part in view.
All else is plain HTML. The page's own policy forbids every request, and every other script.
"""

import base64
import hashlib
import os
import zlib
from collections import defaultdict
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from flforensics import TOOL
from flforensics.audit import Audit, Finding, Strength
from flforensics.investigate import Inquiry, ModelMatch
from flforensics.investigate.grid import FLAGGED, IN_FINDING, State
from flforensics.investigate.inquiry import Anchoring
from flforensics.records.base import Level
from flforensics.report import answers, run_summary, text, wording
from flforensics.report.contents import timestamp

_MOST_SPANS = 12


class Entry(NamedTuple):
    finding: Finding
    rounds: list[int]
    evidence: list[str]


def _asset(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _cards(findings: list[Finding]) -> list[list[Entry]]:
    """One card for each rule and strength, strongest first."""
    evidence: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for finding in findings:
        evidence[finding.code, finding.message] |= dict.fromkeys(finding.evidence)
    cards: dict[tuple[str, Strength], list[Entry]] = defaultdict(list)
    for finding, rounds in text.grouped(findings):
        ids = list(evidence[finding.code, finding.message])
        cards[finding.code, finding.strength].append(Entry(finding, rounds, ids))
    return [sorted(card, key=lambda entry: -len(entry.rounds)) for card in cards.values()]


def _rounds(numbers: list[int]) -> str:
    spans = text.spans(numbers).split(", ")
    more = f", … ({len(set(numbers))} in all)" if len(spans) > _MOST_SPANS else ""
    return ", ".join(spans[:_MOST_SPANS]) + more


def _format_finding_rounds(audit: Audit, numbers: list[int]) -> str:
    return text.format_finding_rounds(audit, numbers, _rounds)


def _map(inquiry: Inquiry) -> tuple[dict[str, Any], set[int]]:
    """The script's data, and the cell values that occur."""
    grid = inquiry.grid
    cells = b"".join(map(grid.row, grid.clients))
    data = {
        "rounds": grid.rounds,
        "clients": [text.printable(answers.named(inquiry.audit, c)) for c in grid.clients],
        "cells": base64.b64encode(zlib.compress(cells)).decode(),
        "states": [wording.STATES[state]._asdict() for state in State],
        "flagged": FLAGGED,
        "inFinding": IN_FINDING,
    }
    return data, set(cells)


def _delay_s(anchoring: Anchoring) -> float | None:
    if anchoring.final_us is None or anchoring.closed_us is None:
        return None
    return max(0, anchoring.final_us - anchoring.closed_us) / 1e6


def _as_text(value: object) -> object:
    return value if isinstance(value, Markup) else text.printable(value)


def render_page(inquiry: Inquiry, model: ModelMatch | None = None) -> str:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    audit, script = inquiry.audit, _asset("map.js")
    environment.filters |= {
        "time": lambda time_us: timestamp(time_us).replace("Z", " UTC"),
        "rounds": _rounds,
        "finding_rounds": partial(_format_finding_rounds, audit),
        "every_round": lambda card: [number for entry in card for number in entry.rounds],
        "named": partial(answers.named, audit),
        "delay": _delay_s,
        "key_id": answers.key_id,
        "erasure": text.erasure,
        "accusation": text.accusation,
        "count": "{:,}".format,
    }
    data, cells = _map(inquiry)
    late = {finding.round for finding in audit.findings if finding.code == "anchor_late"}
    return environment.from_string(_asset("page.html")).render(
        inquiry=inquiry,
        audit=audit,
        coverage=audit.coverage,
        words=wording,
        run_summary=run_summary,
        meaning=text.meaning(audit),
        metric_names=text.METRIC_NAMES,
        model=model,
        model_sentence=model and answers.model_sentence(model),
        cards=_cards(audit.findings),
        map=data,
        legend=[wording.STATES[s] for s in State if any(cell % FLAGGED == s for cell in cells)],
        any_flagged=any(cell & FLAGGED for cell in cells),
        any_marked=any(cell & IN_FINDING for cell in cells),
        late=late,
        set_aside=list(text.set_aside(audit).items()),
        tool=TOOL,
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def write_page(path: Path, inquiry: Inquiry, model: ModelMatch | None = None) -> None:
    """Write the page to `path`, with mode 0600 if it is based on private evidence.

    Raises:
        OSError: `path` cannot be written, or its mode cannot be changed.
    """
    page, coverage = render_page(inquiry, model), inquiry.audit.coverage
    is_private = coverage.names or any(Level(file["level"]).is_private for file in coverage.files)
    opener = _open_private if is_private else None
    with open(path, "w", encoding="utf-8", newline="\n", opener=opener) as stream:
        stream.write(page)


def _open_private(path: str, flags: int) -> int:
    # The mode given to `os.open` applies only to a new file. A pipe or terminal keeps its mode.
    if Path(path).is_file():
        Path(path).chmod(0o600)
    return os.open(path, flags, 0o600)
