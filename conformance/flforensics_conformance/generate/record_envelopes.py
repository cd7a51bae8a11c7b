"""Signed records (ENC-4, ENC-5, ENC-7). What is malformed is well signed wherever it can be."""

from collections.abc import Iterator
from typing import Any

from flforensics_conformance.generate.plain import cddl
from flforensics_conformance.generate.plain.cbor import (
    ARRAY,
    BYTES,
    NEGATIVE,
    TAG,
    Raw,
    cbor,
    head,
    pairs,
)
from flforensics_conformance.generate.plain.edwards import L, key_of, little, sign
from flforensics_conformance.generate.plain.hashes import flipped, noise, sha256
from flforensics_conformance.generate.plain.records import (
    KEY,
    envelope,
    header,
    signed_bytes,
    struct,
)
from flforensics_conformance.generate.record_fields import check
from flforensics_conformance.vector import Vector

RULE = "vote"
OTHER = key_of(noise("another author"))


def _request(rule: str, item: Any, key: bytes = KEY.public) -> dict[str, Any]:
    return {"op": "record_verify", "rule": f"signed-{rule}", "bytes": cbor(item), "public_key": key}


def _malformed(rule: str, name: str, item: Any, *ids: str) -> Vector:
    return Vector(
        f"signed-{rule}.{name}", ids, True, _request(rule, item), {"refused": "malformed"}
    )


def _decodes(
    rule: str, name: str, valid: bool, item: list[Any], key: bytes = KEY.public, kid: bytes = KEY.id
) -> Vector:
    message = signed_bytes(item[0], item[2])
    expected = {"id": sha256(message), "key_id": kid, "valid": valid}
    working = {"seed": KEY.seed, "signed_bytes": message} if valid else {}
    rules = ("ENC-4", "ENC-5", "ENC-7")
    return Vector(
        f"signed-{rule}.{name}", rules, not valid, _request(rule, item, key), expected, working
    )


def _each_type() -> Iterator[Vector]:
    for rule in cddl.signed():
        protected, payload = cbor(header(rule)), struct(rule)
        good = envelope(protected, cbor(payload))
        yield _decodes(rule, "usual", True, good)
        yield _decodes(rule, "signature-changed", False, [*good[:3], flipped(good[3], 32)])
        wrong = envelope(protected, cbor(payload | {99: 0}))
        yield _malformed(rule, "payload-has-an-unknown-key", wrong, "ENC-2", "ENC-4")
    for rule, is_about_a_round in (("vote", True), ("hello", False)):
        item = envelope(cbor(header(rule)), cbor(struct(rule)))
        if is_about_a_round:
            yield _decodes("round-record", f"is-{rule}", True, item)
        else:
            yield _malformed("round-record", f"is-{rule}", item, "ENC-2", "ENC-4")


def _headers() -> dict[str, Any]:
    good = header(RULE)
    alg, kind, kid = good.items()
    changes: dict[str, dict[int, Any]] = {
        "algorithm-is-eddsa": {1: -8},
        "algorithm-is-es256": {1: -7},
        "algorithm-is-positive": {1: 19},
        "algorithm-is-text": {1: "Ed25519"},
        "algorithm-is-not-minimal": {1: Raw(head(NEGATIVE, 18, 1))},
        "version-is-2": {3: good[3][:-1] + "2"},
        "version-is-01": {3: good[3][:-1] + "01"},
        "version-is-10": {3: good[3] + "0"},
        "type-is-unknown": {3: "application/flf.other.v1"},
        "type-is-of-a-rule-that-is-not-signed": {3: "application/flf.done.v1"},
        # An endorsement has the very fields of a vote.
        "type-is-another-with-the-same-fields": {3: cddl.signed()["endorsement"]},
        "type-is-upper-case": {3: good[3].upper()},
        "type-is-bytes": {3: good[3].encode()},
        "type-is-a-number": {3: 60},
        "key-id-of-15-bytes": {4: KEY.id[:15]},
        "key-id-of-17-bytes": {4: sha256(KEY.public)[:17]},
        "key-id-is-text": {4: "a" * 16},
        "header-has-crit": {2: [1]},
        "header-has-an-unknown-key": {99: 0},
    }
    return {name: good | change for name, change in changes.items()} | {
        "algorithm-is-absent": pairs(kind, kid),
        "type-is-absent": pairs(alg, kid),
        "key-id-is-absent": pairs(alg, kind),
        "header-keys-out-of-order": pairs(alg, kid, kind),
        "header-has-a-key-twice": pairs(alg, alg, kind, kid),
        "header-has-true-for-key-1": pairs((True, -19), kind, kid),
        "header-is-followed-by-a-byte": Raw(cbor(good) + b"\x00"),
        "header-is-an-array": list(good.values()),
        "header-is-empty": Raw(b""),
    }


