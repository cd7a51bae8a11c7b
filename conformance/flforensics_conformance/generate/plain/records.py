"""Well-formed values of each rule of spec/records.cddl, and envelopes (ENC-4, ENC-5)."""

from functools import cache
from typing import Any, Literal

from flforensics_conformance.generate.plain import cddl
from flforensics_conformance.generate.plain.cbor import cbor
from flforensics_conformance.generate.plain.cddl import Type
from flforensics_conformance.generate.plain.edwards import key_of, sign
from flforensics_conformance.generate.plain.hashes import noise

KEY = key_of(noise("author"))
# With every field; with no optional one and the rest at their least; with numbers at their most.
Size = Literal["usual", "least", "most"]
Struct = dict[int, Any]


def names(count: int) -> list[str]:
    """Sorted and different."""
    return [f"v{index:0{len(str(count))}}" for index in range(count)]


def value(kind: Type, label: str, size: Size) -> Any:
    """Whatever is nested is at its least, to keep the vectors short."""
    match kind.kind:
        case "bool":
            return size != "least"
        case "int":
            usual = min(kind.high, kind.low + 1 + noise(label)[0] if kind.low >= 0 else -5)
            return {"usual": usual, "least": kind.low, "most": kind.high}[size]
        case "bytes":
            return noise(label, max(kind.low, 0 if size == "least" else 3))
        case "text" if kind.name == "party":
            return {"usual": label.replace("_", "-"), "least": "0", "most": "z-9" * 21 + "-"}[size]
        case "text":
            return "" if size == "least" else label
        case "enum":
            return kind.options[-1 if size == "most" else 0]
        case "array" if kind.element:
            return [value(kind.element, label, size)] * (kind.low if size == "least" else 1)
        case "map":
            return struct(kind.name, "least")
    return option(kind, min(kind.options, key=lambda each: len(cbor(option(kind, each)))))


def option(kind: Type, rule: str) -> Any:
    return [rule, struct(rule, "least")] if kind.kind == "tagged" else _least_envelope(rule)


def struct(rule: str, size: Size = "usual", /, **changes: Any) -> Struct:
    """`changes` go by field name, and `None` leaves a field out. The rest agrees (ENC-14)."""
    fields = cddl.fields(rule)
    named = {
        field.name: value(field.type, field.name, size)
        for field in fields
        if size != "least" or not field.optional
    }
    if rule == "terms":
        named["quorum"] = (len(changes.get("validators") or "v") - 1) // 3 * 2 + 1
        if size == "usual":
            longest = next(field for field in fields if field.name == "longest_window_us")
            named |= {"shortest_window_us": 0, "longest_window_us": longest.type.high}
    if rule == "plan" and "detector" in changes:
        named["screening"] = False
    named |= changes
    return {field.key: named[field.name] for field in fields if named.get(field.name) is not None}


def header(rule: str) -> Struct:
    return {1: -19, 3: cddl.signed()[rule], 4: KEY.id}


def signed_bytes(protected: bytes, payload: bytes) -> bytes:
    return cbor(["Signature1", protected, b"", payload])


def envelope(protected: bytes, payload: bytes) -> list[Any]:
    return [protected, {}, payload, sign(KEY, signed_bytes(protected, payload))]


@cache
def _least_envelope(rule: str) -> bytes:
    return cbor(envelope(cbor(header(rule)), cbor(struct(rule, "least"))))
