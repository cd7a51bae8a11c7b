"""`flf policy`."""

from typing import Annotated, Any

import typer

from flforensics.cli.federation import Folder
from flforensics.cli.options import spread
from flforensics.cli.protection import attended
from flforensics.cli.terms import TermOptions, listed
from flforensics.errors import InputError
from flforensics.records.base import SECOND_US, Role
from flforensics.records.directory import Directory
from flforensics.records.registry import Policy, Terms, quorum_of
from flforensics.wire.hashing import sha256

Named = Annotated[str | None, typer.Option(metavar="PARTY", help="Default: the one enrolled.")]


@spread
def policy(
    folder: Folder,
    server: Named = None,
    witness: Named = None,
    time: Named = None,
    validators: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="3f+1 of them. Default: all enrolled.")
    ] = None,
    no_rfc3161: Annotated[
        bool, typer.Option("--no-rfc3161", help="Stop using an RFC 3161 authority.")
    ] = False,
    escrow: Annotated[
        str | None, typer.Option(metavar="PARTY", help="Where clients deposit updates, or: none.")
    ] = None,
    *,
    options: TermOptions,
) -> None:
    """As the authority, sign the terms for runs from now on. Terms not given stay as they are."""
    from flforensics.services.registrar import as_authority

    if no_rfc3161 and options.rfc3161_root:
        raise InputError("give --rfc3161-root or --no-rfc3161, not both")
    with as_authority(attended(folder)) as registrar:
        directory = registrar.directory
        current = directory.policy
        voters = _validators(directory, validators)
        parties: dict[str, Any] = {
            "server": _sole(directory, Role.SERVER, server),
            "witness": _sole(directory, Role.WITNESS, witness),
            "time": _sole(directory, Role.TIME, time),
            "validators": voters,
            "quorum": quorum_of(len(voters)),
        }
        terms = options.applied_to(
            current.terms.replace(**parties) if current else Terms(**parties)
        )
        if no_rfc3161:
            terms = terms.replace(rfc3161_root=None)
        if escrow is not None:
            named = None if escrow.lower() == "none" else _checked(directory, Role.ESCROW, escrow)
            terms = terms.replace(escrow=named)
        if current and current.terms == terms:
            print(f"Policy {current.serial} has these terms already.")
        else:
            serial = current.serial + 1 if current else 1
            print(f"Policy {serial} is at position {registrar.submit(Policy(serial, terms))}.")
    for name, value in _shown(terms).items():
        print(f"  {name:<17}{value}")


def _enrolled(directory: Directory, role: Role) -> list[str]:
    return [key.party for key in directory.keys.values() if key.role is role and key.until is None]


def _checked(directory: Directory, role: Role, party: str) -> str:
    if party not in _enrolled(directory, role):
        known = ", ".join(_enrolled(directory, role)) or "none"
        raise InputError(f"{party} is no {role} with a valid key; those are: {known}")
    return party


def _sole(directory: Directory, role: Role, given: str | None) -> str:
    if given is not None:
        return _checked(directory, role, given)
    enrolled = _enrolled(directory, role)
    if directory.policy:
        enrolled = [p for p in enrolled if directory.policy.terms.allows(p, role)] or enrolled
    if not enrolled:
        raise InputError(f"no party has a valid key as {role}; `flf keys enroll` gives one")
    if len(enrolled) > 1:
        raise InputError(f"say with --{role} which it is: {', '.join(enrolled)}")
    return enrolled[0]


def _validators(directory: Directory, given: str | None) -> tuple[str, ...]:
    enrolled = sorted(_enrolled(directory, Role.VALIDATOR))
    current = directory.policy.terms.validators if directory.policy else ()
    if given is not None:
        enrolled = [_checked(directory, Role.VALIDATOR, party) for party in listed(given)]
    elif len(enrolled) % 3 != 1:
        if current and set(current) <= set(enrolled):
            return current  # the others are spares
        raise InputError(
            f"{len(enrolled)} validators have a valid key, and a policy needs 1, 4, 7, ...: "
            "enrol more, or choose with --validators"
        )
    return current if current and sorted(current) == sorted(enrolled) else tuple(enrolled)


def _shown(terms: Terms) -> dict[str, object]:
    def seconds(us: int) -> str:
        return f"{us / SECOND_US:.15g} s"

    root = terms.rfc3161_root
    return {
        "server": terms.server,
        "witness": terms.witness,
        "time": terms.time,
        "validators": f"{', '.join(terms.validators)} (quorum {terms.quorum})",
        "shortest window": seconds(terms.shortest_window_us),
        "longest window": seconds(terms.longest_window_us),
        "anchor deadline": seconds(terms.anchor_deadline_us),
        "skew": seconds(terms.skew_us),
        "fewest survivors": terms.fewest_survivors,
        "retention": f"{terms.retention_days} days",
        "loss step": f"{terms.loss_step_ppm / 1e6:g}",
        "escrow": terms.escrow or "none",
        "readers": ", ".join(terms.readers),
        "RFC 3161 root": f"SHA-256 {sha256(root).hex()}" if root else "none",
    }
