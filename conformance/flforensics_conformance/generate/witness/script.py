"""A run's own requests to its witness. Each expects the run's own answer, unless told otherwise."""

from typing import Any, Self

from flforensics.records import api
from flforensics.records.rounds import CloseRequest
from flforensics_conformance.generate.world.edits import Edit, changed
from flforensics_conformance.generate.world.federation import EXPERIMENT, SERVER, WITNESS
from flforensics_conformance.generate.world.run import Run
from flforensics_conformance.generate.world.transcript import Transcript

FIRST = (1, "client-0")


class Script(Transcript):
    def __init__(self, *edits: Edit, rounds: int = 2, clients: int = 2) -> None:
        super().__init__(Run(*edits, rounds=rounds, clients=clients), WITNESS)

    def _when(self, number: int, about: str) -> Self:
        return self.at(self.run["time-token", number, about].record.time_us)

    def open(self, number: int = 1, answer: str = "") -> Self:
        opened = self.run["opened", number]
        return self._when(number, "opening").ask(
            api.OPEN, api.Open(opened.opening), answer or opened
        )

    def commit(self, number: int = 1, client: str = "client-0", answer: str = "") -> Self:
        pair = self.run["witnessed", number, client]
        return self._when(number, client).ask(
            api.COMMIT, api.Commit(pair.commitment), answer or pair
        )

    def close(self, number: int = 1, answer: str = "", by: str = SERVER) -> Self:
        request = api.Close(self.run.sign(by, CloseRequest(EXPERIMENT, number)))
        closed = api.Closed(self.run["manifest", number], tuple(self.run["listed", number]))
        return self._when(number, "close").ask(api.CLOSE, request, answer or closed)

    def train(self, number: int = 1) -> Self:
        self.open(number)
        for client in self.run["committers", number]:
            self.commit(number, client)
        return self.close(number)

    def proposal(self, number: int = 1) -> api.Endorse:
        run = self.run
        seal = run["summary" if ("summary", number) in run.values else "end", number]
        return api.Endorse(seal, run["anchor", number], run["time-token", number, "anchor"])

    def endorse(self, number: int = 1, answer: str = "", **changes: Any) -> Self:
        request = changed(self.proposal(number), **changes)
        return self.ask(
            api.ENDORSE, request, answer or api.Endorsed(self.run["endorsement", number])
        )
