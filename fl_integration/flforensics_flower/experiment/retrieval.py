"""Audit Retrieval Time (equation 18), on the server's own store."""

import time
from itertools import product
from pathlib import Path

from flforensics.roles.server import Server
from flforensics.stores.export import find_run
from flforensics.stores.federation import Federation


def retrieval_ms(folder: Path) -> float:
    """The mean time to read, decrypt and decode a client's entry in a round, over all of them."""
    federation = Federation(folder)
    charter = find_run(federation, None)
    places = list(product(range(1, charter.plan.rounds + 1), federation.config.clients))
    with federation.run(charter.terms.server, federation.charter_path(charter), "reader") as means:
        server = Server(means)
        start = time.perf_counter()
        for number, client in places:
            server.entry(number, client)
        return (time.perf_counter() - start) * 1000 / len(places)
