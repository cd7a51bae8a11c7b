"""What an evidence file holds, unverified: for `flf inspect`."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from flforensics.errors import DecodeError, InputError, LimitError
from flforensics.records.anchors import Anchor, Certificate
from flforensics.records.evidence import (
    Body,
    EvidenceFile,
    Item,
    Kept,
    TruncatedReadError,
    UndecodableCounter,
)
from flforensics.records.ledger import Disposed, End, Event, LedgerEntry, LedgerRow, Sealed, Summary
from flforensics.records.private import MILLION, Disclosure
from flforensics.records.registry import Charter, RegistryEvent
from flforensics.records.retention import Retained
from flforensics.records.rounds import Opened, Witnessed
from flforensics.report.text import printable
from flforensics.wire.cose import Record, Signed
from flforensics.wire.schema import Struct

_EPOCH = datetime.fromtimestamp(0, UTC)
_SHOWN = ("action", "party", "role", "client", "status", "reason", "size", "aborted", "flagged")


def to_json(value: object) -> Any:
    match value:
        case Signed():
            ids = {"id": value.id.hex(), "key": value.key_id.hex()}
            return {**to_json(value.record), **ids, "signature": value.raw[-64:].hex()}
        case LedgerRow():
            return {"type": value.tag, "entry": to_json(_entry(value)), "hash": value.hash.hex()}
        case Struct():
            return {"type": value.tag} | {name: to_json(v) for name, v in vars(value).items()}
        case DecodeError():
            return {"type": "unreadable", "error": str(value)}
        case bytes():
            return value.hex()
        case tuple():
            return [to_json(element) for element in value]
    return value


@lru_cache(maxsize=1)  # a row is checked, then shown
def _entry(row: LedgerRow) -> LedgerEntry | DecodeError:
    try:
        return LedgerEntry.decode(row.entry)
    except DecodeError as error:
        return DecodeError(str(error))


def timestamp(time_us: int) -> str:
    try:
        return f"{_EPOCH + timedelta(microseconds=time_us):%Y-%m-%d %H:%M:%S}Z"
    except OverflowError:
        return f"{time_us} us"


def _facts(struct: Struct) -> str:
    values = vars(struct)
    shown = ((name, values.get(name)) for name in _SHOWN)
    facts = [f"{name}={value}" for name, value in shown if value is not None and value is not False]
    times = [values[name] for name in ("time_us", "opened_us", "closed_us") if name in values]
    return " ".join([*facts, *map(timestamp, times)])


def _signed(signed: Signed[Record]) -> str:
    record = signed.record
    line = f"{record.tag} {signed.id.hex()[:12]} {_facts(record)}".rstrip()
    match record:
        case RegistryEvent():
            return f"event {record.position}: {_signed(record.statement)}"
        case Charter():
            return f"{line} run={record.experiment.hex()[:12]} strategy={record.plan.strategy}"
        case Summary():
            return f"{line} used={len(record.order)} model={record.model.hex()[:12]}"
    return line


def _describe(body: Body | Event | DecodeError) -> str:
    match body:
        case DecodeError():
            return f"unreadable: {body}"
        case Kept(signed) | Sealed(signed):
            return _signed(signed)
        case Witnessed():
            return f"{_signed(body.receipt)} update={body.commitment.record.update.hex()[:12]}"
        case Opened():
            return f"{_signed(body.opening)} invited={len(body.opening.record.invited)}"
        case Disposed():
            return f"receipt {body.disposition.receipt.hex()[:12]} {_facts(body.disposition)}"
        case Disclosure():
            value = body.text or " ".join(f"{number / MILLION:g}" for number in body.numbers)
            return f"{body.field} {body.digest.hex()[:12]}: {value}"
        case Retained():
            size = sum(tensor.size_bytes for tensor in body.tensors)
            return (
                f"retained {body.client or body.owner}: {len(body.tensors)} tensors, {size} bytes"
            )
        case Certificate():
            return f"certificate of {len(body.votes)} votes for {_signed(body.proposal.anchor)}"
        case LedgerRow():
            entry = _entry(body)
            if isinstance(entry, DecodeError):
                return _describe(entry)
            return f"ledger entry {entry.position}: {_describe(entry.event)}"
    return f"{body.tag} {_facts(body)}"


def _belongs_to_end_record(body: Body | Event) -> bool:
    """Whether `body` holds an end record or its anchor, which starts that section of a file."""
    match body:
        case Kept(signed) | Sealed(signed):
            record = signed.record
            return isinstance(record, End) or (isinstance(record, Anchor) and record.head is None)
        case Certificate():
            return body.proposal.anchor.record.head is None
        case LedgerRow():
            entry = _entry(body)
            return isinstance(entry, LedgerEntry) and _belongs_to_end_record(entry.event)
    return False


def _read_items(file: EvidenceFile, only_round: int | None) -> Iterator[Item | DecodeError]:
    """Yield the items to show. Raises `InputError` if the file exceeds a limit (FILE-7)."""
    undecodable_entries = UndecodableCounter()
    for item in file.items():
        if isinstance(item, TruncatedReadError):
            raise InputError(f"{file.name} is refused: {item}")
        if isinstance(item, DecodeError):
            yield item
        elif only_round in (None, item.round):
            row = item.body
            if isinstance(row, LedgerRow) and isinstance(error := _entry(row), DecodeError):
                try:
                    undecodable_entries.add(len(row.entry))
                except LimitError as limit:
                    message = f"{file.name} is refused: {error}. In its ledger, {limit}"
                    raise InputError(message) from None
            yield item


def file_lines(file: EvidenceFile, only_round: int | None) -> Iterator[str]:
    header = file.header
    yield printable(f"{file.name}: {header.custodian}'s file on run {header.experiment.hex()}")
    current = 0
    for item in _read_items(file, only_round):
        if isinstance(item, DecodeError):
            yield printable(f"  {_describe(item)}")
        else:
            if item.round != current:
                current = item.round
                is_end = _belongs_to_end_record(item.body)
                yield f"end record (--round {current})" if is_end else f"round {current}"
            yield printable(f"  {_describe(item.body)}")
    if file.trailer is not None:
        trailer = file.trailer.record
        yield printable(
            f"trailer: {trailer.level} level, for {trailer.recipient or 'anyone'}, "
            f"{timestamp(trailer.time_us)}, {trailer.tool}"
        )
    if file.damage is not None:
        yield printable(f"DAMAGED: {file.damage}")
    yield ""


def encode_file_json(file: EvidenceFile, only_round: int | None) -> Iterator[str]:
    """Yield the file's JSON object in fragments, holding one item in memory at a time."""
    header = json.dumps(to_json(file.header))
    yield f'{{"file": {json.dumps(file.name)}, "header": {header}, "items": ['
    for index, item in enumerate(_read_items(file, only_round)):
        yield ", " * (index > 0) + json.dumps(to_json(item))
    trailer = json.dumps(to_json(file.trailer))
    yield f'], "trailer": {trailer}, "damage": {json.dumps(file.damage)}}}'
