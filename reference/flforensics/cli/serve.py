"""`flf serve`."""

from enum import StrEnum
from typing import Annotated

import typer

from flforensics.cli.federation import Folder
from flforensics.records.base import Role
from flforensics.stores.keys import EXCLUSIVE_TOKEN_USE

app = typer.Typer(no_args_is_help=True, help="Run trust services, until SIGTERM or Ctrl-C.")


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"


Level = Annotated[LogLevel, typer.Option(case_sensitive=False, help="debug logs every request.")]
Name = Annotated[str | None, typer.Option(help="Which party, if the folder holds several.")]


def _run(folder: Folder, role: Role | None, name: str | None, level: LogLevel) -> None:
    from flforensics.services import monitor, serve
    from flforensics.stores.federation import Federation

    monitor.log_as_json(level)
    EXCLUSIVE_TOKEN_USE.set()
    federation = Federation(folder)
    roles = serve.only_service(federation, role, name) if role else serve.all_services(federation)
    serve.serve(federation, roles, lambda where: print(f"ready at {where}", flush=True))


@app.command("all")
def serve_all(folder: Folder, log_level: Level = LogLevel.INFO) -> None:
    """Run all of a local federation's services in one process."""
    _run(folder, None, None, log_level)


def _add(role: Role, help_: str) -> None:
    @app.command(role, help=help_)
    def serve_one(folder: Folder, name: Name = None, log_level: Level = LogLevel.INFO) -> None:
        _run(folder, role, name, log_level)


_add(Role.REGISTRY, "Keep the log of keys, policies and charters.")
_add(Role.TIME, "Sign time tokens.")
_add(Role.WITNESS, "Give receipts, close rounds and endorse anchors.")
_add(Role.VALIDATOR, "Vote on anchors, and keep their certificates.")
_add(Role.ESCROW, "Keep clients' updates, encrypted to the investigators.")
