"""The specification's worked round, written from the run behind one vector."""

import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import cbor2

from flforensics.records.ledger import LedgerRow
from flforensics.wire import cose
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import sha256
from flforensics.wire.model import Model, model_digest
from flforensics.wire.schema import Struct, fields
from flforensics_conformance.generate.plain.cbor import cbor
from flforensics_conformance.generate.replay import EXAMPLE, example_run
from flforensics_conformance.generate.world.federation import EXPERIMENT, SERVER
from flforensics_conformance.generate.world.run import Run

CLIENT = "client-0"
INTRODUCTION = f"""\
# One round, byte by byte

This is round 1 of the vector `replay/{EXAMPLE}`, with one client and one validator. `make vectors`
writes this page. A map is shown one entry to a line: the key's byte, the value's bytes, and the
field's name. A nested record is shown by its string's head, with its type in place of its envelope.
"""


def _block(*rows: tuple[str, str | bytes]) -> str:
    lines = []
    for label, value in rows:
        parts = textwrap.wrap(value.hex() if isinstance(value, bytes) else value, 80)
        lines += [f"{label * (at == 0):14}{part}" for at, part in enumerate(parts)]
    return "```\n" + "\n".join(lines) + "\n```\n"


def _entries(struct: Struct) -> Iterator[str]:
    present = [f for f in fields(type(struct)) if vars(struct)[f.name] is not None]
    yield f"{0xA0 + len(present):02x}"
    for key, name, _, codec in present:
        value = vars(struct)[name]
        data = cbor(codec.write(value))
        if isinstance(value, Signed):
            parts = [f"{data[: -len(value.raw)].hex()} <{value.record.tag}>"]
        else:
            parts = textwrap.wrap(data.hex(), 68)
        told = f"{name} = {value}" if isinstance(value, int | str) else name
        yield f"{key:02x} {parts[0]:68}  {told}"
        yield from (f"   {part}" for part in parts[1:])


def _record(signed: Signed[Any], signer: str) -> str:
    closing = [f"id        {signed.id.hex()}", f"signature {signed.raw[-64:-32].hex()}"]
    lines = [*_entries(signed.record), "", *closing, f"          {signed.raw[-32:].hex()}"]
    return (
        f"The `{signed.record.tag}`, signed by `{signer}`:\n\n```\n" + "\n".join(lines) + "\n```\n"
    )


def _model(model: Model) -> str:
    ((name, tensor),) = model.items()
    data = tensor.tobytes()
    root = sha256(b"\0" + data)
    leaf = cbor([name, "float32", list(tensor.shape), root])
    hashed = cbor(["flf/1/model", 1, sha256(b"\0" + leaf)])
    rows = [("chunk", data), ("its root", root), ("leaf", leaf), ("hashed", hashed)]
    return _block(("values", str(tensor.tolist())), *rows, ("model digest", sha256(hashed)))


def _hashed(label: str, *values: Any) -> str:
    data = cbor([f"flf/1/{label}", *values])
    return _block(("hashed", data), ("digest", sha256(data)))


def _keys(run: Run) -> Iterator[tuple[str, str]]:
    for party in ("authority", *run.generations):
        yield party, f"seed   {run.seed(party).hex()}"
        yield "", f"public {run.public_key(party).hex()}"


def _sections(run: Run) -> Iterator[str]:
    def record(signer: str, *slot: str | int) -> str:
        return _record(run[slot], signer)

    yield INTRODUCTION
    yield "## Keys\n\nThe log enrols all but the authority's. Policy and charter follow.\n"
    yield _block(*_keys(run))
    yield "## Open\n\nThe initial model is one `float32` tensor, `weight` (ENC-10):\n"
    yield _model(run["output", 0])
    yield "Its layout (ENC-11):\n"
    yield _hashed("layout", ["weight"])
    yield record(SERVER, "opening", 1)
    opening = run["opening", 1]
    protected, _, payload, _ = cbor2.loads(opening.raw)
    yield "Every record is wrapped like this (ENC-4, ENC-5). Its id is `H` of the signed bytes.\n"
    signed_bytes = cose.to_be_signed(protected, payload)
    yield _block(
        ("protected", protected), ("signed bytes", signed_bytes), ("envelope", opening.raw)
    )
    yield record("time", "time-token", 1, "opening")
    yield record("witness", "admission", 1)
    yield "## Commit\n\nThe client's update:\n"
    yield _model(run["update", 1, CLIENT])
    yield "Its update digest (ENC-11), and the digests of its sample count and loss (ENC-12):\n"
    nonce = run["commitment", 1, CLIENT].record.nonce
    yield _hashed("update", nonce, model_digest(run["update", 1, CLIENT]))
    for hidden in (run[field, 1, CLIENT] for field in ("samples", "loss")):
        yield _hashed("private", hidden.field, hidden.salt, list(hidden.numbers), hidden.text)
    yield record(CLIENT, "commitment", 1, CLIENT)
    yield record("time", "time-token", 1, CLIENT)
    yield record("witness", "receipt", 1, CLIENT)
    yield "## Close\n\nThe tree has one leaf, so its root is `H(00 ‖ the receipt's id)`.\n"
    yield record("time", "time-token", 1, "close")
    yield record("witness", "manifest", 1)
    yield "## Dispose\n\nThe ledger starts from this hash (SRV-9):\n"
    yield _hashed("ledger", EXPERIMENT)
    yield "Its first two entries are `opened` and `disposed`:\n"
    for _, row in run.kept[SERVER][:2]:
        assert isinstance(row, LedgerRow)
        yield _block(("entry", row.entry), ("hash", row.hash))
    yield "The average of one update is that update. The third entry will hold this summary.\n"
    yield record(SERVER, "summary", 1)
    yield "## Anchor\n"
    yield record("time", "time-token", 1, "anchor")
    yield record(SERVER, "anchor", 1)
    yield record("witness", "endorsement", 1)
    yield record("validator-0", "vote", 1, "validator-0")
    yield "Anchor, token, endorsement and vote make the certificate, and the round is final.\n"


def page() -> str:
    return "\n".join(_sections(example_run()))


if __name__ == "__main__":
    sys.stdout.buffer.write(page().encode())
