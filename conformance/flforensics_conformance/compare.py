"""Whether an answer is the expected one."""

import json
from collections.abc import Mapping
from typing import Any

FINDING_KEYS = ("code", "strength", "party", "round")
_SHOWN = 200


def _brief(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}... ({len(text)} characters)"


def _same(expected: Any, found: Any) -> bool:
    """Equality in JSON. In Python, true equals 1."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return expected.keys() == found.keys() and all(_same(expected[k], found[k]) for k in found)
    if isinstance(expected, list) and isinstance(found, list):
        return len(expected) == len(found) and all(map(_same, expected, found))
    return isinstance(expected, bool) == isinstance(found, bool) and bool(expected == found)


def _steps(expected: list[Any], found: Any) -> str | None:
    if not isinstance(found, list) or len(found) != len(expected):
        return f"steps: expected a list of {len(expected)}, got {_brief(found)}"
    for index, pair in enumerate(zip(expected, found, strict=True)):
        if problem := difference(*pair):
            return f"steps[{index}]: {problem}"
    return None


def _findings(expected: list[Any], found: Any) -> str | None:
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        return f"findings: expected a list of objects, got {_brief(found)}"
    wanted, given = ([[f.get(key) for key in FINDING_KEYS] for f in fs] for fs in (expected, found))
    parts = []
    for word, these, those in (("missing", wanted, given), ("unexpected", given, wanted)):
        if odd := [one for one in these if not any(_same(one, other) for other in those)]:
            parts.append(f"{word} {', '.join(sorted(set(map(_brief, odd)))[:20])}")
    return f"findings: {'; '.join(parts)}" if parts else None


def difference(expected: Mapping[str, Any], answer: Any) -> str | None:
    """What is wrong with the answer, if anything."""
    if not isinstance(answer, dict):
        return f"expected an object, got {_brief(answer)}"
    if "refused" in answer and "refused" not in expected:
        return f"expected {_brief(expected)}, got {_brief(answer)}"
    problems = []
    for key, wanted in expected.items():
        if key not in answer:
            problems.append(f"{key}: expected {_brief(wanted)}, got no such key")
        elif key in ("steps", "findings") and isinstance(wanted, list):
            problems.append((_steps if key == "steps" else _findings)(wanted, answer[key]) or "")
        elif not _same(wanted, answer[key]):
            problems.append(f"{key}: expected {_brief(wanted)}, got {_brief(answer[key])}")
    return "; ".join(filter(None, problems)) or None
