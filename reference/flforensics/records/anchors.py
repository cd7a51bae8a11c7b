"""Step 6: anchors, votes and finality."""

from collections.abc import Hashable
from typing import Annotated

from flforensics.records.base import MAX_VALIDATORS, Role, RoundRecord
from flforensics.records.ledger import End, Summary
from flforensics.records.rounds import TimeToken
from flforensics.wire import merkle
from flforensics.wire.cose import Signed
from flforensics.wire.schema import Digest, Limit, Struct, Uint


class RoundHead(Struct):
    """Tree heads, so that one receipt or disposition can be proved without the others."""

    manifest: Digest
    receipts: Uint
    receipts_root: Digest
    dispositions: Uint
    dispositions_root: Digest


class Anchor(RoundRecord, author=Role.SERVER):
    seal: Digest  # the round's summary, or the end record
    head: RoundHead | None
    token: Digest
    previous: Digest
    rfc3161: Annotated[bytes, Limit(1, 32_768)] | None = None

    @property
    def subjects(self) -> tuple[bytes, ...]:
        return token_subjects(self.seal, self.head)


def disposition_hashes(summary: Summary) -> list[bytes]:
    return [merkle.leaf_hash(disposition.encode()) for disposition in summary.dispositions]


def round_head(seal: Summary | End) -> RoundHead | None:
    if isinstance(seal, End):
        return None
    manifest, hashes = seal.manifest, disposition_hashes(seal)
    receipts = (manifest.id, manifest.record.size, manifest.record.root)
    return RoundHead(*receipts, len(hashes), merkle.root(hashes))


def token_subjects(seal: bytes, head: RoundHead | None) -> tuple[bytes, ...]:
    return (seal,) if head is None else (seal, head.manifest)


class Endorsement(RoundRecord, author=Role.WITNESS):
    """The witness's countersignature on a round's only proposal."""

    anchor: Digest
    registry_position: Uint


class Proposal(Struct):
    anchor: Signed[Anchor]
    token: Signed[TimeToken]
    endorsement: Signed[Endorsement]


class Vote(RoundRecord, author=Role.VALIDATOR):
    anchor: Digest
    time_us: Uint

    def claim(self) -> tuple[Hashable, Hashable]:
        return None, self.anchor


class Certificate(Struct):
    proposal: Proposal
    votes: Annotated[tuple[Signed[Vote], ...], Limit(1, MAX_VALIDATORS)]
