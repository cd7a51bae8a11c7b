from flforensics.records.base import Role
from flforensics.roles.client import Client
from flforensics.roles.escrow import Escrow
from flforensics.roles.party import Party
from flforensics.roles.registry import Registry
from flforensics.roles.server import Server
from flforensics.roles.time_authority import TimeAuthority
from flforensics.roles.validator import Validator
from flforensics.roles.witness import Witness

SERVICES: dict[Role, type[Party]] = {
    service.role: service for service in (Registry, TimeAuthority, Witness, Validator, Escrow)
}
ROLES: dict[Role, type[Party]] = {**SERVICES, Role.SERVER: Server, Role.CLIENT: Client}