def _shapes(good: list[Any]) -> dict[str, Any]:
    protected, _, payload, signature = good
    body = cbor(good)[1:]
    return {
        "is-tagged": Raw(head(TAG, 18) + cbor(good)),
        "is-in-a-byte-string": cbor(good),
        "is-followed-by-a-byte": Raw(cbor(good) + b"\x00"),
        "is-cut-off": Raw(cbor(good)[:-1]),
        "has-an-indefinite-length": Raw(b"\x9f" + body + b"\xff"),
        "length-is-not-minimal": Raw(head(ARRAY, 4, 1) + body),
        "has-3-elements": good[:3],
        "has-5-elements": [*good, signature],
        "header-is-not-in-a-byte-string": [Raw(protected), {}, payload, signature],
        "unprotected-header-has-a-key": [protected, {4: KEY.id}, payload, signature],
        "unprotected-header-is-an-array": [protected, [], payload, signature],
        "payload-is-detached": [protected, {}, None, signature],
        "payload-is-not-in-a-byte-string": [protected, {}, Raw(payload), signature],
        "payload-length-is-not-minimal": [
            *(protected, {}, Raw(head(BYTES, len(payload), 2) + payload), signature)
        ],
        "payload-is-empty": envelope(protected, b""),
        "payload-is-followed-by-a-byte": envelope(protected, payload + b"\x00"),
        "payload-keys-out-of-order": envelope(
            protected, cbor(pairs(*reversed(struct(RULE).items())))
        ),
        "signature-of-63-bytes": [*good[:3], signature[:63]],
        "signature-of-65-bytes": [*good[:3], signature + b"\x00"],
        "signature-is-text": [*good[:3], "a" * 64],
    }


def _signatures(good: list[Any]) -> Iterator[Vector]:
    protected, _, payload, signature = good
    message = signed_bytes(protected, payload)
    yield _decodes(RULE, "another-signature-keeps-the-id", True, [*good[:3], sign(KEY, message, 1)])
    s = int.from_bytes(signature[32:], "little")
    for name, wrong in {
        "signed-by-another-key": sign(OTHER, message),
        "signed-over-the-payload-alone": sign(KEY, payload),
        "signed-over-the-id": sign(KEY, sha256(message)),
        "signed-in-another-context": sign(KEY, cbor(["Signature", protected, b"", payload])),
        "signed-with-external-data": sign(KEY, cbor(["Signature1", protected, b"a", payload])),
        "signed-without-the-header": sign(KEY, signed_bytes(b"", payload)),
        "signature-has-s-plus-l": signature[:32] + little(s + L),
    }.items():
        yield _decodes(RULE, name, False, [*good[:3], wrong])
    yield _decodes(RULE, "payload-changed", False, [protected, {}, flipped(payload, 5), signature])
    yield _decodes(RULE, "checked-under-another-key", False, good, key=OTHER.public)
    misnamed = envelope(cbor(header(RULE) | {4: OTHER.id}), payload)
    yield _decodes(RULE, "key-id-is-of-another-key", False, misnamed, kid=OTHER.id)


def _nested() -> Iterator[Vector]:
    protected = cbor(header("opening"))
    good = envelope(protected, cbor(struct("opening")))
    unsorted = envelope(protected, cbor(struct("opening", invited=["b", "a"])))
    for name, is_good, item, rule_id in (
        ("signature-is-not-checked", True, [*good[:3], bytes(64)], "ENC-4"),
        ("payload-is-empty", False, envelope(protected, b""), "ENC-2"),
        ("invited-out-of-order", False, unsorted, "ENC-14"),
    ):
        yield check("open", f"opening-{name}", is_good, {1: cbor(item)}, rule_id)


def vectors() -> Iterator[Vector]:
    yield from _each_type()
    payload = cbor(struct(RULE))
    good = envelope(cbor(header(RULE)), payload)
    for name, protected in _headers().items():
        yield _malformed(RULE, name, envelope(cbor(protected), payload), "ENC-4")
    for name, item in _shapes(good).items():
        yield _malformed(RULE, name, item, "ENC-2", "ENC-4")
    yield from _signatures(good)
    yield from _nested()
