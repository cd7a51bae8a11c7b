"""A node and a server app that pass each record and message through a generative adversary."""

from collections.abc import Callable
from typing import Any, cast

import simpy

from flforensics.errors import UnreachableError
from flforensics.records.base import RefusedError
from flforensics.records.rounds import Opened, Submission
from flforensics.roles.exchange import Answer, Call, Calls
from flforensics.wire.cose import Signed
from flforensics.wire.model import Model
from flforensics.wire.schema import Struct
from flforensics_sim.client_app import Upload
from flforensics_sim.generative.adversary import ENDPOINTS, GenerativeAdversary
from flforensics_sim.generative.values import ValuePool
from flforensics_sim.network import Process
from flforensics_sim.node import Node
from flforensics_sim.server_app import ServerApp


class GenerativeNode(Node):
    """Adds all that it signs and sends to `pool`."""

    pool: ValuePool

    @property
    def adversary(self) -> GenerativeAdversary | None:
        return cast(GenerativeAdversary, self.adversaries[0]) if self.adversaries else None

    def boot(self) -> None:
        if not self.up:
            super().boot()
            self.party.sign = self._collect_records(self.party.sign)
            self.party.sign_in = self._collect_records(self.party.sign_in)

    def _collect_records(self, sign: Callable[..., Signed[Any]]) -> Callable[..., Signed[Any]]:
        def sign_and_collect(*arguments: Any) -> Signed[Any]:
            self.pool.records.append(signed := sign(*arguments))
            return signed

        return sign_and_collect

    def crash(self) -> None:
        """Remove from `pool` this node's records that were neither stored nor sent."""
        if self.up:
            durable = [*self.disk.rows.values(), *(data for _, data in self.pool.messages)]
            self.pool.records[:] = [
                signed
                for signed in self.pool.records
                if signed.key_id not in self.keys or any(signed.raw in data for data in durable)
            ]
        super().crash()

    def intercept(self, kind: str, message_type: type[Struct], data: bytes) -> bytes:
        """Return the bytes to send in place of `data`."""
        self.pool.messages.append((message_type, data))
        if self.adversary is None:
            return data
        return self.adversary.intercept(kind, message_type.decode(data)).encode()

    def call(self, calls: Calls) -> simpy.Event:
        requests = (
            call._replace(
                body=self.intercept("request", ENDPOINTS[call.endpoint].request, call.body)
            )
            for call in calls.calls
        )
        return super().call(Calls(tuple(requests), calls.enough))

    def _serve(self, call: Call, respond: Callable[[Answer], None]) -> Process[None]:
        response = yield from self._answer(call)
        if isinstance(response, bytes):
            response = self.intercept("response", ENDPOINTS[call.endpoint].answer, response)
        respond(response)

    def _while_up(self, process: Process[Any], life: int) -> Process[None]:
        """A dishonest party's mutations may break its own code, which ends only that process."""
        try:
            yield from super()._while_up(process, life)
        except Exception as error:
            if self.adversary is None and not isinstance(error, (RefusedError, UnreachableError)):
                raise
            self.stage.log(f"a process of {self.name} stops: {type(error).__name__}: {error}")


class GenerativeServerApp(ServerApp):
    """Also intercepts the two messages that the training framework carries."""

    def list_models(self) -> list[Model]:
        """Return the initial model and each round's output."""
        return list(self._checkpoints.values())

    def _request(self, client: Node, opened: Opened, model: Model) -> None:
        if adversary := cast(GenerativeNode, self.node).adversary:
            opened = adversary.intercept("training", opened)
        super()._request(client, opened, model)

    def _conclude(self, opened: Opened, base: Model, uploads: list[tuple[str, Upload]]) -> None:
        received = []
        for name, upload in uploads:
            client, submission = cast(GenerativeNode, self._clients[name]), upload.submission
            submission = submission and client.intercept("training", Submission, submission)
            received.append((name, Upload(upload.update, submission)))
        super()._conclude(opened, base, received)
