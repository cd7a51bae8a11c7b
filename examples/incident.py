"""Stage the incident of docs/investigating.md in a new folder: python examples/incident.py DIR

Five hospitals train for four rounds. In round 3 the server's operator nudges the model, and
afterwards destroys one hospital's update of round 2. No Flower is needed: this drives the roles.
"""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np

from flforensics.aggregation import fedavg
from flforensics.aggregation.updates import Update, dtypes
from flforensics.records.base import SECOND_US
from flforensics.records.registry import Plan
from flforensics.records.retention import Owner
from flforensics.records.rounds import Opened
from flforensics.roles.authority import default_terms
from flforensics.roles.client import Client
from flforensics.roles.escrow import deposit
from flforensics.roles.intake import Intake, Reply
from flforensics.services.process import serving
from flforensics.services.run import Run, start_run
from flforensics.services.transport import HttpTransport
from flforensics.stores.federation import Federation, now_us
from flforensics.stores.founding import found
from flforensics.wire.model import Model, model_digest

ROUNDS = 4
HOSPITALS = {f"client-{index}": f"Hospital {letter}" for index, letter in enumerate("ABCDE")}
rng = np.random.default_rng(0)


def train(federation: Federation, name: str, opened: Opened, base: Model) -> Reply:
    model = {key: t + rng.normal(0.1, 0.01, t.shape).astype(np.float32) for key, t in base.items()}
    samples, loss = int(rng.integers(70_000, 90_000)), float(rng.uniform(0.5, 0.6))
    with federation.party(name) as means, closing(HttpTransport(federation, name)) as transport:
        client = Client(means)
        task = transport.run(client.accept(opened.admission, base))
        client.commit(task, model, samples, loss, [b""])
        submission = transport.run(client.submission(task))
        transport.run(deposit(client, task, opened.admission, submission, model))
    return Reply(name, submission, Update(name, model, samples, loss))


def run_round(federation: Federation, run: Run, number: int, base: Model) -> Model:
    deadline_us = now_us() + 60 * SECOND_US
    opened = run.insist(lambda: run.server.open_round(number, base, HOSPITALS, deadline_us))
    replies = [train(federation, name, opened, base) for name in HOSPITALS]
    with run.lock:
        intake = Intake(run.server, opened, base, dtypes(base))
        for reply in replies:
            intake.offer(reply)
        model = fedavg.fedavg(base, intake.select(None))
        if number == 3:
            model["bias"][0] += 0.5
        intake.conclude(model)
    run.settle_soon()
    return model


def stage(folder: Path) -> None:
    federation = found(folder / "fed", dict(HOSPITALS), default_terms().replace(escrow="escrow"))
    model: Model = {"weight": np.zeros((4, 8), np.float32), "bias": np.zeros(4, np.float32)}
    plan = Plan(fedavg.NAME, (), ROUNDS, model_digest(model), None, False)
    with serving(federation.folder), start_run(federation, plan) as run:
        for number in range(1, ROUNDS + 1):
            model = run_round(federation, run, number, model)
        with run.lock:
            run.server.vault.destroy(2, Owner.CLIENT, "client-1")
    np.savez(folder / "deployed.npz", **model)


if __name__ == "__main__":
    stage(Path(sys.argv[1]))
