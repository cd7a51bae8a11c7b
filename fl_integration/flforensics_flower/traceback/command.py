"""The `flf traceback` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flforensics.cli.evidence import (
    Json,
    Keys,
    NotBefore,
    Paths,
    Trust,
    open_files,
    read_not_before,
    show,
)
from flforensics.cli.exit_codes import OF_VERDICT
from flforensics.investigate.facts import Handled
from flforensics.report.text import in_rounds, printable, verdict_line
from flforensics.stores.keys import read_public_key
from flforensics_flower.isolation import require_extra
from flforensics_sim.tables import table

if TYPE_CHECKING:
    from flforensics_flower.traceback.blame import Traceback

app = typer.Typer(add_completion=False)
_CLIENTS_SHOWN, _UPDATES_SHOWN = 10, 3


def _commitment(handled: Handled) -> str:
    signed = handled.witnessed.commitment
    return f"{signed.id.hex()[:12]} (round {signed.record.round})"


def _lines(found: "Traceback") -> Iterator[str]:
    yield verdict_line(found.audit)
    yield f"The final model gets {found.wrong} of the {found.inputs} inputs wrong."
    yield f"What each client added to the wrong answers' lead, in {in_rounds(found.rounds)}:"
    yield ""
    rows = (
        [
            printable(suspect.client),
            f"{suspect.effect:+.3f}",
            ", ".join(_commitment(handled) for _, handled in suspect.updates[:_UPDATES_SHOWN]),
        ]
        for suspect in found.suspects[:_CLIENTS_SHOWN]
    )
    yield from table(["Client", "Logits", "Its commitments with most effect"], rows)
    yield ""
    yield "The commitments are signed. The ranking is an estimate, and does not show intent."


@app.command()
def traceback(
    paths: Paths,
    trust: Trust,
    inputs: Annotated[Path, typer.Option(help="An npz file: inputs as x, their true labels as y.")],
    network: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:FUNCTION", help="The network, if it is the run's own."),
    ] = None,
    as_json: Json = False,
    keys: Keys = None,
    not_before: NotBefore = None,
) -> None:
    """Rank the clients whose updates made the final model get these inputs wrong."""
    require_extra("a traceback")
    import torch

    from flforensics_flower.traceback.blame import trace_back
    from flforensics_flower.training.datasets import inputs_of, labelled_inputs, read_arrays
    from flforensics_flower.training.sgd import Samples

    values, labels = labelled_inputs(inputs, *read_arrays(inputs, ("x", "y")))
    samples = Samples(torch.from_numpy(inputs_of(values)), torch.from_numpy(labels))
    files, authority = open_files(paths, trust, keys), read_public_key(trust)
    found = trace_back(files, authority, samples, network, read_not_before(not_before))
    value = {
        "verdict": found.audit.verdict,
        "scope": found.audit.scope,
        **{key: getattr(found, key) for key in ("inputs", "wrong", "rounds")},
        "clients": [suspect.to_json() for suspect in found.suspects],
    }
    show(as_json, value, _lines(found))
    raise typer.Exit(OF_VERDICT[found.audit.verdict])
