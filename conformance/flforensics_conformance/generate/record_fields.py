"""Each map of spec/records.cddl: each field present, absent, at its limits and past them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flforensics_conformance.generate.plain import cddl
from flforensics_conformance.generate.plain.cbor import UNSIGNED, Raw, cbor, head, pairs, runs
from flforensics_conformance.generate.plain.cddl import Field, Type
from flforensics_conformance.generate.plain.records import Size, names, option, struct, value
from flforensics_conformance.vector import Vector

# Past this, a value meets the limit of ENC-3 before its own.
MAX_LONG_BYTES = 48 << 20
SIZES: dict[Size, str] = {"usual": "usual", "least": "at-its-least", "most": "at-its-most"}


class Trial(NamedTuple):
    name: str
    is_good: bool
    value: Any
    unit: bytes = b""  # what a long value repeats


def check(rule: str, name: str, is_good: bool, item: Any, *ids: str, unit: bytes = b"") -> Vector:
    request = {"op": "record_check", "rule": rule, "runs": runs(cbor(item), unit)}
    expected: dict[str, Any] = {"valid": True} if is_good else {"refused": "malformed"}
    return Vector(
        f"{rule}.{name}".replace("_", "-"), ids or ("ENC-2",), not is_good, request, expected
    )


def _lengths(kind: Type, label: str) -> Iterator[Trial]:
    """The usual value and the least have shown each length that is allowed and short."""
    unit = {"bytes": b"\x07", "text": b"a"}.get(kind.kind, b"")
    unit = cbor(value(kind.element, label, "least")) if kind.element else unit
    lengths = {kind.high + 1: False}
    if kind.low and not kind.name:
        lengths[kind.low - 1] = False
    if kind.high > kind.low and kind.name != "party":
        lengths[kind.high] = True
    for length, is_good in lengths.items():
        if length * len(unit) <= MAX_LONG_BYTES:
            major = ("bytes", "text", "array").index(kind.kind) + 2
            long = Raw(head(major, length) + unit * length)
            yield Trial(f"of-length-{length}", is_good, long, unit)


def _trials(kind: Type, label: str) -> Iterator[Trial]:
    match kind.kind:
        case "bool":
            yield Trial("is-1-for-true", False, 1)
        case "int":
            yield Trial("over-its-limit", False, kind.high + 1)
            if kind.low or not kind.name:
                yield Trial("under-its-limit", False, kind.low - 1)
        case "enum":
            yield Trial("is-an-unknown-word", False, "other")
        case "map":
            yield Trial("has-an-unknown-key", False, struct(kind.name, "least") | {99: 0})
        case "signed":
            yield Trial("is-of-another-type", False, option(kind, "hello"))
        case "tagged":
            yield Trial("has-an-unknown-tag", False, ["done", {}])
        case _:
            yield from _lengths(kind, label)
    if kind.kind in ("signed", "tagged") and len(kind.options) > 1:
        yield from (Trial(f"is-{each}", True, option(kind, each)) for each in kind.options)
    if kind.element:
        wrong = next(t for t in _trials(kind.element, label) if not t.is_good)
        yield Trial(f"element-{wrong.name}", False, [wrong.value])


def _field(rule: str, field: Field) -> Iterator[Vector]:
    absent = struct(rule, **{field.name: None})
    yield check(rule, f"{field.name}-is-absent", field.optional, absent)
    for name, is_good, changed, unit in _trials(field.type, field.name):
        # The elements of these must differ, so _agreements has their lengths.
        if field.name not in ("invited", "validators") or not name.startswith("of-length"):
            item = struct(rule, **{field.name: changed})
            yield check(rule, f"{field.name}-{name}", is_good, item, unit=unit)


def _maps() -> Iterator[Vector]:
    for rule in cddl.maps():
        fields, seen = cddl.fields(rule), set()
        for size, name in SIZES.items():
            if cbor(item := struct(rule, size)) not in seen:
                seen.add(cbor(item))
                yield check(rule, name, True, item)
        yield check(rule, "has-an-unknown-key", False, struct(rule) | {len(fields) + 1: 0})
        for field in fields:
            yield from _field(rule, field)


def _words() -> Iterator[Vector]:
    """Each word of each enumeration, in the shortest map that holds it."""
    done = set()
    for rule in sorted(cddl.maps(), key=lambda rule: len(cbor(struct(rule, "least")))):
        for field in cddl.fields(rule):
            if field.type.kind == "enum" and field.type.name not in done:
                done.add(field.type.name)
                for word in field.type.options:
                    item = struct(rule, "least", **{field.name: word})
                    yield check(rule, f"{field.name}-is-{word}", True, item)


def _types() -> Iterator[Vector]:
    """What holds wherever a type is used, shown once."""
    digest, request = bytes(32), option(Type("signed"), "close-request")
    trials: dict[tuple[str, str], dict[str, Any]] = {
        ("log-query", "after"): {
            "negative": -1,
            "true": True,
            "text": "1",
            "a-float": Raw(bytes.fromhex("f93c00")),
            "a-bignum": Raw(bytes.fromhex("c24101")),
            "not-minimal": Raw(head(UNSIGNED, 1, 1)),
        },
        ("hello", "challenge"): {"31-bytes": digest[1:], "text": "a" * 32, "an-array": [0] * 32},
        ("round-query", "experiment"): {"15-bytes": bytes(15)},
        ("header", "custodian"): {
            "empty": "",
            "upper-case": "Server",
            "a-hyphen-first": "-server",
            "underscored": "a_b",
            "spaced": "a b",
            "dotted": "a.b",
            "followed-by-a-newline": "server\n",
            "after-a-newline": "\nserver",
            "not-ascii": "caf\u00e9",
            "an-arabic-digit": "\u0661",
            "bytes": b"server",
        },
        ("setting", "name"): {"1025-bytes-in-513-characters": "a" + "\u00e9" * 512, "bytes": b"a"},
        ("problem", "reason"): {"upper-case": "MALFORMED", "a-number": 0, "bytes": b"malformed"},
        ("terms", "skew_us"): {"negative": -1},
        ("disclosure", "numbers"): {"minus-2-to-the-63": [-(2**63)], "a-map": {}, "bytes": b""},
        ("part", "is_last"): {"0-for-false": 0},
        ("tombstone", "round"): {"null": Raw(cbor(None))},
        ("close", "request"): {
            "not-in-a-byte-string": Raw(request),
            "followed-by-a-byte": request + b"\x00",
            "empty": b"",
        },
        ("ledger-entry", "event"): {
            "untagged": {},
            "a-tag-alone": ["screening-override"],
            "three-elements": ["screening-override", {}, {}],
            "under-the-wrong-tag": ["sealed", {}],
            "under-a-tag-in-bytes": [b"screening-override", {}],
            "under-a-tag-in-an-array": [["screening-override"], {}],
        },
    }
    for (rule, field), wrong in trials.items():
        for name, changed in wrong.items():
            yield check(rule, f"{field}-is-{name}", False, struct(rule, **{field: changed}))
    yield check("setting", "name-holds-a-newline", True, struct("setting", name="a\nb"))
    entries = list(struct("round-query").items())
    for name, item in {
        "is-an-array": [each for _, each in entries],
        "has-key-0": struct("round-query") | {0: 0},
        "has-true-for-key-1": pairs((True, entries[0][1]), entries[1]),
        "has-keys-out-of-order": pairs(*reversed(entries)),
        "has-a-key-twice": pairs(*entries, entries[1]),
        "has-an-indefinite-length": Raw(b"\xbf" + cbor(dict(entries))[1:] + b"\xff"),
        "is-followed-by-a-byte": Raw(cbor(dict(entries)) + b"\x00"),
    }.items():
        yield check("round-query", name, False, item, "ENC-1", "ENC-2")


def _agreements() -> Iterator[Vector]:
    def each(rule: str, name: str, is_good: bool, /, **changes: Any) -> Vector:
        return check(rule, name, is_good, struct(rule, **changes), "ENC-14")

    yield each("opening", "invited-in-byte-order", True, invited=["a", "a-b", "a10", "a9", "b"])
    for name, invited in {
        "out-of-order": ["b", "a"],
        "out-of-order-at-the-end": ["a", "c", "b"],
        "in-order-of-length": ["b", "aa"],
        "in-order-of-number": ["a9", "a10"],
        "twice": ["a", "a"],
    }.items():
        yield each("opening", f"invited-{name}", False, invited=invited)
    yield each("plan", "screening-without-a-detector", False, detector=None, screening=True)
    yield each("plan", "screening-with-an-empty-detector", True, detector="", screening=True)
    yield each("plan", "detector-without-screening", True, detector="mad", screening=False)
    for count, quorum in ((4, 3), (7, 5), (100, 67)):
        yield each(
            "terms", f"quorum-{quorum}-of-{count}", True, validators=names(count), quorum=quorum
        )
    for count, quorum in ((0, 0), (2, 1), (2, 2), (3, 2), (3, 3), (5, 3), (5, 4), (103, 69)):
        name = f"has-{count}-validators-and-quorum-{quorum}"
        yield each("terms", name, False, validators=names(count), quorum=quorum)
    for count, quorum in ((1, 0), (4, 2), (4, 4), (7, 4)):
        yield each(
            "terms", f"quorum-{quorum}-of-{count}", False, validators=names(count), quorum=quorum
        )
    yield each("terms", "validators-in-any-order", True, validators=names(4)[::-1])
    yield each("terms", "validator-twice", False, validators=[*names(3), names(3)[0]])
    for name, shortest in (("equals", 10), ("exceeds", 11)):
        windows = {"shortest_window_us": shortest, "longest_window_us": 10}
        yield each("terms", f"shortest-window-{name}-longest", shortest == 10, **windows)
    yield each("policy", "terms-have-a-wrong-quorum", False, terms=struct("terms", quorum=0))
    plan = struct("plan", detector=None, screening=True)
    yield each("run-request", "plan-screens-without-a-detector", False, plan=plan)
    # What the audit judges must decode, or nobody could be held to it.
    yield each("disposition", "used-with-a-reason", True, status="used", reason="screened")
    yield each("ledger-row", "entry-is-not-cbor", True, entry=b"\xff")


def vectors() -> Iterator[Vector]:
    yield from _maps()
    yield from _words()
    yield from _types()
    yield from _agreements()
