"""The training process. Its arguments are a saved trial and, for evidence, a federation folder."""

import os
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from flforensics.services.process import serving
from flforensics_flower.experiment import server
from flforensics_flower.experiment.client import TRIAL_VARIABLE, client_app
from flforensics_flower.experiment.trial import DEVICE, Trial
from flforensics_flower.isolation import FAILURE, report_round, simulate, tell
from flforensics_flower.locate import ENVIRONMENT


def _fail() -> None:
    traceback.print_exc()
    tell(FAILURE, " ".join(str(sys.exception()).split())[-500:])
    os._exit(1)


def main(folder: Path, federation: Path | None = None) -> None:
    trial, app = Trial.load(folder), ServerApp()
    os.environ |= {TRIAL_VARIABLE: str(folder), ENVIRONMENT: str(federation or "")}

    @app.main()
    def serve(grid: Grid, context: Context) -> None:
        try:
            if federation is None:
                server.without_evidence(trial, grid, report_round)
            else:
                server.with_evidence(trial, grid, report_round, _fail)
        except Exception:
            _fail()

    with serving(federation) if federation else nullcontext():
        simulate(app, client_app(federation is not None), trial.settings.clients, DEVICE == "cuda")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
