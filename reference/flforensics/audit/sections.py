"""The files' items, one round at a time: an audit holds that round and the next, and no more."""

import heapq
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from itertools import groupby
from typing import Any

from flforensics.audit.case import Case, access_decision
from flforensics.audit.findings import Rule
from flforensics.audit.limits import RoundItemCounter
from flforensics.errors import DecodeError
from flforensics.records.anchors import Certificate
from flforensics.records.base import Role
from flforensics.records.evidence import Body, EvidenceFile, Item, Kept, Located
from flforensics.records.ledger import Disposed, Event, LedgerRow, Sealed
from flforensics.records.private import Disclosure
from flforensics.records.retention import Retained
from flforensics.records.rounds import Opened, Witnessed
from flforensics.wire.cose import Signed
from flforensics.wire.verifier import Verifier

Section = tuple[int, EvidenceFile, list[Body | Located]]

_SIGNED_IN: Mapping[type, Callable[[Any], tuple[Signed[Any], ...]]] = {
    Witnessed: lambda pair: (pair.commitment, pair.receipt),
    Disposed: lambda event: signed_in(event.witnessed),
    Kept: lambda kept: (kept.record,),
    Sealed: lambda event: (event.seal,),
    Opened: lambda opened: (opened.opening, opened.admission),
    Certificate: lambda final: (*vars(final.proposal).values(), *final.votes),
}

# FILE-4: the roles whose files may hold each type of item. Any file may hold a `Kept` record.
_HOLDER_ROLES: Mapping[type, tuple[Role, ...]] = {
    Witnessed: (Role.WITNESS, Role.CLIENT),
    LedgerRow: (Role.SERVER,),
    Certificate: (Role.VALIDATOR,),
    Disclosure: (Role.SERVER, Role.CLIENT, Role.ESCROW),
    Retained: (Role.SERVER, Role.CLIENT),
}


def signed_in(body: Body | Located | Event) -> tuple[Signed[Any], ...]:
    find = _SIGNED_IN.get(type(body))
    return find(body) if find else ()


def sections(case: Case) -> Generator[tuple[int, list[Section]], None, None]:
    files = [file for file in case.files if file.header.role not in (Role.REGISTRY, Role.AUTHORITY)]
    with closing(Verifier()) as verifier:
        readers = (_verified_ahead(case, file, verifier) for file in files)
        for number, group in groupby(heapq.merge(*readers, key=_round), key=_round):
            held = list(group)  # to find its end, each file's next round is read
            verifier.settle(number)
            yield number, held


def _round(section: Section) -> int:
    return section[0]


def _verified_ahead(case: Case, file: EvidenceFile, verifier: Verifier) -> Iterator[Section]:
    """The witness's file has nearly every signature of a round, and the others repeat them."""
    keys = case.directory.keys
    for number, _, bodies in _sections(case, file):
        if file.header.role is Role.WITNESS:
            records = (signed for body in bodies for signed in signed_in(body))
            claims = [(s, keys[s.key_id].public_key) for s in records if s.key_id in keys]
            verifier.submit(number, claims)
        yield number, file, bodies


def _check_placement(case: Case, file: EvidenceFile, item: Item) -> None:
    """Report an item that the role or level of `file` does not allow (FILE-4). It is still used."""
    role, item_type = file.header.role, type(item.body)
    if item_type is Kept:
        return
    if role not in _HOLDER_ROLES[item_type]:
        reason = f"the file of a {role}"
    elif item_type in (Disclosure, Retained) and file.trailer and not file.level.is_private:
        reason = f"a file at the {file.level} level"
    else:
        return
    message = f"{file.name} holds a {item.body.tag} item, which {reason} must not hold"
    case.report(Rule.RECORD_INVALID, file.header.custodian, message, round_=item.round)


def _sections(case: Case, file: EvidenceFile) -> Iterator[Section]:
    number, bodies, is_leading = 0, list[Body | Located](), True
    for item, located in file.placed_items():
        is_leading = is_leading and access_decision(item) is not None
        if is_leading:
            continue
        if isinstance(item, DecodeError) or item.round < max(1, number):
            why = item if isinstance(item, DecodeError) else "it is out of round order"
            message = f"{file.name} holds an item that cannot be used: {why}"
            case.report(Rule.RECORD_INVALID, file.header.custodian, message, round_=number or None)
            continue
        if item.round > number and bodies:
            yield number, file, bodies
            bodies = []
        if not bodies:
            counter = RoundItemCounter(file, item.round, len(case.directory.keys))
        counter.add(item.body)
        number = item.round
        _check_placement(case, file, item)
        bodies.append(located or item.body)
    if bodies:
        yield number, file, bodies
