"""One run's rounds, as Flower messages: what goes before and after either API's strategy."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

from flwr.app import ArrayRecord, Error, Message, Metadata
from flwr.app.message.message import make_message
from flwr.common.constant import ErrorCode

from flforensics.aggregation.detector import Detector
from flforensics.aggregation.replayer import REPLAYER_SETTING
from flforensics.aggregation.updates import dtypes
from flforensics.errors import DecodeError, InputError
from flforensics.records.base import SECOND_US, Reason, RefusedError
from flforensics.records.retention import Owner
from flforensics.records.rounds import Submission
from flforensics.report.text import printable
from flforensics.roles.intake import Intake, Reply
from flforensics.services.run import Run
from flforensics.wire.model import Model, model_digest
from flforensics_flower import envelope, secagg
from flforensics_flower.arrays import model_of
from flforensics_flower.exclusions import (
    ERROR_PREFIX,
    Differences,
    format_causes,
    is_incompatible,
    is_key_refusal,
)
from flforensics_flower.grid_guard import GridGuard
from flforensics_flower.nodes import Nodes
from flforensics_flower.plan_settings import PlanSettings
from flforensics_flower.replies import read_update
from flforensics_flower.wrapped import Wrapped

log = logging.getLogger("flwr")


@dataclass(frozen=True)
class Selection:
    """`replies` pairs node ids with the strategy's input, in order of arrival.

    A reply that failed a check is an error reply there. `screened` has the nodes left out of it.
    """

    replies: list[tuple[int, Message]]
    screened: list[int]


@dataclass(frozen=True)
class RunContext:
    """What all rounds of a run share. `timeout_s` is the app's; `window_s` may be shorter."""

    run: Run
    wrapped: Wrapped
    plan_settings: PlanSettings
    guard: GridGuard
    differences: Differences
    detector: Detector | None
    root_set: Model | None
    timeout_s: float | None
    window_s: float


