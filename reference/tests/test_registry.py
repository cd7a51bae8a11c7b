"""The registry, the life of a key, and trusted time."""

from dataclasses import replace

import pytest
from world import ROLES, World, refused

from flforensics.errors import DecodeError
from flforensics.records import api
from flforensics.records.base import REGISTRY, Reason, Role
from flforensics.records.directory import Directory
from flforensics.records.registry import Action, KeyStatement, Policy, RunRequest, Terms
from flforensics.roles.authority import founding_statements
from flforensics.roles.exchange import Call
from flforensics.roles.storage import MemoryStore
from flforensics.wire.ed25519 import SeedSigner

STRANGER = SeedSigner(bytes(32))


def test_only_the_authority_changes_keys_and_policy(world):
    enrolment = KeyStatement(Action.ENROLL, "new", Role.CLIENT, STRANGER.public_key)
    for record in (enrolment, Policy(2, world.terms)):
        for signer in (STRANGER, world.signers["server"], world.signers[REGISTRY]):
            with refused(Reason.BAD_SIGNATURE):
                world.register(record, signer)


@pytest.mark.parametrize(
    ("action", "party", "role", "key"),
    [
        pytest.param(Action.ENROLL, "client-0", Role.CLIENT, "new", id="second key"),
        pytest.param(Action.ENROLL, "new", Role.CLIENT, "client-0", id="shared key"),
        pytest.param(Action.ENROLL, "new", Role.CLIENT, "weak", id="small-order key"),
        pytest.param(Action.ENROLL, "new", Role.REGISTRY, "new", id="second registry"),
        pytest.param(Action.ROTATE, "new", Role.CLIENT, "new", id="nothing to rotate"),
        pytest.param(Action.ROTATE, "client-0", Role.WITNESS, "new", id="change of role"),
        pytest.param(Action.REVOKE, "client-0", Role.CLIENT, "client-1", id="another's key"),
        pytest.param(Action.LOST, "client-0", Role.CLIENT, "new", id="unknown key"),
    ],
)
def test_key_statements_against_the_rules_leave_no_trace(world, action, party, role, key):
    keys = {name: signer.public_key for name, signer in world.signers.items()}
    keys |= {"new": STRANGER.public_key, "weak": (1).to_bytes(32, "little")}
    before = dict(world[REGISTRY].store.rows)
    with refused(Reason.AGAINST_POLICY):
        world.register(KeyStatement(action, party, role, keys[key]))
    assert world[REGISTRY].store.rows == before


def test_a_key_is_valid_between_two_positions(world):
    start = world.change_key(Action.ROTATE, "client-0").record.position
    end = world.change_key(Action.REVOKE, "client-0").record.position
    old, new = world[REGISTRY].directory.parties["client-0"]
    assert (old.until, old.ended_by, new.ended_by) == (start, Action.ROTATE, Action.REVOKE)
    assert [at for at in range(end + 2) if new.is_valid_at(at)] == [start]


def test_an_ended_key_can_be_marked_compromised_once(world):
    until = world.change_key(Action.LOST, "client-0").record.position
    with refused(Reason.AGAINST_POLICY):
        world.change_key(Action.REVOKE, "client-0")
    world.change_key(Action.REVOKE, "client-0", compromised_since=3)
    with refused(Reason.AGAINST_POLICY):
        world.change_key(Action.REVOKE, "client-0", compromised_since=2)
    [key] = world[REGISTRY].directory.parties["client-0"]
    assert (key.until, key.ended_by, key.compromised_since) == (until, Action.LOST, 3)


def test_revocation_takes_effect_from_the_next_opening(world):
    world.open()
    world.change_key(Action.REVOKE, "client-0")
    assert world.conclude([world.reply(name) for name in world.clients]) == [None] * 3
    world.open()
    with refused(Reason.KEY_NOT_VALID):
        world.reply("client-0")
    world.conclude([world.reply("client-1")])
    assert world.finish().findings() == set()


SIGNERS = ["server", "client-0", "witness", "time", "validator-0", REGISTRY]


@pytest.mark.parametrize("name", SIGNERS)
def test_a_rotation_in_the_middle_of_a_round_breaks_nothing(world, name):
    world.open()
    world.change_key(Action.ROTATE, name)
    assert world.conclude([world.reply(client) for client in world.clients]) == [None] * 3
    assert world.train() == [None] * 3
    assert world.finish().findings() == set()


@pytest.mark.parametrize("name", SIGNERS)
def test_a_lost_key_is_replaced_between_rounds(world, name):
    world.train()
    world.settle()
    world.change_key(Action.LOST, name)
    world.keyrings[name].clear()
    world.change_key(Action.ENROLL, name)
    assert world.train() == [None] * 3
    assert world.finish().findings() == set()


