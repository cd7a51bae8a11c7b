"""What the report says to a reader who has not seen the specification."""

from typing import NamedTuple

from flforensics.audit import Strength, Verdict
from flforensics.investigate.grid import State
from flforensics.records.registry import Action


class Legend(NamedTuple):
    symbol: str
    label: str
    colour: str


STATES = {
    State.NOT_INVITED: Legend("", "Not invited", "#ffffff"),
    State.USED: Legend("•", "Used", "#cde8d4"),
    State.ABSENT: Legend("○", "Invited, but no update was witnessed", "#d9dde2"),
    State.EXCLUDED: Legend("E", "Valid, but excluded", "#b5d3f5"),
    State.REFUSED: Legend("N", "Not accepted by the witness", "#d9c5f0"),
    State.REJECTED: Legend("R", "Rejected by the server as invalid", "#c0a2e6"),
    State.NOT_RECEIVED: Legend("?", "Witnessed, but the server says it never arrived", "#ffe08a"),
    State.UNACCOUNTED: Legend("!", "Witnessed, but not in the server's summary", "#f4a6a0"),
    State.UNBACKED: Legend("+", "In the server's summary, without a valid receipt", "#f08c84"),
}
HEADLINES = {
    Verdict.VERIFIED: "the records of this training run hold up",
    Verdict.UNRESOLVED: "this evidence does not settle what happened",
    Verdict.VIOLATED: "the records of this training run do not hold up",
}
NEXT_STEPS = {
    Verdict.VERIFIED: "This does not show that the model is good, or that its training data were.",
    Verdict.UNRESOLVED: "Ask for what is missing, or for each side's account, and audit again.",
    Verdict.VIOLATED: "Keep the evidence, and do not rely on the model until this is explained.",
}
SCOPES = {
    "anchors": "Only the public seals on the rounds were checked, not the records behind them.",
    "records": "The signed records were checked. Only a full replay checks the arithmetic.",
    "computation": "The signed records were checked, and every round's arithmetic was recomputed.",
}
STRENGTHS = {
    Strength.PROVEN: (
        "Proven",
        "The party named signed something that an honest party never signs.",
    ),
    Strength.ALTERED: (
        "Altered",
        "A file contradicts signed evidence. This shows who kept the file, not who changed it.",
    ),
    Strength.DISPUTED: ("Disputed", "Accounts conflict or a deadline passed. No fault is shown."),
    Strength.MISSING: ("Missing", "Required evidence was not supplied. No fault is shown."),
    Strength.STATISTICAL: ("Warning only", "A statistical hint. It does not affect the verdict."),
}
ACTIONS = {
    Action.ENROLL: "Key registered",
    Action.ROTATE: "Replaced by a new key",
    Action.REVOKE: "Key revoked",
    Action.LOST: "Key reported lost",
}
METRICS = {
    "lcr": "Expected entries that the server's ledger has",
    "hcir_local": "Ledger entries that link up with each other",
    "hcir_external": "Agreement between the ledger and the witness",
    "bcs": "Rounds whose records match their anchor",
    "eas": "Expected records that are present and authentic",
}

_SIGNED = (
    "No outage or delay causes this. Faulty software, a restored old backup or a stolen key could; "
    "the signature is the party's all the same."
)
_STORAGE = "A failing disk, an interrupted copy or a bad restore. Ask for a fresh export."
_EARLY = "The files were exported before the run had finished, or one was left out by mistake."
_REPLAY = "Faulty software or hardware, or other software than the run's charter declares."

