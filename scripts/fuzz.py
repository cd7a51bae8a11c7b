"""Coverage-guided fuzzing of the record and evidence-file decoders, starting from the vectors.

Arguments go to libFuzzer, as in `python scripts/fuzz.py -max_total_time=600`.
"""

import io
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["flforensics"]):
    from flforensics.errors import DecodeError, InputError
    from flforensics.records.evidence import SIGNATURE, EvidenceFile, Item
    from flforensics.records.ledger import LedgerEntry, LedgerRow
    from flforensics.records.proof import InclusionProof
    from flforensics.wire import cose, sealed
    from flforensics_conformance.adapter.wire import RULES, content

from flforensics_conformance.suite import VECTORS, load

OUT = Path(__file__).resolve().parents[1] / "build/fuzz"
LONGEST = 16_384
STRUCTS = list(RULES.values())
ENVELOPE, PROOF, FILE = range(len(STRUCTS), len(STRUCTS) + 3)


def read_file(data: bytes) -> None:
    file = EvidenceFile.scan("input", partial(io.BytesIO, SIGNATURE + data))
    for item in file.items():
        if isinstance(item, Item) and isinstance(item.body, LedgerRow):
            with suppress(DecodeError):
                assert LedgerEntry.decode(item.body.entry).encode() == item.body.entry


def decode(data: bytes) -> None:
    """The first byte picks the decoder. Whatever decodes must encode to the same bytes."""
    kind, rest = int.from_bytes(data[:1]), data[1:]
    with suppress(DecodeError, InputError):
        if kind < ENVELOPE:
            assert STRUCTS[kind].decode(rest).encode() == rest
        elif kind == ENVELOPE:
            assert cose.parse(rest, cose.Record).record.encode() in rest
        elif kind == PROOF:
            InclusionProof.from_file(rest)
        elif kind == FILE:
            read_file(rest)
        else:
            sealed.unsealed("input", io.BytesIO(sealed.SIGNATURE + rest), lambda _: None)


def seeds() -> list[bytes]:
    kinds = {cls.tag: index for index, cls in enumerate(STRUCTS)}
    found = []
    for request in (case.request for case in load(levels=["record"]) if not case.negative):
        found.append(bytes([kinds.get(request["rule"], ENVELOPE)]) + content(request))
    for path in (VECTORS / "files").iterdir():
        if path.suffix == ".flf":
            found.append(bytes([FILE]) + path.read_bytes().removeprefix(SIGNATURE))
        elif path.name.startswith("proof"):
            found.append(bytes([PROOF]) + path.read_bytes())
    return [seed for seed in found if len(seed) <= LONGEST]


if __name__ == "__main__":
    (corpus := OUT / "corpus").mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    limits = [f"-max_len={LONGEST}", "-timeout=5", f"-artifact_prefix={OUT}/"]
    atheris.Setup([sys.argv[0], *limits, *sys.argv[1:], str(corpus)], decode)
    atheris.Fuzz()
