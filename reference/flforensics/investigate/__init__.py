"""Questions about a run, answered from its authentic records. See `docs/auditing.md`.

Each function that takes evidence files audits them as it goes, and returns that audit with its
answer: an answer is only as good as the verdict beside it.
"""

from flforensics.investigate.deployed import ModelMatch, digest_of_file, match_model
from flforensics.investigate.inquiry import Inquiry, inquire
from flforensics.investigate.lineage import ClientTrace, ModelTrace, trace_client, trace_model
from flforensics.investigate.proofs import make_proof, verify_proof
from flforensics.investigate.recovery import Lost, Recovery, lost_pairs, recover, write_recovery

__all__ = [
    "ClientTrace",
    "Inquiry",
    "Lost",
    "ModelMatch",
    "ModelTrace",
    "Recovery",
    "digest_of_file",
    "inquire",
    "lost_pairs",
    "make_proof",
    "match_model",
    "recover",
    "trace_client",
    "trace_model",
    "verify_proof",
    "write_recovery",
]
