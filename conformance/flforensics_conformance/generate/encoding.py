"""The CBOR profile (ENC-1 to ENC-3)."""

from collections.abc import Iterator
from typing import Any

from flforensics_conformance.generate.plain.cbor import (
    ARRAY,
    BYTES,
    MAP,
    NEGATIVE,
    TEXT,
    UNSIGNED,
    cbor,
    head,
    pairs,
)
from flforensics_conformance.vector import Vector

MALFORMED = {"refused": "malformed"}
MAX_DEPTH, MAX_BYTES = 16, 64 << 20
MAX_ITEMS, MAX_CONTAINERS = 2**21 + 2**18, 2**19
# The arguments on both sides of each step in a head's width.
EDGES = (0, 23, 24, 255, 256, 65535, 65536, 2**32 - 1, 2**32, 2**53 + 1, 2**63, 2**64 - 1)

VALUES: dict[str, Any] = {
    "true": True,
    "false": False,
    "empty-bytes": b"",
    "23-bytes": bytes(range(23)),
    "24-bytes": bytes(range(24)),
    "256-bytes": bytes(range(256)),
    "bytes-that-hold-bad-cbor": b"\x9f\xf6",
    "empty-text": "",
    "text-of-24-bytes-in-12-characters": "\u00e9" * 12,
    "text-at-each-utf8-width": "\x7f\x80\u07ff\u0800\uffff\U00010000\U0010ffff",
    "text-beside-the-surrogates": "\ud7ff\ue000",
    "text-with-nul": "a\x00b",
    "text-with-a-leading-bom": "\ufeffa",
    "text-with-a-replacement-character": "\ufffd",
    "text-that-is-not-normalised": "e\u0301",
    "empty-array": [],
    "array-of-24": [True] * 24,
    "array-of-every-type": [1, -1, b"\x01", "a", [], {}, False],
    "empty-map": {},
    "map-with-key-0": {0: 0},
    "map-with-keys-of-every-width": dict.fromkeys((2**64 - 1, 2**32, 65536, 256, 24, 10, 9), True),
    "map-with-keys-that-one-double-holds": {2**53 + 1: True, 2**53: False},
    "map-of-24": dict.fromkeys(range(24), False),
}

OUTSIDE_THE_PROFILE = {
    "null": "f6",
    "null-in-an-array": "81f6",
    "null-in-a-map": "a101f6",
    "undefined": "f7",
    "simple-value-0": "e0",
    "simple-value-19": "f3",
    "simple-value-32": "f820",
    "float16": "f93c00",
    "float16-with-the-bits-of-true": "f90015",
    "float32": "fa47c35000",
    "float64": "fb3ff199999999999a",
    "float-nan": "f97e00",
    "float-infinity": "f97c00",
    "tag-date": "c11a514b67b0",
    "tag-bignum": "c249010000000000000000",
    "tag-negative-bignum": "c349010000000000000000",
    "tag-embedded-cbor": "d8184100",
    "tag-shared-value": "d81c80",
    "tag-self-described": "d9d9f700",
    "tag-unassigned": "d9fde800",
    "tag-in-an-array": "81c100",
    "indefinite-bytes": "5f4101ff",
    "indefinite-text": "7f6161ff",
    "indefinite-array": "9f01ff",
    "indefinite-map": "bf0102ff",
    "indefinite-array-in-an-array": "819fff",
    "key-is-negative": "a12000",
    "second-key-is-negative": "a201002000",
    "key-is-text": "a1616100",
    "key-is-bytes": "a1410100",
    "key-is-true": "a1f500",
    "key-is-a-float": "a1f93c0000",
    "key-is-an-array": "a18000",
    "key-is-a-map": "a1a000",
    "utf8-lone-continuation": "6180",
    "utf8-cut-off": "62e282",
    "utf8-bad-continuation": "62c328",
    "utf8-overlong-in-2-bytes": "62c080",
    "utf8-overlong-in-3-bytes": "63e09fbf",
    "utf8-overlong-in-4-bytes": "64f08fbfbf",
    "utf8-lone-surrogate": "63eda080",
    "utf8-surrogate-pair": "66eda0bdedb880",
    "utf8-past-u10ffff": "64f4908080",
    "utf8-byte-ff": "61ff",
}

