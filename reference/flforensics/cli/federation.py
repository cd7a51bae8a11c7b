"""Commands that work on a federation folder."""

import csv
import io
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from flforensics.cli.exit_codes import FAILED
from flforensics.cli.options import spread
from flforensics.cli.terms import TermOptions
from flforensics.errors import InputError
from flforensics.records.base import MAX_VALIDATORS
from flforensics.report.text import printable

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The federation folder.")]

# Comma, semicolon, tab, bar and line feed; then the CJK and Arabic commas and semicolons.
_NAME_SEPARATORS = ",;\t|\n\u3001\uff0c\uff1b\u060c\u061b"


def split_names(text: str) -> list[str]:
    """Split the value of `--names` at the one kind of separator that occurs outside double quotes.

    Raises:
        InputError: `text` has more than one kind of separator, or an unbalanced quote.
    """
    text = "\n".join(text.strip().splitlines())
    unquoted_text = re.sub(r'"[^"]*"', "", text)
    separators = [separator for separator in _NAME_SEPARATORS if separator in unquoted_text]
    if len(separators) > 1:
        raise InputError(
            f"--names is ambiguous: it is separated by {' and '.join(map(repr, separators))}. "
            "Use one kind, and put a name that contains another in double quotes"
        )
    delimiter = "".join(separators).strip("\n") or ","
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [name for row in rows for name in row if name.strip()]
    except csv.Error as error:
        raise InputError(f"--names has a misplaced double quote: {error}") from error


@spread
def init(
    folder: Folder,
    clients: Annotated[int | None, typer.Option(help="How many unnamed clients.")] = None,
    names: Annotated[str | None, typer.Option(help="Real names, as A,B,... Kept private.")] = None,
    validators: Annotated[int, typer.Option(min=1, max=MAX_VALIDATORS, help="3f+1 of them.")] = 4,
    port: Annotated[
        int | None, typer.Option(min=1, max=65_000, help="The first service's. Default: free ones.")
    ] = None,
    escrow: Annotated[
        bool, typer.Option("--escrow", help="Add an escrow, with which clients deposit updates.")
    ] = False,
    *,
    options: TermOptions,
) -> None:
    """Make a whole local federation: keys, registry and config."""
    from flforensics.roles.authority import default_terms
    from flforensics.stores.founding import found, pseudonyms

    if (clients is None) == (names is None):
        raise InputError("give either --clients N or --names A,B,...")
    roster = pseudonyms(clients or split_names(names or ""))
    found(
        folder,
        roster,
        options.applied_to(default_terms(validators).replace(escrow="escrow" if escrow else None)),
        port,
    )
    for index, (pseudonym, name) in enumerate(roster.items()):
        if name is not None:
            print(f"partition-id {index}: {pseudonym} is {printable(name)}")
    quoted = printable(shlex.quote(str(folder.resolve())))
    print(f"Made a federation of {len(roster)} clients and {validators} validators. Next:")
    print(f"  flf serve all {quoted}\n  export FLF_FEDERATION={quoted}")


def seal(folder: Folder) -> None:
    """Finish the evidence of runs whose server stopped, or could not reach the services."""
    from flforensics.services.run import seal_abandoned
    from flforensics.stores.federation import Federation

    federation = Federation(folder)
    if federation.config.server not in federation.local_parties():
        raise InputError(f"only the server seals runs, and its keys are not in {folder}")
    results = seal_abandoned(
        federation, report=lambda line: print(printable(line), file=sys.stderr)
    )
    for run, sealed in results.items():
        print(f"{run}: {'sealed' if sealed else 'not sealed'}")
    if not results:
        print("No run needs sealing.")
    if not all(results.values()):
        raise typer.Exit(FAILED)
