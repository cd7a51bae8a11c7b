"""A client checks its own disposition against the final anchor, without the server (CLI-6)."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from flforensics.errors import ForensicsError, UnreachableError
from flforensics.records import api
from flforensics.records.anchors import Anchor
from flforensics.records.base import Reason, RefusedError
from flforensics.records.checks import RoundView, require
from flforensics.records.ledger import CONTESTED_REJECTIONS, Disposition, Status
from flforensics.records.rounds import Admission, Witnessed
from flforensics.roles.client import Client, Committed
from flforensics.roles.exchange import Exchange, ask, ask_each
from flforensics.wire import merkle
from flforensics.wire.cose import Signed
from flforensics.wire.schema import INT_MAX

_MISFITS = (Reason.WRONG_NAMES, Reason.WRONG_SHAPE, Reason.NON_FINITE)
# Rounds that never become final must not slow every later one.
CHECKS_PER_ROUND = 3


@dataclass(frozen=True)
class Checked:
    final: bool
    disposition: Disposition | None = None
    wrong: str | None = None  # what the client has complained of

    def to_json(self) -> dict[str, object]:
        told = self.disposition
        return {
            "final": self.final,
            "status": told.status if told else None,
            "reason": told.reason if told else None,
            "flagged": bool(told and told.flagged),
            "complaint": self.wrong,
        }


def check_round(client: Client, experiment: bytes, number: int) -> Exchange[Checked]:
    """For a round in which the client has a receipt."""
    committed = client.committed[experiment, number]
    witnessed = client.archive.get(Witnessed, experiment, number)
    assert witnessed is not None
    yield from client.find_charter(experiment)
    yield from client.learn(position=committed.admission.registry_position)
    view = client.view(committed.admission)
    anchor = yield from _final_anchor(client, view)
    if anchor is None:
        return Checked(final=False)
    client.delete_update(experiment, number)
    query = api.StandingQuery(experiment, number, client.name)
    standing = yield from ask(view.charter.terms.witness, api.STANDING, query)
    head, disposition = anchor.record.head, standing.disposition
    if disposition is not None and head is not None:
        place = (standing.index, head.dispositions, standing.proof, head.dispositions_root)
        proved = merkle.verify_inclusion(merkle.leaf_hash(disposition.encode()), *place)
        require(proved, "the witness's answer is not what the final anchor holds")
    wrong = _fault(disposition if head else None, witnessed, committed)
    if wrong is not None:
        yield from client.complain(view, Reason.WRONG_DISPOSITION, witnessed.receipt.id)
    client.unchecked.delete(committed.admission.opened_us, experiment, number)
    return Checked(True, disposition, wrong)


def check_latest(client: Client, before: Admission) -> Exchange[dict[int, str]]:
    """Check the newest unchecked rounds, as far as peers answer. Returns complaints, by round."""
    complaints = {}
    current = api.RoundQuery(before.experiment, before.round)
    for query in [query for query in client.unchecked.scan() if query != current][
        -CHECKS_PER_ROUND:
    ]:
        with suppress(ForensicsError):
            checked = yield from check_round(client, query.experiment, query.round)
            if checked.wrong is not None:
                complaints[query.round] = checked.wrong
    return complaints


def delete_obsolete_data(client: Client) -> Exchange[None]:
    """Delete what tombstones cover, and each cached update whose round is expired or final (CLI-7).

    An update stays if the services that could show this are unreachable.
    """
    client.apply_tombstones()
    client.encrypt_plaintext_updates()
    for entry in client.update_cache.list_cached():
        view = client.view(client.committed[entry.experiment, entry.round].admission)
        with suppress(RefusedError, UnreachableError):
            time_us, _ = yield from client.measure_time(view)
            client.delete_expired_updates(time_us)
        with suppress(RefusedError, UnreachableError):
            if (yield from _final_anchor(client, view)) is not None:
                client.delete_update(entry.experiment, entry.round)


def _final_anchor(client: Client, view: RoundView) -> Exchange[Signed[Anchor] | None]:
    """Of any f+1 validators one answers, and mostly has the certificate.

    A quorum holds it, so of any quorum's answers an honest one is sure to.
    """
    everyone, quorum = view.charter.terms.validators, view.charter.terms.quorum
    few = (everyone * 2)[view.round % len(everyone) :][: len(everyone) - quorum + 1]
    with suppress(UnreachableError):
        if anchor := (yield from _certified(client, view, few, 1)):
            return anchor
    return (yield from _certified(client, view, everyone, quorum))


def _certified(
    client: Client, view: RoundView, validators: Sequence[str], enough: int
) -> Exchange[Signed[Anchor] | None]:
    query = api.RoundQuery(view.charter.experiment, view.round)
    answers = yield from ask_each(api.FINALITY, dict.fromkeys(validators, query), enough)
    if not answers:
        raise UnreachableError("no validator answered")
    for certificate in filter(None, (answer.certificate for answer in answers.values())):
        proposal = certificate.proposal
        signed = (proposal.anchor, proposal.token, proposal.endorsement, *certificate.votes)
        yield from client.learn(*signed)
        with suppress(RefusedError):
            view.check_certificate(certificate)
            return proposal.anchor
    return None


def _fault(disposition: Disposition | None, ours: Witnessed, committed: Committed) -> str | None:
    if disposition is None or disposition.receipt != ours.receipt.id:
        return "the summary has no disposition for our receipt"
    if disposition.samples != ours.commitment.record.samples:
        return "the summary has another sample count than ours"
    if disposition.status is Status.NOT_RECEIVED:
        return "the server says that our update never arrived"
    good_count = committed.samples is not None and 0 < committed.samples.numbers[0] < INT_MAX
    if (
        disposition.reason in CONTESTED_REJECTIONS
        or (disposition.reason in _MISFITS and committed.fits)
        or (disposition.reason is Reason.BAD_SAMPLE_COUNT and good_count)
    ):
        return f"the server rejected our update as {disposition.reason}, which it was not"
    return None
