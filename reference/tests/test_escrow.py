"""Deposits with the escrow (ESC-1, ESC-2)."""

import io

import numpy as np
import pytest
from world import World, refused, scan, shifted

from flforensics.audit.stored import ModelReader
from flforensics.errors import InputError
from flforensics.records import api
from flforensics.records.base import Level, Reason, Role
from flforensics.records.registry import Action, KeyStatement
from flforensics.records.retention import Hold, Owner, Tombstone
from flforensics.roles import escrow
from flforensics.wire.model import model_digest
from flforensics.wire.sealed import unsealed

NONE_SUCH = (Reason.UNKNOWN_ROUND, "there is no such deposit")


def opened(readers=(Role.INVESTIGATOR,), **terms):
    world = World(escrow="escrow", **terms)
    for role in readers:
        world.enroll(role.value, role)
    world.start().open()
    return world


def deposit(world, name, model=None, loss=0.5):
    reply = world.reply(name, model, loss=loss)
    what = (world.accept(name), world.opened.admission, reply.submission, reply.update.model)
    world.run(escrow.deposit(world[name], *what))
    return reply


def put(world, index, data, is_last, name="client-0"):
    request = api.Deposit(world.opened.admission, name, index, api.Part(data, is_last))
    return world.ask("escrow", api.DEPOSIT, request)


def take(world, index=0, name="client-0"):
    return world.ask("escrow", api.WITHDRAW, api.Withdraw(world.experiment, 1, name, index))


def content(world, parts, reader):
    sealed = io.BytesIO(b"".join(part.data for part in parts))
    return unsealed("deposit", sealed, world.keyrings[reader].get).read()


def erase(world, record):
    world.register(record)
    world.run(world["escrow"].sync())
    return world["escrow"].obey_tombstones()


@pytest.mark.parametrize(("values", "loss", "count"), [(3, 0.5, 1), (1 << 20, None, 2)])
def test_a_deposit_is_the_clients_file_for_the_round(values, loss, count):
    world, model = opened(), {"w": np.arange(values, dtype="f4"), "b": np.ones(2)}
    submission = deposit(world, "client-0", model, loss).submission
    parts = [take(world, index) for index in range(count)]
    assert [part.is_last for part in parts] == [False] * (count - 1) + [True]
    with refused(*NONE_SUCH):
        take(world, count)
    file = scan(content(world, parts, "investigator"))
    assert (file.damage, file.level) == (None, Level.INVESTIGATOR)
    assert (file.header.experiment, file.header.custodian) == (world.experiment, "client-0")
    *items, (_, located) = file.placed_items()
    expected = filter(None, (submission.witnessed, submission.samples, submission.loss))
    assert [(item.round, item.body) for item, _ in items] == [(1, body) for body in expected]
    assert (located.retained.owner, located.retained.client) == (Owner.CLIENT, "client-0")
    assert model_digest(ModelReader(file.open()).model(located)) == model_digest(model)


def test_only_private_readers_with_a_valid_key_can_open_it():
    world = World(escrow="escrow", readers=(Role.AUDITOR, Role.ADMIN))
    names = {"auditor": Role.AUDITOR, "investigator": Role.INVESTIGATOR}
    for name, role in (names | dict.fromkeys(("admin", "former"), Role.ADMIN)).items():
        key = world.enroll(name, role).public_key
    world.register(KeyStatement(Action.REVOKE, "former", Role.ADMIN, key))
    world.start().open()
    deposit(world, "client-0")
    assert scan(content(world, [take(world)], "admin")).damage is None
    for name in (*names, "former"):
        with pytest.raises(InputError, match="deposit is encrypted to the key"):
            content(world, [take(world)], name)


def test_a_deposit_needs_a_reader_and_is_made_only_if_the_terms_name_an_escrow(world):
    with refused(
        Reason.MISMATCH, "no investigator or admin is enrolled, to encrypt the deposit to"
    ):
        deposit(opened(readers=()), "client-0")
    world.open()
    deposit(world, "client-0", shifted(world.model, 2))
    assert "deposit" not in {call.endpoint for call, _ in world.traffic}


def test_a_deposit_may_start_again_until_it_is_complete():
    world = opened()
    for held, (index, data) in enumerate(((0, b"a"), (1, b"b"), (0, b"c"))):
        with refused(Reason.OUT_OF_ORDER, "an earlier part has not come"):
            put(world, held + 1, data, False)
        put(world, index, data, False)
    with refused(*NONE_SUCH):
        take(world)
    put(world, 1, b"d", True)
    world.restart()
    put(world, 0, b"too late", True)
    assert [take(world, index).data for index in (0, 1)] == [b"c", b"d"]
    with refused(*NONE_SUCH):
        take(world, name="client-1")


def test_a_deposit_needs_the_witnesss_admission():
    world = opened()
    world.opened = world.opened.replace(
        admission=world.sign("server", world.opened.admission.record)
    )
    with refused(Reason.WRONG_SIGNER):
        put(world, 0, b"a", True)


def test_a_tombstone_destroys_what_it_covers_and_keeps_it_from_coming_back():
    world = opened()
    for name in world.clients:
        put(world, 0, name.encode() * 9, True, name)
    assert erase(world, Tombstone(world.experiment, 2, None, 0)) == 0
    assert erase(world, Tombstone(world.experiment, 1, "client-0", 0)) == 1
    put(world, 0, b"client-0" * 9, True)
    with refused(*NONE_SUCH):
        take(world)
    assert not any(b"client-0" * 9 in row for row in world["escrow"].store.rows.values())
    assert take(world, name="client-1").data == b"client-1" * 9
    world.register(Tombstone(world.experiment, None, None, 0))
    assert erase(world, Hold(world.experiment, True, 0)) == 0
    assert erase(world, Hold(world.experiment, False, 1)) == 2
    assert world["escrow"].obey_tombstones() == 0


def test_a_tombstone_does_not_reach_a_later_round():
    world = World(escrow="escrow").start()
    world.register(Tombstone(None, None, "client-0", 0))
    world.open()
    put(world, 0, b"a", True)
    assert (world["escrow"].obey_tombstones(), take(world).data) == (0, b"a")
