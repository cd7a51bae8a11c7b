"""The statements with which an authority founds a federation."""

from collections.abc import Iterator, Mapping

from flforensics.records.base import REGISTRY, Role
from flforensics.records.registry import Action, KeyStatement, Policy, Terms, quorum_of
from flforensics.wire import cose
from flforensics.wire.cose import Signed
from flforensics.wire.ed25519 import Signer

READERS = (Role.AUDITOR, Role.INVESTIGATOR, Role.ADMIN)


def default_terms(validators: int = 4) -> Terms:
    names = tuple(f"validator-{index}" for index in range(validators))
    return Terms("server", "witness", "time", names, quorum_of(validators))


def service_roles(terms: Terms) -> dict[str, Role]:
    """The registry comes first, since it signs every event."""
    roles = {REGISTRY: Role.REGISTRY, terms.time: Role.TIME, terms.witness: Role.WITNESS}
    roles |= dict.fromkeys(terms.validators, Role.VALIDATOR)
    return roles | ({terms.escrow: Role.ESCROW} if terms.escrow else {})


def founding_statements(
    authority: Signer, terms: Terms, public_keys: Mapping[str, bytes], names: Mapping[str, bytes]
) -> Iterator[Signed[KeyStatement | Policy]]:
    """A reader is named for its role; others that the terms do not name are clients.

    `names` holds salted digests."""
    roles = service_roles(terms) | {terms.server: Role.SERVER}
    roles |= {role: role for role in READERS if role in public_keys}
    for party in {**roles, **public_keys}:
        role = roles.get(party, Role.CLIENT)
        statement = KeyStatement(Action.ENROLL, party, role, public_keys[party], names.get(party))
        yield cose.sign(statement, authority)
    yield cose.sign(Policy(1, terms), authority)
