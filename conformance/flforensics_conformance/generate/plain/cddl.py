"""A reader for as much of CDDL (RFC 8610) as spec/records.cddl uses."""

import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

PATH = Path(__file__).parents[4] / "spec" / "records.cddl"


@dataclass(frozen=True)
class Type:
    """`low` and `high` bound a value or a length. `name` is the rule's, if it has one."""

    kind: Literal["int", "bool", "bytes", "text", "array", "enum", "map", "signed", "tagged"]
    low: int = 0
    high: int = 0
    name: str = ""
    # An enumeration's words, the payload rules of a signed field, or the rules of a tagged one.
    options: tuple[str, ...] = ()
    element: "Type | None" = None


class Field(NamedTuple):
    key: int
    name: str
    optional: bool
    type: Type


@cache
def rules() -> dict[str, str]:
    found = re.findall(r"^([\w-]+) =(.*(?:\n[ }\]].*)*)", PATH.read_text(encoding="utf-8"), re.M)
    return {name: body.strip() for name, body in found}


def maps() -> list[str]:
    return [name for name, body in rules().items() if body.startswith("{")]


def signed() -> dict[str, str]:
    """The content type of each rule that is a signed record's payload."""
    found = (re.fullmatch(r'sign1<"(.*)", (.*)>', body) for body in rules().values())
    return {match[2]: match[1] for match in found if match}


def payloads(text: str) -> tuple[str, ...]:
    """The records that a choice between envelopes admits."""
    names = re.findall(r"signed-([\w-]+)", text)
    return sum(((n,) if n in signed() else payloads(rules()[f"signed-{n}"]) for n in names), ())


def parse(text: str) -> Type:
    if text == "bool":
        return Type("bool")
    if text in maps():
        return Type("map", name=text)
    if text in rules():
        return replace(parse(rules()[text]), name=text)
    if match := re.fullmatch(r"\[(\d+)\*(\d+) (.*)\]", text):
        return Type("array", int(match[1]), int(match[2]), element=parse(match[3]))
    if match := re.fullmatch(r"(-?\d+)\.\.(\d+)", text):
        return Type("int", int(match[1]), int(match[2]))
    if match := re.match(r"\(?([bt])str \.size \(?(\d+)(?:\.\.(\d+))?", text):
        low, high = int(match[2]), int(match[3] or match[2])
        return Type("bytes" if match[1] == "b" else "text", low, high)
    if text.startswith("bstr .cbor signed-"):
        return Type("signed", options=payloads(text))
    if words := tuple(re.findall(r'"([\w-]+)"', text)):
        return Type("tagged" if text.startswith("[") else "enum", options=words)
    raise ValueError(f"cannot read the CDDL type {text!r}")


@cache
def fields(rule: str) -> tuple[Field, ...]:
    entries = re.findall(r"^  (\? )?(\d+): (.*?), +; (\w+)$", rules()[rule], re.M | re.S)
    return tuple(
        Field(int(key), name, bool(mark), parse(text)) for mark, key, text, name in entries
    )
