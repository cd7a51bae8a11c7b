"""Model, update, layout and private digests (ENC-9 to ENC-12)."""

import math
from collections.abc import Iterator

from flforensics_conformance.generate.plain.hashes import noise, preimage, sha256
from flforensics_conformance.generate.plain.tensors import (
    CHUNK_BYTES,
    FORMATS,
    MAX_NUMBER,
    Tensor,
    described,
    leaves,
    model_preimage,
    number,
    pack,
    tensor,
)
from flforensics_conformance.vector import Repeated, Vector

NONCE, SALT = noise("nonce", 16), noise("salt", 16)
# Its length is odd, so that no two chunks are alike.
PATTERN = bytes(range(1, 8))

NUMBERS = {
    "zero": 0.0,
    "minus-zero": -0.0,
    "whole": 600.0,
    "a-tenth": 0.1,
    "rounds-up": 0.1234567,
    "rounds-down": 0.1234564,
    "negative": -0.1234567,
    "tie-goes-down-to-even": 1 / 128,
    "tie-goes-up-to-even": 3 / 128,
    "negative-tie-goes-up-to-even": -1 / 128,
    "negative-tie-goes-down-to-even": -3 / 128,
    # The exact product is above 2.5, and the product in binary64 is not.
    "product-is-rounded-first": 2.5e-6,
    "subnormal": 5e-324,
    "past-2-to-the-53": 12345678901.234567,
    "just-under-the-limit": 9223372036854.773,
    "held-at-the-limit": 2**63 / 1e6,
    "held-at-the-negative-limit": -(2**63) / 1e6,
    "product-overflows": 1e308,
    "infinity": math.inf,
    "minus-infinity": -math.inf,
}

DISCLOSURES: dict[str, tuple[str, list[int], str]] = {
    "name": ("name", [], "H\u00f4pital Nord \U0001f3e5"),
    "samples": ("samples", [600_000_000], ""),
    "loss": ("loss", [-123_400], ""),
    "scores": ("scores", [3_500_000, 0, 4_000_000, 3_000_000], ""),
    "detail": ("detail", [], "the reply has no receipt"),
    "cause": ("cause", [], ""),
    "numbers-at-their-limits": ("scores", [MAX_NUMBER, -MAX_NUMBER], ""),
}


def _six_values(dtype: str) -> bytes:
    if dtype == "bool":
        return pack(dtype, [True, False, False, True, True, False])
    if "int" in dtype:
        return pack(dtype, [0, 1, 2, 3, 127, 255 if dtype.startswith("u") else -128])
    parts = [0.0, 1.0, -2.5, 0.15625, 96.0, -0.5]
    return pack(dtype, parts + parts[::-1] if "complex" in dtype else parts)


def _named(*names: str) -> list[Tensor]:
    return [tensor("uint8", index, name=name) for index, name in enumerate(names)]


def _long(dtype: str, item_bytes: int, size_bytes: int, name: str = "w") -> Tensor:
    return Tensor(name, dtype, [size_bytes // item_bytes], Repeated(PATTERN, size_bytes))


def _models() -> dict[str, list[Tensor]]:
    six = _six_values("float32")
    return {
        **{dtype: [Tensor("w", dtype, [2, 3], _six_values(dtype))] for dtype in FORMATS},
        "bool-byte-2-counts-as-1": [Tensor("w", "bool", [3], bytes([0, 1, 2]))],
        "no-tensors": [],
        "transposed-shape": [Tensor("w", "float32", [3, 2], six)],
        "0-d": [Tensor("w", "float32", [], six[4:8])],
        "one-element": [Tensor("w", "float32", [1], six[4:8])],
        "empty": [Tensor("w", "float32", [0], b"")],
        "empty-with-other-dimensions": [Tensor("w", "int64", [3, 0, 70000], b"")],
        "minus-zero": [tensor("float32", -0.0)],
        "nan-keeps-its-bits": [Tensor("w", "float32", [2], bytes.fromhex("0100807f4523c1ff"))],
        "one-byte-short-of-a-chunk": [_long("uint8", 1, CHUNK_BYTES - 1)],
        "exactly-one-chunk": [_long("uint8", 1, CHUNK_BYTES)],
        "one-byte-past-a-chunk": [_long("uint8", 1, CHUNK_BYTES + 1)],
        "chunks-count-bytes-not-values": [_long("float64", 8, 2 * CHUNK_BYTES + 8)],
        "each-tensor-has-its-own-chunks": [
            _long("int16", 2, 4 * CHUNK_BYTES + 2, "b"),
            Tensor("c", "bool", [0], b""),
            _long("uint8", 1, 3, "a"),
        ],
        "names-in-order": _named("bias", "weight"),
        "names-out-of-order": _named("bias", "weight")[::-1],
        "names-sort-by-bytes-not-length": _named("b", "aa", "a"),
        "names-sort-by-bytes-not-number": _named("2", "10", "1"),
        "names-sort-by-bytes-not-locale": _named("a", "\u00e4", "B", "z", "_"),
        "names-sort-by-utf8-not-utf16": _named("\U00010000", "\uffff"),
        "names-are-not-normalised": _named("\u00e9", "e\u0301"),
        "name-is-empty": _named(""),
    }


def vectors() -> Iterator[Vector]:
    for name, model in _models().items():
        inputs = {"model": model_preimage(model)}
        inputs["update"] = preimage("update", NONCE, sha256(inputs["model"]))
        inputs["layout"] = preimage("layout", [each.name for each in model])
        request = {"op": "model_digest", "tensors": described(model), "nonce": NONCE}
        expected = {key: sha256(data) for key, data in inputs.items()}
        working = {"leaves": leaves(model), "hashed": inputs}
        rules = ("ENC-9", "ENC-10", "ENC-11")
        yield Vector(f"model-{name}", rules, False, request, expected, working)
    for name, (field, numbers, text) in DISCLOSURES.items():
        hashed = preimage("private", field, SALT, numbers, text)
        values = {"field": field, "salt": SALT, "numbers": list(map(str, numbers)), "text": text}
        request, expected = {"op": "private_digest", **values}, {"digest": sha256(hashed)}
        yield Vector(
            f"private-{name}", ("ENC-9", "ENC-12"), False, request, expected, {"hashed": hashed}
        )
    for name, value in NUMBERS.items():
        request, answer = {"op": "number", "float64": pack("float64", [value])}, str(number(value))
        yield Vector(
            f"number-{name}", ("ENC-12",), False, request, {"number": answer}, {"value": str(value)}
        )
