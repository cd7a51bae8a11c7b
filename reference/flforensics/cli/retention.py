"""`flf retention` and `flf access`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from flforensics.cli.custody import finish_access_logs
from flforensics.cli.evidence import Json
from flforensics.cli.exit_codes import DONE, FAILED
from flforensics.cli.federation import Folder
from flforensics.cli.protection import attended
from flforensics.records.base import Level
from flforensics.records.retention import Hold
from flforensics.report.contents import timestamp
from flforensics.report.erasure import format_interrupted_erasure, format_pending_erasures
from flforensics.report.text import printable

# For a run whose server's store is in another directory.
_EMPTY_ROW = {"models": 0, "bytes": 0, "expires_us": None, "past_window": False, "archive": None}


def retention(
    folder: Folder,
    archive: Annotated[
        Path | None, typer.Option(help="Export the runs past their window here, for the admin.")
    ] = None,
    to: Annotated[str | None, typer.Option(help="Which admin, if there are several.")] = None,
    hold: Annotated[
        bool | None,
        typer.Option("--hold/--release", help="As the authority: set or lift a legal hold."),
    ] = None,
    run: Annotated[str | None, typer.Option(help="The start of a run's id. Default: all.")] = None,
    rotate_master_key: Annotated[
        bool, typer.Option("--rotate-master-key", help="As the server: replace its master key.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List what each run retains, its window and its pending erasures; archive it; set holds."""
    from flforensics.services.registrar import as_authority, read_log
    from flforensics.stores.erasure import get_pending_by_custodian
    from flforensics.stores.erasure_journal import list_interrupted_erasures
    from flforensics.stores.export import choose_run, export_run
    from flforensics.stores.federation import now_us
    from flforensics.stores.files import TRUST_FILE
    from flforensics.stores.retention import holdings

    federation = attended(folder)
    if rotate_master_key:
        print(f"Run keys wrapped under the new master key: {federation.rotate_master_key()}")
        return
    directory = read_log(federation)
    experiment = choose_run(directory, run).experiment if run else None
    if hold is not None:
        with as_authority(federation) as registrar:
            registrar.submit(Hold(experiment, hold, now_us()))
            directory = registrar.directory
        scope = f"run {experiment.hex()[:12]}" if experiment else "all runs"
        still = " Another hold still applies." * (not hold and directory.is_held(experiment))
        print(f"The hold on {scope} is {'set' if hold else 'lifted'}.{still}", file=sys.stderr)
    pending_by_run = {
        charter.experiment.hex(): get_pending_by_custodian(federation, directory, charter)
        for charter in directory.charters.values()
        if experiment in (None, charter.experiment)
    }
    rows: list[dict[str, Any]] = []
    for holding in holdings(federation, directory):
        name, archived = holding.charter.experiment.hex(), None
        if experiment not in (None, holding.charter.experiment):
            continue
        if archive is not None and (holding.is_past_window or experiment):
            archived = archive / name
            if not (archived / TRUST_FILE).exists():  # which an export writes last
                export_run(federation, archived, name, (), directory, Level.ADMIN, to)
        rows.append(
            {
                "run": name,
                "models": holding.models,
                "bytes": holding.size_bytes,
                "expires_us": holding.expires_us,
                "past_window": holding.is_past_window,
                "held": holding.held,
                "archive": archived and str(archived),
                "pending_erasures": pending_by_run[name],
            }
        )
    lines = [_holding_line(row) for row in rows] or ["This folder holds no run of the server's."]
    listed_runs = {row["run"] for row in rows}
    for name, pending in pending_by_run.items():
        is_held = directory.is_held(bytes.fromhex(name))
        lines += map(printable, format_pending_erasures(name, pending, is_held, folder))
        if pending and name not in listed_runs:
            rows.append(_EMPTY_ROW | {"run": name, "held": is_held, "pending_erasures": pending})
    if archive is not None:
        archives = [Path(row["archive"]) for row in rows if row["archive"]]
        finish_access_logs(federation, directory, archives)
    print(json.dumps(rows) if as_json else "\n".join(lines))
    for journal in list_interrupted_erasures(federation, directory):
        notice = format_interrupted_erasure(journal.client_tombstone, folder)
        print(printable(notice), file=sys.stderr)


def _holding_line(row: dict[str, Any]) -> str:
    window = f"{'PAST ITS WINDOW since' if row['past_window'] else 'kept until'}"
    parts = [f"{row['models']} models and updates, {row['bytes'] / 1e6:.1f} MB"]
    parts += [f"{window} {timestamp(row['expires_us'])}"] * bool(row["models"])
    parts += ["under a legal hold"] * bool(row["held"])
    parts += [f"archived in {row['archive']}"] * bool(row["archive"])
    return printable(f"{row['run'][:12]}: {'; '.join(parts)}")


def access(
    folder: Folder,
    merge: Annotated[
        Path | None,
        typer.Option(
            metavar="OUT", help="First append the decisions that an export to OUT deferred."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """List who was given or denied this folder's evidence, and have the witness countersign it."""
    from flforensics.services.access_logs import countersign, listing, local_logs
    from flforensics.services.registrar import read_log
    from flforensics.stores.access_log import merge_deferred_decisions

    federation = attended(folder)
    directory = read_log(federation)
    if merge is not None:
        appended_count = merge_deferred_decisions(federation, directory, merge)
        print(f"Decisions appended to the access logs: {appended_count}", file=sys.stderr)
    failures = countersign(federation, directory, local_logs(federation))
    rows = listing(federation, directory)
    lines = [_access_line(row) for row in rows]
    print(json.dumps(rows) if as_json else "\n".join(lines or ["No evidence has been asked for."]))
    for custodian, error in failures.items():
        print(printable(f"{custodian}: {error}"), file=sys.stderr)
    raise typer.Exit(FAILED if failures else DONE)


def _access_line(row: dict[str, Any]) -> str:
    did = "granted" if row["granted"] else "DENIED"
    what = f"{row['recipient'] or 'anyone'} the {row['level']} level of run {row['run'][:12]}"
    pending = " (not countersigned yet)" * (not row["countersigned"])
    return f"{timestamp(row['time_us'])} {row['custodian']} {did} {what}{pending}"
