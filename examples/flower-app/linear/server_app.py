import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flforensics_flower import ForensicStrategy
from linear.task import FEATURES, load_data, loss

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    clients, rounds = int(context.run_config["clients"]), int(context.run_config["rounds"])
    strategy = FedAvg(min_train_nodes=clients, min_available_nodes=clients, fraction_evaluate=0)
    initial = ArrayRecord([np.zeros(FEATURES)])
    ForensicStrategy(strategy).start(grid, initial, rounds, timeout=300, evaluate_fn=after_round)


def after_round(number: int, arrays: ArrayRecord) -> MetricRecord:
    [weights] = arrays.to_numpy_ndarrays()
    test_loss = loss(weights, *load_data(seed=10**6))
    print(f"after round {number}: test loss {test_loss:.4f}", flush=True)
    # A node that restarts within a round can lose a witnessed reply. This file, in the
    # SuperLink's working directory, holds the run between two rounds for such maintenance.
    while Path(f"pause-after-{number}").exists():
        time.sleep(0.2)
    return MetricRecord({"test_loss": test_loss})
