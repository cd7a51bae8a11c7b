"""The registry: appends the authority's statements and issues charters (REG-1 to REG-5)."""

from collections.abc import Iterable
from typing import Any

from flforensics.records import api
from flforensics.records.base import REGISTRY, Level, Reason, RefusedError, Role
from flforensics.records.evidence import Item, Kept
from flforensics.records.registry import Action, Charter, KeyStatement, RegistryEvent, RunRequest
from flforensics.roles.party import Means, Party
from flforensics.wire import cose, ed25519
from flforensics.wire.cose import Signed


class Registry(Party):
    role = Role.REGISTRY
    routes = {api.LOG: "log", api.REGISTER: "register"}  # noqa: RUF012

    def __init__(self, means: Means) -> None:
        super().__init__(means)
        self._answered: dict[bytes, Signed[RegistryEvent]] = {}
        for event in self.directory.events:
            self._remember(event)

    def _remember(self, event: Signed[RegistryEvent]) -> None:
        statement = event.record.statement
        cause = statement.record.request if isinstance(statement.record, Charter) else statement
        self._answered[cause.id] = event

    def log(self, query: api.LogQuery) -> api.LogPage:
        return api.LogPage(tuple(self.directory.events[query.after : query.after + api.PAGE]))

    def register(self, request: api.Register) -> api.Registered:
        """A repeated request gets the event that it caused the first time."""
        statement: Signed[Any] = request.statement
        if statement.id in self._answered:
            return api.Registered(self._answered[statement.id])
        if isinstance(statement.record, RunRequest):
            if self.directory.policy is None:
                raise RefusedError(Reason.AGAINST_POLICY, "the authority has signed no policy")
            terms = self.directory.policy.terms
            statement = self.sign(Charter(self.means.random(16), statement, terms))
        length = self.directory.length
        event = self._sign_event(
            RegistryEvent(length + 1, self.directory.head(length), self.means.clock_us(), statement)
        )
        self._append([event])
        self._remember(event)
        return api.Registered(event)

    def _sign_event(self, event: RegistryEvent) -> Signed[RegistryEvent]:
        # Our first key, or one that replaces a lost key, must sign its own enrolment.
        statement = event.statement.record
        starts = isinstance(statement, KeyStatement) and statement.action in (
            Action.ENROLL,
            Action.ROTATE,
        )
        if isinstance(statement, KeyStatement) and starts and statement.party == REGISTRY:
            signer = self.means.keyring(ed25519.key_id(statement.public_key))
            if signer is not None:
                return cose.sign(event, signer)
        return self.sign(event)

    def items(self, experiment: bytes, level: Level = Level.AUDITOR) -> Iterable[bytes]:
        """The whole log, so that the auditor sees every other run too."""
        return (Item(0, Kept(event)).encode() for event in self.directory.events)