NOT_ONE_ITEM = {
    "no-bytes": "",
    "trailing-byte": "0000",
    "trailing-item-after-a-map": "a10102a0",
    "trailing-break": "80ff",
    "lone-break": "ff",
    "break-in-an-array": "81ff",
    "true-in-two-bytes": "f815",
    "reserved-head-28": "1c",
    "reserved-head-29": "5d",
    "reserved-head-30": "9e",
    "indefinite-integer": "1f",
    "head-cut-off": "1901",
    "bytes-cut-off": "430102",
    "text-cut-off": "636162",
    "array-cut-off": "830102",
    "map-without-its-last-value": "a2010203",
    "bytes-claim-2-to-the-63": "5b800000000000000000",
    "bytes-claim-2-to-the-32-plus-1": "5b000000010000000100",
    "array-claims-2-to-the-32-minus-1": "9affffffff00",
    "map-claims-2-to-the-64-minus-1": "bbffffffffffffffff0000",
}


def described(value: Any) -> Any:
    """A CBOR value in JSON. A map's entries stay in the order given."""
    match value:
        case bool():
            return value
        case int():
            return {"int": str(value)}
        case bytes():
            return {"bytes": value}
        case str():
            return {"text": value}
        case list():
            return [described(each) for each in value]
    return {"map": [[str(key), described(each)] for key, each in value.items()]}


def _decodes(name: str, value: Any) -> Vector:
    in_order = dict(sorted(value.items())) if isinstance(value, dict) else value
    request = {"op": "cbor_decode", "bytes": cbor(value)}
    return Vector(name, ("ENC-1",), False, request, {"value": described(in_order)})


def _encodes(name: str, value: Any) -> Vector:
    request = {"op": "cbor_encode", "value": described(value)}
    return Vector(f"encode-{name}", ("ENC-1",), False, request, {"bytes": cbor(value)})


def _refused(name: str, data: bytes, *rules: str) -> Vector:
    return Vector(name, rules, True, {"op": "cbor_decode", "bytes": data}, MALFORMED)


def _values() -> Iterator[Vector]:
    integers = [*EDGES, *(-1 - edge for edge in EDGES)]
    for integer in integers:
        yield _decodes(f"integer-{integer}".replace("--", "-minus-"), integer)
    yield _encodes("integers-at-each-width", integers)
    for name, value in VALUES.items():
        yield _decodes(name, value)
        if "24" in name or "every" in name or "each" in name:
            yield _encodes(name, value)


def _not_deterministic() -> Iterator[tuple[str, bytes]]:
    for kind, major in (("unsigned", UNSIGNED), ("negative", NEGATIVE)):
        for width, argument in ((1, 23), (2, 255), (4, 65535), (8, 2**32 - 1)):
            yield f"{kind}-argument-{argument}-in-{width}-bytes", head(major, argument, width)
    bodies = {"bytes": (BYTES, b"a"), "text": (TEXT, b"a"), "array": (ARRAY, b"\x00")}
    for kind, (major, body) in (bodies | {"map": (MAP, b"\x00\x00")}).items():
        for width in (1, 2, 4, 8):
            yield f"{kind}-length-1-in-{width}-bytes", head(major, 1, width) + body
    yield "key-is-not-minimal", head(MAP, 1) + head(UNSIGNED, 1, 1) + cbor(0)
    yield "element-is-not-minimal", head(ARRAY, 1) + head(UNSIGNED, 0, 1)
    yield "keys-out-of-order", cbor(pairs((2, 0), (1, 0)))
    yield "keys-in-the-order-of-their-digits", cbor(pairs((10, 0), (9, 0)))
    yield "last-keys-out-of-order", cbor(pairs((1, 0), (3, 0), (2, 0)))
    yield "keys-out-of-order-in-an-array", cbor([pairs((2, 0), (1, 0))])
    yield "keys-out-of-order-in-a-map", cbor({1: pairs((2, 0), (1, 0))})
    yield "key-twice-with-one-value", cbor(pairs((1, 0), (1, 0)))
    yield "key-twice-with-two-values", cbor(pairs((1, 0), (1, 1)))


