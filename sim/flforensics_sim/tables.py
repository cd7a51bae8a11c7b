"""The simulator's results as plain text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from flforensics.audit import Audit
from flforensics.report.text import audit_lines, printable
from flforensics_sim.actors import Adversary
from flforensics_sim.checker import FATE
from flforensics_sim.simulation import Simulation
from flforensics_sim.truth import Outcome

CAMPAIGN_COLUMNS = ("acted", "observable", "detected", "recovered", "attributed")
STRENGTH_COLUMNS = ("proven", "altered", "disputed", "missing")
ABLATION_COLUMNS = {
    "detection": "Detection",
    "recovery": "Recovery",
    "attribution": "Attribution",
    "f1": "F1",
    "fqi": "FQI",
    "privacy": "Privacy",
}


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [[str(cell) for cell in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])


def _format_timeline(timeline: Iterable[tuple[float, str]]) -> Iterator[str]:
    yield "\nWhat happened"
    for text, events in groupby(timeline, key=lambda event: event[1]):
        yield f"{next(events)[0]:9.2f} s  {printable(text)}"


def run_lines(simulation: Simulation) -> Iterator[str]:
    world, judgement = simulation.world, simulation.judgement
    yield printable(world.scenario.description)
    yield from _format_timeline(world.truth.timeline)
    yield "\nWhat the audit found"
    yield from audit_lines(simulation.audit)
    yield "\nAgainst the ground truth"
    lines: dict[str, None] = {}
    for score in judgement.scores:
        deed = score.deed
        if deed.actor != FATE and deed.outcome is not Outcome.NONE and score.observed:
            found = "it is" if score.attributed else "IT IS NOT"
            lines[f"  {deed.actor} must be {deed.outcome}: {found}"] = None
    yield from lines
    for actor in world.actors:
        if not actor.has_acted:
            yield f"  {actor.name} had no chance to act in this run"
        if isinstance(actor, Adversary) and actor.boundary:
            yield f"  {actor.name} is outside the assumptions. {actor.boundary}"
    yield from (f"  FAILED: {problem}" for problem in judgement.problems)
    if not judgement.problems:
        yield "  Every outcome is the required one."


def campaign_lines(result: Mapping[str, Any]) -> Iterator[str]:
    columns = (*CAMPAIGN_COLUMNS, *STRENGTH_COLUMNS)
    rows = ([name, *(row.get(c, 0) for c in columns)] for name, row in result["actors"].items())
    yield from table(["Runs in which it was...", *columns], rows)
    yield ""
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in result["verdicts"].items())
    yield f"{result['runs']} runs: {verdicts}"
    if result["finality_s"]:
        latency = ", ".join(f"{name} {s} s" for name, s in result["finality_s"].items())
        yield f"Simulated time from close to finality: {latency}"
    yield f"Witnessed commitments: {result['witnessed']}, not recovered: {result['unrecovered']}"
    yield (
        f"Missed: {result['missed']}. Honest parties proven guilty: {result['honest_proven']}. "
        f"Rounds finalized twice: {result['double_finality']}. Crashed: {result['crashed']}."
    )
    yield from _format_failures(result["failures"])


def _format_failures(failures: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for failure in failures:
        yield f"\nSeed {failure['seed']}: {failure['problems'][0]}\n  {failure['replay']}"


def format_generated_run(result: Mapping[str, Any], audit: Audit | None) -> Iterator[str]:
    """Yield the lines for one seed of `flf sim generate`."""
    yield f"Dishonest: {', '.join(result['dishonest']) or 'nobody'}"
    yield from _format_timeline(result["timeline"])
    if audit is not None:
        yield "\nWhat the audit found"
        yield from audit_lines(audit)
    yield ""
    yield from (f"FAILED: {problem}" for problem in result["problems"])
    if not result["problems"]:
        yield "Both oracles hold."


def format_generative_statistics(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines for a range of seeds of `flf sim generate`."""
    columns = ("verified", "unresolved", "violated", "refused")
    for key, title in (("sites", "Runs with a mutation at"), ("roles", "Runs with a mutation by")):
        rows = ([name, *(row.get(c, 0) for c in columns)] for name, row in result[key].items())
        yield from table([title, *columns], rows)
        yield ""
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in result["verdicts"].items())
    yield f"{result['runs']} runs, {result['mutated_runs']} with a mutation: {verdicts}"
    yield (
        f"Different fields mutated: {len(result['fields'])}. "
        f"Records named before they were signed: {result['future_ids']}. "
        f"Final models recomputed: {result['recomputed']}."
    )
    yield (
        f"Missed: {result['missed']}. Honest parties proven guilty: {result['honest_proven']}. "
        f"Crashed: {result['crashed']}."
    )
    yield from _format_failures(result["failures"])


def ablation_lines(result: Mapping[str, Any]) -> Iterator[str]:
    rows = (
        [profile, *("n/a" if row[key] is None else f"{row[key]:.1%}" for key in ABLATION_COLUMNS)]
        for profile, row in result["profiles"].items()
    )
    yield from table([f"{result['cases']} manipulations", *ABLATION_COLUMNS.values()], rows)
    yield ""
    for profile, row in result["profiles"].items():
        if row["undetected"]:
            yield f"Undetected with {profile}: {', '.join(row['undetected'])}"
