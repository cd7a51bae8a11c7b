"""Who was given evidence, and who was not (ACC-1 to ACC-3)."""

from typing import Any

from flforensics.records.base import Level, Party, Role
from flforensics.records.registry import Terms
from flforensics.wire.cose import Record
from flforensics.wire.schema import Digest, Id, Uint

_LEVELS = list(Level)
_CLEARANCE = {Role.INVESTIGATOR: Level.INVESTIGATOR, Role.ADMIN: Level.ADMIN}


class Decision(Record, author="custodian"):
    """One link in a custodian's access log."""

    position: Uint
    previous: Digest
    experiment: Id
    recipient: Party | None
    level: Level
    granted: bool
    time_us: Uint

    def to_json(self, custodian: str) -> dict[str, Any]:
        facts = {name: vars(self)[name] for name in ("recipient", "level", "granted", "time_us")}
        return {"custodian": custodian, "run": self.experiment.hex(), **facts}


class Countersignature(Record, author=Role.WITNESS):
    """The witness holds a custodian's access log up to this decision."""

    custodian: Party
    position: Uint
    decision: Digest
    time_us: Uint


def may_read(terms: Terms, party: str, role: Role, level: Level) -> bool:
    if level is Level.PUBLIC:
        return True
    cleared = _LEVELS.index(level) <= _LEVELS.index(_CLEARANCE.get(role, Level.AUDITOR))
    return cleared and role in terms.readers and terms.allows(party, role)
