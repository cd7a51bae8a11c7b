"""A bundle, with what its audit must give."""

from typing import Any, NamedTuple

from flforensics.audit.findings import Rule, Strength
from flforensics_conformance.generate.world.bundle import Bundle
from flforensics_conformance.generate.world.edits import Edit
from flforensics_conformance.generate.world.run import Run
from flforensics_conformance.vector import Vector

METRICS = ("lcr", "hcir_local", "hcir_external", "bcs", "eas")


class Found(NamedTuple):
    rule: Rule
    party: str | None = None
    round: int | None = None
    strength: Strength | None = None


def files(*edits: Edit, **sizes: Any) -> Bundle:
    return Bundle(Run(*edits, **sizes))


def _verdict(strengths: set[str]) -> str:
    if strengths & {"proven", "altered"}:
        return "violated"
    return "unresolved" if strengths & {"disputed", "missing"} else "verified"


def _request(bundle: Bundle, replay: bool) -> dict[str, Any]:
    files = bundle.attachments()
    return {"op": "audit", "authority": bundle.authority, "replay": replay, "files": files}


def case(
    name: str,
    bundle: Bundle,
    *found: tuple[Any, ...],
    rules: str = "",
    metrics: str = "",
    scope: str = "records",
    replay: bool = False,
    not_before_us: int | None = None,
    as_of_us: int | None = None,
) -> Vector:
    """`metrics` is five fractions, as in `11/11 11/11 8/8 3/3 24/24`."""
    planted = [Found(*each) for each in found]
    findings = [
        {"code": rule.code, "strength": strength or rule.strength, "party": party, "round": number}
        for rule, party, number, strength in planted
    ]
    verdict = _verdict({str(finding["strength"]) for finding in findings})
    expected: dict[str, Any] = {"verdict": verdict, "scope": scope, "findings": findings}
    ids = [*(each.rule.id for each in planted), *rules.split()] or ["OUT-1"]
    if metrics:
        counts = ([int(count) for count in pair.split("/")] for pair in metrics.split())
        expected["metrics"] = dict(zip(METRICS, counts, strict=True))
        ids += [f"MET-{number}" for number in range(1, 6)]
    if as_of_us is not None:
        expected["as_of_us"] = as_of_us
    request = _request(bundle, replay)
    if not_before_us is not None:
        request["not_before_us"] = not_before_us
    negative = verdict != "verified"
    working = {} if negative else bundle.run.working()
    return Vector(name, tuple(dict.fromkeys(ids)), negative, request, expected, working)


def unreadable(name: str, bundle: Bundle, *rules: str) -> Vector:
    return Vector(name, ("OUT-3", *rules), True, _request(bundle, False), {"refused": "unreadable"})
