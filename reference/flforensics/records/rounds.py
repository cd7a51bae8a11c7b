"""Steps 1 to 4: opening, commitment, receipt and manifest."""

from collections.abc import Hashable
from itertools import pairwise
from typing import Annotated

from flforensics.errors import DecodeError
from flforensics.records.base import MAX_CLIENTS, Party, Reason, Role, RoundRecord
from flforensics.records.private import Disclosure
from flforensics.wire.cose import Signed
from flforensics.wire.schema import Digest, Id, Limit, Struct, Uint

MAX_BATCH = 1024
Subjects = Annotated[tuple[Digest, ...], Limit(1, MAX_BATCH)]


class TimeToken(RoundRecord, author=Role.TIME):
    """Each subject existed at `time_us`."""

    subjects: Subjects
    time_us: Uint

    def claim(self) -> None:
        return None


class Opening(RoundRecord, author=Role.SERVER):
    max_bytes = 8 << 20

    base_model: Digest
    layout: Digest
    invited: Annotated[tuple[Party, ...], Limit(0, MAX_CLIENTS)]
    deadline_us: Uint
    nonce: Id  # so that nobody can have the opening's id stamped before it is signed

    def check(self) -> None:
        if any(first >= second for first, second in pairwise(self.invited)):
            raise DecodeError("invited clients must be sorted and different")


class Admission(RoundRecord, author=Role.WITNESS):
    """The witness's countersignature on an opening, with all that a client needs from it."""

    opening: Digest
    base_model: Digest
    layout: Digest
    registry_position: Uint
    registry_head: Digest
    token: Digest
    opened_us: Uint
    deadline_us: Uint


class Opened(Struct):
    opening: Signed[Opening]
    admission: Signed[Admission]


class Commitment(RoundRecord, author=Role.CLIENT):
    client: Party
    opening: Digest
    base_model: Digest
    update: Digest
    nonce: Id
    samples: Digest
    loss: Digest | None
    sequence: Uint
    time_us: Uint

    def claim(self) -> tuple[Hashable, Hashable]:
        return self.opening, self.update


class Receipt(RoundRecord, author=Role.WITNESS):
    client: Party
    commitment: Digest
    envelope: Digest  # of the commitment's bytes, so that its signature is witnessed too
    token: Digest
    time_us: Uint

    def claim(self) -> tuple[Hashable, Hashable]:
        return self.client, self


class Witnessed(Struct):
    commitment: Signed[Commitment]
    receipt: Signed[Receipt]


class Submission(Struct):
    """What a client sends to the server beside its update."""

    witnessed: Witnessed
    samples: Disclosure
    loss: Disclosure | None


class Manifest(RoundRecord, author=Role.WITNESS):
    admission: Digest
    size: Uint
    root: Digest
    token: Digest
    closed_us: Uint


class CloseRequest(RoundRecord, author=Role.SERVER):
    pass


class Refusal(RoundRecord, author=Role.WITNESS):
    """A commitment was refused. It names a client only if that client's signature held."""

    client: Party | None
    reason: Reason
    envelope: Digest

    def claim(self) -> None:
        return None


class Complaint(RoundRecord, author=Role.CLIENT):
    client: Party
    reason: Reason
    subject: Digest

    def claim(self) -> None:
        return None
