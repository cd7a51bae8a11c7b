"""The `flf experiment` command."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from flforensics.cli.exit_codes import OF_VERDICT
from flforensics.report.text import METRIC_NAMES, accusation, field, ratio
from flforensics_flower.experiment.settings import PRESETS, read_settings
from flforensics_flower.isolation import require_extra, unwind_on_signals
from flforensics_sim.tables import table

app = typer.Typer(add_completion=False)
_COLUMNS = {
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "aa": "AA",
    "far": "FAR",
    "fqi": "FQI",
}


def _lines(result: Mapping[str, Any], out: Path, private_directory: Path) -> Iterator[str]:
    shares = {"accuracy": "accuracy", "asr": "ASR", "fco": "FCO"}
    yield ""
    yield field(
        "Model",
        ", ".join(f"{n} {result[k]:.2%}" for k, n in shares.items() if result[k] is not None),
    )
    metrics = ", ".join(f"{name} {ratio(result[key])}" for key, name in METRIC_NAMES.items())
    yield field("Audit", f"{result['verdict']} (scope: {result['scope']}). {metrics}")
    for accused in result["accused"]:
        yield field("Accused", f"{accused['client']} {accusation(accused)}")
    yield ""
    rows = (
        [
            name + " (this run's)" * (name == result["detector"]),
            *(ratio(row[key]) for key in _COLUMNS),
        ]
        for name, row in result["detectors"].items()
    )
    yield from table(["On the same updates", *_COLUMNS.values()], rows)
    yield ""
    yield field("Written", f"result.json, report.html, tables, figures and evidence, in {out}")
    yield field("Private", f"keys, stores and retained updates, in {private_directory}")


@app.command()
def experiment(
    source: Annotated[
        str, typer.Argument(metavar="NAME-OR-TOML", help=f"{', '.join(PRESETS)}, or a file.")
    ],
    out: Annotated[Path, typer.Option(help="A new folder, or that of a run to resume.")],
    data: Annotated[
        Path | None, typer.Option(help="A folder with the data set's files. Default: download.")
    ] = None,
    seed: int | None = None,
    attackers: Annotated[
        str | None,
        typer.Option(metavar="3,5,8", help="These clients take over the attacks; or none."),
    ] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one setting.")
    ] = None,
    fco: Annotated[
        bool, typer.Option("--fco", help="Train again with evidence off, to measure the overhead.")
    ] = False,
    private_directory: Annotated[
        Path | None,
        typer.Option("--private", help="Gets the keys and retained updates. Default: OUT.private."),
    ] = None,
) -> None:
    """Train under Flower with attackers, then audit the evidence and score the detectors."""
    settings = read_settings(source, seed, attackers, changes or ())
    require_extra("an experiment")
    from flforensics_flower.experiment.directories import resolve_private_directory
    from flforensics_flower.experiment.run import run_experiment

    unwind_on_signals()
    console = Console(highlight=False, markup=False, emoji=False)
    private_directory = resolve_private_directory(out, private_directory)
    result = run_experiment(settings, out, data, fco, console, private_directory)
    print("\n".join(_lines(result, out, private_directory)))
    raise typer.Exit(OF_VERDICT[result["verdict"]])
