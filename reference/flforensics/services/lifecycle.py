"""What the authority does to keys (REG-3). Each step is checked first, and is safe to repeat."""

import difflib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flforensics.errors import InputError
from flforensics.records.base import REGISTRY, Role
from flforensics.records.directory import Directory, Key
from flforensics.records.names import ENROLLED_NAME_FIELD
from flforensics.records.private import hide_text
from flforensics.records.registry import Action, KeyStatement, Possession
from flforensics.services.registrar import Registrar
from flforensics.stores.names import (
    assign_name,
    check_name,
    fold_name,
    name_digests,
    name_table,
    normalize_name,
)
from flforensics.stores.roster import Applicant, refuse_all
from flforensics.wire.ed25519 import key_id


class Change(NamedTuple):
    key: Key
    is_new: bool  # or else the log said so already


def keys_of(directory: Directory, party: str) -> list[Key]:
    if party not in directory.parties:
        near = difflib.get_close_matches(party.lower(), directory.parties, 1)
        hint = f"did you mean {near[0]}?" if near else "`flf keys list` shows who is"
        raise InputError(f"{party} is not enrolled; {hint}")
    return directory.parties[party]


def valid_key(directory: Directory, party: str) -> Key | None:
    return next((key for key in directory.parties.get(party, ()) if key.until is None), None)


def check_start(directory: Directory, action: Action, party: str, role: Role) -> None:
    """What the registry would say to a new key for this party, and what to do instead."""
    history, valid = directory.parties.get(party), valid_key(directory, party)
    if history and history[0].role is not role:
        raise InputError(f"{party} is enrolled as {history[0].role}, and a party keeps its role")
    if action is Action.ENROLL and valid:
        raise InputError(f"{party} has a valid key already; `flf keys rotate` replaces it")
    if action is Action.ROTATE and not valid:
        raise InputError(f"{party} has no valid key to replace; `flf keys enroll` gives it one")


def _enrolled(directory: Directory, request: Possession) -> Key | None:
    key = directory.keys.get(key_id(request.public_key))
    if key is not None and (key.party, key.role) != (request.party, request.role):
        raise InputError(f"that key is enrolled already, for {key.party} as {key.role}")
    return key


def _check(registrar: Registrar, applicant: Applicant, digests: dict[str, bytes]) -> None:
    party, name = applicant.request.party, normalize_name(applicant.name or "")
    key = _enrolled(registrar.directory, applicant.request)
    if key is None:
        check_start(registrar.directory, Action.ENROLL, party, applicant.request.role)
    if not name:
        return
    check_name(name)
    if party not in registrar.directory.parties:
        return
    stored_name = name_table(registrar.store).get(party)
    if stored_name is not None and fold_name(stored_name.text) != fold_name(name):
        raise InputError(f"{party} is enrolled under another name; `flf keys name` corrects it")
    # A party that has a digest and no stored name was erased. A repeated roster leaves it so.
    if stored_name is None and key is not None and party not in digests:
        raise InputError(f"{party} is enrolled without a name; `flf keys name` adds one")


def enroll(registrar: Registrar, applicants: Sequence[Applicant]) -> Iterator[Change]:
    directory, digests = registrar.directory, name_digests(registrar.directory)
    seen: dict[str | bytes, Applicant] = {}
    faults = []
    for applicant in applicants:
        try:
            for mark in (applicant.request.party, applicant.request.public_key):
                if (first := seen.setdefault(mark, applicant)) is not applicant:
                    raise InputError(f"its party or key is also that of {first.source}")
            _check(registrar, applicant, digests)
        except InputError as error:
            faults.append(f"{applicant.source}: {error}")
    if not valid_key(directory, REGISTRY) and REGISTRY not in seen:
        faults.append("the registry signs every event, so give its own request too")
    refuse_all(faults)
    for applicant in sorted(applicants, key=lambda each: each.request.party != REGISTRY):
        request = applicant.request
        if (key := _enrolled(directory, request)) is not None:
            yield Change(key, is_new=False)
        else:
            name = digests.get(request.party) or _hide(registrar, request.party, applicant.name)
            was_erased = name_table(registrar.store).get(request.party) is None
            if was_erased and normalize_name(applicant.name or ""):
                assign_name(registrar.store, request.party, applicant.name or "")
            yield _start(registrar, Action.ENROLL, request, name)


def _hide(registrar: Registrar, party: str, name: str | None) -> bytes | None:
    """Stored before it is sent, so that the log never holds a digest that nobody can open."""
    table = name_table(registrar.store)
    stored_name = table.get(party)
    is_assigned = stored_name is not None and stored_name.field != ENROLLED_NAME_FIELD
    if is_assigned:
        return None
    if not (text := normalize_name(name or "")):
        table.delete(party)
        return None
    if stored_name is None or stored_name.text != text:
        stored_name = hide_text(ENROLLED_NAME_FIELD, os.urandom, text)
        table.put(stored_name, party)
    return stored_name.digest


def _start(registrar: Registrar, action: Action, request: Possession, name: bytes | None) -> Change:
    registrar.submit(KeyStatement(action, request.party, request.role, request.public_key, name))
    return Change(registrar.directory.keys[key_id(request.public_key)], is_new=True)


def rotate(registrar: Registrar, request: Possession) -> Change:
    directory = registrar.directory
    if (key := _enrolled(directory, request)) is not None:
        if key.until is not None:
            raise InputError(
                f"that key ended at position {key.until}; `flf keys new` makes another"
            )
        return Change(key, is_new=False)
    check_start(directory, Action.ROTATE, request.party, request.role)
    return _start(registrar, Action.ROTATE, request, name_digests(directory).get(request.party))


def select_key_to_end(directory: Directory, party: str, id_prefix: str | None) -> Key:
    """Return the party's latest key, or the one whose id starts with `id_prefix`.

    Raises:
        InputError: Not exactly one key matches, or it is the registry's valid key.
    """
    history = keys_of(directory, party)
    keys = history[-1:]
    if id_prefix:
        keys = [key for key in history if key.id.hex().startswith(id_prefix.lower())]
    if len(keys) != 1:
        raise InputError(f"{id_prefix!r} matches {len(keys)} keys of {party}; see `flf keys list`")
    if party == REGISTRY and keys[0].until is None:
        raise InputError(
            "without a key the registry could sign nothing: replace it with `flf keys rotate`, "
            "then mark the old one with --key and --compromised-since"
        )
    return keys[0]


def end(registrar: Registrar, action: Action, key: Key, since: int | None) -> Change:
    """End `key`, and mark it as compromised from the position `since`, if that is given."""
    if key.until is not None and since in (None, key.compromised_since):
        return Change(key, is_new=False)
    if key.compromised_since is not None:
        raise InputError(f"that key is marked already, from position {key.compromised_since}")
    registrar.submit(KeyStatement(action, key.party, key.role, key.public_key, None, since))
    return Change(key, is_new=True)
