"""`flf keys`."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flforensics.cli.evidence import Json
from flforensics.cli.federation import Folder
from flforensics.cli.moments import time_at
from flforensics.cli.options import spread
from flforensics.cli.protection import KeyOptions, attended
from flforensics.errors import InputError
from flforensics.records.base import REGISTRY, Role
from flforensics.records.directory import Directory, Key
from flforensics.records.registry import Action, Possession
from flforensics.report.text import printable
from flforensics.wire.ed25519 import key_id

if TYPE_CHECKING:
    from flforensics.services.lifecycle import Change
    from flforensics.stores.federation import Federation

app = typer.Typer(
    no_args_is_help=True, help="Make, enrol, rotate, revoke and list keys, and manage real names."
)

Party = Annotated[str, typer.Argument(help="Its name in the log, as `flf keys list` shows it.")]
Local = Annotated[str | None, typer.Option(help="Instead of a request: make its key right here.")]
Since = Annotated[
    str | None,
    typer.Option(
        metavar="WHEN", help="A log position, a time or `now`. Later records are disputed."
    ),
]
Which = Annotated[str | None, typer.Option(metavar="ID", help="Default: the party's latest key.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]
_ENDED = {Action.ROTATE: "rotated", Action.REVOKE: "revoked", Action.LOST: "lost"}


@app.command()
@spread
def new(
    folder: Folder,
    role: Annotated[Role, typer.Option(case_sensitive=False, help="What the key is for.")],
    party: Annotated[str | None, typer.Option(help="Its public name. Default: the role.")] = None,
    trust: Annotated[Path | None, typer.Option(help="The authority's trust.pub.")] = None,
    out: Annotated[Path | None, typer.Option(help="Default: DIR/PARTY.request.")] = None,
    *,
    options: KeyOptions,
) -> None:
    """Make a key on this machine, and the request that asks the authority to enrol it."""
    from flforensics.stores.joining import join, make_authority, make_key
    from flforensics.stores.requests import check_party, read_request, request_text

    if role is Role.AUTHORITY:
        if party not in (None, role) or trust or out:
            raise InputError("the authority is the trust root: it has no --party, --trust or --out")
        authority = make_authority(folder, options.protection())
        print(f"Made the authority's key {key_id(authority).hex()}.")
        print(printable(f"Give {folder / 'trust.pub'} to every party."))
        return
    if party is None and role in (Role.CLIENT, Role.VALIDATOR):
        raise InputError(f"name the {role} with --party; the name is public, as in {role}-0")
    party = party or role.value
    check_party(party, role)
    federation = join(folder, trust)
    out = out or folder / f"{party}.request"
    try:
        replaceable = not out.exists() or read_request(out, federation.authority).party == party
    except InputError:
        replaceable = False
    if not replaceable:
        raise InputError(f"{out} exists and is no request of {party}; choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    request = make_key(federation, party, role, options.protection(federation.keys(party)))
    out.write_text(request_text(request))
    print(f"Made key {request.key_id.hex()} for {party} as {role},")
    print(f"under the authority {key_id(federation.authority).hex()}.")
    print(printable(f"Send {out} to the authority. It holds no secret."))


@app.command()
@spread
def enroll(
    folder: Folder,
    requests: Annotated[list[Path] | None, typer.Argument(help="From `flf keys new`.")] = None,
    name: Annotated[str | None, typer.Option(help="The real name. Kept private.")] = None,
    roster: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Columns: request,name,party,role.")
    ] = None,
    party: Local = None,
    role: Annotated[Role | None, typer.Option(case_sensitive=False, help="With --party.")] = None,
    *,
    options: KeyOptions,
) -> None:
    """As the authority, put keys on the registry's log. All are checked before any is sent."""
    from flforensics.services import lifecycle
    from flforensics.services.registrar import as_authority
    from flforensics.stores.requests import read_request
    from flforensics.stores.roster import Applicant, read_roster

    if sum(map(bool, (requests, roster, party))) != 1 or bool(party) != bool(role):
        raise InputError("give request files, or --roster, or --party with --role")
    if name is not None and (roster or len(requests or ()) > 1):
        raise InputError("--name is for one party; a roster has a name column for several")
    if not party:
        options.refuse()
    federation = attended(folder)
    applicants = read_roster(roster, federation.authority) if roster else []
    for path in requests or ():
        applicants.append(Applicant(read_request(path, federation.authority), name, str(path)))
    with as_authority(federation) as registrar:
        if party and role:
            request = _local(federation, registrar.directory, Action.ENROLL, party, role, options)
            applicants.append(Applicant(request, name, party))
        for change in lifecycle.enroll(registrar, applicants):
            _report(registrar.directory, change)
        parties = {applicant.request.party for applicant in applicants}
        _report_shared_names(federation, registrar.directory, parties)


