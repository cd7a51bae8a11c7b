"""An honest federation in one process. Tests build one and change one thing."""

import io
import os
import random
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from flforensics.aggregation import fedavg
from flforensics.aggregation.mad import MadDetector
from flforensics.aggregation.updates import Update, dtypes
from flforensics.audit import audit
from flforensics.errors import UnreachableError
from flforensics.records import api
from flforensics.records.base import REGISTRY, SECOND_US, Reason, RefusedError, Role
from flforensics.records.evidence import EvidenceFile
from flforensics.records.registry import Action, KeyStatement, Plan
from flforensics.roles import exchange
from flforensics.roles.authority import default_terms, founding_statements, service_roles
from flforensics.roles.client import Client
from flforensics.roles.intake import Intake, Reply
from flforensics.roles.party import Means
from flforensics.roles.server import Server
from flforensics.roles.services import SERVICES
from flforensics.roles.settlement import Settlement
from flforensics.roles.storage import MemoryStore
from flforensics.wire import cose
from flforensics.wire.ed25519 import SeedSigner, key_id
from flforensics.wire.model import model_digest

ROLES = {**SERVICES, Role.SERVER: Server, Role.CLIENT: Client}
WINDOW_S = 60


def vector_path(name):
    if "FLF_TEST_DATA" not in os.environ:
        pytest.skip("set FLF_TEST_DATA to the folder that holds the public vectors/")
    return Path(os.environ["FLF_TEST_DATA"], "vectors", name)


@contextmanager
def refused(reason, message=None):
    with pytest.raises(RefusedError) as caught:
        yield
    assert caught.value.reason is reason, caught.value
    assert str(caught.value).startswith(caught.value.message)
    assert message in (None, caught.value.message)


@contextmanager
def raises(error, message):
    with pytest.raises(error) as caught:
        yield
    assert str(caught.value) == message


def initial_model():
    return {"weight": np.zeros((2, 3), np.float32), "bias": np.ones(3, np.float32)}


def shifted(model, by):
    return {name: tensor + np.float32(by) for name, tensor in model.items()}


