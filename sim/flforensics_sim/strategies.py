"""Plans other than the default: Flower's FedAvg, which a replay compares within error bounds."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from flforensics.aggregation.replayer import REPLAYER_SETTING
from flforensics.aggregation.updates import Update
from flforensics.records.registry import Setting
from flforensics.wire.model import Model
from flforensics_sim.server_app import ServerApp

FLOWER_FEDAVG = "FedAvg"


@cache
def get_flower_version() -> str | None:
    """Return the installed version of Flower. Without one, a replay of its FedAvg is `missing`."""
    try:
        return version("flwr")
    except PackageNotFoundError:
        return None


def add_setting(app: ServerApp, name: str, value: str) -> None:
    """Append a setting to the plan that `app` will register."""
    app.plan = app.plan.replace(settings=(*app.plan.settings, Setting(name, value)))


def use_flower_fedavg(app: ServerApp) -> None:
    """Make `app` declare Flower's FedAvg, and aggregate in float32."""
    app.plan, app.aggregate = app.plan.replace(strategy=FLOWER_FEDAVG), _average_in_float32
    add_setting(app, REPLAYER_SETTING, "flower")
    add_setting(app, "flf.flower_version", get_flower_version() or "")


def _average_in_float32(base: Model, updates: Sequence[Update]) -> Model:
    total = sum(update.samples for update in updates)
    terms = [update.model["weights"] * (update.samples / total) for update in updates]
    return {"weights": sum(terms[1:], start=terms[0])}
