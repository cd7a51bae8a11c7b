"""What each role stores in a seeded run. A change here needs a new store format and a migration."""

import hashlib
from collections import defaultdict
from pathlib import Path

from world import World, refused, shifted

from flforensics.records import api
from flforensics.records.base import Level, Reason
from flforensics.roles.access_log import AccessLog
from flforensics.roles.intake import Reply

PATH = Path(__file__).with_name("store_layout.txt")
PARTIES = ("registry", "time", "witness", "validator-0", "escrow", "server", "client-0")


def stopped_in_its_third_round():
    world = World(clients=4, escrow="escrow").start(4, "mad", screening=True)
    for _ in range(2):
        world.open()
        with refused(Reason.WRONG_MODEL):
            world.run(world["client-0"].accept(world.opened.admission, shifted(world.model, 1)))
        replies = [world.reply(name) for name in world.clients[:3]]
        world.conclude([*replies, world.reply("client-3", loss=9), Reply(None)])
        world.wait(1)
    world.settle()
    log = AccessLog(world.server.store, "server", world.server.sign)
    log.decide(world.experiment, None, Level.PUBLIC, True, 0)
    world.run(log.send("witness", world.server.directory))
    world.open(world.clients[:1])
    world.intake().offer(world.reply("client-0"))
    with refused(Reason.NOT_INVITED):
        world.reply("client-1")
    deposit = api.Deposit(world.opened.admission, "client-0", 0, api.Part(b"part", False))
    world.ask("escrow", api.DEPOSIT, deposit)
    world.server.end()
    return world


def layout():
    """A line for each table: its rows, and a digest of them."""
    world, tables = stopped_in_its_third_round(), defaultdict(list)
    for party in PARTIES:
        for key, value in world[party].store.scan(b""):
            tables[party, key.partition(b"\0")[0].decode()].append((key, value))
    return [
        f"{party} {table} {len(rows)} {hashlib.sha256(repr(rows).encode()).hexdigest()[:16]}"
        for (party, table), rows in tables.items()
    ]


def test_every_table_is_that_of_format_1():
    assert layout() == PATH.read_text().splitlines()
