"""Commands that get evidence out of a federation, or check it as a client."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flforensics.cli.evidence import Json
from flforensics.cli.exit_codes import DONE, FAILED, UNRESOLVED
from flforensics.cli.federation import Folder
from flforensics.cli.protection import attended
from flforensics.errors import InputError, UnreachableError
from flforensics.records.base import Level, Reason, RefusedError
from flforensics.report.text import printable

if TYPE_CHECKING:
    from flforensics.records.directory import Directory
    from flforensics.records.registry import Charter
    from flforensics.services.transport import HttpTransport
    from flforensics.stores.federation import Federation

Out = Annotated[Path, typer.Option(help="Gets evidence/*.flf and trust.pub.")]
Run = Annotated[str | None, typer.Option(help="The start of a run's id. Default: the latest.")]
Role = Annotated[Level, typer.Option(case_sensitive=False, help="How much it shows.")]
Custodians = Annotated[list[str] | None, typer.Option(help="This party's file only. Repeatable.")]


def _sole(candidates: list[str], option: str, kind: str) -> str:
    if len(candidates) != 1:
        here = ", ".join(candidates[:10]) or "none"
        raise InputError(f"say with {option} which {kind} you are; this folder has keys of: {here}")
    return candidates[0]


def _clients(federation: "Federation") -> list[str]:
    return [party for party in federation.local_parties() if party in federation.config.clients]


def finish_access_logs(
    federation: "Federation", directory: "Directory", output_directories: list[Path]
) -> None:
    """Have the access logs countersigned after exports, and say what remains to be done."""
    from flforensics.services.access_logs import countersign, local_logs
    from flforensics.stores.access_log import DEFERRED_DIRECTORY, list_deferred_decisions

    deferred = [path for path in output_directories if list_deferred_decisions(path)]
    for path in deferred:
        message = (
            "The access log was not writable, so the signed decisions are in "
            f"{path / DEFERRED_DIRECTORY}. Keep them, and when {federation.folder} is writable "
            f"run: flf access {federation.folder} --merge {path}"
        )
        print(printable(message), file=sys.stderr)
    failures = countersign(federation, directory, local_logs(federation))
    if failures and not deferred:
        error = next(iter(failures.values()))
        message = f"The access log is not countersigned yet; `flf access` tries again: {error}"
        print(printable(message), file=sys.stderr)


def _warn_of_absent_validators(charter: "Charter", output_directory: Path) -> None:
    from flforensics.stores.export import list_absent_validators

    absent, terms = list_absent_validators(charter, output_directory), charter.terms
    if absent:
        print(printable(f"Absent validator files: {', '.join(absent)}."), file=sys.stderr)
    if (file_count := len(terms.validators) - len(absent)) < terms.quorum:
        message = (
            f"Warning: {output_directory} has the files of {file_count} validators, and an audit "
            f"needs {terms.quorum}. Add the others with `flf fetch --custodian NAME`."
        )
        print(printable(message), file=sys.stderr)


def export(
    folder: Folder,
    out: Out,
    role: Role = Level.AUDITOR,
    to: Annotated[
        str | None, typer.Option(help="The recipient. Default: the one enrolled in that role.")
    ] = None,
    run: Run = None,
    custodian: Custodians = None,
) -> None:
    """Write one run's evidence file for each custodian whose store is in this folder."""
    from flforensics.services.registrar import read_log
    from flforensics.stores.export import choose_run, export_run, local_directory

    federation = attended(folder)
    clients = _clients(federation)
    if clients and clients == federation.local_parties():
        custodian = custodian or clients
    try:
        directory = read_log(federation)
    except (UnreachableError, RefusedError):
        # An old copy of the log may not show that the recipient's key was revoked.
        directory = local_directory(federation)
        if role.is_private or not directory.length:
            raise
    try:
        written = export_run(federation, out, run, custodian or (), directory, role, to)
    finally:
        finish_access_logs(federation, directory, [out])
    names = ", ".join(path.name for path in written)
    print(printable(f"Wrote {names} at the {role} level to {written[0].parent}"))
    if not (custodian and set(custodian) <= set(clients)):
        _warn_of_absent_validators(choose_run(directory, run), out)


