"""Inclusion proofs: an honest one, and the same with one thing changed."""

from functools import cache

import pytest
from world import World, eventful_world, refused, scan

from flforensics.errors import DecodeError, ForensicsError
from flforensics.investigate import make_proof, verify_proof
from flforensics.records.base import REGISTRY, Reason
from flforensics.records.ledger import Status
from flforensics.records.proof import InclusionProof
from flforensics.records.registry import Action
from flforensics.wire import cose


def prove(world, client, number):
    files = [scan(data, name) for name, data in world.export().items()]
    return make_proof(files, world.authority.public_key, client, number)[0]


@cache
def honest(client="client-0", number=1):
    return prove(eventful_world(), client, number)


def verify(proof):
    return verify_proof(proof, eventful_world().authority.public_key)


def test_a_proof_survives_its_file():
    shown = verify(InclusionProof.from_file(honest().to_file()))
    assert (shown["client"], shown["round"], shown["status"]) == ("client-0", 1, "used")


def test_a_proof_grows_only_by_its_paths():
    world = World(clients=64).start(1)
    world.train()
    size = len(prove(world.finish(), "client-0", 1).to_file())
    assert size < len(honest().to_file()) + 400 < 6000


def test_a_proof_holds_across_rotations(world):
    world.train()
    for name in ("client-0", "witness", REGISTRY):
        world.change_key(Action.ROTATE, name)
    world.train()
    world.finish()
    assert prove(world, "client-0", 1).keys != prove(world, "client-0", 2).keys


def test_no_byte_can_change():
    data = honest().to_file()
    for at in range(0, len(data), 3):
        with pytest.raises(ForensicsError):
            verify(InclusionProof.from_file(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]))


def test_another_version_is_refused():
    with pytest.raises(DecodeError, match="this version cannot read"):
        InclusionProof.from_file(honest().to_file().replace(b"proof 1", b"proof 2"))


@pytest.mark.parametrize("other", [("client-1", 1), ("client-0", 2)])
@pytest.mark.parametrize(
    "parts",
    [("witnessed",), ("disposition", "disposition_path"), ("receipt_path",), ("disposition_path",)],
)
def test_parts_of_two_proofs_do_not_mix(other, parts):
    theirs = honest(*other)
    mixed = honest().replace(keys=honest().keys + theirs.keys)
    with pytest.raises(ForensicsError):
        verify(mixed.replace(**{part: getattr(theirs, part) for part in parts}))


def test_a_quorum_is_needed():
    certificate = honest().certificate
    for votes in (certificate.votes[:2], certificate.votes[:1] * 3):
        with refused(Reason.NO_QUORUM):
            verify(honest().replace(certificate=certificate.replace(votes=votes)))


def test_the_charter_is_the_registrys_on_the_authoritys_terms():
    world, charter = eventful_world(), honest().charter.record
    with refused(Reason.WRONG_SIGNER):
        verify(honest().replace(charter=world.sign("server", charter)))
    weak = charter.replace(terms=charter.terms.replace(validators=("validator-0",), quorum=1))
    with refused(Reason.AGAINST_POLICY):
        verify(honest().replace(charter=world.sign(REGISTRY, weak)))


def test_a_revocation_enrols_nothing():
    first, *rest = honest().keys
    revoked = cose.sign(first.record.replace(action=Action.REVOKE), eventful_world().authority)
    with refused(Reason.UNKNOWN_KEY):
        verify(honest().replace(keys=(revoked, *rest)))


def test_an_unused_update_has_no_proof(world):
    world.open()
    replies = [world.reply(name) for name in world.clients]
    world.conclude(replies[:2])
    world.finish("stopped")
    with pytest.raises(ForensicsError, match=f"it is {Status.NOT_RECEIVED}"):
        prove(world, "client-2", 1)
    for client, number in [("client-9", 1), ("client-0", 2), ("client-0", 9)]:
        with pytest.raises(ForensicsError, match="no authentic receipt"):
            prove(world, client, number)