@app.command()
@spread
def rotate(
    folder: Folder,
    request: Annotated[Path | None, typer.Argument(help="From `flf keys new`.")] = None,
    party: Local = None,
    *,
    options: KeyOptions,
) -> None:
    """As the authority, replace a party's key. What the old one signed still verifies."""
    from flforensics.services import lifecycle
    from flforensics.services.registrar import as_authority
    from flforensics.stores.requests import read_request

    if bool(request) == bool(party):
        raise InputError("give either a request file or --party")
    federation = attended(folder)
    with as_authority(federation) as registrar:
        directory = registrar.directory
        if request:
            options.refuse()
            record = read_request(request, federation.authority)
        else:
            key = lifecycle.keys_of(directory, party or "")[-1]
            if key.party not in federation.local_parties():
                raise InputError(f"{party} keeps its keys elsewhere: have it run `flf keys new`")
            record = _local(federation, directory, Action.ROTATE, key.party, key.role, options)
        _report(directory, lifecycle.rotate(registrar, record))


def _local(
    federation: "Federation",
    directory: Directory,
    action: Action,
    party: str,
    role: Role,
    options: KeyOptions,
) -> Possession:
    """The request of a party in this folder. No key is made that the log would refuse."""
    from flforensics.services.lifecycle import check_start, valid_key
    from flforensics.stores.joining import make_key
    from flforensics.stores.requests import check_party

    check_party(party, role)
    keys, valid = federation.keys(party), valid_key(directory, party)
    if action is Action.ENROLL and valid and valid.id in keys.ids():
        return Possession(federation.authority, party, role, valid.public_key)
    check_start(directory, action, party, role)
    if party != REGISTRY and not valid_key(directory, REGISTRY):
        raise InputError("the registry signs every event, so enrol it first")
    return make_key(federation, party, role, options.protection(keys)).record


@app.command()
def revoke(
    folder: Folder,
    party: Party,
    compromised_since: Since = None,
    key: Which = None,
    yes: Yes = False,
) -> None:
    """As the authority, end a party's key, from the next round's opening."""
    from flforensics.cli.compromise import confirm_compromise
    from flforensics.services import lifecycle
    from flforensics.services.registrar import as_authority

    federation = attended(folder)
    with as_authority(federation) as registrar:
        directory, position = registrar.directory, None
        revoked_key = lifecycle.select_key_to_end(directory, party, key)
        if compromised_since is not None:
            position = confirm_compromise(
                federation, directory, revoked_key, compromised_since, yes
            )
        _report(directory, lifecycle.end(registrar, Action.REVOKE, revoked_key, position))


@app.command()
def lost(folder: Folder, party: Party) -> None:
    """As the authority, end a key that its owner no longer has. Then enrol a new one."""
    from flforensics.services import lifecycle
    from flforensics.services.registrar import as_authority

    with as_authority(attended(folder)) as registrar:
        key = lifecycle.select_key_to_end(registrar.directory, party, None)
        _report(registrar.directory, lifecycle.end(registrar, Action.LOST, key, None))


