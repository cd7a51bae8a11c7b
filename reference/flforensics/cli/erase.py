"""`flf erase`: replay, confirm, sign the tombstones, and carry them out in the local stores."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flforensics.cli.exit_codes import DONE, FAILED
from flforensics.cli.federation import Folder
from flforensics.cli.protection import attended
from flforensics.errors import ForensicsError, InputError, StoreError
from flforensics.records.base import Reason, RefusedError, Role
from flforensics.records.erasure import list_tombstones
from flforensics.records.retention import Tombstone
from flforensics.report.erasure import format_interrupted_erasure, format_plan
from flforensics.report.text import printable

if TYPE_CHECKING:
    from flforensics.investigate.erasure_plan import ErasurePlan
    from flforensics.records.directory import Directory
    from flforensics.records.evidence import EvidenceFile
    from flforensics.records.registry import Charter
    from flforensics.stores.federation import Federation


@dataclass(frozen=True)
class _Scope:
    """The fields of the tombstone that the user asks for."""

    experiment: bytes | None
    round_number: int | None
    client: str | None

    def create_tombstone(self, time_us: int) -> Tombstone:
        return Tombstone(self.experiment, self.round_number, self.client, time_us)

    def describe(self) -> str:
        subject = f"the updates of {self.client}" if self.client else "all updates and models"
        round_text = f"round {self.round_number} of " if self.round_number else ""
        run_text = f"run {self.experiment.hex()[:12]}" if self.experiment else "every run so far"
        return f"{subject} in {round_text}{run_text}"


def erase(
    folder: Folder,
    client: Annotated[str | None, typer.Option(help="Its pseudonym. Alone: in all runs.")] = None,
    round_: Annotated[
        int | None, typer.Option("--round", min=1, help="Of --run, or else of the latest run.")
    ] = None,
    run: Annotated[
        str | None, typer.Option(help="The start of a run's id. Alone: all of it.")
    ] = None,
    evidence: Annotated[
        list[Path] | None,
        typer.Option(help="An export to replay, if the server's store is not here. Repeatable."),
    ] = None,
    override_mismatch: Annotated[
        bool,
        typer.Option("--override-mismatch", help="Erase even if the replay finds a mismatch."),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
) -> None:
    """Destroy retained updates for good, under tombstones that the authority signs.

    Replays the affected rounds first. Erasing a client also erases the rounds that used its
    updates. With no option, carry out the tombstones that are in the registry's log already.
    """
    from flforensics.services.registrar import as_authority, read_log
    from flforensics.stores.erasure_journal import list_interrupted_erasures
    from flforensics.stores.federation import now_us
    from flforensics.stores.names import real_names

    federation = attended(folder)
    directory, erases_name = read_log(federation), False
    if (client, round_, run) != (None, None, None):
        scope = _parse_scope(directory, client, round_, run)
        with as_authority(federation):
            pass  # fail before the replay if the authority's key or the registry is unavailable
        journaled = _read_journaled_tombstones(federation, directory, scope)
        time_us = journaled[0].time_us if journaled else now_us()
        plans = _plan_runs(federation, directory, scope, evidence or [], journaled)
        erases_name = scope.experiment is None
        if erases_name and client in real_names(federation, directory):
            _print_notice(f"Destroys the real name of {client} in the authority's store.")
        _print_notice("Copies in the escrow and in the clients' own stores are destroyed too.")
        _print_notice("Earlier exports, backups and models that left the server are not reached.")
        if any(plan.mismatches for plan in plans) and not override_mismatch:
            message = (
                "nothing was erased: it would destroy the evidence of the mismatches above. Keep "
                "an export at the investigator level, then repeat with --override-mismatch"
            )
            raise RefusedError(Reason.MISMATCH, message)
        if not yes:
            question = f"Erase {scope.describe()}, and all of the above? This cannot be undone."
            typer.confirm(question, abort=True, err=True)
        directory = _submit_tombstones(federation, scope, plans, time_us)
    elif evidence or override_mismatch:
        raise InputError("--evidence and --override-mismatch need --client, --round or --run")
    is_done = _erase_local_stores(federation, directory)
    if erases_name and client is not None:
        from flforensics.stores.name_erasure import erase_real_name

        for line in erase_real_name(federation, directory, client).describe(client):
            print(printable(line))
    for journal in list_interrupted_erasures(federation, directory):
        _print_notice(format_interrupted_erasure(journal.client_tombstone, folder))
        is_done = False
    raise typer.Exit(DONE if is_done else FAILED)


def _print_notice(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _parse_scope(
    directory: "Directory", client: str | None, round_number: int | None, run: str | None
) -> _Scope:
    from flforensics.stores.export import choose_run

    keys = directory.parties.get(client or "")
    if client is not None and not (keys and keys[0].role is Role.CLIENT):
        raise InputError(f"{client!r} is no client's pseudonym; `flf keys list` shows them")
    charter = choose_run(directory, run) if run is not None or round_number else None
    if charter and round_number and round_number > charter.plan.rounds:
        raise InputError(f"that run has only {charter.plan.rounds} rounds")
    experiment = charter.experiment if charter else None
    if directory.is_held(experiment):
        raise InputError("nothing may be erased under a legal hold; `flf retention` shows holds")
    return _Scope(experiment, round_number, client)


def _read_journaled_tombstones(
    federation: "Federation", directory: "Directory", scope: _Scope
) -> list[Tombstone]:
    """Return the tombstones of an interrupted erasure of `scope`, or none."""
    from flforensics.stores.erasure_journal import list_interrupted_erasures

    for journal in list_interrupted_erasures(federation, directory):
        tombstone = journal.client_tombstone
        if tombstone == scope.create_tombstone(tombstone.time_us):
            return [*journal.round_tombstones, tombstone]
    return []


def _plan_runs(
    federation: "Federation",
    directory: "Directory",
    scope: _Scope,
    evidence_paths: list[Path],
    journaled: list[Tombstone],
) -> list["ErasurePlan"]:
    """Plan the erasure in each run of `scope`, and print what it will destroy."""
    from flforensics.cli.evidence import open_files
    from flforensics.stores.erasure import has_local_store

    supplied = open_files(evidence_paths, None, federation.folder)
    charters = [c for c in directory.charters.values() if scope.experiment in (None, c.experiment)]
    if unrelated := {file.header.experiment for file in supplied} - {
        c.experiment for c in charters
    }:
        run_ids = ", ".join(sorted(experiment.hex()[:12] for experiment in unrelated))
        raise InputError(f"--evidence has files of runs that this erasure omits: {run_ids}")
    plans = []
    for charter in charters:
        files = [file for file in supplied if file.header.experiment == charter.experiment]
        if files and has_local_store(federation, charter, charter.terms.server):
            raise InputError("omit --evidence: the server's store is here, and it is replayed")
        plan, lines = _plan_run(federation, directory, charter, scope, files, journaled)
        if scope.client is None and scope.round_number is None:
            lines.insert(0, "Destroys the initial model and any root set.")
        _print_notice(f"Run {charter.experiment.hex()[:12]}:")
        for line in lines or ["No update is affected."]:
            _print_notice(f"  {line}")
        plans += [plan] if plan else []
    return plans


def _plan_run(
    federation: "Federation",
    directory: "Directory",
    charter: "Charter",
    scope: _Scope,
    supplied: list["EvidenceFile"],
    journaled: list[Tombstone],
) -> tuple["ErasurePlan | None", list[str]]:
    from flforensics.investigate.erasure_plan import analyze_usage, plan_erasure
    from flforensics.services.erasure_evidence import collect_evidence

    source = nullcontext(supplied) if supplied else collect_evidence(federation, directory, charter)
    try:
        with source as files:
            usage = analyze_usage(files, federation.authority)
    except ForensicsError as error:
        if scope.client is not None or supplied:
            raise InputError(
                f"cannot determine the affected rounds of run {charter.experiment.hex()[:12]}: "
                f"{error}. Supply the run's export with --evidence, or erase it with --run"
            ) from error
        return None, [f"Destroys {scope.describe()}.", f"NOT replayed: {error}"]
    plan = plan_erasure(directory, charter, usage, scope.client, scope.round_number, journaled)
    return plan, list(format_plan(plan, scope.client, usage.replay_obstacle))


def _submit_tombstones(
    federation: "Federation", scope: _Scope, plans: list["ErasurePlan"], time_us: int
) -> "Directory":
    from flforensics.services.registrar import as_authority
    from flforensics.stores.erasure_journal import delete_journal, write_journal

    # The client's own tombstone is last, so that it is never in the log without the others.
    scopes = [
        _Scope(plan.charter.experiment, number, None)
        for plan in plans
        for number in plan.new_tombstone_rounds
        if scope.client is not None
    ]
    with as_authority(federation) as registrar:
        last_tombstone = scope.create_tombstone(time_us)
        if scopes:
            round_tombstones = [each.create_tombstone(time_us) for each in scopes]
            write_journal(federation, round_tombstones, last_tombstone)
        for each in (*scopes, scope):
            position = registrar.submit(each.create_tombstone(time_us))
            print(f"The tombstone for {each.describe()} is at position {position}.")
        delete_journal(federation, last_tombstone)
        return registrar.directory


def _erase_local_stores(federation: "Federation", directory: "Directory") -> bool:
    """Carry out the log's tombstones, print each result, and return whether none failed."""
    from flforensics.stores import erasure
    from flforensics.stores.client_store import erase_client_stores

    is_done = True
    charters = [c for c in directory.charters.values() if list_tombstones(directory, c.experiment)]
    for charter in charters:
        for custodian in erasure.list_data_custodians(charter):
            if directory.is_held(charter.experiment):
                result = "suspended by a legal hold"
            elif not erasure.has_local_store(federation, charter, custodian):
                result = "ordered only; `flf erase DIR` in its own directory carries it out"
            else:
                try:
                    count = erasure.carry_out_tombstones(federation, directory, charter, custodian)
                    result = f"{count} models and updates erased"
                except StoreError as error:
                    result, is_done = f"NOT DONE, so run `flf erase DIR` again: {error}", False
            print(printable(f"{charter.experiment.hex()[:12]} at {custodian}: {result}"))
    for client, outcome in erase_client_stores(federation, directory).items():
        if isinstance(outcome, StoreError):
            print(printable(f"{client}: NOT DONE, so run `flf erase DIR` again: {outcome}"))
            is_done = False
        elif outcome:
            print(printable(f"{client}: its own private data of {outcome} rounds erased"))
    if not charters:
        print("No tombstone covers a run.")
    return is_done
