"""Our part of a Flower message: one extra ConfigRecord that holds one of four fields."""

from flwr.app import ConfigRecord, RecordDict

RECORD = "flf"
CHALLENGE, HELLO, ADMISSION, SUBMISSION = "challenge", "hello", "admission", "submission"


def attach(content: RecordDict, field: str, value: bytes) -> RecordDict:
    """A copy, since Flower's strategies share one RecordDict between messages."""
    return RecordDict({**content, RECORD: ConfigRecord({field: value})})


def strip(content: RecordDict) -> RecordDict:
    """Flower's DP mods insist on a single ConfigRecord, so the app never sees ours."""
    return RecordDict({key: record for key, record in content.items() if key != RECORD})


def read(content: RecordDict, field: str) -> bytes | None:
    record = content.get(RECORD)
    value = record.get(field) if isinstance(record, ConfigRecord) else None
    return value if isinstance(value, bytes) else None
