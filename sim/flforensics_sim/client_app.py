"""A client's training loop, around the reference's `Client`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from flforensics.aggregation.updates import Update
from flforensics.errors import ForensicsError
from flforensics.records import api
from flforensics.records.private import hide_numbers
from flforensics.records.rounds import Admission, Commitment, Submission, Witnessed
from flforensics.roles.client import Client, Task
from flforensics.roles.exchange import ask
from flforensics.roles.standing import check_latest
from flforensics.wire import cose
from flforensics.wire.cose import Signed
from flforensics.wire.model import Model, update_digest
from flforensics_sim.network import Process
from flforensics_sim.node import Node

PARAMETERS = 8
ATTEMPTS = 6


@dataclass(frozen=True)
class Upload:
    """A client's message to the server. With no update, it reports an error."""

    update: Update | None = None
    submission: bytes | None = None


class Turn:
    """One request to a client whose model has been checked, and what it can do about it."""

    def __init__(self, node: Node, task: Task, base: Model) -> None:
        self.node, self.task, self.base = node, task, base
        self.client: Client = node.party

    def train(self) -> Update:
        """Never the same twice: a client that forgot its update would equivocate."""
        rng, weights = self.node.rng, self.base["weights"]
        step = (1 - weights) / 4 + [rng.gauss(0, 0.02) for _ in range(PARAMETERS)]
        model = {"weights": (weights + step).astype(np.float32)}
        update = Update(
            self.node.name, model, rng.randint(32, 500), round(rng.uniform(0.4, 0.6), 6)
        )
        for transform in self.node.update_transforms:
            update = transform(self.task.admission.round, update)
        return update

    def honest(self, update: Update | None = None) -> Process[Upload | None]:
        parts = self.client.kept_update(self.task)
        if parts is None:
            yield self.node.stage.sleep(self.node.rng.uniform(1, 4))
            update = update or self.train()
            fresh = [np.array([*update.model["weights"], update.samples, update.loss]).tobytes()]
            parts = self.client.commit(self.task, update.model, update.samples, update.loss, fresh)
            parts = parts or fresh
        *weights, samples, loss = np.frombuffer(parts[0]).tolist()
        update = Update(self.node.name, {"weights": np.array(weights, np.float32)}, samples, loss)
        submission = yield from self.node.insist(
            partial(self.client.submission, self.task), ATTEMPTS
        )
        self.node.uploads[self.task.admission.round] = Upload(update, submission.encode())
        return self.node.uploads[self.task.admission.round]

    def commitment(self, update: Update, **changes: Any) -> Commitment:
        """A commitment made behind the back of the `Client`, which stores nothing of it."""
        random, admission = self.node.rng.randbytes, self.task.admission
        nonce = random(16)
        return Commitment(
            *self.task.at,
            client=self.node.name,
            opening=admission.opening,
            base_model=admission.base_model,
            update=update_digest(nonce, update.model),
            nonce=nonce,
            samples=hide_numbers("samples", random, update.samples).digest,
            loss=None,
            sequence=admission.round,
            time_us=self.node.clock_us(),
        ).replace(**changes)

    def offer(self, commitment: Signed[Commitment]) -> Process[Witnessed | None]:
        witness, request = self.node.stage.terms.witness, api.Commit(commitment)
        try:
            return (yield from self.node.insist(lambda: ask(witness, api.COMMIT, request), 2))
        except ForensicsError:
            return None


def submission_of(upload: Upload | None) -> Submission | None:
    return Submission.decode(upload.submission) if upload and upload.submission else None


def handle_request(
    node: Node, admission: bytes, base: Model, send: Callable[[Upload], None]
) -> Process[None]:
    signed = cose.parse(admission, Admission)
    try:
        task = yield from node.insist(lambda: node.party.accept(signed, base), ATTEMPTS)
        turn = Turn(node, task, base)
        plotters = (a for a in node.adversaries if a.round == task.admission.round)
        plotter = next(plotters, None)
        upload = yield from plotter.reply(turn) if plotter else turn.honest()
    except ForensicsError as error:
        node.stage.log(f"{node.name} gives up: {error}")
        upload = Upload()
    if upload is not None:
        send(upload)
    if node.checks_server:
        yield from node.drive(check_latest(node.party, before=signed.record))
