"""A reply as byte strings, for the client's store."""

from collections.abc import Sequence
from itertools import islice

from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from flforensics.wire.schema import Struct, Uint

PART_BYTES = 64 << 20  # SQLite holds at most 1 GB in a value


class KeptArray(Struct):
    name: str
    dtype: str
    shape: tuple[Uint, ...]
    stype: str
    parts: Uint


class KeptRecord(Struct):
    key: str
    arrays: tuple[KeptArray, ...] = ()
    metrics: bytes | None = None
    config: bytes | None = None


class KeptReply(Struct):
    records: tuple[KeptRecord, ...]


def to_parts(content: RecordDict) -> list[bytes]:
    """A table of contents, then the arrays' data."""
    records, parts = [], []
    for key, record in content.items():
        if isinstance(record, MetricRecord):
            records.append(KeptRecord(key, metrics=record.deflate()))
        elif isinstance(record, ConfigRecord):
            records.append(KeptRecord(key, config=record.deflate()))
        else:
            arrays = []
            for name, array in record.items():
                starts = range(0, len(array.data), PART_BYTES)
                parts += [array.data[start : start + PART_BYTES] for start in starts]
                arrays.append(KeptArray(name, array.dtype, array.shape, array.stype, len(starts)))
            records.append(KeptRecord(key, tuple(arrays)))
    return [KeptReply(tuple(records)).encode(), *parts]


def from_parts(parts: Sequence[bytes]) -> RecordDict:
    data, content = iter(parts), RecordDict()
    for record in KeptReply.decode(next(data)).records:
        if record.metrics is not None:
            content[record.key] = MetricRecord.inflate(record.metrics)
        elif record.config is not None:
            content[record.key] = ConfigRecord.inflate(record.config)
        else:
            content[record.key] = ArrayRecord(
                {
                    kept.name: Array(
                        kept.dtype, kept.shape, kept.stype, b"".join(islice(data, kept.parts))
                    )
                    for kept in record.arrays
                }
            )
    return content
