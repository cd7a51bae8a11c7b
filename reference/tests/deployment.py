"""Real service processes on loopback, and a run against them."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
from world import initial_model, shifted

from flforensics.aggregation.fedavg import fedavg
from flforensics.aggregation.updates import Update, dtypes
from flforensics.audit import audit
from flforensics.records import api
from flforensics.records.base import REGISTRY
from flforensics.records.registry import Plan
from flforensics.roles.authority import default_terms, service_roles
from flforensics.roles.client import Client
from flforensics.roles.exchange import ask
from flforensics.roles.intake import Intake, Reply
from flforensics.services.transport import HttpTransport
from flforensics.stores.federation import Federation, now_us
from flforensics.stores.files import open_evidence
from flforensics.stores.founding import found, pseudonyms
from flforensics.wire import cose
from flforensics.wire.model import model_digest

FLF = [sys.executable, "-m", "flforensics"]
SAMPLES, LOSS = 73_519, 0.918273


def flf(*arguments, expect=0):
    done = subprocess.run([*FLF, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout if "--json" in arguments else done.stdout + done.stderr


def federate(folder, clients=2, validators=1, **terms):
    terms = default_terms(validators).replace(shortest_window_us=0, **terms)
    return found(folder, pseudonyms(clients), terms)


def configure(federation, **changes):
    (federation.folder / "flf.toml").write_text(replace(federation.config, **changes).dumps())
    return Federation(federation.folder)


class Services:
    """One process for each service, with its log read into `logs` when it is stopped."""

    def __init__(self, federation, validators=1):
        self._folder, self.roles = federation.folder, service_roles(default_terms(validators))
        self.running, self.logs = {}, []

    def start(self, *names):
        for name in names:
            command = [*FLF, "serve", self.roles[name], self._folder, "--name", name]
            with (self._folder / f"{name}.log").open("w") as log:
                self.running[name] = subprocess.Popen(
                    [*command, "--log-level", "debug"], stdout=subprocess.PIPE, stderr=log
                )
        for name in names:
            assert b"ready" in self.running[name].stdout.readline()

    def stop(self, *names):
        for name in names:
            self.running[name].terminate()
        codes = set()
        for name in names:
            with self.running.pop(name) as process:
                codes.add(process.wait(60))
            self.logs += map(json.loads, (self._folder / f"{name}.log").read_text().splitlines())
        return codes

    def __enter__(self):
        try:
            self.start(*self.roles)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.running.values():
            with process:
                process.kill()


def plan(rounds):
    return Plan("FedAvg", (), rounds, model_digest(initial_model()), None, False)


def key_of(federation, party):
    keys = federation.keys(party)
    return keys.get(keys.ids()[0])


def decree(federation, statement):
    request = api.Register(cose.sign(statement, key_of(federation, "authority")))
    with closing(HttpTransport(federation, "authority")) as transport:
        transport.run(ask(REGISTRY, api.REGISTER, request))


def open_round(federation, run, number, model):
    clients, deadline_us = federation.config.clients, now_us() + 600_000_000
    return run.insist(lambda: run.server.open_round(number, model, clients, deadline_us))


def reply(federation, opened, base, name):
    with federation.party(name) as means, closing(HttpTransport(federation, name)) as transport:
        client, model = Client(means), shifted(base, 1)
        task = transport.insist(lambda: client.accept(opened.admission, base))
        client.commit(task, model, SAMPLES, LOSS, [b"update"])
        submission = transport.insist(lambda: client.submission(task))
    return Reply(name, submission, Update(name, model, SAMPLES, LOSS))


def train(federation, run, number, model):
    opened = open_round(federation, run, number, model)
    replies = [reply(federation, opened, model, name) for name in federation.config.clients]
    with run.lock:
        intake = Intake(run.server, opened, model, dtypes(model))
        assert not any(map(intake.offer, replies))
        model = fedavg(model, intake.select(None))
        intake.conclude(model)
    run.settle_soon()
    return model


def audited(federation, folder):
    return audit(open_evidence([folder]), federation.authority)


def need(*tools):
    if absent := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"{', '.join(absent)} must be on PATH")
