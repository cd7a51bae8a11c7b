"""What a client may send without a receipt: nothing that holds a new tensor."""

from collections.abc import Callable

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.common.constant import MessageTypeLegacy

from flforensics.aggregation.updates import Update
from flforensics.errors import InputError
from flforensics.records.base import Reason, RefusedError
from flforensics.records.registry import Plan
from flforensics_flower.replies import read_update

# In the node's state for the run, once the mod has withheld a trained update.
WITHHELD_RECORD = "flf.update-withheld"


class UnrecordableReplyError(InputError):
    """Bare Flower would deliver this reply, but it cannot be given a receipt."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the reply cannot be recorded: {cause}")


def get_tensor_data(content: RecordDict) -> dict[str, list[bytes]]:
    """Return the serialised arrays of each ArrayRecord that has any.

    The legacy API's placeholder for an empty parameter list has no data, and does not count.
    """
    records = content.array_records.items()
    data = {key: [array.data for array in record.values() if array.data] for key, record in records}
    return {key: arrays for key, arrays in data.items() if arrays}


def read_committable_update(client: str, content: RecordDict, plan: Plan) -> Update | None:
    """Return the update that covers every tensor in `content`, a training reply.

    Returns `None` for a legacy `FitRes` that reports the app's own failure and has no tensor.

    Raises:
        UnrecordableReplyError: No such update can be read.
    """
    record_keys = list(get_tensor_data(content))
    if len(record_keys) > 1:
        cause = f"it has tensors in the ArrayRecords {record_keys}, expected 1"
        raise UnrecordableReplyError(f"{cause} ({Reason.EXTRA_RECORDS})")
    try:
        return read_update(client, content, plan)[0]
    except RefusedError as refusal:
        if refusal.reason is Reason.ERROR_REPLY and not record_keys:
            return None
        raise UnrecordableReplyError(str(refusal)) from refusal


def mark_update_withheld(context: Context) -> None:
    """Remember, for the rest of the run, that the app has trained without getting a receipt."""
    context.state[WITHHELD_RECORD] = ConfigRecord()


def call_without_receipt(
    message: Message, context: Context, call_app: Callable[[], Message]
) -> Message:
    """Return the app's reply to `message`, which is not a training request.

    The reply may echo the request's tensors. A legacy `get_parameters` reply may have others,
    unless the request has tensors to train on or the app may hold a withheld update.

    Raises:
        UnrecordableReplyError: The reply has any other tensor.
    """
    # Read first: an app may modify the request's records in place.
    received = [data for arrays in get_tensor_data(message.content).values() for data in arrays]
    message_type = message.metadata.message_type
    is_exempt = (
        message_type == MessageTypeLegacy.GET_PARAMETERS
        and not received
        and WITHHELD_RECORD not in context.state
    )
    reply = call_app()
    if reply.has_error() or is_exempt:
        return reply
    for key, arrays in get_tensor_data(reply.content).items():
        if any(data not in received for data in arrays):
            raise UnrecordableReplyError(
                f"the ArrayRecord {key!r} of a {message_type!r} reply has new tensors, "
                "and only a training reply gets a receipt"
            )
    return reply
