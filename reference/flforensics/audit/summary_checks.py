"""Does a signed summary account for its round? (AUD-16 to AUD-20, AUD-30, AUD-33, AUD-40)"""

import re
from collections import Counter

from flforensics.audit.docket import Docket
from flforensics.audit.findings import Rule, Strength
from flforensics.records.base import Reason, RefusedError
from flforensics.records.checks import LOG_DEPENDENT_REASONS, RoundView, require
from flforensics.records.ledger import (
    CONTESTED_REJECTIONS,
    REASONS,
    Disposition,
    Status,
    Summary,
    needs_override,
)
from flforensics.records.registry import MIN_INVITED_SETTING, Plan
from flforensics.records.rounds import Manifest, Opening, Receipt
from flforensics.wire.cose import Signed

_VALID = (Status.USED, Status.EXCLUDED)
_MINIMUM_ARGUMENT_SUFFIXES = (".min_train_nodes", ".min_fit_clients")


def signers_view(docket: Docket, summary: Summary) -> RoundView:
    """The round as the server says it saw it, even if a witness told others differently."""
    position = summary.admission.record.registry_position
    return RoundView(docket.case.directory, docket.charter, docket.number, position)


def judge_refusal(docket: Docket, summary: Summary, refusal: RefusedError) -> Strength | None:
    """Return the strength with which `refusal` counts against the signer of `summary`, if any.

    The server answers only for the log that it has seen. The pinned head identifies that log up
    to the pinned position; of later events, the summary gives only their number.
    """
    if refusal.reason not in LOG_DEPENDENT_REASONS:
        return Strength.PROVEN
    case, admission = docket.case, summary.admission.record
    pin = admission.registry_position
    has_read_past_pin = refusal.reason is Reason.UNKNOWN_KEY and summary.registry_length > pin
    if not case.reaches(summary.registry_length if has_read_past_pin else pin):
        return None
    if has_read_past_pin or not case.directory.has_event(pin, admission.registry_head):
        return Strength.DISPUTED
    return Strength.PROVEN


def restate_at_pin(refusal: RefusedError, context: str) -> RefusedError:
    """Restate `refusal` for a receipt or commitment, whose key must precede the pinned position."""
    reason = Reason.KEY_NOT_VALID if refusal.reason is Reason.UNKNOWN_KEY else refusal.reason
    return RefusedError(reason, f"{context}, {refusal.message}")


def check_summary(docket: Docket, signed: Signed[Summary]) -> None:
    summary, server = signed.record, docket.terms.server
    docket.case.reaches(summary.registry_length)
    # Apart, so that a key that we cannot judge does not shield the rest.
    for check in (_check_signatures, _check_content):
        try:
            check(docket, signed)
        except RefusedError as refusal:
            if (strength := judge_refusal(docket, summary, refusal)) is not None:
                message = f"{server} signed a summary that breaks the rules: {refusal.message}"
                docket.report(Rule.SUMMARY_INVALID, server, message, signed, strength=strength)
    _check_screening(docket, signed)
    _check_invited_count(docket, signed)
    for disposition in summary.dispositions:
        _check_weight(docket, signed, disposition)
        _note(docket, disposition)


def _check_signatures(docket: Docket, signed: Signed[Summary]) -> None:
    summary, view = signed.record, signers_view(docket, signed.record)
    paired = summary.manifest.record.admission == summary.admission.id
    require(paired, "its manifest is for another opening")
    view.author(summary.admission)
    view.author(summary.manifest)
    if docket.case.reaches(view.position):
        for receipt in summary.unlisted:
            try:
                view.author(receipt)
            except RefusedError as refusal:
                raise restate_at_pin(refusal, "among the unlisted") from None


def _check_invited_count(docket: Docket, signed: Signed[Summary]) -> None:
    """A node that the server addressed and could not invite has a `refused` entry (SRV-15)."""
    summary, server = signed.record, docket.terms.server
    opening = docket.by_id(Opening, summary.admission.record.opening)
    if opening is None or not any(d.status is Status.USED for d in summary.dispositions):
        return
    minimum, is_declared = _get_min_invited(docket.charter.plan)
    invited_count = len(opening.record.invited)
    if invited_count + summary.refused < minimum:
        message = (
            f"{server} changed the model in a round with {invited_count} invited and "
            f"{summary.refused} refused, and its plan requires at least {minimum} clients"
        )
        strength = Strength.PROVEN if is_declared else Strength.DISPUTED
        docket.report(Rule.PLAN_BROKEN, server, message, signed, strength=strength)


def _get_min_invited(plan: Plan) -> tuple[int, bool]:
    """Return the plan's minimum, and whether it is declared rather than a strategy's argument."""
    text = plan.setting(MIN_INVITED_SETTING)
    is_declared = text is not None
    if text is None:
        texts = (s.value for s in plan.settings if s.name.endswith(_MINIMUM_ARGUMENT_SUFFIXES))
        text = next(texts, "")
    return (int(text) if re.fullmatch("[0-9]{1,18}", text) else 0), is_declared


