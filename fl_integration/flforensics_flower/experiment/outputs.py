"""Scoring a finished run, and the files that say so."""

import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flforensics.audit import Audit
from flforensics.errors import ForensicsError
from flforensics.investigate.retained import walk_retained
from flforensics.report.page import write_page
from flforensics.stores.federation import Federation
from flforensics.stores.files import open_evidence
from flforensics_flower.experiment.analysis import DETECTORS, Analysis, Row
from flforensics_flower.experiment.trial import DEVICE, Trial
from flforensics_sim import scores

RESULT_FILE, FORMAT = "result.json", 1


def _write_table(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]) if rows else [])
        writer.writeheader()
        writer.writerows({k: int(v) if type(v) is bool else v for k, v in r.items()} for r in rows)


def _detectors(rows: Sequence[Row], truth: scores.Truth, audit: Audit) -> dict[str, dict[str, Any]]:
    results = {}
    for name in DETECTORS:
        found = scores.score([(row["client"], row["round"], row[name]) for row in rows], truth)
        results[name] = found.to_json() | {"fqi": found.fqi(audit.metrics.values())}
    return results


def assess(trial: Trial, federation: Federation, out: Path) -> tuple[dict[str, Any], list[Row]]:
    """Audit with a replay, and write the tables. Returns the result and the rounds' rows."""
    analysis = Analysis(trial)
    files = open_evidence([federation.folder], federation.any_key)
    inquiry = walk_retained(files, federation.authority, analysis, replay=True)
    audit, tables = inquiry.audit, analysis.tables
    write_page(out / "report.html", inquiry)
    if inquiry.charter is None or len(tables.rounds) < trial.settings.rounds:
        raise ForensicsError(f"the evidence lacks rounds; {out / 'report.html'} says which")
    _write_table(out / "rounds.csv", tables.rounds)
    _write_table(out / "detectors.csv", tables.updates)
    np.savez(out / "model.npz", allow_pickle=False, **tables.model)
    if analysis.triggered is not None:
        np.savez(out / "triggered.npz", x=analysis.triggered[:500], y=analysis.true_labels[:500])
    detectors = _detectors(tables.updates, scores.read_truth(out), audit)
    result = {
        "format": FORMAT,
        **{key: tables.rounds[-1][key] for key in ("accuracy", "asr")},
        **detectors[trial.settings.detector],
        **audit.metrics.values(),
        "verdict": audit.verdict,
        "scope": audit.scope,
        "device": DEVICE,
        "detector": trial.settings.detector,
        # With the ground truth known, an uncalibrated detector's accusations are scored too.
        "accused": audit.coverage.accused + audit.coverage.uncalibrated_flags,
        "detectors": detectors,
    }
    return result, tables.rounds


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    """Whole or not at all: such a file says that a step is done."""
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(value, indent=2) + "\n")
    draft.replace(path)
