"""The `flf sim` commands."""

import json
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from flforensics.cli.exit_codes import DONE, FAILED
from flforensics.errors import InputError, missing_extra
from flforensics.stores.files import write_bundle
from flforensics_sim import campaign as campaigns
from flforensics_sim import mutation, scenario, tables
from flforensics_sim.ablation import ablate
from flforensics_sim.actors import CATALOGUE, Adversary
from flforensics_sim.generative import runner
from flforensics_sim.simulation import simulate
from flforensics_sim.world import World

app = typer.Typer(no_args_is_help=True, add_completion=False, help="Simulate faults and attacks.")

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Clients = Annotated[int | None, typer.Option(min=1, help="Default: the scenario's.")]
Rounds = Annotated[int | None, typer.Option(min=1, help="Default: the scenario's.")]
Seed = Annotated[int, typer.Option(min=0)]
Workers = Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")]
Replay = Annotated[
    bool, typer.Option("--replay", help="Retain updates, and replay them in the audit.")
]
Load = Annotated[
    list[Path] | None,
    typer.Option(exists=True, dir_okay=False, help="A Python file that defines adversaries."),
]


def _show(as_json: bool, result: object, lines: Iterable[str]) -> None:
    print(json.dumps(result) if as_json else "\n".join(lines))


def _load(paths: list[Path] | None) -> None:
    for path in paths or ():
        try:
            runpy.run_path(str(path))
        except Exception as error:
            raise InputError(f"{path} raised {type(error).__name__}: {error}") from error


@app.command("list")
def list_(load: Load = None, as_json: Json = False) -> None:
    """List the scenarios. Join names with + to combine them."""
    _load(load)
    entries: list[dict[str, Any]] = [
        {"name": name, "kind": "plain", "description": plain.description}
        for name, plain in (*scenario.PLAIN.items(), (scenario.RANDOM, scenario.draw(0)))
    ]
    for name in CATALOGUE:
        actor = scenario.make_actor(name, {})
        entry = {"name": name, "kind": "fault", "description": actor.describe()}
        if isinstance(actor, Adversary):
            entry |= {
                "kind": "outside" if actor.boundary else actor.role,
                "outcome": actor.required(),
            }
        entries.append(entry)
    entries.sort(key=lambda entry: (entry["kind"] != "plain", entry["kind"]))
    _show(as_json, entries, (f"{e['name']:37} {e['kind']:10} {e['description']}" for e in entries))


@app.command()
def run(
    name: Annotated[str, typer.Option("--scenario", help="A name, or a TOML file.")] = "honest",
    seed: Seed = 0,
    clients: Clients = None,
    rounds: Rounds = None,
    out: Annotated[Path | None, typer.Option(help="Gets evidence/*.flf and trust.pub.")] = None,
    load: Load = None,
    replay: Replay = False,
    as_json: Json = False,
) -> None:
    """Simulate one run and audit it. Exits 0 if the audit's outcome is the required one."""
    _load(load)
    if name == scenario.RANDOM:
        chosen = scenario.draw(seed, clients, rounds, replay)
    else:
        is_file = name.lower().endswith(".toml") or Path(name).is_file()
        chosen = scenario.from_toml(Path(name)) if is_file else scenario.named(name)
        chosen = replace(chosen, clients=clients or chosen.clients, rounds=rounds or chosen.rounds)
    simulation = simulate(replace(chosen, replay=replay or chosen.replay), seed)
    world, problems = simulation.world, simulation.judgement.problems
    if out is not None:
        _write_evidence(out, world)
    result = {"timeline": world.truth.timeline, "audit": simulation.audit.to_json()}
    _show(as_json, result | {"problems": problems}, tables.run_lines(simulation))
    raise typer.Exit(FAILED if problems else DONE)


def _write_evidence(output_directory: Path, world: World) -> None:
    writers = ((party, partial(_write, data)) for party, data in world.truth.files.items())
    write_bundle(output_directory, world.authority.public_key, writers)


def _write(data: bytes, stream: IO[bytes]) -> None:
    stream.write(data)


