"""Disclosures of real names, and the party that each belongs to (FILE-5)."""

from collections.abc import Iterable

from flforensics.records.directory import Directory
from flforensics.records.private import Disclosure

# The `field` of a name that is given at enrolment. The key statement holds its digest.
ENROLLED_NAME_FIELD = "name"
# Followed by a party: the `field` of a name that the authority assigned or corrected later.
ASSIGNED_NAME_PREFIX = "name:"


def resolve_names(
    directory: Directory, disclosures: Iterable[Disclosure], is_authenticated: bool
) -> dict[str, str]:
    """Return real names by party. An assigned name overrides the name given at enrolment.

    No digest in the log binds an assigned name, so it counts only if `is_authenticated` says
    that `disclosures` come from the authority.
    """
    party_by_digest = {key.name: key.party for key in directory.keys.values()}
    enrolled_names, assigned_names = {}, {}
    for disclosure in disclosures:
        if disclosure.digest in party_by_digest:
            enrolled_names[party_by_digest[disclosure.digest]] = disclosure.text
        elif is_authenticated and disclosure.field.startswith(ASSIGNED_NAME_PREFIX):
            party = disclosure.field.removeprefix(ASSIGNED_NAME_PREFIX)
            if party in directory.parties:
                assigned_names[party] = disclosure.text
    return enrolled_names | assigned_names