def _nested(depth: int, kinds: str, innermost: Any) -> Any:
    for level in range(depth):
        innermost = [innermost] if kinds[level % len(kinds)] == "a" else {0: innermost}
    return innermost


def _limits() -> Iterator[Vector]:
    shapes: dict[str, tuple[str, Any]] = {
        "integer-in-{}-arrays": ("a", 0),
        "integer-in-{}-maps": ("m", 0),
        "integer-in-{}-arrays-and-maps": ("am", 0),
        "empty-array-in-{}-arrays": ("a", []),
    }
    checks = {
        name.format(depth): ([(cbor(_nested(depth, *shape)), 1)], depth > MAX_DEPTH)
        for name, shape in shapes.items()
        for depth in (MAX_DEPTH, MAX_DEPTH + 1)
    }
    runs: dict[str, tuple[list[tuple[bytes, int]], bool]] = {
        **checks,
        "depth-is-not-summed-over-siblings": ([(cbor([_nested(15, "a", 0)] * 2), 1)], False),
        "depth-stops-at-a-byte-string": ([(cbor(_nested(16, "a", cbor([[0]]))), 1)], False),
        "integer-in-a-million-arrays": ([(b"\x81", 10**6), (cbor(0), 1)], True),
    }
    for name, size in (("value-of-64-mib", MAX_BYTES), ("value-of-64-mib-plus-1", MAX_BYTES + 1)):
        runs[name] = [(head(BYTES, size - 5), 1), (b"\x00", size - 5)], size > MAX_BYTES
    for name, (each, is_over) in runs.items():
        request = {"op": "cbor_check", "runs": each}
        yield Vector(name, ("ENC-3",), is_over, request, MALFORMED if is_over else {"valid": True})


def _item_limits() -> Iterator[Vector]:
    def repeat(element: bytes, count: int) -> list[tuple[bytes, int]]:
        return [(head(ARRAY, count), 1), (element, count)]

    # The outer array is one item, and one container. `{0: 0}` is three items.
    zero, empty_map, empty_array = cbor(0), cbor({}), cbor([])
    entry_count, zero_count = divmod(MAX_ITEMS - 1, 7)
    entries = [(cbor({0: 0, 1: 0, 2: 0}), entry_count)]
    runs = {
        "items-at-the-limit": (repeat(zero, MAX_ITEMS - 1), False),
        "items-over-the-limit": (repeat(zero, MAX_ITEMS), True),
        "maps-at-the-limit": (repeat(empty_map, MAX_CONTAINERS - 1), False),
        "maps-over-the-limit": (repeat(empty_map, MAX_CONTAINERS), True),
        "arrays-over-the-limit": (repeat(empty_array, MAX_CONTAINERS), True),
        "16-mib-of-empty-maps": (repeat(empty_map, 16 << 20), True),
        "item-count-stops-at-a-byte-string": (
            [(head(BYTES, MAX_ITEMS + 5), 1), *repeat(zero, MAX_ITEMS)],
            False,
        ),
    }
    for name, count in (("at", zero_count), ("over", zero_count + 1)):
        array = [(head(ARRAY, entry_count + count), 1), *entries, (zero, count)]
        runs[f"items-with-map-keys-{name}-the-limit"] = array, name == "over"
    for name, (each, is_over) in runs.items():
        request = {"op": "cbor_check", "runs": each}
        yield Vector(name, ("ENC-15",), is_over, request, MALFORMED if is_over else {"valid": True})


def vectors() -> Iterator[Vector]:
    yield from _values()
    for name, data in _not_deterministic():
        yield _refused(name, data, "ENC-1", "ENC-2")
    for name, digits in OUTSIDE_THE_PROFILE.items():
        yield _refused(name, bytes.fromhex(digits), "ENC-1", "ENC-2")
    for name, digits in NOT_ONE_ITEM.items():
        yield _refused(name, bytes.fromhex(digits), "ENC-2")
    yield from _limits()
    yield from _item_limits()
