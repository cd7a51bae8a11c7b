"""Changes to a run. A slot names a value: its kind, its round, and perhaps whose it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flforensics.records.base import Reason
from flforensics.records.ledger import Status
from flforensics_conformance.generate.world.federation import spoiled

Slot = tuple[str | int, ...]


@dataclass(frozen=True, eq=False)
class Edit:
    slot: Slot
    apply: Callable[[Any, Any], Any]  # to the honest value and the run so far


def rework(*slot: str | int, by: Callable[[Any, Any], Any]) -> Edit:
    return Edit(slot, by)


def put(*slot: str | int, value: object) -> Edit:
    return Edit(slot, lambda *_: value)


def changed(struct: Any, **fields: Any) -> Any:
    """A field that is given as a function gets the old value."""
    new = {name: v(getattr(struct, name)) if callable(v) else v for name, v in fields.items()}
    return struct.replace(**new)


def change(*slot: str | int, **fields: Any) -> Edit:
    return Edit(slot, lambda struct, _: changed(struct, **fields))


def plus(amount: int) -> Callable[[int], int]:
    return lambda value: value + amount


def signed_by(key: str, *slot: str | int) -> Edit:
    return put("key", *slot, value=key)


def spoil(*slot: str | int) -> Edit:
    return Edit(("signed", *slot), lambda signed, _: spoiled(signed))


def before(number: int, act: Callable[[Any], object]) -> Edit:
    """Do something to the federation before a round; the end record's counts as one."""
    return Edit(("before", number), lambda _, run: act(run))


def absent(number: int, *clients: str) -> Edit:
    return Edit(("committers", number), lambda names, _: [n for n in names if n not in clients])


def told(number: int, client: str, status: str, reason: str | None = None, **fields: Any) -> Edit:
    """The server's disposition of a client's update."""
    why = reason and Reason(reason)
    return change("disposition", number, client, status=Status(status), reason=why, **fields)


def flag(number: int, client: str) -> Edit:
    return change("disposition", number, client, flagged=True)


def screen(number: int, client: str) -> Edit:
    return told(number, client, "excluded", "screened", flagged=True)


DETECTING = change("plan", detector="mad")
SCREENING = change("plan", detector="mad", screening=True)
