"""An inclusion proof: one update was witnessed, used and anchored."""

from typing import Annotated

from flforensics.errors import DecodeError
from flforensics.records.anchors import Certificate
from flforensics.records.base import MAX_VALIDATORS
from flforensics.records.ledger import Disposition
from flforensics.records.registry import Charter, KeyStatement, Policy
from flforensics.records.rounds import Witnessed
from flforensics.wire import cbor
from flforensics.wire.cose import Signed
from flforensics.wire.schema import Digest, Limit, Struct, Uint

PROOF_VERSION = 1
MAX_PROOF_BYTES = 2**20
_MAGIC = b"FL-Forensics proof "
SIGNATURE = cbor.encode(_MAGIC + b"%d" % PROOF_VERSION)


class LeafPath(Struct):
    """An RFC 9162 inclusion path. The tree's size and root are the anchor's."""

    index: Uint
    siblings: Annotated[tuple[Digest, ...], Limit(0, 32)]


class InclusionProof(Struct):
    """A proof file is the byte string 'FL-Forensics proof 1', followed by this."""

    keys: Annotated[tuple[Signed[KeyStatement], ...], Limit(1, MAX_VALIDATORS + 5)]
    policy: Signed[Policy]
    charter: Signed[Charter]
    witnessed: Witnessed
    receipt_path: LeafPath
    disposition: Disposition
    disposition_path: LeafPath
    certificate: Certificate

    def to_file(self) -> bytes:
        return SIGNATURE + self.encode()

    @classmethod
    def from_file(cls, data: bytes) -> "InclusionProof":
        if not data.startswith(_MAGIC, 1) or len(data) > MAX_PROOF_BYTES:
            raise DecodeError("this is not an inclusion proof")
        if not data.startswith(SIGNATURE):
            raise DecodeError("the proof is in a format that this version cannot read")
        return cls.decode(data[len(SIGNATURE) :])
