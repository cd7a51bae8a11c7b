"""Operations on bytes: CBOR, signatures, trees, digests, records and sealed files."""

import io
import struct
from collections.abc import Callable
from typing import Any

from flforensics.errors import InputError
from flforensics.records import (
    access,
    anchors,
    api,
    base,
    evidence,
    ledger,
    private,
    proof,
    registry,
    retention,
    rounds,
)
from flforensics.wire import cbor, cose, ed25519, merkle, model, sealed
from flforensics.wire.hashing import sha256
from flforensics.wire.schema import Struct
from flforensics_conformance.adapter.tensors import read_model

Message = dict[str, Any]

_MODULES = (
    access,
    anchors,
    api,
    base,
    evidence,
    ledger,
    private,
    proof,
    registry,
    retention,
    rounds,
)
RULES: dict[str, Any] = {
    cls.tag: cls
    for module in (*_MODULES, sealed)
    for cls in vars(module).values()
    if isinstance(cls, type) and issubclass(cls, Struct) and cls.__module__ == module.__name__
}


def _bytes(request: Message, *keys: str) -> list[bytes]:
    return [bytes.fromhex(request[key]) for key in keys]


def content(request: Message) -> bytes:
    """The bytes of a request, whether it gives them whole or as runs."""
    if "runs" not in request:
        return bytes.fromhex(request["bytes"])
    return b"".join(bytes.fromhex(unit) * times for unit, times in request["runs"])


def _to_json(value: Any) -> Any:
    match value:
        case bool():
            return value
        case int():
            return {"int": str(value)}
        case bytes():
            return {"bytes": value.hex()}
        case str():
            return {"text": value}
        case list():
            return list(map(_to_json, value))
    return {"map": [[str(key), _to_json(each)] for key, each in value.items()]}


def _from_json(value: Any) -> Any:
    match value:
        case {"int": digits}:
            return int(digits)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"text": text}:
            return text
        case {"map": entries}:
            return {int(key): _from_json(each) for key, each in entries}
        case list():
            return list(map(_from_json, value))
    return value


def cbor_decode(request: Message) -> Message:
    return {"value": _to_json(cbor.decode(bytes.fromhex(request["bytes"]), cbor.any_value))}


def cbor_encode(request: Message) -> Message:
    return {"bytes": cbor.encode(_from_json(request["value"])).hex()}


def cbor_check(request: Message) -> Message:
    cbor.decode(content(request), cbor.any_value)
    return {"valid": True}


def ed25519_verify(request: Message) -> Message:
    return {"valid": ed25519.verify(*_bytes(request, "public_key", "message", "signature"))}


def ed25519_sign(request: Message) -> Message:
    seed, message = _bytes(request, "seed", "message")
    signer = ed25519.SeedSigner(seed)
    return {
        "public_key": signer.public_key.hex(),
        "key_id": ed25519.key_id(signer.public_key).hex(),
        "signature": signer.sign(message).hex(),
    }


def ed25519_key(request: Message) -> Message:
    return {"valid": ed25519.is_valid_key(bytes.fromhex(request["public_key"]))}


def merkle_root(request: Message) -> Message:
    return {"root": merkle.root_of(map(bytes.fromhex, request["leaves"])).hex()}


def merkle_inclusion(request: Message) -> Message:
    (leaf, root), path = _bytes(request, "leaf", "root"), list(map(bytes.fromhex, request["path"]))
    index, size = request["index"], request["size"]
    return {"valid": merkle.verify_inclusion(merkle.leaf_hash(leaf), index, size, path, root)}


def merkle_consistency(request: Message) -> Message:
    (old, new), path = _bytes(request, "old_root", "root"), map(bytes.fromhex, request["path"])
    old_size, size = request["old_size"], request["size"]
    return {"valid": merkle.verify_consistency(old_size, size, old, new, list(path))}


def model_digest(request: Message) -> Message:
    tensors = read_model(request["tensors"])
    return {
        "model": model.model_digest(tensors).hex(),
        "update": model.update_digest(bytes.fromhex(request["nonce"]), tensors).hex(),
        "layout": model.layout_digest(tensors).hex(),
    }


def private_digest(request: Message) -> Message:
    salt, numbers = bytes.fromhex(request["salt"]), tuple(map(int, request["numbers"]))
    disclosure = private.Disclosure(request["field"], salt, numbers, request["text"])
    return {"digest": disclosure.digest.hex()}


def number(request: Message) -> Message:
    (value,) = struct.unpack("<d", bytes.fromhex(request["float64"]))
    return {"number": str(private.fixed_point(value))}


def record_check(request: Message) -> Message:
    RULES[request["rule"]].decode(content(request))
    return {"valid": True}


def record_verify(request: Message) -> Message:
    raw, public_key = _bytes(request, "bytes", "public_key")
    signed = cose.parse(raw, RULES[request["rule"].removeprefix("signed-")])
    valid = signed.is_signed_by(public_key)
    return {"id": signed.id.hex(), "key_id": signed.key_id.hex(), "valid": valid}


def unseal(request: Message) -> Message:
    seed, data = _bytes(request, "seed", "bytes")
    signer, source = ed25519.SeedSigner(seed), io.BytesIO(data)
    try:
        stream = sealed.unsealed("it", source, {ed25519.key_id(signer.public_key): signer}.get)
    except InputError:
        return {"opened": False}
    if stream is source:
        return {"opened": False}
    opened = stream.read()
    return {"opened": True, "length": len(opened), "sha256": sha256(opened).hex()}


OPERATIONS: dict[str, Callable[[Message], Message]] = {
    operation.__name__: operation
    for operation in (
        *(cbor_decode, cbor_encode, cbor_check),
        *(ed25519_verify, ed25519_sign, ed25519_key),
        *(merkle_root, merkle_inclusion, merkle_consistency),
        *(model_digest, private_digest, number),
        *(record_check, record_verify, unseal),
    )
}
