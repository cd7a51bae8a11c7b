"""Every small damage to a run's evidence: none may pass, crash the audit or prove anything."""

from collections import Counter
from collections.abc import Iterator, Mapping

from flforensics.audit import Strength, Verdict, audit
from flforensics.errors import InputError
from flforensics_sim.simulation import scan

FORBIDDEN = ("verified", "proven", "crashed")


def damaged(files: Mapping[str, bytes], stride: int) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Each file left out; and at every `stride`-th byte, changed there and cut off there."""
    for name, data in files.items():
        yield f"{name} left out", {other: files[other] for other in files if other != name}
        for at in range(0, len(data), stride):
            changed = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
            yield f"{name} changed at {at}", {**files, name: changed}
            yield f"{name} cut at {at}", {**files, name: data[:at]}


def outcome(files: Mapping[str, bytes], authority: bytes) -> str:
    try:
        result = audit(scan(files), authority)
    except InputError:
        return "unreadable"
    except Exception:
        return "crashed"
    proven = any(finding.strength is Strength.PROVEN for finding in result.findings)
    return "proven" if proven else result.verdict.value


def sweep(
    files: Mapping[str, bytes], authority: bytes, stride: int
) -> tuple[Counter[str], list[str]]:
    """Counts by outcome, and the damages whose outcome is forbidden."""
    if outcome(files, authority) != Verdict.VERIFIED:
        raise InputError("the undamaged evidence must audit as verified")
    counts, failures = Counter[str](), []
    for what, variant in damaged(files, stride):
        counts[result := outcome(variant, authority)] += 1
        if result in FORBIDDEN:
            failures.append(f"{what}: {result}")
    return counts, failures
