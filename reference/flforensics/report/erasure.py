"""Erasure as plain text: what was ordered, what is pending, and what an erasure will destroy.

The returned text is not escaped for a terminal.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from flforensics.records.retention import Tombstone
from flforensics.report.text import in_rounds, spans

if TYPE_CHECKING:
    from flforensics.investigate.erasure_plan import ErasurePlan


def format_pending_erasures(
    run: str, pending: Mapping[str, list[int] | None], is_held: bool, federation_directory: Path
) -> Iterator[str]:
    """Yield one line for each custodian in `pending`, which maps it to tombstone positions."""
    for custodian, positions in pending.items():
        prefix = f"{run[:12]}: erasure at {custodian}"
        if positions is None:
            yield f"{prefix} is not known here; run `flf retention DIR` in its directory"
        elif not positions:
            yield f"{prefix} is carried out"
        else:
            condition = "when the legal hold is lifted, " if is_held else ""
            yield (
                f"{prefix} is PENDING (tombstones at log positions {spans(positions)}); "
                f"{condition}complete it with `flf erase {federation_directory}`"
            )


def format_interrupted_erasure(tombstone: Tombstone, federation_directory: Path) -> str:
    """Return the command that completes the erasure whose last tombstone is `tombstone`."""
    options = f"--client {tombstone.client}"
    if tombstone.experiment is not None:
        options += f" --run {tombstone.experiment.hex()[:12]}"
    if tombstone.round is not None:
        options += f" --round {tombstone.round}"
    return (
        f"The erasure of {tombstone.client} is INCOMPLETE: not all its tombstones are in the log; "
        f"complete it with `flf erase {federation_directory} {options}`"
    )


def format_plan(plan: "ErasurePlan", client: str | None, replay_obstacle: str) -> Iterator[str]:
    """Yield what `plan` destroys. `replay_obstacle` says why a round may not be replayable now."""
    rounds_by_client = defaultdict[str, list[int]](list)
    for number, clients in sorted(plan.clients_by_round.items()):
        for name in clients:
            rounds_by_client[name].append(number)
    clients_by_rounds = defaultdict[str, list[str]](list)
    for name, numbers in rounds_by_client.items():
        clients_by_rounds[in_rounds(numbers)].append(name)
    for rounds, names in clients_by_rounds.items():
        yield f"Destroys the updates, counts, losses and scores of {', '.join(names)} in {rounds}."
    if plan.erased_rounds:
        suffix = ", including the run's last model" if plan.loses_last_output else ""
        yield f"Destroys the output of {in_rounds(plan.erased_rounds)}{suffix}."
    if client is not None and plan.erased_rounds:
        yield f"The other data of those rounds would reveal the updates of {client}."
    if plan.successor_rounds:
        yield (
            f"That includes {in_rounds(plan.successor_rounds)}, derived from a model that "
            f"{client} dominated, or in which its weight is unknown."
        )
    if plan.verified_rounds:
        yield f"Replayed now with no mismatch, and never again: {in_rounds(plan.verified_rounds)}."
    if plan.unverified_rounds:
        yield (
            f"NOT replayed, and cannot be afterwards: {in_rounds(plan.unverified_rounds)} "
            f"({replay_obstacle})."
        )
    for finding in plan.mismatches:
        where = f" in round {finding.round}" if finding.round else ""
        yield f"MISMATCH{where}: {finding.message} [{finding.rule} {finding.code}]"
    if not plan.is_ended:
        if plan.loses_last_output:
            yield "The run has not ended. If it is stopped now, it cannot be resumed."
        yield "Rounds that open from now on are not included: repeat this when the run has ended."