@contextmanager
def _show_progress(runs: int) -> Iterator[Callable[[campaigns.Totals | runner.Statistics], None]]:
    """Yield a callback that advances a progress bar, and prints each new failure's command."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        task, reported = progress.add_task("simulating", total=runs), set[str]()

        def advance(totals: campaigns.Totals | runner.Statistics) -> None:
            progress.update(task, completed=totals.counts["runs"])
            for command in {failure["replay"] for failure in totals.failures} - reported:
                reported.add(command)
                print(f"failed: {command}", file=sys.stderr, flush=True)

        yield advance


@app.command()
def campaign(
    first_seed: Seed = 0,
    runs: Annotated[int, typer.Option(min=1)] = 1000,
    clients: Annotated[int | None, typer.Option(min=1, help="Default: 3 to 8.")] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="Default: 2 to 5.")] = None,
    workers: Workers = None,
    replay: Replay = False,
    as_json: Json = False,
) -> None:
    """Run random combinations of adversaries and faults. Exits 1 if any outcome is wrong."""
    seeds = range(first_seed, first_seed + runs)
    with _show_progress(runs) as on_progress:
        totals = campaigns.campaign(seeds, clients, rounds, workers, on_progress, replay)
    result = totals.to_json()
    _show(as_json, result, tables.campaign_lines(result))
    raise typer.Exit(DONE if totals.passed else FAILED)


@app.command()
def generate(
    first_seed: Seed = 0,
    runs: Annotated[int, typer.Option(min=1)] = 1000,
    workers: Workers = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Run only this seed; show its timeline and audit.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="With --seed: gets evidence/*.flf and trust.pub.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run parties that mutate any field of any record. Exits 1 if an oracle fails."""
    if seed is not None:
        raise typer.Exit(_show_generated_run(seed, out, as_json))
    if out is not None:
        raise InputError("--out writes the evidence of one run, and needs --seed")
    with _show_progress(runs) as on_progress:
        seeds = range(first_seed, first_seed + runs)
        statistics = runner.run_in_parallel(seeds, workers, on_progress)
    result = statistics.to_json()
    _show(as_json, result, tables.format_generative_statistics(result))
    raise typer.Exit(FAILED if statistics.failures else DONE)


def _show_generated_run(seed: int, output_directory: Path | None, as_json: bool) -> int:
    """Print one generated run, and return the exit code."""
    generated = runner.run_seed(seed)
    world, audit = generated.world, generated.audit
    if world is not None and output_directory is not None:
        _write_evidence(output_directory, world)
    result = {
        "dishonest": sorted(world.truth.dishonest) if world else [],
        "timeline": world.truth.timeline if world else [],
        "audit": audit and audit.to_json(),
        "problems": generated.problems,
    }
    _show(as_json, result, tables.format_generated_run(result, audit))
    return FAILED if generated.problems else DONE


@app.command()
def ablation(
    trained: Annotated[Path | None, typer.Argument(help="A trained run, for F1 and FQI.")] = None,
    first_seed: Seed = 0,
    runs: Annotated[int, typer.Option(min=1, help="Seeds for each manipulation.")] = 3,
    out: Annotated[Path | None, typer.Option(help="Gets ablation.json, .png and .svg.")] = None,
    as_json: Json = False,
) -> None:
    """Audit the same evidence again with each control withheld."""
    if out is not None and not find_spec("matplotlib"):
        raise missing_extra("a figure", "experiments")
    result: Mapping[str, Any] = ablate(range(first_seed, first_seed + runs), trained)
    if out is not None:
        from flforensics_sim.figures import draw_ablation

        out.mkdir(parents=True, exist_ok=True)
        (out / "ablation.json").write_text(json.dumps(result, indent=2))
        draw_ablation(result, out / "ablation.png", out / "ablation.svg")
    _show(as_json, result, tables.ablation_lines(result))


@app.command()
def mutate(
    seed: Seed = 0,
    stride: Annotated[int, typer.Option(min=1, help="1 tries every byte.")] = 50,
    as_json: Json = False,
) -> None:
    """Change, cut and leave out the files of a small honest run, and audit each result."""
    world = simulate(replace(scenario.PLAIN["honest"], clients=3, rounds=2), seed).world
    spare = world.stage.terms.validators[world.stage.terms.quorum :]
    required = {name: data for name, data in world.truth.files.items() if name not in spare}
    counts, failures = mutation.sweep(required, world.authority.public_key, stride)
    size = sum(map(len, required.values()))
    head = f"{counts.total()} damaged copies of {len(required)} files, {size} bytes in all:"
    lines = [head, *(f"  {count} {name}" for name, count in counts.most_common()), *failures]
    _show(as_json, {"bytes": size, "outcomes": counts, "failures": failures}, lines)
    raise typer.Exit(FAILED if failures else DONE)