class World:
    def __init__(self, clients=3, **terms):
        self.now_us = 1_800_000_000 * SECOND_US
        self.offsets_us = {}
        self.down = set()
        self.traffic = []
        self.random = random.Random(0).randbytes
        self.authority = SeedSigner(self.random(32))
        self.terms = default_terms().replace(**terms)
        self.clients = [f"client-{index}" for index in range(clients)]
        self.parties, self.keyrings, self.signers = {}, {}, {}
        roles = service_roles(self.terms) | {"server": Role.SERVER}
        for name, role in (roles | dict.fromkeys(self.clients, Role.CLIENT)).items():
            self.add(name, role)
        keys = {name: self.new_key(name).public_key for name in self.parties}
        for statement in founding_statements(self.authority, self.terms, keys, {}):
            self.ask(REGISTRY, api.REGISTER, api.Register(statement))

    def __getitem__(self, name):
        return self.parties[name]

    @property
    def server(self):
        return self["server"]

    @property
    def experiment(self):
        return self.server.experiment

    def add(self, name, role):
        def clock_us():
            return self.now_us + self.offsets_us.get(name, 0)

        keyring = self.keyrings.setdefault(name, {}).get
        trust = self.authority.public_key
        self.parties[name] = ROLES[role](
            Means(name, trust, keyring, MemoryStore(), clock_us, self.random)
        )

    def enroll(self, name, role):
        """A party that plays no role of its own here, such as a reader."""
        signer = self.new_key(name)
        self.register(KeyStatement(Action.ENROLL, name, role, signer.public_key))
        return signer

    def restart(self, *names):
        """Lose all but the store; of every party, if none is named."""
        for name in names or self.parties:
            self.parties[name] = type(self[name])(self[name].means)

    def wait(self, seconds):
        self.now_us += round(seconds * SECOND_US)

    def new_key(self, name):
        signer = self.signers[name] = SeedSigner(self.random(32))
        self.keyrings.setdefault(name, {})[key_id(signer.public_key)] = signer
        return signer

    def sign(self, name, record):
        return cose.sign(record, self.signers[name])

    def register(self, record, signer=None):
        statement = cose.sign(record, signer or self.authority)
        return self.ask(REGISTRY, api.REGISTER, api.Register(statement)).event

    def change_key(self, action, name, **fields):
        signer = self.new_key(name) if action in (Action.ENROLL, Action.ROTATE) else None
        public_key = (signer or self.signers[name]).public_key
        return self.register(KeyStatement(action, name, self[name].role, public_key, **fields))

    def answer(self, call):
        if call.party in self.down:
            return UnreachableError(f"{call.party} is down")
        try:
            answer = self.run(self[call.party].handle(call.endpoint, call.body))
        except (RefusedError, UnreachableError) as error:
            return error
        self.traffic.append((call, answer))
        return answer

    def run(self, conversation):
        return exchange.run(conversation, lambda calls: list(map(self.answer, calls.calls)))

    def ask(self, party, endpoint, request):
        return self.run(exchange.ask(party, endpoint, request))

    def start(self, rounds=2, detector=None, screening=False):
        self.model = initial_model()
        plan = Plan(fedavg.NAME, (), rounds, model_digest(self.model), detector, screening)
        self.run(self.server.request_charter(self.random(16), plan))
        return self

    def open(self, invited=None):
        number = self.server.progress.concluded + 1
        deadline_us = self.now_us + WINDOW_S * SECOND_US
        names = self.clients if invited is None else invited
        self.opened = self.run(self.server.open_round(number, self.model, names, deadline_us))
        return self.opened

    def accept(self, name):
        return self.run(self[name].accept(self.opened.admission, self.model))

    def reply(self, name, model=None, samples=10, loss=0.5):
        """Train, commit and have it witnessed."""
        model = shifted(self.model, 1) if model is None else model
        task = self.accept(name)
        self[name].commit(task, model, samples, loss, [b"update"])
        submission = self.run(self[name].submission(task))
        return Reply(name, submission, Update(name, model, samples, loss))

    def intake(self):
        return Intake(self.server, self.opened, self.model, dtypes(initial_model()))

    def conclude(self, replies):
        """Aggregate, and give the reason why each reply was turned down, or None."""
        intake = self.intake()
        refusals = [intake.offer(reply) for reply in replies]
        updates = intake.select(MadDetector() if self.server.charter.plan.detector else None)
        model = fedavg.fedavg(self.model, updates) if updates else None
        intake.conclude(model)
        self.model = model or self.model
        return [refusal and refusal.reason for refusal in refusals]

    def train(self):
        self.open()
        return self.conclude([self.reply(name) for name in self.clients])

    def settle(self):
        return self.run(Settlement(self.server).advance())

    def seal(self, number):
        return Settlement(self.server).seals[number,].seal

    def finish(self, cause=None):
        self.server.end(cause)
        self.wait(self.terms.shortest_window_us / SECOND_US)
        assert self.settle()
        return self

    def export(self):
        files = {}
        for name in (*self.terms.validators, "server", "witness", REGISTRY):
            stream = io.BytesIO()
            self[name].export(self.experiment, stream)
            files[name] = stream.getvalue()
        return files

    def audit(self):
        files = [scan(data, name) for name, data in self.export().items()]
        return audit(files, self.authority.public_key)

    def findings(self):
        return {(f.strength, f.party) for f in self.audit().findings}


def scan(data, name="file"):
    return EvidenceFile.scan(name, partial(io.BytesIO, data))


@cache
def eventful_world():
    """A finished run in which every kind of record was made. Shared: do not change it."""
    world = World(clients=4, fewest_survivors=4).start(2, "mad", screening=True)
    world.open()
    replies = [world.reply(name) for name in world.clients[:3]]
    world.conclude([*replies, world.reply("client-3", shifted(world.model, -50), loss=9)])
    world.open(world.clients[:3])
    with refused(Reason.WRONG_MODEL):
        world.run(world["client-1"].accept(world.opened.admission, initial_model()))
    with refused(Reason.NOT_INVITED):
        world.reply("client-3")
    world.conclude([world.reply("client-0", loss=None), Reply("client-2")])
    return world.finish()
