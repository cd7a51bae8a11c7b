"""Inclusion proofs (PRF-1 to PRF-6). Each is for the second of three clients in round 1."""

from collections.abc import Iterator
from typing import Any

from flforensics.records.base import REGISTRY
from flforensics.records.proof import InclusionProof, LeafPath
from flforensics.records.registry import Action, Charter, KeyStatement, Policy
from flforensics.wire import cbor
from flforensics.wire.hashing import sha256
from flforensics_conformance.generate.world.edits import (
    Edit,
    before,
    change,
    changed,
    signed_by,
    spoil,
    told,
)
from flforensics_conformance.generate.world.federation import (
    AUTHORITY,
    EXPERIMENT,
    OTHER,
    OTHER_RUN,
    SERVER,
    spoiled,
)
from flforensics_conformance.generate.world.run import Run
from flforensics_conformance.vector import Attachment, Vector

CLIENT, MAGIC = "client-1", b"FL-Forensics proof 1"


def _path(leaves: list[bytes]) -> LeafPath:
    return LeafPath(1, tuple(sha256(b"\x00" + leaves[index]) for index in (0, 2)))


def _proof(run: Run) -> InclusionProof:
    statements = [event.record.statement for event in run.events]
    said = run["summary", 1].record.dispositions
    return InclusionProof(
        tuple(filter(None, (statement.of(KeyStatement) for statement in statements))),
        next(filter(None, (statement.of(Policy) for statement in statements))),
        next(filter(None, (statement.of(Charter) for statement in statements))),
        run["witnessed", 1, CLIENT],
        _path([pair.receipt.id for pair in run["listed", 1]]),
        said[1],
        _path([disposition.encode() for disposition in said]),
        run["certificate", 1],
    )


def _vector(name: str, rule: str, reason: str, run: Run, data: bytes) -> Vector:
    request = {
        "op": "proof",
        "authority": run.public_key(AUTHORITY),
        "proof": Attachment("proof.cbor", data),
    }
    shown = {"experiment": EXPERIMENT, "round": 1, "client": CLIENT, "anchor": run["anchor", 1].id}
    return Vector(
        name,
        (rule,),
        bool(reason),
        request,
        {"refused": reason} if reason else shown,
        {} if reason else run.working(),
    )


def _case(name: str, rule: str, reason: str, *edits: Edit, **fields: Any) -> Vector:
    run = Run(*edits)
    return _vector(
        name, rule, reason, run, cbor.encode(MAGIC) + changed(_proof(run), **fields).encode()
    )


def vectors() -> Iterator[Vector]:
    run = Run()
    yield _case("update-used", "PRF-5", "")
    yield _case("keys-rotated", "PRF-1", "", before(1, lambda run: run.rotate(CLIENT)))
    body = _proof(run).encode()
    for name, data in {
        "no-magic": body,
        "format-version-2": cbor.encode(MAGIC[:-1] + b"2") + body,
        "byte-after-the-proof": cbor.encode(MAGIC) + body + b"\x00",
        "proof-cut-off": cbor.encode(MAGIC) + body[:-1],
    }.items():
        yield _vector(name, "PRF-6", "malformed", run, data)
    yield from _trust(run)
    yield from _inclusion(run)


def _trust(run: Run) -> Iterator[Vector]:
    def extra(key: str, action: Action) -> Any:
        return lambda keys: (*keys, run.sign(key, run.statement(action, "client-0")))

    def by(key: str, **fields: Any) -> Any:
        return lambda signed: run.sign(key, changed(signed.record, **fields))

    loose = run.terms.replace(skew_us=1)
    yield _case(
        "key-enrolled-by-the-registry", "PRF-1", "unknown_key", keys=extra(REGISTRY, Action.ENROLL)
    )
    yield _case(
        "revocation-among-the-keys", "PRF-1", "unknown_key", keys=extra(AUTHORITY, Action.REVOKE)
    )
    shared = run.sign(AUTHORITY, run.statement(Action.ENROLL, "client-0", party="client-9"))
    yield _case(
        "one-key-for-two-parties", "PRF-1", "unknown_key", keys=lambda keys: (*keys, shared)
    )
    yield _case("key-statement-repeated", "PRF-1", "", keys=lambda keys: (*keys, keys[0]))
    yield _case("registrys-key-absent", "PRF-2", "unknown_key", keys=lambda keys: keys[1:])
    yield _case("charter-signature-bad", "PRF-2", "bad_signature", charter=spoiled)
    yield _case("charter-by-the-server", "PRF-2", "wrong_signer", charter=by(SERVER))
    yield _case(
        "charter-on-other-terms", "PRF-2", "against_policy", charter=by(REGISTRY, terms=loose)
    )
    yield _case("policy-by-the-registry", "PRF-2", "against_policy", policy=by(REGISTRY))
    yield _case(
        "charter-of-another-run", "PRF-3", "replayed", charter=by(REGISTRY, experiment=OTHER_RUN)
    )
    yield _case(
        "commitment-signature-bad", "PRF-3", "bad_signature", spoil("commitment", 1, CLIENT)
    )
    yield _case(
        "receipt-by-the-server", "PRF-3", "wrong_signer", signed_by(SERVER, "receipt", 1, CLIENT)
    )
    yield _case(
        "receipt-for-other-bytes", "PRF-3", "mismatch", change("receipt", 1, CLIENT, envelope=OTHER)
    )
    yield _case(
        "certificate-of-another-round", "PRF-3", "replayed", certificate=run["certificate", 2]
    )
    short = change("certificate", 1, votes=lambda votes: votes[:2])
    yield _case("certificate-one-vote-short", "PRF-3", "no_quorum", short)


def _inclusion(run: Run) -> Iterator[Vector]:
    yield _case("anchor-has-no-head", "PRF-4", "mismatch", change("draft", 1, head=None))
    for field in ("receipt_path", "disposition_path"):
        defects: dict[str, Any] = {
            "index-wrong": lambda path: path.replace(index=0),
            "sibling-wrong": lambda path: path.replace(siblings=(OTHER, path.siblings[1])),
            "too-long": lambda path: path.replace(siblings=(*path.siblings, OTHER)),
        }
        for name, defect in defects.items():
            yield _case(f"{field.replace('_', '-')}-{name}", "PRF-4", "mismatch", **{field: defect})
    rejected = told(1, CLIENT, "rejected", "non_finite")
    yield _case(
        "rejection-rewritten",
        "PRF-4",
        "mismatch",
        rejected,
        disposition=run["disposition", 1, CLIENT],
    )
    yield _case("update-rejected", "PRF-5", "mismatch", rejected)
    for field, value in {"receipt": OTHER, "client": "client-0", "samples": OTHER}.items():
        edit = change("disposition", 1, CLIENT, **{field: value})
        yield _case(f"disposition-has-another-{field}", "PRF-5", "mismatch", edit)
