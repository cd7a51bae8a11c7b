"""Evidence files: a header, a custodian's items in round order, and its signed trailer."""

import hashlib
import io
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, cast

from flforensics.errors import DecodeError, InputError, LimitError
from flforensics.records.access import Decision
from flforensics.records.anchors import Certificate
from flforensics.records.base import Level, Party, Role, RoundRecord
from flforensics.records.ledger import LedgerRow
from flforensics.records.private import Disclosure
from flforensics.records.registry import RegistryEvent
from flforensics.records.retention import Owner, Retained, TensorInfo
from flforensics.records.rounds import Opening, Witnessed
from flforensics.wire import cbor, cose
from flforensics.wire.cose import Record, Signed
from flforensics.wire.frames import frame_head, read_frames
from flforensics.wire.hashing import CHUNK_BYTES
from flforensics.wire.schema import Digest, Id, Struct, Text, Uint

FORMAT_VERSION = 1
_MAGIC = b"FL-Forensics evidence "
SIGNATURE = cbor.encode(_MAGIC + b"%d" % FORMAT_VERSION)

# FILE-7. The densest content is one-byte tensors, at 13 bytes or more for each frame.
FREE_FRAMES, MIN_BYTES_PER_FRAME = 4096, 12
MAX_UNDECODABLE_COUNT, MAX_UNDECODABLE_BYTES = 256, 1 << 20
# An update has three disclosures and one retained item, and a refused reply has one disclosure.
FREE_PRIVATE_ITEMS, PRIVATE_ITEMS_PER_RECORD = 16_384, 4
MAX_NAMES = 1 << 20
MAX_SHAPE_PRODUCT = 1 << 48


class Header(Struct):
    experiment: Id
    custodian: Party
    role: Role


class Kept(Struct):
    record: Signed[RoundRecord | RegistryEvent | Decision]


Body = Kept | Witnessed | LedgerRow | Certificate | Disclosure | Retained


class Item(Struct):
    round: Uint  # 0 in the registry's file
    body: Body


class Trailer(Record, author="custodian"):
    level: Level
    content: Digest
    registry_length: Uint
    time_us: Uint
    tool: Text
    recipient: Party | None = None
    access: Digest | None = None  # the id of the decision that granted this export


def frame_bytes(size: int) -> int:
    return size + len(frame_head(size))


@dataclass(frozen=True)
class Located:
    """Where in its file a retained model's chunks start.

    The tensor list stays encoded: decoded, it takes about 40 times the memory, and an audit holds
    one for each update of a round.
    """

    round: int
    owner: Owner
    client: str | None
    encoded_item: bytes
    offset: int

    @property
    def retained(self) -> Retained:
        """The `retained` item, decoded on each access."""
        return cast(Retained, Item.decode(self.encoded_item).body)

    @staticmethod
    def span_bytes(tensor: TensorInfo) -> int:
        whole, rest = divmod(tensor.size_bytes, CHUNK_BYTES)
        return whole * frame_bytes(CHUNK_BYTES) + (frame_bytes(rest) if rest else 0)


def write_evidence(
    stream: IO[bytes],
    header: Header,
    items: Iterable[bytes],
    sign_trailer: Callable[[bytes], Signed[Trailer]],
) -> None:
    content = hashlib.sha256()

    def write(frame: bytes) -> None:
        content.update(frame)
        stream.write(frame)

    write(SIGNATURE)
    write(cbor.encode(header.encode()))
    for item in items:
        write(cbor.encode(item))
    stream.write(cbor.encode(sign_trailer(content.digest()).raw))


class TruncatedReadError(LimitError):
    """A file's remaining items are not read, since too many before them are undecodable."""


class UndecodableCounter:
    """Counts undecodable values, to bound the time that one file can make a reader waste."""

    def __init__(self) -> None:
        self._count = self._size_bytes = 0

    def add(self, size_bytes: int) -> None:
        """Count one value of `size_bytes`.

        Raises:
            LimitError: The values so far exceed either limit of FILE-7.
        """
        self._count += 1
        self._size_bytes += size_bytes
        if self._count > MAX_UNDECODABLE_COUNT or self._size_bytes > MAX_UNDECODABLE_BYTES:
            raise LimitError(
                f"too much is undecodable (count {self._count}, {self._size_bytes} bytes; "
                f"the limits are {MAX_UNDECODABLE_COUNT} and {MAX_UNDECODABLE_BYTES} bytes)"
            )


