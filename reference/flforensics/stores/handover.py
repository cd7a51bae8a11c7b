"""Handing one custodian's file to one recipient: decide, log, write, encrypt (ACC-1, ACC-2)."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from flforensics.errors import InputError, StoreError
from flforensics.records.access import may_read
from flforensics.records.base import REGISTRY, Level, Reason, RefusedError, Role
from flforensics.records.directory import Directory
from flforensics.records.registry import Charter
from flforensics.roles.party import Party
from flforensics.roles.registry import Registry
from flforensics.roles.services import ROLES
from flforensics.stores import erasure
from flforensics.stores.access_log import AuthorityCustodian, record_decision
from flforensics.stores.federation import Federation
from flforensics.wire.sealed import sealing


@contextmanager
def open_custodian(
    federation: Federation, directory: Directory, charter: Charter, custodian: str
) -> Iterator[Party]:
    """Yield `custodian`'s role on a read-only snapshot of its store.

    Raises:
        StoreError: The store cannot be read.
    """
    if custodian in erasure.list_data_custodians(charter):
        with erasure.open_data_custodian(federation, directory, charter, custodian) as party:
            yield party
        return
    with federation.party(custodian, "reader") as means:
        if custodian == REGISTRY:
            yield Registry(means)
        elif custodian == Role.AUTHORITY:
            yield AuthorityCustodian(means, directory)
        else:
            yield ROLES[directory.parties[custodian][0].role](means, directory)


@dataclass(frozen=True)
class Handover:
    federation: Federation
    directory: Directory
    charter: Charter
    level: Level
    recipient: str | None
    deferred_directory: Path | None = None  # gets a decision that the access log cannot store

    def obstacle(self) -> str | None:
        if self.level is Level.PUBLIC:
            return None
        role, party = Role.AUTHORITY, self.recipient
        if party != Role.AUTHORITY:
            keys = self.directory.parties.get(party or "")
            if not keys or keys[-1].until is not None:
                return (
                    f"{party or 'the ' + self.level} has no valid key; `flf keys enroll` gives one"
                )
            role = keys[-1].role
        if not may_read(self.charter.terms, party or "", role, self.level):
            return f"the charter lets no {role} read evidence at the {self.level} level"
        return None

    def authorise(self, custodian: str) -> bytes:
        """Log the decision, whichever it is. Returns its id, or raises if it is a denial."""
        obstacle = self.obstacle()
        fields = (self.charter.experiment, self.recipient, self.level, obstacle is None)
        decision = record_decision(
            self.federation, custodian, self.directory, fields, self.deferred_directory
        )
        if obstacle is not None:
            raise RefusedError(Reason.FORBIDDEN, obstacle)
        return decision.id

    def store_of(self, custodian: str) -> Path:
        return erasure.get_store_path(self.federation, self.charter, custodian)

    def _complete_erasures(self, custodian: str) -> None:
        """If this fails, the file withholds the covered data and says that it is pending."""
        arguments = (self.federation, self.directory, self.charter, custodian)
        is_held = self.directory.is_held(self.charter.experiment)
        if not is_held and erasure.list_pending_tombstones(*arguments):
            with suppress(StoreError):
                erasure.carry_out_tombstones(*arguments)

    def write(self, custodian: str, sink: IO[bytes]) -> None:
        decision = self.authorise(custodian)
        if self.level.is_private and custodian in erasure.list_data_custodians(self.charter):
            self._complete_erasures(custodian)
        keys = self.directory.parties[self.recipient or ""][-1:] if self.level.is_private else []
        output = sealing(sink, [keys[0].public_key], os.urandom) if keys else nullcontext(sink)
        with (
            open_custodian(self.federation, self.directory, self.charter, custodian) as party,
            output as stream,
        ):
            party.export(
                self.charter.experiment, stream, None, self.level, self.recipient, decision
            )


def default_recipient(directory: Directory, level: Level) -> str | None:
    """The one enrolled party whose role is the level's."""
    keys = directory.keys.values()
    parties = [key.party for key in keys if key.role == level.value and key.until is None]
    if len(parties) > 1:
        raise InputError(f"say with --to which {level} it is for: {', '.join(parties)}")
    return parties[0] if parties else None