def fetch(
    folder: Folder,
    out: Out,
    role: Role = Level.AUDITOR,
    run: Run = None,
    custodian: Custodians = None,
    as_: Annotated[str | None, typer.Option("--as", help="Whose key signs the requests.")] = None,
) -> None:
    """Ask each trust service for its own evidence file. The server hands over its file itself."""
    from flforensics.services.remote import fetch_run

    federation = attended(folder)
    local = federation.local_parties()
    usual = [name for name in (role.value, "authority") if name in local]
    caller = as_ or (usual[0] if usual else _sole(local, "--as", "party"))
    charter, results = fetch_run(federation, caller, out, run, custodian or (), role)
    for name, result in results.items():
        failed = isinstance(result, Exception)
        print(printable(f"{name}: {result}"), file=sys.stderr if failed else sys.stdout)
    _warn_of_absent_validators(charter, out)
    raise typer.Exit(FAILED if any(isinstance(r, Exception) for r in results.values()) else DONE)


@contextmanager
def _connect_client(
    federation: "Federation", name: str
) -> Iterator[tuple["HttpTransport", "Directory"]]:
    """Connect as the client `name`. If its key has ended, delete its cached updates and re-raise.

    Such a client can neither answer a repeated request nor learn that a round is over (CLI-7).
    """
    from flforensics.services.remote import connected
    from flforensics.stores.client_store import delete_cached_updates

    with ExitStack() as stack:
        try:
            connection = stack.enter_context(connected(federation, name))
        except RefusedError as refusal:
            if refusal.reason is Reason.KEY_NOT_VALID:
                deleted_count = delete_cached_updates(federation, name)
                print(f"Cached updates of {name} deleted: {deleted_count}", file=sys.stderr)
            raise
        yield connection


def check(
    folder: Folder,
    client: Annotated[str | None, typer.Option(help="Its pseudonym, if several are here.")] = None,
    run: Annotated[str | None, typer.Option(help="The start of a run's id. Default: all.")] = None,
    as_json: Json = False,
) -> None:
    """As a client, check your updates against the final anchors, and complain of what is wrong.

    Deletes cached updates that are no longer needed, and what tombstones cover.
    Exits 1 after a complaint, and 3 if a round is not known to be final.
    """
    from flforensics.records.rounds import Witnessed
    from flforensics.roles.standing import Checked, check_round, delete_obsolete_data
    from flforensics.stores.client_store import open_client
    from flforensics.stores.export import choose_run

    federation, rows = attended(folder), list[dict[str, Any]]()
    name = client or _sole(_clients(federation), "--client", "client")
    with (
        _connect_client(federation, name) as (transport, directory),
        open_client(federation, name, directory) as party,
    ):
        transport.run(delete_obsolete_data(party))
        wanted = [choose_run(directory, run).experiment] if run else []
        admissions = [committed.admission for committed in party.committed.scan(*wanted)]
        for admission in sorted(admissions, key=lambda admission: admission.opened_us):
            at = (admission.experiment, admission.round)
            if party.archive.get(Witnessed, *at) is not None:
                try:
                    checked = transport.run(check_round(party, *at))
                except UnreachableError as error:
                    # An outage must not look like a complaint, nor hide the other rounds.
                    print(printable(f"round {at[1]}: {error}"), file=sys.stderr)
                    checked = Checked(final=False)
                rows.append({"run": at[0].hex(), "round": at[1], **checked.to_json()})
    lines = [_line(row) for row in rows] or [f"{name} holds no receipt to check."]
    print(json.dumps(rows) if as_json else "\n".join(lines))
    if any(row["complaint"] for row in rows):
        raise typer.Exit(FAILED)
    raise typer.Exit(DONE if all(row["final"] for row in rows) else UNRESOLVED)


def _line(row: dict[str, Any]) -> str:
    fate = " as ".join(filter(None, (row["status"], row["reason"]))) + ", flagged" * row["flagged"]
    said = (
        f"COMPLAINED: {row['complaint']}" if row["complaint"] else f"{fate}, under a final anchor"
    )
    return (
        f"run {row['run'][:12]} round {row['round']}: {said if row['final'] else 'not known final'}"
    )
