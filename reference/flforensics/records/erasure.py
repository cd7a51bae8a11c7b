"""Which tombstones apply to a run, and a custodian's statement on each (REG-7, FILE-8)."""

from flforensics.records.directory import Directory
from flforensics.records.private import Disclosure
from flforensics.records.retention import Hold, Owner, Tombstone

STATEMENT_FIELD = "flf.erasure"


def list_tombstones(directory: Directory, experiment: bytes) -> dict[int, Tombstone]:
    """Return, by log position, the tombstones after the run's charter that apply to the run."""
    charter_position = directory.chartered_at[experiment]
    return {
        position: tombstone
        for position, tombstone in directory.tombstones
        if position > charter_position and tombstone.experiment in (None, experiment)
    }


def find_covering_positions(
    directory: Directory,
    experiment: bytes,
    round_number: int,
    round_position: int,
    owner: Owner,
    client: str | None,
) -> set[int]:
    """Return the log positions of the tombstones that cover one model or disclosure.

    `round_position` is the registry position that the round's admission pins.
    """
    return {
        position
        for position, tombstone in directory.tombstones
        if position > round_position and tombstone.covers(experiment, round_number, owner, client)
    }


def is_held_at(directory: Directory, experiment: bytes, log_length: int) -> bool:
    """Return whether the run is under a legal hold after the first `log_length` events."""
    statements = (event.record.statement.record for event in directory.events[:log_length])
    is_active = {hold.experiment: hold.active for hold in statements if isinstance(hold, Hold)}
    return is_active.get(None, False) or is_active.get(experiment, False)


def create_statement(position: int, is_carried_out: bool) -> Disclosure:
    """Return the item that says whether the tombstone at `position` has been carried out."""
    return Disclosure(STATEMENT_FIELD, bytes(16), (position, int(is_carried_out)))


def parse_statement(disclosure: Disclosure) -> tuple[int, bool] | None:
    """Return the arguments of `create_statement`, or `None` for any other disclosure."""
    if disclosure.field != STATEMENT_FIELD or len(disclosure.numbers) != 2:
        return None
    return disclosure.numbers[0], disclosure.numbers[1] == 1
