"""What every role has: an identity, storage, and a verified copy of the registry's log."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, ClassVar, TypeVar

from flforensics import TOOL
from flforensics.errors import DecodeError
from flforensics.records import api
from flforensics.records.base import REGISTRY, Level, Reason, RefusedError, Role, RoundRecord
from flforensics.records.checks import RoundView, require
from flforensics.records.directory import Directory, Key
from flforensics.records.evidence import Header, Trailer, write_evidence
from flforensics.records.registry import Charter, RegistryEvent
from flforensics.records.rounds import Admission, TimeToken
from flforensics.roles.archive import Archive
from flforensics.roles.exchange import Exchange, ask
from flforensics.roles.storage import Store, Table
from flforensics.wire import cose
from flforensics.wire.cose import Record, Signed
from flforensics.wire.ed25519 import Signer

R = TypeVar("R", bound=Record)
RR = TypeVar("RR", bound=RoundRecord)


@dataclass(frozen=True)
class Means:
    """Everything that a role is handed."""

    name: str
    authority: bytes
    keyring: Callable[[bytes], Signer | None]  # by key id
    store: Store
    clock_us: Callable[[], int]
    random: Callable[[int], bytes]


class Party:
    role: ClassVar[Role]
    routes: ClassVar[Mapping[api.Endpoint[Any, Any], str]] = {}  # to method names

    def __init__(self, means: Means, directory: Directory | None = None) -> None:
        """A party that is lent a `directory` follows the registry there, and stores no copy."""
        self.means, self.name, self.store = means, means.name, means.store
        self.archive = Archive(means.store)
        self._log = Table(means.store, "registry", api.Registered)
        self._stores_log = directory is None
        self.directory = directory or Directory(means.authority)
        if self._stores_log:
            for row in self._log.scan():
                self.directory.append(row.event)

    def handle(self, endpoint_name: str, body: bytes) -> Exchange[bytes]:
        """Answer a peer's request, or raise `RefusedError`."""
        endpoint = next((e for e in self.routes if e.name == endpoint_name), None)
        if endpoint is None:
            raise RefusedError(Reason.MALFORMED, f"a {self.role} has no such endpoint")
        try:
            request = endpoint.request.decode(body)
        except DecodeError as error:
            raise RefusedError(Reason.MALFORMED, str(error)) from error
        answer = getattr(self, self.routes[endpoint])(request)
        if isinstance(answer, Generator):
            answer = yield from answer
        return bytes(answer.encode())

    def sync(self) -> Exchange[None]:
        while True:
            page = yield from ask(REGISTRY, api.LOG, api.LogQuery(self.directory.length))
            self._append([e for e in page.events if e.record.position > self.directory.length])
            if len(page.events) < api.PAGE:
                return

    def _append(self, events: Iterable[Signed[RegistryEvent]]) -> None:
        for event in events:
            apply = self.directory.prepare(event)
            if self._stores_log:
                self._log.put(api.Registered(event), event.record.position)
            apply()

    def learn(self, *signed: Signed[Record], position: int = 0) -> Exchange[None]:
        """Read the registry, unless we know these records' keys and have reached `position`."""
        keys = self.directory.keys
        if position > self.directory.length or any(s.key_id not in keys for s in signed):
            yield from self.sync()
        require(position <= self.directory.length, "the registry has no such position")

    def find_charter(self, experiment: bytes) -> Exchange[Charter]:
        if experiment not in self.directory.charters:
            yield from self.sync()
        charter = self.directory.charters.get(experiment)
        if charter is None or not charter.terms.allows(self.name, self.role):
            raise RefusedError(Reason.UNKNOWN_RUN, f"no charter gives {self.name} this run")
        return charter

    def view(self, admission: Admission) -> RoundView:
        charter = self.directory.charters[admission.experiment]
        return RoundView(self.directory, charter, admission.round, admission.registry_position)

    def check_admission(self, signed: Signed[Admission]) -> Exchange[RoundView]:
        admission = signed.record
        yield from self.find_charter(admission.experiment)
        yield from self.learn(signed, position=admission.registry_position)
        view = self.view(admission)
        view.author(signed)
        view.check_pin(admission)
        return view

    def stamp(self, view: RoundView, *subjects: bytes) -> Exchange[Signed[TimeToken]]:
        request = api.Stamp(view.charter.experiment, view.round, view.position, subjects)
        token = (yield from ask(view.charter.terms.time, api.STAMP, request)).token
        yield from self.learn(token)
        view.author(token)
        require(token.record.subjects == subjects, "the time token covers something else")
        return token

    def exhibit(self, view: RoundView, *records: Signed[RoundRecord]) -> None:
        """Keep those of these records that their author really signed for this round."""
        for signed in records:
            with suppress(RefusedError):
                self.archive.exhibit(signed, view.author(signed).party)

    def sign_in(self, view: RoundView, record: RR) -> Signed[RR]:
        return self._sign(record, (key for key in self._keys() if view.serves(key, record)))

    def sign(self, record: R) -> Signed[R]:
        """With our newest key."""
        return self._sign(record, reversed(self._keys()))

    def can_sign(self) -> bool:
        return any(key.until is None and self.means.keyring(key.id) for key in self._keys())

    def _keys(self) -> list[Key]:
        return self.directory.parties.get(self.name, [])

    def _sign(self, record: R, keys: Iterable[Key]) -> Signed[R]:
        for key in keys:
            if (signer := self.means.keyring(key.id)) is not None:
                return cose.sign(record, signer)
        message = f"{self.name} holds no key that is valid for this {record.tag}"
        raise RefusedError(Reason.KEY_NOT_VALID, message)

    def items(self, experiment: bytes, level: Level = Level.AUDITOR) -> Iterable[bytes]:
        """The frames of our file, between header and trailer."""
        return self.archive.items.scan_encoded(experiment)

    def export(
        self,
        experiment: bytes,
        stream: IO[bytes],
        items: Iterable[bytes] | None = None,
        level: Level = Level.AUDITOR,
        recipient: str | None = None,
        access: bytes | None = None,
    ) -> None:
        """Write our evidence file. The trailer's time is from before anything is read (FILE-3)."""
        is_public = self.role in (Role.REGISTRY, Role.VALIDATOR)
        require(
            is_public or level is not Level.PUBLIC,
            f"a {self.role} has no public file",
            Reason.FORBIDDEN,
        )
        facts = (self.directory.length, self.means.clock_us(), TOOL, recipient, access)
        write_evidence(
            stream,
            Header(experiment, self.name, self.role),
            self.items(experiment, level) if items is None else items,
            lambda content: self.sign(Trailer(level, content, *facts)),
        )
