"""Operations on whole evidence."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

from flforensics.audit import Audit, audit
from flforensics.errors import InputError
from flforensics.investigate.proofs import verify_proof
from flforensics.records.evidence import EvidenceFile
from flforensics.records.proof import InclusionProof


def audited(request: dict[str, Any]) -> Audit:
    files = [
        EvidenceFile.scan(f"file {index}", partial(io.BytesIO, bytes.fromhex(content)))
        for index, content in enumerate(request["files"])
    ]
    authority = bytes.fromhex(request["authority"])
    return audit(files, authority, request["replay"], request.get("not_before_us"))


def _audit(request: dict[str, Any]) -> dict[str, Any]:
    try:
        result = audited(request)
    except InputError as error:
        return {"refused": "unreadable", "message": str(error)}
    counts = {name: [ratio.good, ratio.total] for name, ratio in vars(result.metrics).items()}
    return result.to_json() | {"metrics": counts, "as_of_us": result.as_of_us}


def _proof(request: dict[str, Any]) -> dict[str, Any]:
    proof = InclusionProof.from_file(bytes.fromhex(request["proof"]))
    return verify_proof(proof, bytes.fromhex(request["authority"]))


OPERATIONS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "audit": _audit,
    "proof": _proof,
}
