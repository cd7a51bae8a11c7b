"""Private values are in no raw file but their owner's, and an investigator's export."""

import logging
import struct

import numpy as np
from flower_world import LocalGrid, client_app, flf, initial, partition, record
from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from flforensics.records.base import Level
from flforensics.records.private import Disclosure
from flforensics.services.process import serving
from flforensics.stores.export import export_run, find_run
from flforensics.stores.federation import Federation
from flforensics.stores.files import open_evidence
from flforensics.wire import cbor
from flforensics_flower import ForensicMod, ForensicStrategy, recorder

NAMES = ["Saint Quiriacus", "Hôpital Zéphyrin", "Klinikum Xanthippe"]
SAMPLES, LOSS = 8_675_309, 4321.8765
WEIGHT = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
SECRETS = {
    **{name: [name.encode()] for name in NAMES},
    "samples": [cbor.encode(SAMPLES * 10**6), cbor.encode(SAMPLES), b"%d" % SAMPLES],
    "loss": [cbor.encode(4_321_876_500), struct.pack("<d", LOSS), b"4321.8"],
    "update": [WEIGHT.tobytes()[:12]],
}


def train(message, context):
    model = record({"weight": WEIGHT, "bias": np.full(3, partition(context), np.float32)})
    metrics = MetricRecord({"num-examples": SAMPLES, "train_loss": LOSS})
    return Message(RecordDict({"arrays": model, "metrics": metrics}), reply_to=message)


def found_in(data):
    return {what for what, forms in SECRETS.items() if any(form in data for form in forms)}


def raw(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert files
    return b"".join(path.read_bytes() for path in files)


class SeededFedAvg(FedAvg):
    def __init__(self, noise_seed, **options):
        super().__init__(**options)
        self.noise_seed = noise_seed


def test_custom_argument_is_disclosed_only_to_investigators(world):
    strategy = ForensicStrategy(SeededFedAvg(SAMPLES, fraction_evaluate=0.5))
    world.run(strategy)
    plan = find_run(world.federation, strategy.experiment).plan
    assert plan.setting("SeededFedAvg.fraction_evaluate") == "0.5"
    name = "SeededFedAvg.noise_seed"
    nonce = find_run(world.federation, strategy.experiment).request.record.nonce
    salt = recorder._derive_salt(world.federation, nonce, name)  # as a resumed run would
    disclosure = Disclosure(name, salt, text=str(SAMPLES))
    assert plan.setting(name) == f"private:{disclosure.digest.hex()}"
    for level in (Level.PUBLIC, Level.AUDITOR, Level.INVESTIGATOR):
        output_directory = world.scratch / level.name
        export_run(world.federation, output_directory, strategy.experiment, level=level)
        files = open_evidence([output_directory], world.federation.any_key)
        data = b"".join(file.open().read() for file in files)
        is_expected = level is Level.INVESTIGATOR
        assert (b"%d" % SAMPLES in data, disclosure.encode() in data) == (is_expected,) * 2


def test_raw_files_and_logs(tmp_path, capfd, caplog):
    fed = tmp_path / "fed"
    assert flf("init", fed, "--names", ",".join(NAMES), "--escrow").returncode == 0
    others = [p for p in (fed / "parties").iterdir() if not p.name.startswith(("client", "author"))]
    caplog.set_level(logging.DEBUG)
    with serving(fed, "all", "--log-level", "debug"):
        grid = LocalGrid(client_app([ForensicMod(fed)], train), nodes=3)
        ForensicStrategy(FedAvg(fraction_evaluate=0), fed).start(grid, initial(), 2)
        for role in ("public", "auditor", "investigator"):
            assert flf("export", fed, "--role", role, "--out", tmp_path / role).returncode == 0
        assert found_in(raw(*others)) == set()  # with their write-ahead logs
    assert (
        found_in(raw(*others, *(tmp_path / r for r in ("public", "auditor", "investigator"))))
        == set()
    )
    # Flower's own log has the round's mean loss; ours must add nothing.
    ours = [r.getMessage() for r in caplog.records if "flforensics" in r.pathname]
    services = capfd.readouterr().err
    requests = [line for line in services.splitlines() if line.startswith('{"time"')]
    assert any('"deposit"' in line for line in requests)
    assert found_in("\n".join([*ours, *requests]).encode()) == set()
    # The search can find them where they belong.
    files = open_evidence([tmp_path / "investigator"], Federation(fed).any_key)
    assert found_in(b"".join(file.open().read() for file in files)) == set(SECRETS)
