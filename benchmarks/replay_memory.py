"""Peak memory and time of `flf audit --replay`, on a run with a large model."""

import argparse
import json
import tempfile
from pathlib import Path

from crowd import record_run
from process import FLF, measure

from flforensics.records.base import Level
from flforensics.records.registry import Setting
from flforensics.stores.export import export_run


def flower_plan() -> dict:
    from flwr.serverapp.strategy import FedAvg

    from flforensics_flower.replayable import replay_settings

    settings = tuple(Setting(*pair) for pair in replay_settings(FedAvg()))
    return {"strategy": "FedAvg", "settings": settings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--flower", action="store_true", help="Flower's FedAvg, not our own")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, plan = Path(name), flower_plan() if options.flower else None
        federation = record_run(folder, options.clients, 1, options.megabytes * 10**6, plan)
        export_run(federation, folder, level=Level.INVESTIGATOR)
        audit = ("audit", folder, "--trust", folder / "trust.pub", "--replay", "--json")
        seconds, peak_mb, output = measure(*FLF, *audit, memory=True)
    figures = {"scope": json.loads(output)["scope"], "peak_mb": round(peak_mb), "seconds": seconds}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
