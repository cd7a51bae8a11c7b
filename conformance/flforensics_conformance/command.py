"""The `flf conformance` commands."""

import json
from pathlib import Path
from typing import Annotated

import typer

from flforensics.cli.exit_codes import DONE, FAILED
from flforensics.errors import InputError
from flforensics.report.text import printable
from flforensics_conformance import runner
from flforensics_conformance.excuses import Excuses, read_excuses
from flforensics_conformance.reports import Report
from flforensics_conformance.suite import VECTORS, Case, load
from flforensics_conformance.vector import LEVELS

app = typer.Typer(
    name="conformance",
    no_args_is_help=True,
    add_completion=False,
    help="Test an implementation against the vectors.",
)

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Levels = Annotated[
    list[str] | None, typer.Option("--level", help=f"Repeatable. One of: {', '.join(LEVELS)}.")
]
Only = Annotated[str, typer.Option(metavar="GLOB", help="Only vectors with such a name.")]
Vectors = Annotated[
    Path | None, typer.Option(exists=True, file_okay=False, help="Default: the installed ones.")
]


def _select(cases: list[Case], levels: list[str] | None, only: str) -> list[Case]:
    chosen = [case for case in cases if case.level in (levels or LEVELS) and case.matches(only)]
    for level in levels or ():
        if level not in LEVELS:
            raise InputError(f"there is no level {level}; choose from {', '.join(LEVELS)}")
        if not any(case.level == level for case in cases):
            raise InputError(f"the folder of vectors has no {level}.json")
    if not chosen:
        raise InputError("no vector is selected; `flf conformance list` shows their names")
    return chosen


@app.command("list")
def list_(
    levels: Levels = None, only: Only = "*", vectors: Vectors = None, as_json: Json = False
) -> None:
    """List the vectors."""
    cases = _select(load(vectors or VECTORS), levels, only)
    if as_json:
        keys = ("level", "name", "rules", "negative")
        print(json.dumps([{key: getattr(case, key) for key in keys} for case in cases]))
        return
    for case in cases:
        kind = "negative" if case.negative else "positive"
        print(printable(f"{case.id}  # {kind}; {', '.join(case.rules)}"))


@app.command()
def run(
    command: Annotated[
        list[str] | None, typer.Argument(help="After --. Default: the reference.")
    ] = None,
    levels: Levels = None,
    only: Only = "*",
    expected_failures: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="One level/name or glob on each line."),
    ] = None,
    junit: Annotated[Path | None, typer.Option(dir_okay=False, help="Gets JUnit XML.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for each answer.")] = 10,
    vectors: Vectors = None,
    as_json: Json = False,
) -> None:
    """Put the vectors to COMMAND. Exits 1 if any fails."""
    if not timeout > 0:
        raise InputError("--timeout must be above 0")
    suite = load(vectors or VECTORS)
    cases = _select(suite, levels, only)
    excuses = read_excuses(expected_failures, suite) if expected_failures else Excuses()
    results = runner.run(cases, command or runner.REFERENCE, timeout, excuses.ids)
    report = Report(list(results), excuses.stale)
    print(json.dumps(report.to_json()) if as_json else "\n".join(report.lines()))
    if junit is not None:
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(report.junit())
    raise typer.Exit(FAILED if report.counts["failed"] else DONE)