@app.command("name")
def set_name(
    folder: Folder,
    party: Party,
    real_name: Annotated[str | None, typer.Argument(help="The real name. Kept private.")] = None,
    erase: Annotated[bool, typer.Option("--erase", help="Erase the real name for good.")] = False,
    yes: Yes = False,
) -> None:
    """As the authority, add, correct or erase the real name of an enrolled party."""
    from flforensics.services.lifecycle import keys_of
    from flforensics.services.registrar import as_authority
    from flforensics.stores.name_erasure import erase_real_name
    from flforensics.stores.names import assign_name, real_names

    if erase == (real_name is not None):
        raise InputError("give either REAL_NAME or --erase")
    federation = attended(folder)
    with as_authority(federation) as registrar:
        keys_of(registrar.directory, party)
        if real_name is not None:
            assign_name(registrar.store, party, real_name)
            print(printable(f"{party} is {real_names(federation, registrar.directory)[party]}"))
            _report_shared_names(federation, registrar.directory, {party})
            return
        if not yes:
            question = f"Erase the real name of {party}? This cannot be undone."
            typer.confirm(question, abort=True, err=True)
        for line in erase_real_name(federation, registrar.directory, party).describe(party):
            print(printable(line))


def _report_shared_names(federation: "Federation", directory: Directory, parties: set[str]) -> None:
    """One organisation may run two clients, so a name that `parties` share is not an error."""
    from flforensics.stores.names import fold_name, real_names

    clients_by_name = defaultdict(list)
    for party, name in real_names(federation, directory).items():
        if directory.parties[party][0].role is Role.CLIENT:
            clients_by_name[fold_name(name)].append(party)
    for clients in clients_by_name.values():
        if len(clients) > 1 and parties.intersection(clients):
            print(f"Note: the clients {', '.join(clients)} have the same name.", file=sys.stderr)


@app.command("list")
def list_keys(folder: Folder, as_json: Json = False) -> None:
    """Show every key on the registry's log, and when it was valid."""
    from flforensics.services.registrar import read_log
    from flforensics.stores.names import real_names

    federation = attended(folder)
    directory = read_log(federation)
    names = real_names(federation, directory)
    keys = [key for history in directory.parties.values() for key in history]
    if as_json:
        print(json.dumps([_json(directory, key, names.get(key.party)) for key in keys]))
        return
    width = max((len(key.party) for key in keys), default=0)
    roles = max((len(key.role) for key in keys), default=0)
    for key in keys:
        name = f"  {printable(names[key.party])}" if key.party in names else ""
        validity = _validity(directory, key)
        print(f"{key.party:<{width}}  {key.role:<{roles}}  {key.id.hex()[:12]}  {validity}{name}")
    if not keys:
        print("No key is enrolled yet.")


def _validity(directory: Directory, key: Key) -> str:
    def at(position: int) -> str:
        return f"{position} ({time_at(directory, position) or 'the start'})"

    parts = [f"valid from {at(key.since)}"]
    if key.until is not None and key.ended_by is not None:
        parts.append(f"{_ENDED[key.ended_by]} at {at(key.until)}")
    if key.compromised_since is not None:
        parts.append(f"compromised since {at(key.compromised_since)}")
    return ", ".join(parts)


def _report(directory: Directory, change: "Change") -> None:
    key, note = change.key, "" if change.is_new else "; no change"
    print(f"{key.party} ({key.role}): key {key.id.hex()} {_validity(directory, key)}{note}")


def _json(directory: Directory, key: Key, name: str | None) -> dict[str, Any]:
    return {
        "party": key.party,
        "role": key.role,
        "name": name,
        "key": key.id.hex(),
        "public_key": key.public_key.hex(),
        "status": _ENDED[key.ended_by] if key.ended_by else "valid",
        "since": key.since,
        "since_time": time_at(directory, key.since),
        "until": key.until,
        "until_time": time_at(directory, key.until),
        "compromised_since": key.compromised_since,
        "compromised_since_time": time_at(directory, key.compromised_since),
    }
