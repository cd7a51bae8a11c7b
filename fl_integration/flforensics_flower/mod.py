"""The client's half: a Flower mod around the app's training function."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, partial

from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode

from flforensics.errors import ForensicsError, InputError
from flforensics.records.directory import Directory
from flforensics.records.rounds import Admission
from flforensics.roles.client import Client, Task
from flforensics.roles.escrow import deposit
from flforensics.roles.standing import check_latest
from flforensics.services.transport import HttpTransport
from flforensics.stores.client_store import open_client, purge_deleted_rows
from flforensics.stores.sqlite import StoreBusyError
from flforensics.wire import cose
from flforensics.wire.cose import Signed
from flforensics_flower import envelope, kept, outgoing, secagg
from flforensics_flower.arrays import model_of
from flforensics_flower.locate import Folder, find_client, find_client_federation
from flforensics_flower.replies import read_update

log = logging.getLogger("flwr")


@cache
def _shared_directory(authority: bytes) -> "tuple[Directory, threading.RLock]":
    """A simulation runs many clients in one process; they verify the registry's log once."""
    return Directory(authority), threading.RLock()


class _AppError(Exception):
    """Carries an exception of the app past the handler for the mod's own errors."""

    def __init__(self, original: Exception) -> None:
        super().__init__(original)
        self.original = original


@dataclass(frozen=True)
class ForensicMod:
    """Put it first among the mods, so that it commits to what really leaves the client.

    Its own failures become error replies whose reason starts with "FL-Forensics:". The app's
    exceptions and error replies pass through unchanged.
    """

    federation: Folder | None = None

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        call_app = partial(_call_app, call_next, message, context)
        try:
            if not _is_training_request(message):
                return outgoing.call_without_receipt(message, context, call_app)
            return self._handle_training(message, context, call_app)
        except (ForensicsError, OSError) as error:
            log.error("FL-Forensics: %s", error)
            failure = Error(ErrorCode.MOD_FAILED_PRECONDITION, f"FL-Forensics: {error}")
            return Message(failure, reply_to=message)
        except _AppError as error:
            app_error = error.original
        raise app_error  # outside the handler, so that its `__context__` stays the app's

    def _handle_training(
        self, message: Message, context: Context, call_app: Callable[[], Message]
    ) -> Message:
        if secagg.is_in(message.content):
            raise InputError(secagg.WHY)
        node_config = context.node_config
        federation = find_client_federation(self.federation, node_config, context.run_config)
        directory, lock = _shared_directory(federation.authority)
        name = find_client(federation, node_config)
        with (
            open_client(federation, name, directory) as client,
            closing(HttpTransport(federation, name, lock)) as transport,
        ):
            return _answer(client, transport, message, context, call_app)


def _is_training_request(message: Message) -> bool:
    """A `train.<action>` message from outside the strategy is treated like a query."""
    category, _, action = message.metadata.message_type.partition(".")
    return category == MessageType.TRAIN and (not action or envelope.RECORD in message.content)


def _call_app(
    call_next: Callable[[Message, Context], Message], message: Message, context: Context
) -> Message:
    try:
        return call_next(message, context)
    except Exception as error:
        if isinstance(error, KeyError) and secagg.caused(error):
            raise InputError(secagg.WHY) from error
        raise _AppError(error) from error


def _answer(
    client: Client,
    transport: HttpTransport,
    message: Message,
    context: Context,
    train: Callable[[], Message],
) -> Message:
    if (challenge := envelope.read(message.content, envelope.CHALLENGE)) is not None:
        hello = transport.insist(lambda: client.hello(challenge))
        return Message(envelope.attach(RecordDict(), envelope.HELLO, hello.raw), reply_to=message)
    admission = envelope.read(message.content, envelope.ADMISSION)
    if admission is None:
        raise InputError(
            "the server sent no witnessed opening; does it use ForensicStrategy? "
            "The legacy API needs ForensicServer"
        )
    message.content = envelope.strip(message.content)
    if len(message.content.array_records) != 1:
        raise InputError("the server must send exactly one ArrayRecord: the witnessed model")
    [arrays] = message.content.array_records.values()
    signed = cose.parse(admission, Admission)
    task = transport.insist(lambda: client.accept(signed, model_of(arrays)))
    # Now, while the store holds no large update that the purge would have to copy.
    with suppress(StoreBusyError):
        purge_deleted_rows(client)
    parts = client.kept_update(task)
    reply = train() if parts is None else Message(kept.from_parts(parts), reply_to=message)
    if reply.has_error():
        return reply
    try:
        if parts is None:
            plan = task.view.charter.plan
            update = outgoing.read_committable_update(client.name, reply.content, plan)
            if update is None:
                return reply
            fresh = kept.to_parts(reply.content)
            if parts := client.commit(task, update.model, update.samples, update.loss, fresh):
                reply = Message(kept.from_parts(parts), reply_to=message)
        _attach_submission(client, transport, task, signed, reply)
    except (ForensicsError, OSError):
        outgoing.mark_update_withheld(context)
        raise
    for number, wrong in transport.run(check_latest(client, before=task.admission)).items():
        log.warning("FL-Forensics: complained to the witness about round %d: %s", number, wrong)
    return reply


def _attach_submission(
    client: Client,
    transport: HttpTransport,
    task: Task,
    admission: Signed[Admission],
    reply: Message,
) -> None:
    submission = transport.insist(lambda: client.submission(task))
    if task.view.charter.terms.escrow is not None:
        model = read_update(client.name, reply.content, task.view.charter.plan)[0].model
        transport.insist(lambda: deposit(client, task, admission, submission, model))
    reply.content = envelope.attach(reply.content, envelope.SUBMISSION, submission.encode())


forensic_mod = ForensicMod()