class Rounds:
    """For each round, call `open`, `select` and `conclude`."""

    def __init__(self, context: RunContext, initial: Model) -> None:
        self._context, self._run, self._wrapped = context, context.run, context.wrapped
        self._initial_dtypes = dtypes(initial)
        self._nodes = Nodes(context.run, context.guard)
        self._intake: Intake | None = None
        # The remaining attributes describe the open round.
        self._round_number = 0
        self._requests: list[Metadata] = []
        self._handshake_errors: list[tuple[int, Message]] = []
        self._exclusion_causes: list[str] = []
        self._has_updates = False
        self._is_selected = False

    @property
    def concluded(self) -> int:
        """How many rounds are done; more than 0 at the start only if a killed run goes on."""
        with self._run.lock:
            return self._run.server.progress.concluded

    def output(self, number: int) -> Model:
        """The retained model after a round; round 0 gives the initial one."""
        with self._run.lock:
            vault = self._run.server.vault
            outputs = (vault.model(at, Owner.OUTPUT) for at in range(number, 0, -1))
            model = next(filter(None, outputs), None) or vault.model(1, Owner.INITIAL)
        if model is None:
            raise InputError(f"the model after round {number} is not retained")
        return model

    @property
    def _has_replayer(self) -> bool:
        return self._run.server.charter.plan.setting(REPLAYER_SETTING) is not None

    def track_errors(self) -> AbstractContextManager[None]:
        """Wrap the steps of a round, so that the run raises even if the app catches their error."""
        return self._context.differences.track_errors()

    @contextmanager
    def check_plan(self) -> Iterator[None]:
        """Wrap a call of the strategy. Raises `InputError` if the app departs from the plan."""
        plan_settings = self._context.plan_settings
        plan_settings.check_settings()
        plan_settings.check_state()
        yield
        plan_settings.check_settings()
        plan_settings.save_state()

    def open(
        self, server_round: int, arrays: ArrayRecord, messages: Sequence[Message]
    ) -> list[Message]:
        """Have the round witnessed. Returns the messages to send: those to known clients."""
        if self._intake is not None and self._is_selected and not self._has_replayer:
            self.conclude(None)  # the strategy's aggregation raised, and the app caught that
        self._check_round_number(server_round)
        context, server, started_at = self._context, self._run.server, time.time()
        base = _sent_model(messages, arrays)
        failures = self._nodes.identify(messages)
        requests = {message.metadata.dst_node_id: message for message in messages}
        messages = [message for node, message in requests.items() if node not in failures]
        invited = [self._nodes.clients[message.metadata.dst_node_id] for message in messages]
        deadline_us = server.means.clock_us() + round(context.window_s * SECOND_US)
        opened = self._run.insist(
            lambda: server.open_round(server_round, base, invited, deadline_us)
        )
        if server_round == 1 and context.root_set is not None:
            with self._run.lock:
                server.retain(Owner.ROOT_SET, None, context.root_set)
        self._intake = Intake(server, opened, base, self._initial_dtypes)
        self._round_number, self._handshake_errors, self._exclusion_causes = server_round, [], []
        self._is_selected = False
        for message in requests.values():
            # The handshake and the witness must not use up the message's TTL.
            message.metadata.created_at += time.time() - started_at
        for node, failure in failures.items():
            self._offer(node, Reply(None, fault=failure.refusal))
            if not failure.is_outage:
                self._exclusion_causes.append(f"node {node}: {failure.refusal}")
                if not is_key_refusal(failure.refusal):
                    self._add_difference(f"did not invite node {node}: {failure.refusal}")
                error_reply = Message(_create_error(failure.refusal), reply_to=requests[node])
                self._handshake_errors.append((node, error_reply))
            elif failure.reply is not None:
                self._handshake_errors.append((node, failure.reply))
        for message in messages:
            message.content = envelope.attach(
                message.content, envelope.ADMISSION, opened.admission.raw
            )
        self._requests = [message.metadata for message in messages]
        context.guard.set_requests(messages)
        return messages

    def _check_round_number(self, server_round: int) -> None:
        if self._intake is not None:
            raise InputError(
                f"round {server_round} was configured before round {self._round_number} was "
                "aggregated; a recorded round is configured once and aggregated once"
            )
        if server_round != self.concluded + 1:
            raise InputError(
                f"server_round is {server_round}, expected {self.concluded + 1}: a run numbers its "
                "rounds from 1. To resume from a checkpoint, start a new run with that model"
            )

    def select(self, replies: Iterable[Message]) -> Selection:
        """Record `replies`, and return the strategy's input.

        Raises:
            InputError: FL-Forensics excluded a reply, and the round has no update left; or the
                round's replies are already recorded.
        """
        intake, clients = self._open_intake(), self._nodes.clients
        if self._is_selected:
            raise InputError(f"round {self._round_number} was aggregated twice, expected once")
        self._is_selected = True
        pairs = self._context.guard.pair_with_nodes(replies)
        judged = [(node, *self._judge_reply(node, message)) for node, message in pairs]
        self._record_missing_replies({node for node, _ in pairs})
        self._report_shared_clients(node for node, message in pairs if not message.has_error())
        with self._run.lock:
            used_clients = {update.client for update in intake.select(self._context.detector)}
        self._has_updates = bool(used_clients)
        if self._exclusion_causes and not used_clients:
            self.conclude(None)
            raise InputError(
                f"round {self._round_number} has no usable update: "
                f"{format_causes(self._exclusion_causes)}"
            )
        selection = Selection(list(self._handshake_errors), [])
        for node, message, is_valid in judged:
            if is_valid and clients[node] not in used_clients:
                selection.screened.append(node)
            else:
                selection.replies.append((node, message))
        return selection

    def _judge_reply(self, node: int, message: Message) -> tuple[Message, bool]:
        """Return what the strategy gets for `message`, and whether that is a valid update."""
        base = self._open_intake().base
        reply = self._read(node, message, base)
        refusal = self._offer(node, reply)
        sender = reply.sender or f"node {node}"
        if not message.has_error():
            message.content = envelope.strip(message.content)
        if refusal is None:
            self._align_tensor_order(sender, message, base)
            return message, True
        if refusal.reason is Reason.ERROR_REPLY and not _is_from_mod(message):
            return message, False  # the app's or Flower's own failure
        self._exclusion_causes.append(f"{sender}: {refusal}")
        if is_incompatible(reply, refusal, base, self._wrapped.is_built_in):
            self._add_difference(f"excluded the reply of {sender}: {refusal}")
        if not message.has_error():
            message = make_message(message.metadata, error=_create_error(refusal))
        return message, False

    def _align_tensor_order(self, sender: str, message: Message, base: Model) -> None:
        """A commitment does not cover the order of tensors, so a replay uses the model's."""
        if not (self._has_replayer and self._wrapped.matches_tensors_by_position):
            return
        [(key, arrays)] = message.content.array_records.items()
        for actual, expected in zip(list(arrays), base, strict=True):
            if actual != expected:
                message.content[key] = ArrayRecord({name: arrays[name] for name in base})
                self._add_difference(
                    f"reordered the tensors of {sender}, which the strategy matches by position: "
                    f"found {actual!r}, expected {expected!r}"
                )
                return

    def _report_shared_clients(self, replied_nodes: Iterable[int]) -> None:
        """A round takes one update from each client, and bare Flower one from each node."""
        first_nodes: dict[str, int] = {}
        for node in replied_nodes:
            client = self._nodes.clients.get(node)
            if client is not None and first_nodes.setdefault(client, node) != node:
                self._add_difference(
                    f"nodes {first_nodes[client]} and {node} are both {client}, expected one node "
                    "for each client; check their flf-client or partition-id"
                )

    def _record_missing_replies(self, replied_nodes: set[int]) -> None:
        """Account for silent nodes that share a client (SRV-15), and for a shortened timeout."""
        context, clients = self._context, self._nodes.clients
        silent = [r for r in self._requests if r.dst_node_id not in replied_nodes]
        counted_clients = {clients.get(node) for node in replied_nodes}
        timeout_s = context.guard.requested_timeout_s or context.timeout_s
        for request in silent:
            client = clients[request.dst_node_id]
            if client in counted_clients:
                fault = RefusedError(Reason.NO_EVIDENCE, f"a second node of {client} timed out")
                self._offer(request.dst_node_id, Reply(client, fault=fault))
            counted_clients.add(client)
            if context.window_s < min(timeout_s or request.ttl, request.ttl):
                is_capped = context.window_s != context.timeout_s
                limit = "the federation's longest window" if is_capped else "the timeout of start"
                self._add_difference(
                    f"{client} did not reply within {limit}, {context.window_s:g} s, "
                    "which is shorter than the app's timeout for this message"
                )

    def _add_difference(self, cause: str) -> None:
        self._context.differences.add_cause(f"round {self._round_number}: {cause}")

    def conclude(self, arrays: ArrayRecord | None) -> None:
        intake, self._intake = self._open_intake(), None
        model = None if arrays is None else model_of(arrays)
        is_without_updates = model is not None and not self._has_updates
        if is_without_updates and model_digest(model or {}) == model_digest(intake.base):
            model = None  # the strategy returned the current model
        with self._run.lock:
            intake.conclude(model)
        self._run.settle_soon()

    def _open_intake(self) -> Intake:
        if self._intake is None:
            raise InputError("aggregate_train was called with no round open")
        return self._intake

    def _read(self, node: int, message: Message, base: Model) -> Reply:
        sender = self._nodes.clients.get(node)
        if message.has_error():
            return Reply(sender, fault=RefusedError(Reason.ERROR_REPLY, str(message.error.reason)))
        submission = update = fault = None
        with suppress(DecodeError):
            submission = Submission.decode(
                envelope.read(message.content, envelope.SUBMISSION) or b""
            )
        try:
            plan = self._run.server.charter.plan
            update, metrics = read_update(sender or "", message.content, plan)
            if submission is not None:
                self._wrapped.check(update, metrics, base, self._initial_dtypes)
        except RefusedError as refusal:
            fault = refusal
        return Reply(sender, submission, update, fault)

    def _offer(self, node: int, reply: Reply) -> RefusedError | None:
        with self._run.lock:
            refusal = self._open_intake().offer(reply)
        if refusal is not None:
            who = reply.sender or f"node {node}"
            log.warning("FL-Forensics: not using the reply of %s: %s", who, printable(refusal))
        return refusal


