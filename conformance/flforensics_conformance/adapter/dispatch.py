"""From a request to the reference's answer."""

from typing import Any

from flforensics.errors import DecodeError
from flforensics.records.base import Reason, RefusedError
from flforensics_conformance.adapter import aggregation, evidence, roles, wire

OPERATIONS = wire.OPERATIONS | aggregation.OPERATIONS | roles.OPERATIONS | evidence.OPERATIONS


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Any other error is a bug, and must not pass for a refusal."""
    try:
        return OPERATIONS[request["op"]](request)
    except DecodeError as error:
        return {"refused": Reason.MALFORMED.value, "message": str(error)}
    except RefusedError as error:
        return {"refused": error.reason.value, "message": error.message}
