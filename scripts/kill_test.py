"""SIGKILL the witness, validators and server at random moments under load, then check the evidence.

    python scripts/kill_test.py --kills 200 --seed 1

The seed fixes the victims and the pauses; what each kill interrupts is up to the scheduler.
Everything runs on loopback. Exits 1 if a promise was broken.
"""

import argparse
import json
import os
import random
import select
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from flforensics.aggregation.fedavg import fedavg
from flforensics.aggregation.updates import Update, dtypes
from flforensics.audit import Strength, audit
from flforensics.errors import ForensicsError
from flforensics.records.anchors import Certificate, Vote
from flforensics.records.base import SECOND_US, Role
from flforensics.records.evidence import Kept
from flforensics.records.registry import Charter, Plan
from flforensics.records.rounds import Manifest, Opened, Witnessed
from flforensics.roles.archive import Archive
from flforensics.roles.authority import default_terms, service_roles
from flforensics.roles.client import Client
from flforensics.roles.intake import Intake, Reply
from flforensics.services.run import start_run
from flforensics.services.transport import HttpTransport
from flforensics.stores.export import export_run, local_directory
from flforensics.stores.federation import Federation, now_us
from flforensics.stores.files import open_evidence
from flforensics.stores.founding import found, pseudonyms
from flforensics.stores.sqlite import SqliteStore
from flforensics.wire import merkle
from flforensics.wire.model import Model, model_digest

TERMS = default_terms().replace(shortest_window_us=0)
SERVICES = service_roles(TERMS)
CLIENTS, ROUNDS, LONGEST_PAUSE_S, START_S = 8, 12, 0.6, 120
FAULTS = (
    "receipts_not_in_manifest",
    "double_votes",
    "damaged_stores",
    "unsealed_runs",
    "proven_or_altered",
    "unexpected_exits",
)


def _reply(base: Model, opened: Opened, site: tuple[Client, HttpTransport]) -> Reply:
    client, transport = site
    model = {name: np.asarray(tensor) + 1 for name, tensor in base.items()}
    task = transport.insist(lambda: client.accept(opened.admission, base))
    client.commit(task, model, 10, 0.5, [b"update"])
    submission = transport.insist(lambda: client.submission(task))
    return Reply(client.name, submission, Update(client.name, model, 10, 0.5))


def drive(federation: Federation) -> None:
    """Be the server and its clients, run after run, until killed or orphaned."""

    def follow_parent() -> None:
        sys.stdin.read()
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    names, stack, pool = federation.config.clients, ExitStack(), ThreadPoolExecutor(CLIENTS)
    sites = [
        (Client(stack.enter_context(federation.party(name))), HttpTransport(federation, name))
        for name in names
    ]
    print("ready", flush=True)
    while True:
        model: Model = {"weight": np.zeros(4, np.float32)}
        plan = Plan("FedAvg", (), ROUNDS, model_digest(model), None, False)
        with start_run(federation, plan) as run:
            for number in range(1, ROUNDS + 1):
                deadline_us = now_us() + 600 * SECOND_US
                opened = run.insist(
                    partial(run.server.open_round, number, model, names, deadline_us)
                )
                replies = list(pool.map(partial(_reply, model, opened), sites))
                with run.lock:
                    intake = Intake(run.server, opened, model, dtypes(model))
                    for reply in replies:
                        intake.offer(reply)
                    model = fedavg(model, intake.select(None))
                    intake.conclude(model)
                run.settle_soon()


