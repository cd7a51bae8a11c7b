"""A run's evidence files, open to change until they are written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from flforensics.records.base import REGISTRY, Level, Role
from flforensics.records.evidence import Body, Header, Item, Kept, Trailer
from flforensics.records.retention import Dtype, Owner, Retained, TensorInfo
from flforensics.wire import cbor
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import sha256
from flforensics.wire.model import Model, dtype_name
from flforensics_conformance.generate.world.edits import changed
from flforensics_conformance.generate.world.federation import (
    AUTHORITY,
    EXPERIMENT,
    SERVER,
    WITNESS,
    spoiled,
)
from flforensics_conformance.generate.world.run import Run, at_us
from flforensics_conformance.vector import Attachment

MAGIC = b"FL-Forensics evidence 1"
VALIDATOR = "validator-0"
REQUIRED = (REGISTRY, SERVER, WITNESS, VALIDATOR)


@dataclass
class Entry:
    """An item and the chunks that follow it. A body of bytes is a frame's whole content."""

    round: int
    body: Body | bytes
    chunks: list[bytes] = field(default_factory=list)

    @property
    def kind(self) -> str:
        body = self.body.record.record if isinstance(self.body, Kept) else self.body
        return "bytes" if isinstance(body, bytes) else body.tag

    def frames(self) -> Iterator[bytes]:
        yield self.body if isinstance(self.body, bytes) else Item(self.round, self.body).encode()
        yield from self.chunks


@dataclass
class Draft:
    header: Header
    entries: list[Entry]
    trailer: Trailer
    key: str
    is_spoiled: bool = False
    finish: Callable[[list[bytes]], list[bytes]] = list  # on the encoded frames


def retained(number: int, owner: Owner, client: str | None, model: Model) -> Entry:
    tensors = tuple(TensorInfo(n, Dtype(dtype_name(t)), t.shape) for n, t in model.items())
    chunks = [tensor.tobytes() for tensor in model.values()]
    return Entry(number, Retained(owner, client, tensors), chunks)


class Bundle:
    def __init__(self, run: Run, *custodians: str) -> None:
        self.run, self.drafts = run, dict[str, Draft]()
        self.authority = run.public_key(AUTHORITY)
        for custodian in custodians or REQUIRED:
            self.file(custodian)
        # The other validators of a quorum lag, so that a vector has only one file of certificates.
        for name in run.terms.validators[1 : run.terms.quorum] if VALIDATOR in self.drafts else ():
            if name not in self.drafts:
                self.file(name).set(name, entries=[])

    def withhold(self, *labels: str) -> Self:
        for label in labels:
            del self.drafts[label]
        return self

    def file(self, custodian: str, label: str | None = None) -> Self:
        run, role = self.run, Role(custodian.partition("-")[0])
        log: list[tuple[int, Body]] = [(0, Kept(event)) for event in run.events]
        entries = [Entry(*each) for each in (log if role is Role.REGISTRY else run.kept[custodian])]
        trailer = Trailer(Level.AUDITOR, bytes(32), run.length, at_us(10), "vectors")
        header = Header(EXPERIMENT, custodian, role)
        self.drafts[label or custodian] = Draft(header, entries, trailer, custodian)
        return self

    def add(self, custodian: str, number: int, *things: Signed[Any] | Body | bytes | Entry) -> Self:
        """After the last item of that round or an earlier one."""
        entries = self.drafts[custodian].entries
        at = sum(entry.round <= number for entry in entries)
        bodies = (Kept(thing) if isinstance(thing, Signed) else thing for thing in things)
        entries[at:at] = [b if isinstance(b, Entry) else Entry(number, b) for b in bodies]
        return self

    def places(self, custodian: str, number: int, kind: str | None = None) -> list[int]:
        entries = enumerate(self.drafts[custodian].entries)
        found = [at for at, e in entries if e.round == number and kind in (None, e.kind)]
        if not found:
            raise ValueError(f"the file of {custodian} has no {kind} in round {number}")
        return found

    def drop(
        self, custodian: str, number: int, kind: str | None = None, index: int | None = None
    ) -> Self:
        places = self.places(custodian, number, kind)
        for at in reversed(places if index is None else [places[index]]):
            del self.drafts[custodian].entries[at]
        return self

    def drop_rounds(self, *numbers: int) -> Self:
        for draft in self.drafts.values():
            draft.entries = [entry for entry in draft.entries if entry.round not in numbers]
        return self

    def entry(self, custodian: str, number: int, kind: str, index: int = 0) -> Entry:
        return self.drafts[custodian].entries[self.places(custodian, number, kind)[index]]

    def alter(
        self, custodian: str, number: int, kind: str, index: int = 0, /, **fields: Any
    ) -> Self:
        entry = self.entry(custodian, number, kind, index)
        entry.body = changed(entry.body, **fields)
        return self

    def swap(self, custodian: str, number: int, kind: str, first: int, second: int) -> Self:
        one, other = (self.entry(custodian, number, kind, index) for index in (first, second))
        one.body, other.body = other.body, one.body
        return self

    def set(self, label: str, **parts: Any) -> Self:
        vars(self.drafts[label]).update(parts)
        return self

    def header(self, label: str, **fields: Any) -> Self:
        return self.set(label, header=changed(self.drafts[label].header, **fields))

    def trailer(self, *labels: str, **fields: Any) -> Self:
        """Of every file, if none is named."""
        for label in labels or self.drafts:
            self.set(label, trailer=changed(self.drafts[label].trailer, **fields))
        return self

    def cut_log(self, length: int) -> Self:
        """As if the registry's file were older than the others."""
        del self.drafts[REGISTRY].entries[length:]
        return self.trailer(REGISTRY, registry_length=length)

    def _write(self, draft: Draft) -> bytes:
        items = (frame for entry in draft.entries for frame in entry.frames())
        frames = [cbor.encode(frame) for frame in (MAGIC, draft.header.encode(), *items)]
        trailer = self.run.sign(draft.key, draft.trailer.replace(content=sha256(b"".join(frames))))
        trailer = spoiled(trailer) if draft.is_spoiled else trailer
        return b"".join(draft.finish([*frames, cbor.encode(trailer.raw)]))

    def attachments(self) -> list[Attachment]:
        return [Attachment(f"{label}.flf", self._write(d)) for label, d in self.drafts.items()]
