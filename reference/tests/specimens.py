"""Real values of every structure and signed record, gathered from one run."""

from functools import cache

from world import eventful_world, scan

from flforensics.investigate import make_proof
from flforensics.records import api
from flforensics.records.access import Countersignature, Decision
from flforensics.records.base import Level, Reason, Role
from flforensics.records.ledger import LedgerEntry, LedgerRow
from flforensics.records.registry import Possession, Setting
from flforensics.records.retention import Dtype, Hold, Owner, Retained, TensorInfo, Tombstone
from flforensics.roles.client import Task
from flforensics.roles.standing import check_round
from flforensics.wire.cose import Signed, sign
from flforensics.wire.schema import Struct
from flforensics.wire.sealed import Recipient, SealedHeader

ENDPOINTS = {e.name: e for e in vars(api).values() if isinstance(e, api.Endpoint)}


def _within(value):
    if isinstance(value, tuple):
        for element in value:
            yield from _within(element)
    elif isinstance(value, Signed):
        yield f"signed-{value.record.tag}", value
        yield from _within(value.record)
    elif isinstance(value, Struct):
        yield value.tag, value
        yield from _within(tuple(vars(value).values()))
        if isinstance(value, LedgerRow):
            yield from _within(LedgerEntry.decode(value.entry))


def encoded(value):
    return value.raw if isinstance(value, Signed) else value.encode()


def _of_custody(world):
    """What only exports, retention and the escrow make."""
    run, digest = world.experiment, bytes(32)
    decision = world.sign("server", Decision(1, digest, run, "auditor", Level.AUDITOR, True, 1))
    countersignature = world.sign("witness", Countersignature("server", 1, decision.id, 1))
    return [
        api.Countersign((decision,)),
        api.Countersigned(countersignature),
        api.Deposit(world.opened.admission, "client-0", 0, api.Part(b"part", True)),
        api.Withdraw(run, 1, "client-0", 0),
        SealedHeader((Recipient(run, bytes(80)),)),
        Retained(Owner.CLIENT, "client-0", (TensorInfo("bias", Dtype.BFLOAT16, (3,)),)),
        sign(Hold(run, True, 1), world.authority),
        sign(Tombstone(run, 1, "client-0", 1), world.authority),
    ]


@cache
def specimens():
    """By the name of the CDDL rule: the shortest and the longest value."""
    world = eventful_world()
    client, admission = world["client-0"], world.opened.admission.record
    hello, task = world.run(client.hello(bytes(32))), Task(client.view(admission), admission, {})
    roots = [hello, Setting("rate", "0.1"), api.Problem(Reason.MALFORMED, "é")]
    roots += [*world.server.vault.disclosures.scan(), world.run(client.submission(task))]
    roots += [api.EvidenceQuery(admission.experiment)]
    roots += [client.sign(api.Request("witness", "open", bytes(32), bytes(16), 1))]
    roots += [client.sign(Possession(bytes(32), "client-0", Role.CLIENT, bytes(32)))]
    roots += _of_custody(world)
    world.run(check_round(client, admission.experiment, admission.round))
    for call, answer in world.traffic:
        endpoint = ENDPOINTS[call.endpoint]
        roots += [endpoint.request.decode(call.body), endpoint.answer.decode(answer)]
    files = list(map(scan, world.export().values()))
    roots += [make_proof(files, world.authority.public_key, "client-0", 1)[0]]
    for file in files:
        roots += [file.header, file.trailer, *file.items()]
    found = {}
    for name, value in _within(tuple(roots)):
        found.setdefault(name, {})[len(encoded(value))] = value
    return {name: (sized[min(sized)], sized[max(sized)]) for name, sized in sorted(found.items())}
