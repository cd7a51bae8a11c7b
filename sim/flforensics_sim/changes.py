"""The paper's changes to a ledger (section 5.7), for a simulated server or a finished run.

Each changes a page, given one of its used entries, and returns False if that cannot be done.
"""

from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol

from flforensics.records.ledger import Disposed, Status
from flforensics.records.rounds import Witnessed
from flforensics.roles.intake import disposition
from flforensics.roles.server import Server
from flforensics.wire import cose
from flforensics.wire.ed25519 import SeedSigner
from flforensics.wire.hashing import sha256
from flforensics_sim.forgery import Page, with_payload


class Scene(Protocol):
    @property
    def server(self) -> Server: ...

    @property
    def rng(self) -> Random: ...

    @property
    def clients(self) -> Sequence[str]: ...


def delete(scene: Scene, page: Page, entry: Disposed) -> None:
    page.swap(entry)


def rewrite(scene: Scene, page: Page, entry: Disposed) -> None:
    forged = with_payload(entry.witnessed.commitment, update=scene.rng.randbytes(32))
    page.swap(entry, entry.replace(witnessed=entry.witnessed.replace(commitment=forged)))


def reorder(scene: Scene, page: Page, entry: Disposed) -> bool:
    others = [other for other in page.disposed if other is not entry]
    if others:
        first, second = page.events.index(entry), page.events.index(scene.rng.choice(others))
        page.events[first], page.events[second] = page.events[second], page.events[first]
    return bool(others)


def duplicate(scene: Scene, page: Page, entry: Disposed) -> None:
    page.swap(entry, entry, entry)


def fabricate(scene: Scene, page: Page, entry: Disposed) -> None:
    key, real = SeedSigner(scene.rng.randbytes(32)), entry.witnessed
    client, update = scene.rng.choice(scene.clients), scene.rng.randbytes(32)
    commitment = cose.sign(real.commitment.record.replace(client=client, update=update), key)
    bound = {"client": client, "commitment": commitment.id, "envelope": sha256(commitment.raw)}
    fake = Witnessed(commitment, cose.sign(real.receipt.record.replace(**bound), key))
    page.swap(entry, entry, Disposed(fake, disposition(fake, Status.USED)))


def substitute_signature(scene: Scene, page: Page, entry: Disposed) -> None:
    real = entry.witnessed.commitment
    forged = cose.parse(
        real.raw[:-64] + scene.server.sign(real.record).raw[-64:], type(real.record)
    )
    page.swap(entry, entry.replace(witnessed=entry.witnessed.replace(commitment=forged)))


def replay_entry(scene: Scene, page: Page, entry: Disposed) -> bool:
    before = scene.server.outcomes.get(page.record.round - 1)
    if old := before.disposed if before else ():
        pair = scene.rng.choice(old).witnessed
        page.swap(entry, entry, Disposed(pair, disposition(pair, Status.USED)))
    return bool(old)


def alter_timestamp(scene: Scene, page: Page, entry: Disposed) -> None:
    receipt = entry.witnessed.receipt
    forged = with_payload(receipt, time_us=receipt.record.time_us - 10**9)
    page.swap(entry, entry.replace(witnessed=entry.witnessed.replace(receipt=forged)))


def alter_summary(scene: Scene, page: Page, entry: Disposed) -> None:
    page.record = page.record.replace(model=scene.rng.randbytes(32))


CHANGES: dict[str, Callable[[Scene, Page, Disposed], bool | None]] = {
    change.__name__.replace("_", "-"): change
    for change in (
        delete,
        rewrite,
        reorder,
        duplicate,
        substitute_signature,
        replay_entry,
        fabricate,
        alter_timestamp,
        alter_summary,
    )
}
