"""Runs with many clients, made quickly: the real roles and stores, in one process and without HTTP.

Only the clients are cut short. They sign their commitments here, and keep no store.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from flforensics.aggregation import fedavg
from flforensics.aggregation.mad import MadDetector
from flforensics.aggregation.replayer import load_replayer
from flforensics.aggregation.updates import Update, dtypes
from flforensics.records.base import SECOND_US
from flforensics.records.private import hide_numbers
from flforensics.records.registry import Plan
from flforensics.records.rounds import Admission, Commitment, Submission
from flforensics.roles import exchange
from flforensics.roles.authority import default_terms, service_roles
from flforensics.roles.intake import Intake, Reply
from flforensics.roles.server import Server
from flforensics.roles.services import SERVICES
from flforensics.roles.settlement import Settlement
from flforensics.stores.federation import Federation, now_us
from flforensics.stores.founding import found, pseudonyms
from flforensics.wire import cose
from flforensics.wire.model import Model, model_digest, update_digest

# As many commitments as share a time token when the witness is as busy as `witness.py` makes it.
BATCH = 32
HOUR_US = 3600 * SECOND_US


def random_model(size_bytes: int, seed: int = 0) -> Model:
    """A single tensor, which is the worst case for memory."""
    return {"weight": np.random.default_rng(seed).random(size_bytes // 4, np.float32)}


class Crowd:
    def __init__(self, federation: Federation) -> None:
        keys = {name: federation.keys(name) for name in federation.config.clients}
        self.signers = {name: folder.get(folder.ids()[0]) for name, folder in keys.items()}
        self.samples = hide_numbers("samples", os.urandom, 100)
        self.loss = hide_numbers("loss", os.urandom, 0.5)

    def commit(self, name: str, admission: Admission, model: Model) -> cose.Signed[Commitment]:
        nonce = os.urandom(16)
        answers = (admission.opening, admission.base_model, update_digest(nonce, model), nonce)
        private = (self.samples.digest, self.loss.digest)
        at = (admission.experiment, admission.round)
        record = Commitment(*at, name, *answers, *private, admission.round, now_us())
        return cose.sign(record, self.signers[name])


class _Local:
    def __init__(self, federation: Federation, stack: ExitStack) -> None:
        self.parties = {
            name: SERVICES[role](stack.enter_context(federation.party(name)))
            for name, role in service_roles(default_terms()).items()
        }

    def run(self, steps):
        return exchange.run(steps, self._carry)

    def _carry(self, calls: exchange.Calls) -> list[exchange.Answer]:
        return [self.run(self.parties[c.party].handle(c.endpoint, c.body)) for c in calls.calls]


@contextmanager
def _chartered(federation: Federation, plan: Plan) -> Iterator[tuple[Server, _Local]]:
    with ExitStack() as stack:
        local, nonce = _Local(federation, stack), os.urandom(16)
        path = federation.run_path("server", nonce)
        server = Server(stack.enter_context(federation.run("server", path)))
        local.run(server.request_charter(nonce, plan))
        yield server, local


def _batches(names: Sequence[str], size: int) -> Iterator[Sequence[str]]:
    return (names[start : start + size] for start in range(0, len(names), size))


def record_run(
    folder: Path, clients: int, rounds: int, model_bytes: int = 0, plan: dict | None = None
) -> Federation:
    """With `model_bytes`, updates differ, are assessed and are retained. `plan` amends the plan."""
    terms = default_terms() if model_bytes else default_terms().replace(retention_days=0)
    federation = found(folder, pseudonyms(clients), terms)
    crowd, base = Crowd(federation), random_model(model_bytes or 4)
    detector = MadDetector() if model_bytes else None
    planned = Plan(fedavg.NAME, (), rounds, model_digest(base), detector and detector.name, False)
    planned, names = planned.replace(**plan or {}), federation.config.clients
    strategy = load_replayer(planned, dict)
    with _chartered(federation, planned) as (server, local):
        settlement = Settlement(server)
        for number in range(1, rounds + 1):
            opened = local.run(server.open_round(number, base, names, now_us() + HOUR_US))
            intake = Intake(server, opened, base, dtypes(base))
            # A large model takes so long to make that a batch would outlast the allowed skew.
            for batch in _batches(names, 1 if model_bytes > 1 << 20 else BATCH):
                seeds = np.random.default_rng().integers(1 << 62, size=len(batch))
                models = [random_model(model_bytes, s) if model_bytes else base for s in seeds]
                pairs = list(zip(batch, models, strict=True))
                signed = [crowd.commit(name, opened.admission.record, m) for name, m in pairs]
                answers = local.run(local.parties["witness"].commit_batch(signed))
                for (name, model), witnessed in zip(pairs, answers, strict=True):
                    submission = Submission(witnessed, crowd.samples, crowd.loss)
                    intake.offer(Reply(name, submission, Update(name, model, 100, 0.5)))
            base = strategy.aggregate(number, base, intake.select(detector))
            intake.conclude(base)
            local.run(settlement.advance())
        server.end()
        local.run(settlement.advance())
    return federation
