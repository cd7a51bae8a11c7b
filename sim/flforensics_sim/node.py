"""A machine: one role, with its own keys, clock and disk. It can crash and restart."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from random import Random
from typing import TYPE_CHECKING, Any, TypeVar

import simpy

from flforensics.aggregation.updates import Update
from flforensics.errors import UnreachableError
from flforensics.records.base import SECOND_US, RefusedError, RoundRecord
from flforensics.records.checks import RoundView
from flforensics.records.directory import Directory
from flforensics.roles.exchange import Answer, Call, Calls, Exchange
from flforensics.roles.party import Means, Party
from flforensics.roles.storage import MemoryStore
from flforensics.wire.cose import Signed
from flforensics.wire.ed25519 import SeedSigner, Signer, key_id
from flforensics_sim.network import Process
from flforensics_sim.stage import Stage

if TYPE_CHECKING:
    from flforensics_sim.actors import Adversary
    from flforensics_sim.client_app import Upload

T = TypeVar("T")
CALL_TIMEOUT_S = 5


class PowerCutError(BaseException):
    """Raised in mid-write. No role may catch it."""


class Disk(MemoryStore):
    def __init__(self) -> None:
        super().__init__()
        self.writes_left: int | None = None
        self._ever: list[bytes] = []  # every key so far, sorted: a scan need not look at all

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        later = self._ever[bisect_left(self._ever, prefix) :]
        keys = takewhile(lambda key: key.startswith(prefix), later)
        return iter([(key, self.rows[key]) for key in keys if key in self.rows])

    def put(self, key: bytes, value: bytes | None) -> None:
        if self.writes_left is not None:
            self.writes_left -= 1
            if self.writes_left < 0:
                self.writes_left = None
                raise PowerCutError
        at = bisect_left(self._ever, key)
        if self._ever[at : at + 1] != [key]:
            self._ever.insert(at, key)
        super().put(key, value)

    @contextmanager
    def steady(self) -> Iterator[None]:
        """An adversary's own writes are not what a power cut is there to test."""
        writes_left, self.writes_left = self.writes_left, None
        try:
            yield
        finally:
            self.writes_left = writes_left


class Node:
    def __init__(self, stage: Stage, name: str, role: type[Party], authority: bytes) -> None:
        self.stage, self.name, self.role = stage, name, role
        self.rng = Random(f"{stage.seed} {name}")
        self.keys: dict[bytes, Signer] = {}
        self.disk = Disk()
        self.offset_us, self.drift = 0, 0.0
        self.adversaries: list[Adversary] = []
        self.daemons: list[Callable[[], Process[None]]] = []
        self.uploads: dict[int, Upload] = {}  # a client's, by round
        self.checks_server = False
        self.update_transforms: list[Callable[[int, Update], Update]] = []  # given the round
        self.up, self._life = False, 0
        self.on_crash: Callable[[], object] = lambda: None
        self._means = Means(
            name, authority, self.keys.get, self.disk, self.clock_us, self.rng.randbytes
        )
        self.lent: Directory | None = None  # a copy of the registry's log that others use too
        self.party: Any = None
        stage.listeners[name] = self._listen

    def new_key(self) -> Signer:
        signer = SeedSigner(self.rng.randbytes(32))
        self.keys[key_id(signer.public_key)] = signer
        return signer

    def clock_us(self) -> int:
        return (
            self.stage.now_us + self.offset_us + round(self.stage.env.now * self.drift * SECOND_US)
        )

    def boot(self) -> None:
        """A new role object: it knows only what is on the disk."""
        if self.up:
            return
        self.up = True
        self.party = self.role(self._means, self.lent) if self.lent else self.role(self._means)
        if self.adversaries:
            self.party.sign_in = partial(self._sign_dishonestly, self.party.sign_in)
        for adversary in self.adversaries:
            adversary.patch_party(self.party)
        for daemon in self.daemons:
            self.spawn(daemon())

    def crash(self) -> None:
        self.up, self._life, self.disk.writes_left = False, self._life + 1, None
        self.on_crash()

    def _sign_dishonestly(
        self,
        sign: Callable[[RoundView, RoundRecord], Signed[RoundRecord]],
        view: RoundView,
        record: RoundRecord,
    ) -> Signed[RoundRecord]:
        liars = []
        for adversary in self.adversaries:
            if (lie := adversary.misstate(record)) is not None:
                record = lie
                liars.append(adversary)
        signed = sign(view, record)
        for adversary in liars:
            adversary.misstated(signed)
        return signed

    def spawn(self, process: Process[Any]) -> simpy.Process:
        return self.stage.env.process(self._while_up(process, self._life))

    def _while_up(self, process: Process[Any], life: int) -> Process[None]:
        value = None
        try:
            while self.up and self._life == life:
                value = yield process.send(value)
        except StopIteration:
            return
        except PowerCutError:
            self.crash()
        process.close()

    def drive(self, exchange: Exchange[T]) -> Process[T]:
        try:
            calls = next(exchange)
            while True:
                answers = yield self.call(calls)
                for call, answer in zip(calls.calls, answers, strict=True):
                    if call.party in self.stage.truth.dishonest and isinstance(answer, bytes):
                        self.stage.truth.saw(self.name, answer)
                calls = exchange.send(answers)
        except StopIteration as stop:
            result: T = stop.value
            return result

    def insist(self, start: Callable[[], Exchange[T]], attempts: int = 1000) -> Process[T]:
        pause_s = 0.2
        for _ in range(attempts - 1):
            try:
                return (yield from self.drive(start()))
            except UnreachableError:
                yield self.stage.sleep(pause_s)
                pause_s = min(2 * pause_s, 20)
        return (yield from self.drive(start()))

    def call(self, calls: Calls) -> simpy.Event:
        """Fires with the answers: once enough have come, or all, or the time is up."""
        done, network = self.stage.env.event(), self.stage.network
        answers: dict[int, Answer] = {}

        def finish() -> None:
            if not done.triggered:
                silence = UnreachableError("no answer in time")
                done.succeed([answers.get(at, silence) for at in range(len(calls.calls))])

        def arrive(at: int, answer: Answer) -> None:
            answers.setdefault(at, answer)
            good = sum(isinstance(answer, bytes) for answer in answers.values())
            if good >= calls.enough or len(answers) == len(calls.calls):
                finish()

        def respond(at: int, answer: Answer) -> None:
            network.send(calls.calls[at].party, self.name, partial(arrive, at, answer))

        for at, call in enumerate(calls.calls):
            deliver = partial(self.stage.listeners[call.party], call, partial(respond, at))
            network.send(self.name, call.party, deliver)
        network.later(CALL_TIMEOUT_S, finish)
        return done

    def _listen(self, call: Call, respond: Callable[[Answer], None]) -> None:
        if self.up:
            self.spawn(self._serve(call, respond))

    def _serve(self, call: Call, respond: Callable[[Answer], None]) -> Process[None]:
        handle: Callable[[Call], Process[Answer]] = self._answer
        for adversary in self.adversaries:
            handle = partial(adversary.answer, honest=handle)
        answer, truth = (yield from handle(call)), self.stage.truth
        if not isinstance(answer, UnreachableError):
            truth.saw(self.name, call.body)
        if isinstance(answer, bytes):
            truth.tap(call, answer, self.stage.now_us)
        respond(answer)

    def _answer(self, call: Call) -> Process[Answer]:
        try:
            answer: bytes = yield from self.drive(self.party.handle(call.endpoint, call.body))
        except (RefusedError, UnreachableError) as error:
            return error
        return answer
