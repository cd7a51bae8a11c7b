"""The investigator's guide runs as written, and the escrow keeps its rules."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from world import World, refused, shifted

from flforensics.errors import InputError
from flforensics.records import api
from flforensics.records.base import Reason, Role
from flforensics.records.registry import Action, KeyStatement, Policy
from flforensics.records.retention import Hold, Tombstone
from flforensics.roles.escrow import Escrow, deposit
from flforensics.roles.storage import MemoryStore
from flforensics.wire.ed25519 import SeedSigner, key_id
from flforensics.wire.sealed import unsealed

ROOT = Path(__file__).parents[2]


def test_the_guides_commands_print_what_it_says(tmp_path):
    guide = (ROOT / "docs/investigating.md").read_text()
    commands, said = (re.findall(f"```{kind}\n(.*?)```", guide, re.S) for kind in ("sh", "text"))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n" + "".join(commands)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env=os.environ | path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line for line in "".join(said).splitlines() if line not in done.stdout] == []
    assert np.load(tmp_path / "incident/recovered/round-2/client-1.npz")["weight"].shape == (4, 8)
    assert "Hospital B" in (tmp_path / "incident/report.html").read_text()


@pytest.fixture
def escrowed(monkeypatch):
    """Round 1 is open, and client-0 has deposited an update in several parts."""
    monkeypatch.setattr(api, "PART_BYTES", 500)
    world = World()
    world.parties["escrow"] = Escrow(
        replace(
            world["witness"].means,
            name="escrow",
            store=MemoryStore(),
            keyring=world.keyrings.setdefault("escrow", {}).get,
        )
    )
    world.change_key(Action.ENROLL, "escrow")
    world.reader = SeedSigner(b"i" * 32)
    world.register(
        KeyStatement(Action.ENROLL, "investigator", Role.INVESTIGATOR, world.reader.public_key)
    )
    world.register(Policy(2, world.terms.replace(escrow="escrow")))
    world.start(1).open()
    reply = world.reply("client-0")

    def put(model):
        client, task = world["client-0"], world.accept("client-0")
        world.run(deposit(client, task, world.opened.admission, reply.submission, model))

    world.put = put
    put(reply.update.model)
    return world


def withdraw(world):
    parts = []
    while not parts or not parts[-1].is_last:
        query = api.Withdraw(world.experiment, 1, "client-0", len(parts))
        parts.append(world.ask("escrow", api.WITHDRAW, query))
    return b"".join(part.data for part in parts)


def test_a_deposit_is_unreadable_to_the_escrow_and_never_changes(escrowed):
    sealed = withdraw(escrowed)
    update = shifted(escrowed.model, 1)["weight"].tobytes()
    assert len(sealed) > 1000 and update not in b"".join(escrowed["escrow"].store.rows.values())
    with pytest.raises(InputError, match="encrypted"):
        unsealed("it", BytesIO(sealed), escrowed.keyrings["escrow"].get)
    keyring = {key_id(escrowed.reader.public_key): escrowed.reader}.get
    assert update in unsealed("it", BytesIO(sealed), keyring).read()
    escrowed.put(shifted(escrowed.model, 9))
    assert withdraw(escrowed) == sealed


def test_the_escrow_obeys_tombstones_but_not_under_a_hold(escrowed):
    def destroyed(*orders):
        for order in orders:
            escrowed.register(order)
        escrowed.run(escrowed["escrow"].sync())
        return escrowed["escrow"].obey_tombstones()

    assert destroyed(Tombstone(None, None, "client-1", 1)) == 0
    assert destroyed(Tombstone(None, None, "client-0", 2), Hold(None, True, 3)) == 0
    assert destroyed(Hold(None, False, 4)) == 1
    escrowed.put(escrowed.model)
    with refused(Reason.UNKNOWN_ROUND):
        withdraw(escrowed)