@dataclass(frozen=True, eq=False)
class EvidenceFile:
    """A file whose framing has been read once. Nothing in it is trusted yet."""

    name: str
    open: Callable[[], IO[bytes]]
    header: Header
    item_count: int
    content: bytes
    trailer: Signed[Trailer] | None
    damage: str | None

    @classmethod
    def scan(cls, name: str, open_: Callable[[], IO[bytes]]) -> "EvidenceFile":
        """Read a file's framing. `content` hashes every whole frame but the trailer.

        Raises:
            InputError: The file is not evidence, has no header, or has too many frames (FILE-7).
        """
        with open_() as stream:
            start = stream.read(len(SIGNATURE))
            if start != SIGNATURE:
                other_version = start[1:].startswith(_MAGIC) and start[-1:].isdigit()
                kind = "in a format this version cannot read" if other_version else "not evidence"
                raise InputError(f"{name} is {kind}")
            frames = read_frames(stream)
            try:
                head, last = next(frames, (b"", b""))
                header = Header.decode(last)
            except DecodeError as error:
                raise InputError(f"{name} has no readable header: {error}") from error
            content, count, trailer, damage = hashlib.sha256(start), 0, None, None
            size = 0
            try:
                for frame in frames:
                    content.update(head)
                    content.update(last)
                    head, last = frame
                    count += 1
                    size += len(head) + len(last)
                    if (count - FREE_FRAMES) * MIN_BYTES_PER_FRAME > size:
                        raise InputError(
                            f"{name} is refused: it has {count} frames in {size} bytes; the limit "
                            f"is {FREE_FRAMES}, and one more for each {MIN_BYTES_PER_FRAME} bytes"
                        )
                trailer = cose.parse(last, Trailer)
                count -= 1
            except DecodeError as error:
                damage = f"it does not end in a trailer ({error})"
        if trailer is None:
            content.update(head)
            content.update(last)
        if trailer is not None and trailer.record.content != content.digest():
            damage = "its content is not what its trailer signs"
        return cls(name, open_, header, count, content.digest(), trailer, damage)

    @property
    def level(self) -> Level:
        return self.trailer.record.level if self.trailer else Level.AUDITOR

    def items(self) -> Iterator[Item | DecodeError]:
        """Every item, without the chunks that follow a retained model."""
        return (item for item, _ in self.placed_items())

    def placed_items(self) -> Iterator[tuple[Item | DecodeError, Located | None]]:
        """Yield each item, with its location if it is a retained model.

        After too many undecodable items, the last error is a `TruncatedReadError`.

        Raises:
            InputError: The file has too many disclosures and retained items (FILE-7).
        """
        undecodable = UndecodableCounter()
        is_authority = self.header.role is Role.AUTHORITY
        private_count, private_limit = 0, MAX_NAMES if is_authority else FREE_PRIVATE_ITEMS
        with self.open() as stream:
            frames, left = read_frames(stream), self.item_count
            next(frames), next(frames)
            while left > 0:
                frame = next(frames, (b"", b""))[1]
                item, located, size_bytes = _decode_item(frame), None, len(frame)
                if isinstance(item, Item) and isinstance(body := item.body, Retained):
                    located = Located(item.round, body.owner, body.client, frame, stream.tell())
                del frame  # it may have 64 MiB, which the item has copied
                left -= 1
                if isinstance(item, DecodeError):
                    try:
                        undecodable.add(size_bytes)
                    except LimitError as error:
                        yield TruncatedReadError(f"{item}. The rest is not read: {error}"), None
                        return
                elif type(item.body) not in (Disclosure, Retained):
                    private_limit += PRIVATE_ITEMS_PER_RECORD * _count_records(item.body)
                elif (private_count := private_count + 1) > private_limit:
                    raise InputError(
                        f"{self.name} is refused: it has more than {private_limit} disclosures "
                        "and retained items, which is the limit for the records before them"
                    )
                elif isinstance(item.body, Retained):
                    left -= sum(tensor.chunks for tensor in item.body.tensors)
                    if left < 0 or not _pass_chunks(stream, item.body):
                        yield DecodeError("a retained model is not followed by its chunks"), None
                        return
                yield item, located


def _count_records(body: Body) -> int:
    """An opening stands for its clients' ledger rows, which a round has only once it is closed."""
    opening = body.record.of(Opening) if isinstance(body, Kept) else None
    return 1 + len(opening.record.invited) if opening else 1


def _decode_item(frame: bytes) -> Item | DecodeError:
    try:
        item = Item.decode(frame)
    except DecodeError as error:
        return DecodeError(str(error))  # a traceback would keep the decoded values in memory
    # A zero dimension makes a tensor empty, so that its chunks do not bound the other dimensions.
    for tensor in item.body.tensors if isinstance(item.body, Retained) else ():
        if math.prod(filter(None, tensor.shape)) > MAX_SHAPE_PRODUCT:
            return DecodeError(f"a tensor's dimensions multiply to more than {MAX_SHAPE_PRODUCT}")
    return item


def _pass_chunks(stream: IO[bytes], retained: Retained) -> bool:
    """Reads only each frame's head. False at the first that is not of its chunk's size."""
    for tensor in retained.tensors:
        for start in range(0, tensor.size_bytes, CHUNK_BYTES):
            size = min(CHUNK_BYTES, tensor.size_bytes - start)
            head = frame_head(size)
            if stream.read(len(head)) != head:
                return False
            stream.seek(size, io.SEEK_CUR)
    return True
