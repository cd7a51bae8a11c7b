"""Who may read, and the log of who did (ACC-1 to ACC-3)."""

import io

import pytest
from world import refused, scan

from flforensics.audit import audit
from flforensics.records import api
from flforensics.records.access import may_read
from flforensics.records.base import Level, Reason, Role
from flforensics.roles.access_log import AccessLog
from flforensics.roles.authority import default_terms
from flforensics.wire.hashing import ZERO


def log_of(world, name="server"):
    return AccessLog(world[name].store, name, world[name].sign)


def send(world, log):
    world.run(log.send("witness", world.server.directory))


@pytest.mark.parametrize(
    ("party", "role", "highest"),
    [
        ("a", Role.ADMIN, Level.ADMIN),
        ("a", Role.INVESTIGATOR, Level.INVESTIGATOR),
        ("witness", Role.WITNESS, Level.AUDITOR),
        ("another", Role.WITNESS, Level.PUBLIC),
        ("a", Role.AUDITOR, Level.PUBLIC),
    ],
)
def test_a_role_reads_up_to_its_level_if_the_terms_list_it(party, role, highest):
    terms = default_terms().replace(readers=(Role.ADMIN, Role.INVESTIGATOR, Role.WITNESS))
    allowed = [level for level in Level if may_read(terms, party, role, level)]
    assert allowed == list(Level)[: list(Level).index(highest) + 1]


def test_decisions_are_chained_across_a_restart(world):
    first = log_of(world).decide(world.experiment, "auditor", Level.AUDITOR, True, 5)
    second = log_of(world).decide(world.experiment, None, Level.ADMIN, False, 6)
    assert [tuple(vars(signed.record).values()) for signed in log_of(world).chain.decisions()] == [
        (1, ZERO, world.experiment, "auditor", Level.AUDITOR, True, 5),
        (2, first.id, world.experiment, None, Level.ADMIN, False, 6),
    ]
    assert log_of(world).chain.next_link() == (3, second.id)


@pytest.mark.parametrize("count", [1, 2, api.PAGE + 1])
def test_the_witness_is_sent_each_decision_once(world, count):
    log = log_of(world)
    assert log.countersigned == 0
    for rounds in (1, 2):
        for _ in range(count):
            log.decide(world.experiment, None, Level.PUBLIC, True, 0)
        send(world, log)
        assert log_of(world).countersigned == rounds * count
    bodies = (call.body for call, _ in world.traffic if call.endpoint == "countersign")
    sent = [signed for body in bodies for signed in api.Countersign.decode(body).decisions]
    assert sent == log.chain.decisions()


@pytest.mark.parametrize(
    ("signer", "changes"),
    [("time", {}), ("witness", {"position": 2}), ("witness", {"decision": ZERO})],
)
def test_another_countersignature_is_not_taken(world, monkeypatch, signer, changes):
    witness, log = world["witness"], log_of(world)
    monkeypatch.setattr(witness, "sign", lambda r: world.sign(signer, r.replace(**changes)))
    log.decide(world.experiment, None, Level.PUBLIC, True, 0)
    with refused(Reason.MISMATCH, "the witness countersigned something else"):
        send(world, log)
    assert log.countersigned == 0


@pytest.mark.parametrize("level", [Level.INVESTIGATOR, Level.ADMIN])
def test_only_an_admin_sees_the_logs_in_an_audit(world, level):
    world.train()
    world.finish("enough")
    for name in ("server", "validator-0"):
        log = log_of(world, name)
        log.decide(world.experiment, "auditor", Level.AUDITOR, True, 7)
        log.decide(bytes(16), "auditor", Level.AUDITOR, False, 8)
        send(world, log)
    world["witness"].export(world.experiment, stream := io.BytesIO(), level=level)
    files = world.export() | {"witness": stream.getvalue()}
    result = audit([scan(data) for data in files.values()], world.authority.public_key)
    told = {"run": world.experiment.hex(), "recipient": "auditor", "level": "auditor"}
    told |= {"granted": True, "time_us": 7}
    expected = [{"custodian": name, **told} for name in ("server", "validator-0")]
    assert (result.verdict, result.coverage.access) == ("verified", expected * (level == "admin"))


def test_the_trailer_names_recipient_and_decision_and_only_some_files_are_public(world):
    export = (world.experiment, stream := io.BytesIO(), None, Level.PUBLIC)
    world.run(world["validator-0"].sync())
    world["validator-0"].export(*export, "auditor", ZERO)
    trailer = scan(stream.getvalue()).trailer.record
    assert (trailer.level, trailer.recipient, trailer.access) == (Level.PUBLIC, "auditor", ZERO)
    with refused(Reason.FORBIDDEN, "a server has no public file"):
        world.server.export(*export)
