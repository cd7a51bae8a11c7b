"""The experiment's ClientApp."""

import os
from functools import cache
from pathlib import Path

import torch
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from flforensics_flower import forensic_mod
from flforensics_flower.arrays import model_of, record_of
from flforensics_flower.experiment.local import LocalRound
from flforensics_flower.experiment.trial import DEVICE, Trial

TRIAL_VARIABLE = "FLF_TRIAL"


@cache
def _workshop() -> tuple[Trial, nn.Module]:
    # One thread for each client: it is faster, and the result is the same on any number of cores.
    torch.set_num_threads(1)
    trial = Trial.load(Path(os.environ[TRIAL_VARIABLE]))
    return trial, trial.network().to(DEVICE)


def _train(message: Message, context: Context) -> Message:
    (trial, network), client = _workshop(), int(context.node_config["partition-id"])
    number = int(str(message.content.config_records["config"]["server-round"]))
    base = model_of(message.content.array_records["arrays"])
    model, loss = LocalRound(trial, network, number, base).update(client)
    metrics = MetricRecord({"num-examples": len(trial.shares[client]), "train_loss": loss})
    records = {
        "arrays": record_of(model),
        "metrics": metrics,
        "from": ConfigRecord({"client": client}),
    }
    return Message(RecordDict(records), reply_to=message)  # type: ignore[arg-type]


def client_app(evidence: bool) -> ClientApp:
    app = ClientApp(mods=[forensic_mod] if evidence else [])
    app.train()(_train)
    return app
