"""Requests to one service, with the answers that it has to give."""

from typing import Any, Self

from flforensics.records import api
from flforensics.wire.cose import Signed
from flforensics.wire.schema import Struct
from flforensics_conformance.generate.world.federation import (
    EXPERIMENT,
    TIME,
)
from flforensics_conformance.generate.world.run import Run, at_us
from flforensics_conformance.vector import Vector


class Transcript:
    """The clock and the log stay as they are until a step moves them."""

    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name = run, name
        self.now_us, self.log_length = at_us(1), run.length
        self._steps: list[dict[str, Any]] = []
        self._expected: list[dict[str, Any]] = []

    def _step(self, do: str, expected: dict[str, Any], **more: Any) -> Self:
        self._steps.append({"do": do, "now_us": self.now_us, "log_length": self.log_length, **more})
        self._expected.append(expected)
        return self

    def at(self, now_us: int) -> Self:
        self.now_us = max(self.now_us, now_us)
        return self

    def logged(self, length: int) -> Self:
        self.log_length = length
        return self

    def ask(
        self, endpoint: api.Endpoint[Any, Any], body: Struct | bytes, answer: Struct | str
    ) -> Self:
        """A text for an answer is the reason of a refusal."""
        data = body if isinstance(body, bytes) else body.encode()
        expected = {"refused": answer} if isinstance(answer, str) else {"answer": answer.encode()}
        return self._step("ask", expected, endpoint=endpoint.name, body=data)

    def restart(self) -> Self:
        return self._step("restart", {})

    def wake(self) -> Self:
        return self._step("wake", {})

    def holds(self, *records: Signed[Any], held: bool = True) -> Self:
        for signed in records:
            self._step("holds", {"held": held}, experiment=EXPERIMENT, record=signed.raw)
        return self

    def vector(self, name: str, rules: str, negative: bool | None = None) -> Vector:
        run, refuses = self.run, any("refused" in answer for answer in self._expected)
        seeds = [run.seed(f"{self.name}#{n}") for n in range(run.generations[self.name] + 1)]
        request = {"op": self.name.partition("-")[0], "name": self.name, **run.trust()}
        request |= {"seeds": seeds, "time_seed": run.seed(TIME), "steps": self._steps}
        negative = refuses if negative is None else negative
        return Vector(name, tuple(rules.split()), negative, request, {"steps": self._expected})