def _create_error(refusal: RefusedError) -> Error:
    return Error(ErrorCode.MOD_FAILED_PRECONDITION, f"{ERROR_PREFIX} {printable(refusal)}")


def _is_from_mod(message: Message) -> bool:
    return message.has_error() and str(message.error.reason).startswith(ERROR_PREFIX)


def _sent_model(messages: Sequence[Message], arrays: ArrayRecord) -> Model:
    """Clients will check what they get against the opening, so check it here first."""
    base, expected = model_of(arrays), _serialised(arrays)
    for node, count in Counter(message.metadata.dst_node_id for message in messages).items():
        if count > 1:
            raise InputError(f"the strategy sends node {node} {count} messages, expected 1")
    for message in messages:
        if secagg.is_in(message.content):
            raise InputError(secagg.WHY)
        records = list(message.content.array_records.values())
        if len(records) != 1:
            raise InputError("the strategy must send each client exactly one ArrayRecord")
        if _serialised(records[0]) != expected:
            sent = model_of(records[0])
            if list(sent) != list(base) or model_digest(sent) != model_digest(base):
                raise InputError("the strategy must send each client the global model, unchanged")
    return base


def _serialised(arrays: ArrayRecord) -> list[tuple[str, str, bytes]]:
    """Messages mostly share these bytes, so comparing them spares a digest for each client."""
    return [(name, array.stype, array.data) for name, array in arrays.items()]