# By a finding's code: a title, and what could explain it without bad intent.
RULES = {
    "file_missing": ("A required file was not supplied", "It was left out, or is out of date."),
    "file_damaged": ("A file is not as its keeper signed it", _STORAGE),
    "registry_broken": ("The register of keys is broken", _STORAGE),
    "registry_short": (
        "The register of keys does not cover this run",
        "It was exported too early, or the audit was given the wrong authority's key.",
    ),
    "record_invalid": ("A file holds a record that is not authentic", _STORAGE),
    "equivocation": ("A party signed two conflicting records", _SIGNED),
    "key_compromised": (
        "A key that was reported stolen was used",
        "Its rightful owner may have made the signature.",
    ),
    "admission_improper": ("The witness opened a round against the rules", _SIGNED),
    "receipt_improper": ("The witness gave a receipt against the rules", _SIGNED),
    "manifest_improper": ("The witness closed a round against the rules", _SIGNED),
    "receipt_unlisted": ("The witness left a receipt off its own list", _SIGNED),
    "receipts_altered": ("The witness's stored receipts were changed", _STORAGE),
    "record_deleted": ("Records were deleted", _STORAGE),
    "record_missing": ("Records of a round were not supplied", _EARLY),
    "lineage_broken": ("A round did not start from the model before it", _SIGNED),
    "receipt_omitted": ("The server left out an update that was witnessed", _SIGNED),
    "receipt_invented": ("The server listed an update never witnessed, or one twice", _SIGNED),
    "update_reweighted": ("The server changed an update's owner or weight", _SIGNED),
    "screening_abused": ("The server broke the rules for excluding updates", _SIGNED),
    "summary_invalid": ("The server's summary of a round breaks the rules", _SIGNED),
    "ledger_contradicts": ("The server's ledger contradicts its own summary", _SIGNED),
    "ledger_altered": ("The server's ledger was changed after it was signed", _STORAGE),
    "anchor_contradicts": ("The server anchored something other than its records", _SIGNED),
    "end_contradicts": ("The server contradicted itself on how the run ended", _SIGNED),
    "certificate_invalid": ("The validators' approval of a round is not valid", _STORAGE),
    "anchor_missing": ("A round has no final anchor", f"Validators were unreachable. Or: {_EARLY}"),
    "end_missing": ("The run has no signed end", "It is still going, or the server crashed."),
    "anchor_late": ("A round was anchored late", "An outage of the server, network or validators."),
    "vote_stray": (
        "A validator voted for an unknown anchor",
        "The witness may have shown it that anchor.",
    ),
    "update_disputed": (
        "The server says that a witnessed update did not arrive intact",
        "The client crashed or the network failed after the receipt was given.",
    ),
    "clock_disputed": ("The server's time does not fit the trusted time", "Its clock was wrong."),
    "complaint": (
        "A client lodged a signed complaint",
        "A message was lost or damaged on the way, or the client is mistaken.",
    ),
    "client_flagged": (
        "An update looked unusual",
        "An honest client whose data differ from the others' is often flagged.",
    ),
    "retention_gap": ("Data that the server had to keep are absent", _STORAGE),
    "retained_altered": ("A stored update or model is not the signed one", _STORAGE),
    "replay_unavailable": (
        "The arithmetic could not be recomputed",
        "The export has no updates at this level, or the auditor lacks the strategy's software.",
    ),
    "rejection_false": ("The server misjudged whether an update was valid", _REPLAY),
    "flag_false": ("The server's warning is not what the detector gives", _REPLAY),
    "aggregation_false": ("The model is not the result of the updates used", _REPLAY),
    "plan_broken": (
        "The server invited fewer clients than its plan requires",
        "Faulty software, or a strategy that does not enforce its own minimum.",
    ),
    "erasure_pending": (
        "An erasure was ordered, and is not shown to be carried out",
        "The custodian has not yet run the erasure, or was interrupted.",
    ),
}


def explain(code: str, strength: Strength) -> tuple[str, str]:
    """A rule that has no words of its own gets those of its strength."""
    general = {Strength.PROVEN: _SIGNED, Strength.ALTERED: _STORAGE, Strength.MISSING: _EARLY}
    title = code.replace("_", " ").capitalize()
    return RULES.get(code, (title, general.get(strength, "An outage would look the same.")))
