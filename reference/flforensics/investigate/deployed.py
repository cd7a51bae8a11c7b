"""Is a deployed model the anchored output of a round?"""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from flforensics.investigate.inquiry import Inquiry


class Match(StrEnum):
    ANCHORED = "anchored"
    UNANCHORED = "unanchored"  # only a summary that is not final names it
    INITIAL = "initial"
    NONE = "none"
    UNKNOWN = "unknown"  # no round shown made it, but not every round is shown


@dataclass(frozen=True)
class ModelMatch:
    digest: str
    match: Match
    rounds: list[int]
    is_final: bool  # the model that a completed run ends with


def digest_of_file(path: Path) -> bytes:
    """The model digest of a safetensors file, an npz archive or a torch state dict."""
    # These need NumPy, which would double the time of a small audit.
    from flforensics.investigate.weights import read_model
    from flforensics.wire.model import model_digest

    return model_digest(read_model(path))


def match_model(inquiry: Inquiry, digest: bytes) -> ModelMatch:
    """Find the rounds that made the model `digest`. One that only passed it on did not make it."""
    if inquiry.is_initial_model(digest):
        return ModelMatch(digest.hex(), Match.INITIAL, [], is_final=False)
    outputs = [o for o in inquiry.outputs.values() if o.model == digest and o.changed]
    if rounds := [output.round for output in outputs if output.anchored]:
        coverage = inquiry.audit.coverage
        is_completed = inquiry.is_whole and coverage.status == "completed"
        is_final = is_completed and coverage.final_model == digest.hex()
        return ModelMatch(digest.hex(), Match.ANCHORED, rounds, is_final)
    match = Match.UNANCHORED if outputs else Match.NONE if inquiry.is_whole else Match.UNKNOWN
    return ModelMatch(digest.hex(), match, [output.round for output in outputs], is_final=False)
