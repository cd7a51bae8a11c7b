"""`--compromised-since`: show its effect, and get confirmation before the authority signs."""

import sys
from collections.abc import Iterator
from datetime import UTC
from itertools import groupby

import typer

from flforensics.cli.moments import read_position_or_time, time_at
from flforensics.errors import InputError
from flforensics.records.base import SECOND_US
from flforensics.records.directory import Directory, Key
from flforensics.report.text import in_rounds, printable
from flforensics.services.compromise import RoundStatus, choose_position, survey_rounds
from flforensics.stores.federation import Federation


def confirm_compromise(
    federation: Federation, directory: Directory, key: Key, text: str, is_confirmed: bool
) -> int:
    """Print the effect of `--compromised-since text` on `key`, and return the position to sign.

    A script without `--yes` proceeds unless rounds may be disputed that precede the given time.

    Raises:
        InputError: `text` is invalid, or such a script needs `--yes`.
        typer.Abort: The operator declines.
    """
    since = read_position_or_time(text, directory)
    rounds, validator_errors = survey_rounds(federation, directory, key)
    if isinstance(since, int):
        position, lines, warnings = since, [], []
    else:
        time_us = round(since.timestamp() * SECOND_US)
        position = choose_position(directory, rounds, time_us)
        local_time = f"{since.isoformat(' ', 'seconds')} ({since.tzname()})"
        utc_time = f"{since.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
        lines = [f"Read {text!r} as {local_time}, which is {utc_time}."]
        warnings = list(_describe_excess(directory, rounds, position, time_us))
    if key.compromised_since is not None:
        return position  # nothing will be signed, so there is nothing to confirm
    lines.append(
        f"Key {key.id.hex()[:12]} of {key.party} will count as compromised from log position "
        f"{position} ({_describe_position(directory, position)})."
    )
    lines += _describe_runs(rounds, position)
    if any(status.final_by_us is None for status in rounds):
        lines += (f"No certificates from {name}: {e}" for name, e in validator_errors.items())
    for line in (*lines, *warnings):
        print(printable(line), file=sys.stderr)
    if not is_confirmed and sys.stdin.isatty():
        typer.confirm("Sign this? It cannot be changed afterwards.", abort=True, err=True)
    elif not is_confirmed and warnings:
        raise InputError(
            "nothing was signed, and there is no terminal to confirm on. Add --yes, or revoke the "
            "key now without --compromised-since and mark it later"
        )
    return position


def _describe_position(directory: Directory, position: int) -> str:
    if position > directory.length:
        return "this revocation"
    return time_at(directory, position) or "the start of the log"


def _describe_rounds(statuses: list[RoundStatus]) -> str:
    """Name consecutive `statuses` of one run."""
    last = statuses[-1]
    numbers = [s.round_number for s in statuses if s.final_by_us and not s.is_end_record]
    parts = [in_rounds(numbers)] if numbers else []
    if last.is_end_record:
        parts.append("the end record")
    elif last.final_by_us is None:
        parts.append(f"rounds from {last.round_number} on, which have no known final anchor")
    return " and ".join(parts)


def _group_by_run(rounds: list[RoundStatus]) -> dict[str, list[RoundStatus]]:
    groups = groupby(rounds, lambda status: status.run_id.hex()[:12])
    return {run_id: list(statuses) for run_id, statuses in groups}


def _describe_runs(rounds: list[RoundStatus], position: int) -> Iterator[str]:
    if not rounds:
        yield "The key cannot have signed in any round, so no run is affected."
    for run_id, statuses in _group_by_run(rounds).items():
        covered = [status for status in statuses if status.pinned_position >= position]
        if covered:
            yield f"  Run {run_id}: its records become disputed in {_describe_rounds(covered)}."
        elif statuses[-1].final_by_us is None:
            yield f"  Run {run_id}: may be affected in {_describe_rounds(statuses[-1:])}."
        else:
            yield f"  Run {run_id}: not affected."


def _describe_excess(
    directory: Directory, rounds: list[RoundStatus], position: int, time_us: int
) -> Iterator[str]:
    """Yield a warning for each run in which `position` may cover rounds that precede `time_us`."""
    covered = [status for status in rounds if status.pinned_position >= position]
    open_rounds = [status for status in covered if not status.was_final_before(time_us)]
    for run_id, statuses in _group_by_run(covered).items():
        if final_rounds := [status for status in statuses if status.was_final_before(time_us)]:
            limit = min(open_rounds, key=lambda status: status.pinned_position)
            limit_name = "the end record" if limit.is_end_record else f"round {limit.round_number}"
            yield (
                f"Warning: in run {run_id}, {_describe_rounds(final_rounds)} became final before "
                f"that time, but one position cannot separate this from {limit_name} of run "
                f"{limit.run_id.hex()[:12]}, which is not known to have been final by then."
            )
        tolerance_us = 2 * directory.charters[statuses[0].run_id].terms.skew_us
        if any(0 <= (s.final_by_us or 0) - time_us < tolerance_us for s in statuses):
            yield (
                f"Warning: a round of run {run_id} became final less than "
                f"{tolerance_us / SECOND_US:g} s before that time, which is within the tolerance "
                "for clock skew, so it counts as open."
            )
        chartered_at = directory.chartered_at[statuses[0].run_id]
        started_earlier = directory.events[chartered_at - 1].record.time_us < time_us
        if started_earlier and statuses[-1].final_by_us is None:
            yield (
                f"Warning: run {run_id} started before that time and its final end record was not "
                "found, so it counts as open. If it had finished, make its validators reachable."
            )