def _check_content(docket: Docket, signed: Signed[Summary]) -> None:
    if not docket.case.relies_on(Manifest) or _accounts_for_manifest(docket, signed):
        _check_form(docket, signed.record)


def _accounts_for_manifest(docket: Docket, signed: Signed[Summary]) -> bool:
    summary, server = signed.record, docket.terms.server
    ids = [disposition.receipt for disposition in summary.dispositions]
    leaves = docket.leaves(summary.manifest.record)
    unlisted = [receipt.id for receipt in summary.unlisted]
    counts = Counter(ids)
    if leaves is not None and ids == leaves + unlisted and len(counts) == len(ids):
        return True
    # The summary is wrong. With the manifest's leaves at hand we can say how.
    require(leaves is not None, "its dispositions do not hash to the manifest's root")
    expected = dict.fromkeys([*(leaves or ()), *unlisted])
    omitted = [id_ for id_ in expected if id_ not in counts]
    for id_ in omitted:
        known = docket.by_id(Receipt, id_)
        client = known.record.client if known else None
        message = (
            f"{server} signed a summary that omits the witnessed update of {client or 'a client'}"
        )
        docket.report(Rule.RECEIPT_OMITTED, server, message, signed, id_, client=client)
    invented = [
        d for d in summary.dispositions if d.receipt not in expected or counts[d.receipt] > 1
    ]
    for disposition in invented:
        id_, client = disposition.receipt, disposition.client
        how = "more than once" if id_ in expected else "that was not witnessed in this round"
        message = f"{server} signed a summary that counts an update of {client} {how}"
        docket.report(Rule.RECEIPT_INVENTED, server, message, signed, id_, client=client)
    require(bool(omitted or invented), "its dispositions are not in the manifest's order")
    return False


def _check_form(docket: Docket, summary: Summary) -> None:
    plan, dispositions = docket.charter.plan, summary.dispositions
    used = [at for at, d in enumerate(dispositions) if d.status is Status.USED]
    reasons = {d.reason for d in dispositions}
    require(
        all(d.reason in REASONS[d.status] for d in dispositions), "a reason is not a listed one"
    )
    require(sorted(summary.order) == used, "the order of aggregation is not of the used updates")
    require(len({dispositions[at].client for at in used}) == len(used), "a client is used twice")
    require(summary.strategy == plan.strategy, "the strategy is not the charter's")
    unchanged = summary.model == summary.admission.record.base_model
    require(bool(used) or unchanged, "the model changed though no update was used")
    require(not used or Reason.NOT_AGGREGATED not in reasons, "only some updates were aggregated")
    aborted = {Reason.ROUND_ABORTED}
    whole = reasons <= aborted if summary.aborted else not reasons & aborted
    require(whole, "the round is aborted for some updates only")


def _check_screening(docket: Docket, signed: Signed[Summary]) -> None:
    summary, plan, server = signed.record, docket.charter.plan, docket.terms.server
    valid = [d for d in summary.dispositions if d.status in _VALID]
    if summary.override != needs_override(docket.charter, [d.flagged for d in valid]):
        did = "overrode screening with enough" if summary.override else "screened with too few"
        message = f"{server} {did} survivors, against the charter"
        docket.report(Rule.SCREENING_ABUSED, server, message, signed)
    for disposition in summary.dispositions:
        client, screened = disposition.client, disposition.reason is Reason.SCREENED
        assessed = plan.detector is not None and disposition.status in _VALID
        if disposition.flagged and (not assessed or summary.aborted):
            message = f"{server} flagged {client}, whose update no detector can have assessed"
        elif screened != (disposition.flagged and plan.screening and not summary.override):
            did = "screened out" if screened else "did not screen out"
            message = f"{server} {did} {client}, against its own flags and the charter"
        else:
            continue
        docket.report(Rule.SCREENING_ABUSED, server, message, signed, client=client)


def _check_weight(docket: Docket, signed: Signed[Summary], disposition: Disposition) -> None:
    receipt = docket.by_id(Receipt, disposition.receipt)
    commitment = docket.commitment(receipt.record) if receipt else None
    if commitment is None:
        return
    client, server = commitment.record.client, docket.terms.server
    if (disposition.client, disposition.samples) != (client, commitment.record.samples):
        message = f"{server} gave {client}'s update another owner or sample count than it signed"
        docket.report(Rule.UPDATE_REWEIGHTED, server, message, signed, commitment, client=client)


def _note(docket: Docket, disposition: Disposition) -> None:
    client, server, receipt = disposition.client, docket.terms.server, disposition.receipt
    if disposition.status is Status.NOT_RECEIVED or disposition.reason in CONTESTED_REJECTIONS:
        said = f"arrived unusable ({disposition.reason})" if disposition.reason else "never arrived"
        message = (
            f"{client} holds a receipt, and {server} says that its update {said}; "
            "the client, the network or the server may be the cause"
        )
        docket.report(Rule.UPDATE_DISPUTED, server, message, receipt, client=client)
    if disposition.flagged:
        message = f"the detector flagged {client}'s update; that alone proves nothing"
        docket.report(Rule.CLIENT_FLAGGED, client, message, receipt, client=client)
