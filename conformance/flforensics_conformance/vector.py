"""A vector: one request, and the answer that the specification requires."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# In the order in which an implementer needs them.
LEVELS = (
    "encoding",
    "signature",
    "merkle",
    "digest",
    "record",
    "registry",
    "witness",
    "validator",
    "proof",
    "audit",
    "aggregation",
    "replay",
    "sealed",
)


@dataclass(frozen=True)
class Attachment:
    """Bytes that are stored in a file of their own. `label` is a file name such as `server.flf`."""

    label: str
    data: bytes


@dataclass(frozen=True)
class Repeated:
    """Bytes too long to store: `unit`, again and again, cut to `length`."""

    unit: bytes
    length: int


@dataclass(frozen=True)
class Vector:
    """Values are JSON's, or `bytes`, `Attachment` or `Repeated`, which all travel as hex."""

    name: str  # says the defect, and is unique in its level
    rules: tuple[str, ...]
    negative: bool
    request: Mapping[str, Any]  # holds `op`
    expected: Mapping[str, Any]
    working: Mapping[str, Any] = field(default_factory=dict)  # seeds and intermediate bytes
