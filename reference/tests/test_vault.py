"""What the server retains, and how it is destroyed (SRV-13, SRV-14)."""

import io
import os

import numpy as np
from world import World, initial_model, raises, scan

from flforensics.audit.stored import ModelReader
from flforensics.errors import DecodeError, StoreError
from flforensics.records.base import Level
from flforensics.records.evidence import EvidenceFile
from flforensics.records.retention import Hold, Owner, Tombstone
from flforensics.roles.storage import MemoryStore
from flforensics.roles.vault import Vault
from flforensics.wire import sealed
from flforensics.wire.ed25519 import SeedSigner
from flforensics.wire.hashing import CHUNK_BYTES
from flforensics.wire.model import loaded, model_digest, values

LONG = {"w": np.arange(CHUNK_BYTES * 5 // 8, dtype="f4"), "b": np.ones(2)}


def test_a_model_that_is_replaced_or_destroyed_leaves_no_row():
    vault = Vault(store := MemoryStore(), os.urandom)
    vault.keep(1, Owner.CLIENT, "a", LONG)
    vault.keep(1, Owner.CLIENT, "a", initial_model())
    assert len(store.rows) == 3
    assert [vault.destroy(1, Owner.CLIENT, "a") for _ in range(2)] == [True, False]
    assert store.rows == {}


def test_a_damaged_chunk_is_an_error():
    vault = Vault(store := MemoryStore(), os.urandom)
    vault.keep(2, Owner.OUTPUT, None, initial_model())
    store.delete(min(store.rows))
    with raises(StoreError, "a model retained in round 2 is damaged"):
        list(vault.chunks(2, vault.inventory(2)[0]))


def test_a_rounds_tombstone_spares_the_initial_model_and_another_runs_hold_spares_nothing(world):
    other = world.experiment
    world.add("server", world.server.role)
    world.start().train()
    world.register(Tombstone(world.experiment, 1, None, 0))
    world.register(Hold(other, True, 0))
    world.run(world.server.sync())
    assert world.server.obey_tombstones() == 4
    assert [retained.owner for retained in world.server.vault.inventory(1)] == [Owner.INITIAL]


def exported():
    world = World(1).start(1)
    world.train()
    world.server.vault.keep(1, Owner.CLIENT, "a", LONG)
    world.finish().server.export(world.experiment, file := io.BytesIO(), level=Level.ADMIN)
    return file.getvalue()


def stored(file):
    [place] = (p for _, p in file.placed_items() if p and p.retained.client == "a")
    return place, ModelReader(file.open()).model(place)


def test_a_model_is_read_in_any_part_from_an_encrypted_file():
    signer, sink = SeedSigner(bytes(32)), io.BytesIO()
    with sealed.sealing(sink, [signer.public_key], os.urandom) as stream:
        stream.write(exported())
    file = EvidenceFile.scan(
        "file", lambda: sealed.unsealed("file", io.BytesIO(sink.getvalue()), lambda _: signer)
    )
    place, model = stored(file)
    assert (place.round, model_digest(model)) == (1, model_digest(LONG))
    assert not any(isinstance(item, DecodeError) for item in file.items())
    width = CHUNK_BYTES // 4
    for start, stop in ((0, 0), (width - 1, width + 1), (2 * width + 3, 2 * width + 9)):
        assert np.array_equal(values(model["w"], start, stop), LONG["w"][start:stop])
    assert list(model["w"].flat[np.array([1, width])]) == [1, width]


def test_a_file_that_is_cut_while_it_is_read_is_an_error():
    data = exported()
    place, _ = stored(scan(data))
    with raises(DecodeError, "a retained model is cut off"):
        loaded(ModelReader(io.BytesIO(data[: place.offset + 99])).model(place))
