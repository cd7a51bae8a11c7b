"""A client's cached update is encrypted, and its private data is deleted in time (CLI-7)."""

import sqlite3
from contextlib import closing

import pytest
from deployment import SAMPLES, decree, federate, flf, open_round, plan, train
from world import WINDOW_S, initial_model, refused

from flforensics.errors import StoreError
from flforensics.records.base import Reason
from flforensics.records.ledger import Status
from flforensics.records.private import fixed_point
from flforensics.records.registry import Action
from flforensics.records.retention import Hold, Tombstone
from flforensics.roles.standing import check_round, delete_obsolete_data
from flforensics.roles.storage import key
from flforensics.services.process import serving
from flforensics.services.remote import connected
from flforensics.services.run import start_run
from flforensics.stores.client_store import erase_client_stores, open_client

NAME = "client-0"
PLAINTEXT = b"private weights " * 4096


def get_update_rows(client):
    return [value for _, value in client.store.scan(key("update"))]


def commit_update(world):
    task = world.accept(NAME)
    world[NAME].commit(task, world.model, 10, 0.5, [PLAINTEXT])
    return task


def read_store_files(federation, name=NAME):
    return b"".join(path.read_bytes() for path in federation.home(name).glob("store.db*"))


def test_the_cached_update_needs_the_signing_key(world):
    world.open()
    task = commit_update(world)
    assert not any(PLAINTEXT[:16] in value for value in world[NAME].store.rows.values())
    world.change_key(Action.ROTATE, NAME)
    world.restart()
    assert world[NAME].kept_update(task) == [PLAINTEXT]
    del world.keyrings[NAME][next(iter(world.keyrings[NAME]))]
    with refused(Reason.KEY_NOT_VALID):
        world[NAME].kept_update(task)


def test_a_modified_ciphertext_is_an_error(world):
    world.open()
    task = commit_update(world)
    [ciphertext] = get_update_rows(world[NAME])
    world[NAME].store.put(key("update", world.experiment, 0), ciphertext[:-1])
    with pytest.raises(StoreError, match="round 1 fails AES-GCM authentication"):
        world[NAME].kept_update(task)


def test_the_update_is_deleted_when_the_next_round_is_accepted(world):
    world.train()
    world.open()
    assert get_update_rows(world[NAME])
    world.accept(NAME)
    assert get_update_rows(world[NAME]) == []


def test_the_update_is_deleted_when_the_witness_reports_a_closed_round(world):
    world.open()
    task = commit_update(world)
    world.wait(WINDOW_S + 1)
    with refused(Reason.ROUND_CLOSED):
        world.run(world[NAME].submission(task))
    assert get_update_rows(world[NAME]) == []


@pytest.mark.parametrize("event", ["none", "deadline", "run end"])
def test_an_update_without_a_receipt_is_deleted_once_it_is_obsolete(world, event):
    world.open()
    commit_update(world)
    if event == "deadline":
        world.wait(WINDOW_S + 1)
    if event == "run end":
        world.finish("stop")
        world.down = {"time"}
    world.run(delete_obsolete_data(world[NAME]))
    assert bool(get_update_rows(world[NAME])) is (event == "none")


def test_a_tombstone_erases_earlier_rounds_but_not_under_a_hold(world):
    client = world[NAME]
    world.train()
    world.register(Tombstone(None, None, NAME, world.now_us))
    world.register(Hold(None, True, world.now_us))
    world.train()
    assert client.committed[world.experiment, 1].samples is not None
    world.register(Hold(None, False, world.now_us + 1))
    world.finish().run(client.sync())
    assert (client.apply_tombstones(), client.apply_tombstones()) == (1, 0)
    erased, later = client.committed.scan()
    assert (erased.samples, erased.loss, later.samples.number) == (None, None, 10)
    assert world["client-1"].apply_tombstones() == 0
    checked = world.run(check_round(client, world.experiment, 1))
    assert (checked.disposition.status, checked.wrong) == (Status.USED, None)


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    federation = federate(tmp_path_factory.mktemp("client-store"))
    with serving(federation.folder):
        yield federation


def test_a_plaintext_update_of_an_earlier_release_is_migrated(federation):
    model = initial_model()
    with start_run(federation, plan(1)) as run, connected(federation, NAME) as (transport, state):
        admission = open_round(federation, run, 1, model).admission
        with open_client(federation, NAME, state) as client:
            task = transport.run(client.accept(admission, model))
            client.commit(task, model, 10, None, [PLAINTEXT])
            # The earlier layout differs in these two rows only.
            client.store.delete(key("update-key", task.at[0]))
            client.store.put(key("update", task.at[0], 0), PLAINTEXT)
        assert PLAINTEXT[:16] in read_store_files(federation)
        with open_client(federation, NAME, state) as client:
            task = transport.run(client.accept(admission, model))
            assert client.kept_update(task) == [PLAINTEXT]
            transport.run(client.submission(task))
        assert PLAINTEXT[:16] not in read_store_files(federation)


@pytest.mark.parametrize("command", ["check", "erase"])
def test_erasure_leaves_no_bytes_in_the_database_or_its_wal(federation, command):
    path = federation.home(NAME) / "store.db"
    with start_run(federation, plan(1)) as run:
        train(federation, run, 1, initial_model())
    # A second connection prevents SQLite from removing the WAL when ours closes.
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT value FROM kv WHERE key = ?"
        [[ciphertext]] = connection.execute(query, [key("update", run.server.experiment, 0)])
        private_values = [ciphertext, fixed_point(SAMPLES).to_bytes(8)]
        assert all(value in read_store_files(federation) for value in private_values)
        decree(federation, Tombstone(run.server.experiment, None, NAME, 1))
        if command == "check":
            flf("check", federation.folder, "--client", NAME, "--run", run.server.experiment.hex())
        else:
            with connected(federation, "authority") as (_, state):
                assert erase_client_stores(federation, state) == {NAME: 1}
        assert not any(value in read_store_files(federation) for value in private_values)
    assert private_values[1] in read_store_files(federation, "client-1")


def test_check_deletes_the_cached_update_of_a_revoked_client(tmp_path):
    federation = federate(tmp_path)
    with serving(federation.folder):
        with start_run(federation, plan(1)) as run:
            train(federation, run, 1, initial_model())
        with federation.party(NAME, "reader") as means:
            [ciphertext] = get_update_rows(means)
    # An outage is no reason to delete an update that may still be requested.
    assert "unreachable" in flf("check", tmp_path, "--client", NAME, expect=1)
    assert ciphertext in read_store_files(federation)
    with serving(federation.folder):
        flf("keys", "revoke", tmp_path, NAME)
        output = flf("check", tmp_path, "--client", NAME, expect=1)
    assert f"Cached updates of {NAME} deleted: 1" in output
    assert "has ended" in output
    assert ciphertext not in read_store_files(federation)
