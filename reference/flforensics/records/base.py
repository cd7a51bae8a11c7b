"""Names that every record uses."""

from collections.abc import Hashable
from enum import StrEnum
from typing import Annotated

from flforensics.errors import ForensicsError
from flforensics.wire.cose import Record
from flforensics.wire.schema import Id, Limit

MAX_CLIENTS = 65_536
MAX_VALIDATORS = 100
MAX_ROUNDS = 2**32 - 2
SECOND_US = 1_000_000
REGISTRY = "registry"

PARTY_PATTERN = "[a-z0-9][a-z0-9-]*"
Party = Annotated[str, Limit(1, 64, PARTY_PATTERN)]
# The end record takes the number after the last round.
Round = Annotated[int, Limit(1, MAX_ROUNDS + 1)]


class Role(StrEnum):
    AUTHORITY = "authority"
    REGISTRY = "registry"
    TIME = "time"
    WITNESS = "witness"
    VALIDATOR = "validator"
    ESCROW = "escrow"
    SERVER = "server"
    CLIENT = "client"
    AUDITOR = "auditor"
    INVESTIGATOR = "investigator"
    ADMIN = "admin"


class Level(StrEnum):
    PUBLIC = "public"
    AUDITOR = "auditor"
    INVESTIGATOR = "investigator"
    ADMIN = "admin"

    @property
    def is_private(self) -> bool:
        return self in (Level.INVESTIGATOR, Level.ADMIN)


class Reason(StrEnum):
    # A message is refused.
    MALFORMED = "malformed"
    UNKNOWN_RUN = "unknown_run"
    UNKNOWN_ROUND = "unknown_round"
    UNKNOWN_KEY = "unknown_key"
    BAD_SIGNATURE = "bad_signature"
    KEY_NOT_VALID = "key_not_valid"
    WRONG_SIGNER = "wrong_signer"
    NOT_INVITED = "not_invited"
    WRONG_OPENING = "wrong_opening"
    CLOCK_SKEW = "clock_skew"
    REPLAYED = "replayed"
    EQUIVOCATION = "equivocation"
    ROUND_CLOSED = "round_closed"
    TOO_EARLY = "too_early"
    OUT_OF_ORDER = "out_of_order"
    MISMATCH = "mismatch"
    NO_QUORUM = "no_quorum"
    AGAINST_POLICY = "against_policy"
    UNSIGNED = "unsigned"
    FORBIDDEN = "forbidden"
    TOO_LARGE = "too_large"
    TOO_SLOW = "too_slow"
    RATE_LIMITED = "rate_limited"
    # A client complains.
    WRONG_MODEL = "wrong_model"
    WRONG_DISPOSITION = "wrong_disposition"
    # A client's reply is refused or rejected.
    ERROR_REPLY = "error_reply"
    EMPTY_REPLY = "empty_reply"
    EXTRA_RECORDS = "extra_records"
    MISSING_METRIC = "missing_metric"
    NO_EVIDENCE = "no_evidence"
    DIGEST_MISMATCH = "digest_mismatch"
    METADATA_MISMATCH = "metadata_mismatch"
    BAD_SAMPLE_COUNT = "bad_sample_count"
    WRONG_NAMES = "wrong_names"
    WRONG_SHAPE = "wrong_shape"
    WRONG_DTYPE = "wrong_dtype"
    NON_FINITE = "non_finite"
    UNUSABLE = "unusable"
    # A valid update is excluded.
    SCREENED = "screened"
    NOT_AGGREGATED = "not_aggregated"
    ROUND_ABORTED = "round_aborted"


class RefusedError(ForensicsError):
    """A message breaks a rule of the protocol."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} ({self.reason})"


class RoundRecord(Record):
    """A record about one round of one run."""

    experiment: Id
    round: Round

    def claim(self) -> tuple[Hashable, Hashable] | None:
        """A question and its answer. Whoever signs two answers to one question equivocates.

        Most records answer "what is this round's record of this type?". `None` means that a
        party may sign any number of them.
        """
        return None, self