class Processes:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self.unexpected_exits = 0

    def start(self, name: str) -> None:
        command = [__file__, "--drive", str(self._folder)]
        if name in SERVICES:
            command = ["-m", "flforensics", "serve", SERVICES[name], str(self._folder)]
            command += ["--name", name, "--log-level", "warning"]
        self._running[name] = subprocess.Popen(
            [sys.executable, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def await_ready(self, name: str) -> None:
        out = self._running[name].stdout
        if not (out and select.select([out], [], [], START_S)[0] and b"ready" in out.readline()):
            raise SystemExit(f"the {name} did not start")

    def kill(self, name: str) -> None:
        with self._running.pop(name) as process:
            self.unexpected_exits += process.poll() is not None
            process.kill()

    def close(self) -> None:
        for name in list(self._running):
            self.kill(name)


def batter(federation: Federation, kills: int, rng: random.Random) -> Counter[str]:
    counts: Counter[str] = Counter()
    with closing(Processes(federation.folder)) as processes:
        for group in (list(SERVICES), [TERMS.server]):
            for name in group:
                processes.start(name)
            for name in group:
                processes.await_ready(name)
        for _ in range(kills):
            time.sleep(rng.uniform(0, LONGEST_PAUSE_S))
            role = rng.choice([Role.WITNESS, Role.VALIDATOR, Role.SERVER])
            victim = rng.choice(TERMS.validators) if role is Role.VALIDATOR else role.value
            processes.kill(victim)
            counts[f"kills_of_{role}"] += 1
            processes.start(victim)
            processes.await_ready(victim)
        processes.kill(TERMS.server)
        seal = [sys.executable, "-m", "flforensics", "seal", str(federation.folder)]
        subprocess.run(seal, stdout=subprocess.DEVNULL, timeout=600, check=False)
    counts["unexpected_exits"] = processes.unexpected_exits
    return counts


def check_stores(folder: Path, counts: Counter[str]) -> None:
    for path in folder.rglob("*.db"):
        counts["stores"] += 1
        try:
            with closing(SqliteStore(path)), closing(sqlite3.connect(path)) as db:
                whole = db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        except (ForensicsError, sqlite3.Error):
            whole = False
        counts["damaged_stores"] += not whole


def _archives(federation: Federation, charter: Charter, *names: str) -> Iterator[Archive]:
    for name in names:
        with (
            federation.run(name, federation.charter_path(charter), "reader")
            if name == TERMS.server
            else federation.party(name, "reader")
        ) as means:
            yield Archive(means.store)


def check_receipts(federation: Federation, charter: Charter, counts: Counter[str]) -> None:
    """A receipt counts as listed only if the signed root is the root of a list that has it."""
    listed = set()
    for witness in _archives(federation, charter, TERMS.witness):
        for number in range(1, ROUNDS + 1):
            manifest = witness.kept(Manifest, charter.experiment, number)
            ids = [pair.receipt.id for pair in witness.scan(Witnessed, charter.experiment, number)]
            if manifest and manifest.record.root == merkle.root_of(ids):
                counts["rounds"] += 1
                listed.update(ids)
    for client in _archives(federation, charter, *federation.config.clients):
        for item in client.items.scan(charter.experiment):
            if isinstance(item.body, Witnessed):
                counts["receipts_held"] += 1
                counts["receipts_not_in_manifest"] += item.body.receipt.id not in listed


def check_votes(federation: Federation, charter: Charter, counts: Counter[str]) -> None:
    """Stricter than the audit: a validator that forgot its vote would sign another time."""
    votes = defaultdict(set)
    for archive in _archives(federation, charter, TERMS.server, *TERMS.validators):
        for item in archive.items.scan(charter.experiment):
            held = item.body.votes if isinstance(item.body, Certificate) else ()
            if isinstance(item.body, Kept) and (kept := item.body.record.of(Vote)):
                held = (kept,)
            for vote in held:
                votes[vote.key_id, vote.record.round].add(vote.id)
    counts["votes"] += len(votes)
    counts["double_votes"] += sum(len(ids) > 1 for ids in votes.values())


def check_runs(federation: Federation, out: Path, counts: Counter[str]) -> None:
    directory = local_directory(federation)
    for experiment, charter in directory.charters.items():
        check_receipts(federation, charter, counts)
        check_votes(federation, charter, counts)
        run = experiment.hex()
        files = export_run(federation, out / run, run, directory=directory)
        result = audit(open_evidence(files), federation.authority)
        sealed = federation.charter_path(charter).with_suffix(".sealed").exists()
        counts.update(["runs", f"runs_{result.coverage.status}", f"audits_{result.verdict}"])
        counts["unsealed_runs"] += not sealed or result.coverage.status == "unsealed"
        for finding in result.findings:
            print(f"run {run[:12]}: {finding.strength}: {finding.message}", file=sys.stderr)
            counts["proven_or_altered"] += finding.strength in (Strength.PROVEN, Strength.ALTERED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work here, and leave the files")
    parser.add_argument("--drive", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drive:
        drive(Federation(options.drive))
    if options.kills < 1:
        parser.error("--kills must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        work = options.keep or Path(scratch)
        federation = found(work / "federation", pseudonyms(CLIENTS), TERMS)
        counts = batter(federation, options.kills, random.Random(options.seed))
        check_stores(federation.folder, counts)
        check_runs(federation, work / "evidence", counts)
    seen = {name: count for name, count in sorted(counts.items()) if name not in FAULTS}
    print(json.dumps(seen | {name: counts[name] for name in FAULTS}, indent=2))
    if not counts["receipts_held"]:
        print("no client got a receipt, so this shows nothing", file=sys.stderr)
    return int(any(counts[name] for name in FAULTS) or not counts["receipts_held"])


if __name__ == "__main__":
    sys.exit(main())
