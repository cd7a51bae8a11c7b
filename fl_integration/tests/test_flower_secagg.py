"""Secure aggregation is refused, with the reason, wherever it meets us."""

import pytest
from flower_world import LocalGrid, client_app, start
from flwr.app import ConfigRecord
from flwr.client.mod import secagg_mod, secaggplus_mod
from flwr.server import LegacyContext
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow, SecAggWorkflow
from flwr.serverapp.strategy import FedAvg
from legacy_world import LegacyGrid, Trainer, context, make, recorded

from flforensics.errors import InputError
from flforensics_flower import ForensicServer, ForensicStrategy, forensic_mod

WHY = "hide individual updates"
PROTOCOLS = [(SecAggWorkflow(2), secagg_mod), (SecAggPlusWorkflow(3, 2), secaggplus_mod)]


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(("workflow", "mod"), PROTOCOLS)
def test_client_does_not_train_for_a_secagg_server(caplog, workflow, mod, ours_first):
    calls = []
    trainer = type("Counting", (Trainer,), {"fit": lambda *_: calls.append(1)})
    grid = LegacyGrid([forensic_mod, mod] if ours_first else [mod, forensic_mod], trainer, nodes=3)
    DefaultWorkflow(workflow)(grid, LegacyContext(context(), strategy=make(legacy.FedAvg)))
    assert WHY in caplog.text
    assert calls == []


@pytest.mark.parametrize("place", ["mods", "outer"])
def test_server_says_why_a_secagg_client_is_refused(world, caplog, place):
    with pytest.raises(InputError, match=f"round 1 has no usable update.*{WHY}"):
        recorded(world, make(legacy.FedAvg), **{place: [secaggplus_mod]})
    refusals = [line for line in caplog.messages if "not using the reply" in line]
    assert [WHY in line for line in refusals] == [True] * 4


@pytest.mark.parametrize("wrapper", [ForensicServer, ForensicStrategy])
@pytest.mark.parametrize("workflow", [workflow for workflow, _ in PROTOCOLS])
def test_server_refuses_the_workflow(wrapper, workflow):
    with pytest.raises(InputError, match=WHY):
        wrapper(workflow)
    with pytest.raises(InputError, match=WHY):
        DefaultWorkflow(workflow)(
            LegacyGrid(), LegacyContext(context(), strategy=wrapper(make(legacy.FedAvg)))
        )


def test_strategy_may_not_start_secagg(world):
    class Masking(FedAvg):
        def configure_train(self, *arguments):
            messages = list(super().configure_train(*arguments))
            messages[0].content["secaggplus_configs"] = ConfigRecord({"stage": "setup"})
            return messages

    with pytest.raises(InputError, match=WHY):
        start(ForensicStrategy(Masking()), LocalGrid(client_app([forensic_mod])), 1)
