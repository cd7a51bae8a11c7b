"""The options that set a policy's terms, for `flf init` and `flf policy`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from flforensics.errors import InputError
from flforensics.records.base import SECOND_US, Role
from flforensics.records.private import MILLION
from flforensics.records.registry import Terms

_DAY_S = 86_400
# The wire format allows 0, with which a round closes at once, or every clock or anchor is late.
MIN_DURATION_S = 0.001


def _term(help_: str, default: object, **more: Any) -> Any:
    return typer.Option(help=f"{help_} At first: {default}.", rich_help_panel="Terms", **more)


def _seconds(help_: str, default_us: int, days: int = 1) -> Any:
    return _term(
        help_, default_us // SECOND_US, min=MIN_DURATION_S, max=days * _DAY_S, metavar="SECONDS"
    )


def listed(text: str) -> list[str]:
    """Roles or parties, as A,B,..."""
    return text.lower().replace(",", " ").replace(";", " ").split()


@dataclass(frozen=True)
class TermOptions:
    """`None` leaves a term as it is."""

    shortest_window: Annotated[
        float | None,
        _seconds("How long a round stays open for an absent client.", Terms.shortest_window_us),
    ] = None
    longest_window: Annotated[
        float | None, _seconds("How long a round may stay open.", Terms.longest_window_us, 366)
    ] = None
    anchor_deadline: Annotated[
        float | None,
        _seconds("How long after its close a round must be final.", Terms.anchor_deadline_us),
    ] = None
    skew: Annotated[
        float | None, _seconds("How far a clock may be from trusted time.", Terms.skew_us)
    ] = None
    fewest_survivors: Annotated[
        int | None,
        _term("Screening that leaves fewer is overridden.", Terms.fewest_survivors, min=1),
    ] = None
    retention_days: Annotated[
        int | None, _term("How long updates are kept; 0 keeps none.", Terms.retention_days, min=0)
    ] = None
    loss_step: Annotated[
        float | None,
        _term(
            "A loss is rounded to a multiple of this.",
            Terms.loss_step_ppm / 1e6,
            min=1e-6,
            max=1000,
        ),
    ] = None
    readers: Annotated[
        str | None, _term("Who may fetch evidence.", ",".join(Terms.readers), metavar="ROLES")
    ] = None
    rfc3161_root: Annotated[
        Path | None,
        _term("The root of an RFC 3161 authority that stamps anchors.", "none", metavar="CERT.pem"),
    ] = None

    def applied_to(self, terms: Terms) -> Terms:
        changes: dict[str, Any] = {
            "shortest_window_us": _millionths(self.shortest_window),
            "longest_window_us": _millionths(self.longest_window),
            "anchor_deadline_us": _millionths(self.anchor_deadline),
            "skew_us": _millionths(self.skew),
            "fewest_survivors": self.fewest_survivors,
            "retention_days": self.retention_days,
            "loss_step_ppm": _millionths(self.loss_step),
            "readers": None if self.readers is None else _roles(self.readers),
            "rfc3161_root": self.rfc3161_root and _certificate(self.rfc3161_root),
        }
        changed = terms.replace(**{name: v for name, v in changes.items() if v is not None})
        # Limits and rules are checked in decoding.
        return Terms.decode(changed.encode())


def _millionths(number: float | None) -> int | None:
    if number is not None and math.isnan(number):
        raise InputError("a duration must be a number of seconds, and a step a number")
    return None if number is None else round(number * MILLION)


def _roles(text: str) -> tuple[Role, ...]:
    from flforensics.stores.toml import refuse_unknown

    if not (names := listed(text)):
        raise InputError("--readers needs at least one role")
    refuse_unknown("--readers", names, [role.value for role in Role])
    return tuple(role for role in Role if role in names)


def _certificate(path: Path) -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    try:
        [certificate] = x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} must hold one certificate, the root, in PEM form") from None
    return certificate.public_bytes(Encoding.DER)
