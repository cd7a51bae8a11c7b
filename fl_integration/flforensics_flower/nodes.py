"""Which client is behind each Flower node. A node id is random, and changes on a restart."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from flwr.app import Message, RecordDict
from flwr.common.constant import ErrorCode

from flforensics.errors import DecodeError
from flforensics.records.base import Reason, RefusedError
from flforensics.records.registry import Hello
from flforensics.services.run import Run
from flforensics.wire import cose
from flforensics_flower import envelope, secagg
from flforensics_flower.grid_guard import GridGuard

# The challenge itself can cause these errors. Any other would also hit a training message.
_CHALLENGE_ERROR_CODES = (
    ErrorCode.UNKNOWN,
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    ErrorCode.MOD_FAILED_PRECONDITION,
)


@dataclass(frozen=True)
class HandshakeFailure:
    """`is_outage` is set if the node is down. Flower's error reply, if any, is then `reply`."""

    refusal: RefusedError
    is_outage: bool = False
    reply: Message | None = None


class Nodes:
    def __init__(self, run: Run, guard: GridGuard) -> None:
        self._run, self._guard = run, guard
        self.clients: dict[int, str] = {}

    def identify(self, messages: Sequence[Message]) -> dict[int, HandshakeFailure]:
        """Challenge the addressees that we do not know. Returns those that failed, with why."""
        run, challenges, queries = self._run, {}, []
        run.insist(run.server.sync)
        parties = run.server.directory.parties
        self.clients = {n: c for n, c in self.clients.items() if parties[c][-1].until is None}
        for metadata in (message.metadata for message in messages):
            if (node := metadata.dst_node_id) not in self.clients:
                challenges[node] = os.urandom(32)
                content = envelope.attach(RecordDict(), envelope.CHALLENGE, challenges[node])
                # A mod only sees message types that the app has a function for.
                queries.append(Message(content, node, metadata.message_type, ttl=metadata.ttl))
        silent = RefusedError(Reason.NO_EVIDENCE, "the node did not identify itself in time")
        failures = dict.fromkeys(challenges, HandshakeFailure(silent, is_outage=True))
        self._guard.set_requests(queries)
        replies = self._guard.send_and_receive(queries) if queries else []
        for node, reply in self._guard.pair_with_nodes(replies):
            if node not in challenges:
                continue
            if reply.has_error() and reply.error.code not in _CHALLENGE_ERROR_CODES:
                outage = RefusedError(Reason.NO_EVIDENCE, str(reply.error.reason))
                failures[node] = HandshakeFailure(outage, True, reply)
                continue
            try:
                self.clients[node] = self._client(reply, challenges[node])
            except RefusedError as refusal:
                failures[node] = HandshakeFailure(refusal)
        return {node: failure for node, failure in failures.items() if node not in self.clients}

    def _client(self, reply: Message, challenge: bytes) -> str:
        hello = None if reply.has_error() else envelope.read(reply.content, envelope.HELLO)
        if reply.has_error() and secagg.caused(reply.error.reason):
            raise RefusedError(Reason.NO_EVIDENCE, secagg.WHY)
        if hello is None:
            said = f" It said: {reply.error.reason}" if reply.has_error() else ""
            message = f"the node did not identify itself; is forensic_mod its first mod?{said}"
            raise RefusedError(Reason.NO_EVIDENCE, message)
        try:
            with self._run.lock:
                return self._run.server.identify(cose.parse(hello, Hello), challenge)
        except DecodeError as error:
            raise RefusedError(Reason.MALFORMED, str(error)) from error
