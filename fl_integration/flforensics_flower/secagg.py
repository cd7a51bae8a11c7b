"""Recognising Flower's SecAgg and SecAgg+, which no evidence can cover."""

from flwr.app import RecordDict
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS

WHY = (
    "SecAgg and SecAgg+ hide individual updates from the server, so no update can be checked "
    "against its commitment. Remove the SecAgg mod and workflow, or FL-Forensics"
)


def is_in(content: RecordDict) -> bool:
    return RECORD_KEY_CONFIGS in content


def caused(error: object) -> bool:
    """The mod fails on any message but its own workflow's, naming the record that it lacks."""
    return RECORD_KEY_CONFIGS in str(error)
