"""Records that a thief may have signed, because their key was reported compromised (AUD-7).

Such a record cannot prove its author guilty. It must not weaken a proof that rests on other
records either: a guilty party could otherwise undo the proof by reporting any later key.
"""

from collections.abc import Hashable
from typing import Any

from flforensics.audit.anchor_checks import compute_finality
from flforensics.audit.docket import Docket
from flforensics.audit.findings import Rule
from flforensics.records.base import RoundRecord
from flforensics.records.directory import Key
from flforensics.records.ledger import End, Summary
from flforensics.records.rounds import Opening
from flforensics.wire.cose import Signed


def mark_compromised_records(docket: Docket) -> None:
    """Report AUD-7, and add the round's compromised records to `case.compromised_records`."""
    keys = docket.case.compromised_keys
    records = docket.envelopes(RoundRecord) if keys else ()
    reported = [signed for signed in records if signed.key_id in keys]
    finality_by_id = _find_bound_records(docket) if reported else {}
    for signed in reported:
        key = keys[signed.key_id]
        if (key.compromised_since or 0) <= docket.view.position:
            message = f"{key.party} signed with a key that was reported compromised by then"
            docket.report(Rule.KEY_COMPROMISED, key.party, message)
        if not _precedes_compromise(docket, finality_by_id.get(signed.id), key):
            docket.case.compromised_records[signed.id] = key.party


def discard_superseded_records(docket: Docket) -> None:
    """Discard each compromised record that an uncompromised one by its author contradicts."""
    compromised_ids = docket.case.compromised_records
    if not compromised_ids:
        return
    _discard_contradicted_round_kind(docket)
    records = docket.envelopes(RoundRecord)
    questions = {_get_question(docket, s) for s in records if s.id not in compromised_ids}
    for signed in (s for s in records if s.id in compromised_ids):
        question = _get_question(docket, signed)
        if question is not None and question in questions:
            docket.discard(signed)
        else:
            docket.case.compromised_types.add((compromised_ids[signed.id], type(signed.record)))


def _discard_contradicted_round_kind(docket: Docket) -> None:
    """A round number is either a training round or the end; uncompromised records decide which."""
    compromised_ids, server = docket.case.compromised_records, docket.terms.server
    training: list[Signed[RoundRecord]] = [*docket.envelopes(Opening), *docket.envelopes(Summary)]
    ends: list[Signed[RoundRecord]] = [*docket.envelopes(End)]
    for records, opposing in ((ends, training), (training, ends)):
        uncompromised = next((s for s in opposing if s.id not in compromised_ids), None)
        for signed in records:
            if uncompromised is not None and signed.id in compromised_ids:
                message = f"{server} signed an end record and a training round with one number"
                docket.report(Rule.END_CONTRADICTS, server, message, signed, uncompromised)
                docket.discard(signed)


def _get_question(docket: Docket, signed: Signed[Any]) -> Hashable | None:
    """Return a value that is equal for two records if they can conflict."""
    claim = signed.record.claim()
    return None if claim is None else (docket.authors[signed.raw], signed.record.tag, claim[0])


def _precedes_compromise(docket: Docket, finality_us: int | None, key: Key) -> bool:
    """Whether `finality_us` is before the event from which `key` counts as compromised."""
    if finality_us is None or not key.compromised_since or key.until is None:
        return False
    event = docket.case.directory.events[min(key.compromised_since, key.until) - 1]
    return finality_us + 2 * docket.terms.skew_us < event.record.time_us


def _find_bound_records(docket: Docket) -> dict[bytes, int]:
    """Return the time of finality for each record id that the final anchor binds."""
    finality = compute_finality(docket)
    if finality is None:
        return {}
    anchor = finality.proposal.anchor
    ids = [anchor.id, finality.proposal.endorsement.id, anchor.record.seal]
    if (signed := docket.by_id(Summary, anchor.record.seal)) is not None:
        admission, manifest = signed.record.admission, signed.record.manifest
        ids += [admission.id, admission.record.opening, manifest.id]
        ids += docket.leaves(manifest.record) or ()
    return dict.fromkeys(ids, finality.time_us)
