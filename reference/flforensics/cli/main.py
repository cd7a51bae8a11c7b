"""`flf`: its commands, and how errors become exit codes."""

import io
import sys
import traceback
from importlib.metadata import entry_points
from typing import Annotated, Any

import click
import typer
from typer.core import TyperGroup

from flforensics import TOOL
from flforensics.cli import (
    custody,
    erase,
    evidence,
    federation,
    investigation,
    keys,
    policy,
    retention,
    serve,
)
from flforensics.cli.exit_codes import BUG, FAILED, UNUSABLE
from flforensics.errors import ForensicsError, InputError, StoreError
from flforensics.report.text import printable

PLUGINS = "flforensics.commands"


class _Commands(TyperGroup):
    """The other packages add their commands through entry points, loaded only when called."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*super().list_commands(ctx), *sorted(entry_points(group=PLUGINS).names)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        if (command := super().get_command(ctx, cmd_name)) is not None:
            return command
        for plugin in entry_points(group=PLUGINS, name=cmd_name):
            command = typer.main.get_command(plugin.load())
            # Typer leaves a group unnamed, and names a single command after its function.
            command.name = cmd_name
            return command
        return None


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command()(federation.init)
app.add_typer(keys.app, name="keys")
app.command()(policy.policy)
app.add_typer(serve.app, name="serve")
for _command in (custody.export, custody.fetch, evidence.audit, evidence.inspect):
    app.command()(_command)
app.command()(investigation.trace)
app.command()(investigation.recover)
app.add_typer(investigation.proof, name="proof")
app.command()(custody.check)
app.command()(retention.retention)
app.command()(erase.erase)
app.command()(retention.access)
app.command()(federation.seal)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(TOOL)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Verifiable evidence for federated learning.

    Exit codes: 0 verified or done, 1 violated or failed, 2 wrong usage or unreadable input,
    3 unresolved, 70 a bug of ours.
    """


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def main() -> None:
    # A name that the terminal's encoding lacks must not cost the user a verdict.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="flf")
    except (ForensicsError, OSError) as error:
        print(f"flf: {printable(_describe_error(error))}", file=sys.stderr)
        sys.exit(UNUSABLE if isinstance(error, InputError | StoreError | OSError) else FAILED)
    except Exception:
        traceback.print_exc()
        print("flf: this is a bug in FL-Forensics; please report it", file=sys.stderr)
        sys.exit(BUG)