def test_a_repeated_request_gets_the_same_event_even_after_a_restart(world):
    request = RunRequest(bytes(16), world.server.charter.plan)
    event = world.register(request, world.signers["server"])
    assert world.register(request, world.signers["server"]) == event
    world.restart()
    assert world.register(request, world.signers["server"]) == event
    assert len(world[REGISTRY].directory.charters) == 2


def test_only_the_servers_valid_key_starts_a_run(world):
    request, old = RunRequest(bytes(16), world.server.charter.plan), world.signers["server"]
    world.change_key(Action.ROTATE, "server")
    for signer in (old, world.signers["client-0"]):
        with refused(Reason.KEY_NOT_VALID):
            world.register(request, signer)
    with refused(Reason.UNKNOWN_KEY):
        world.register(request, STRANGER)


def test_a_new_policy_binds_only_later_runs(world):
    terms = world.terms.replace(skew_us=1)
    for wrong in (Policy(1, terms), Policy(2, terms.replace(witness="client-0"))):
        with refused(Reason.AGAINST_POLICY):
            world.register(wrong)
    world.register(Policy(2, terms))
    world.register(RunRequest(bytes(16), world.server.charter.plan), world.signers["server"])
    assert [c.terms for c in world[REGISTRY].directory.charters.values()] == [world.terms, terms]


@pytest.mark.parametrize(
    "change",
    [
        {"quorum": 2},
        {"validators": ("a", "b")},
        {"validators": ("a",) * 4},
        {"longest_window_us": 0},
    ],
    ids=str,
)
def test_unsafe_terms_do_not_decode(world, change):
    with pytest.raises(DecodeError):
        Terms.decode(world.terms.replace(**change).encode())


def test_a_log_is_trusted_only_in_order_and_under_our_authority(world):
    first, second, third, *_ = world[REGISTRY].directory.events
    with refused(Reason.BAD_SIGNATURE):
        Directory(STRANGER.public_key).append(first)
    directory = Directory(world.authority.public_key)
    directory.append(first)
    with refused(Reason.OUT_OF_ORDER):
        directory.append(third)
    with refused(Reason.BAD_SIGNATURE):
        directory.append(world.sign("server", second.record))


def test_a_long_log_is_read_in_pages(monkeypatch):
    monkeypatch.setattr(api, "PAGE", 4)
    world = World().start()
    assert world.server.directory.events == world[REGISTRY].directory.events


def test_unreadable_requests_are_refused(world):
    for party in world.parties.values():
        for endpoint in (*(e.name for e in party.routes), "nothing"):
            assert world.answer(Call(party.name, endpoint, b"\xa0")).reason is Reason.MALFORMED


def test_time_never_steps_back_even_after_a_restart(world):
    request = api.Stamp(world.experiment, 1, 0, (bytes(32),))
    token = world.ask("time", api.STAMP, request).token
    assert token.is_signed_by(world.signers["time"].public_key)
    assert (token.record.time_us, token.record.subjects) == (world.now_us, request.subjects)
    world.wait(-60)
    world.restart()
    assert world.ask("time", api.STAMP, request).token.record.time_us == token.record.time_us


def test_time_is_given_only_for_chartered_runs_and_known_positions(world):
    with refused(Reason.UNKNOWN_RUN):
        world.ask("time", api.STAMP, api.Stamp(bytes(16), 1, 0, (bytes(32),)))
    with refused(Reason.MISMATCH):
        world.ask("time", api.STAMP, api.Stamp(world.experiment, 1, 999, (bytes(32),)))


def test_an_ended_registry_key_can_be_marked_as_compromised(world):
    old = world.signers[REGISTRY].public_key
    world.change_key(Action.ROTATE, REGISTRY)
    world.register(KeyStatement(Action.REVOKE, REGISTRY, Role.REGISTRY, old, None, 1))
    assert world[REGISTRY].directory.parties[REGISTRY][0].compromised_since == 1


@pytest.mark.parametrize("role", [role for name, role in ROLES.items() if name != "registry"])
def test_a_party_that_is_lent_a_log_stores_no_copy(world, role):
    means, lent = (
        replace(world.server.means, store=MemoryStore()),
        Directory(world.authority.public_key),
    )
    party = role(means, lent)
    world.run(party.sync())
    assert (lent.length, means.store.rows) == (world["registry"].directory.length, {})


def test_no_charter_is_issued_before_a_policy(world):
    first = world["registry"].directory.events[0].record.statement
    request = world.server.charter.request
    world.add("registry", Role.REGISTRY)
    world.ask("registry", api.REGISTER, api.Register(first))
    with refused(Reason.AGAINST_POLICY, "the authority has signed no policy"):
        world.ask("registry", api.REGISTER, api.Register(request))


def test_a_founding_statement_carries_its_partys_name(world):
    keys = {name: signer.public_key for name, signer in world.signers.items()}
    *keys, _ = founding_statements(world.authority, world.terms, keys, {"client-1": bytes(32)})
    assert {s.record.party: s.record.name for s in keys if s.record.name} == {"client-1": bytes(32)}
