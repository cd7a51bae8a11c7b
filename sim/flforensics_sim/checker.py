"""Holds an audit to the ground truth. It reads the audit's JSON, and shares no code with it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flforensics.records.base import SECOND_US
from flforensics.records.registry import Terms
from flforensics_sim.truth import Deed, Outcome, Truth

Json = Mapping[str, Any]
FATE = "fate"  # the actor behind what no adversary did
COMPLAINT = "complaint"  # must be shown, and is itself no excuse for a dispute
# Honest clocks stay within the charter's skew, so this near a deadline either answer is right.
GREY_US = 10 * SECOND_US
VERDICTS = {
    Outcome.PROVEN: {"violated"},
    Outcome.ALTERED: {"violated"},
    Outcome.DISPUTED: {"violated", "unresolved"},
    Outcome.MISSING: {"violated", "unresolved"},
}


@dataclass(frozen=True)
class Score:
    """One deed. Detection, attribution and recovery are judged apart (paper, 5.7)."""

    deed: Deed
    observed: bool
    detected: bool
    attributed: bool
    recovered: bool


@dataclass
class Judgement:
    scores: list[Score] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    honest_proven: list[str] = field(default_factory=list)
    forks: list[int] = field(default_factory=list)
    unrecovered: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        forks = [f"round {number} has two finalized anchors" for number in self.forks]
        return [*self.missed, *self.honest_proven, *forks, *self.unrecovered]


def judge(truth: Truth, terms: Terms, audit: Json, recovered: set[bytes]) -> Judgement:
    """`recovered` holds the bytes of each commitment that the audit could authenticate."""
    result = Judgement()
    lost = {at for at, pair in truth.witnessed.items() if pair.commitment.raw not in recovered}
    deeds = [*truth.deeds, *([] if truth.spoiled else _consequences(truth, terms))]
    for deed in deeds:
        whole = all(deed.round not in (None, number) for number, _ in lost)
        score = Score(deed, deed.observed(), *detection(deed, audit), whole)
        result.scores.append(score)
        in_verdict = audit["verdict"] in VERDICTS.get(deed.outcome, {audit["verdict"]})
        shown = score.attributed and in_verdict
        if score.observed and not shown and not (truth.spoiled and deed.outcome not in VERDICTS):
            about = f"{deed.party or 'the run'}, round {deed.round}, client {deed.client}"
            result.missed.append(f"{deed.actor} must be {deed.outcome} ({about}), and is not")
    result.missed += _false_alarms(truth, terms, deeds, audit)
    result.missed += _intrusions(truth)
    result.missed += truth.role_errors
    result.missed += _stall(truth, terms)
    guilty = {deed.party for deed in deeds if deed.outcome is Outcome.PROVEN}
    for finding in audit["findings"]:
        if finding["strength"] == "proven" and finding["party"] not in guilty:
            result.honest_proven.append(f"{finding['party']} is honest, yet: {finding['message']}")
    for number, anchors in truth.votes.items():
        if sum(len(voters) >= terms.quorum for voters in anchors.values()) > 1:
            result.forks.append(number)
    if terms.witness not in truth.dishonest and not truth.spoiled:
        result.unrecovered = [f"{client}'s commitment of round {n} is lost" for n, client in lost]
    return result


def detection(deed: Deed, audit: Json) -> tuple[bool, bool]:
    """Whether the audit shows the deed in its round; and whether it also names who it should."""
    if deed.outcome is Outcome.NONE:
        return True, True
    if deed.outcome is Outcome.LISTED:
        listed = deed.round in audit["coverage"]["invited_and_absent"].get(deed.client, ())
        return listed, listed
    if deed.outcome is Outcome.REFUSED:
        entries = [e for e in audit["coverage"]["set_aside"] if e["round"] == deed.round]
        named = (e for e in entries if deed.party in (e["by"], e["client"]))
        return bool(entries), any(entry["client"] == deed.client for entry in named)
    found = [f for f in audit["findings"] if f["strength"] == deed.outcome]
    found = [f for f in found if deed.round in (None, f["round"])]
    named = (f for f in found if deed.party in (None, f["party"]))
    return bool(found), any(deed.client in (None, finding["client"]) for finding in named)


def _consequences(truth: Truth, terms: Terms) -> Iterator[Deed]:
    """What must be reported whoever caused it: lost updates, flags, late and absent anchors."""
    for number, done in truth.conclusions.items():
        for client in sorted(truth.accountable(number) - done.received):
            yield Deed(FATE, Outcome.DISPUTED, terms.server, number, client)
        if truth.is_summarised(number) and number not in truth.touched:
            yield from (Deed(FATE, Outcome.STATISTICAL, c, number) for c in sorted(done.flagged))
    for number in range(1, truth.opened + 1):
        if max(truth.finalized.values()) < number:
            yield Deed(FATE, Outcome.MISSING, None, number)
    for number, anchors in truth.votes.items():
        final = next((a for a, voters in anchors.items() if len(voters) >= terms.quorum), None)
        due_us = truth.closed_us.get(number, 0) + terms.anchor_deadline_us + GREY_US
        # Up to f late votes cannot be told from false times, so f + 1 of them must be late.
        max_faulty = len(terms.validators) - terms.quorum
        is_late = final is not None and truth.count_late_votes(number, final, due_us) > max_faulty
        if is_late and truth.is_final(number):
            yield Deed(FATE, Outcome.DISPUTED, terms.server, number)
    for number, client, _ in sorted(truth.complaints):
        yield Deed(COMPLAINT, Outcome.DISPUTED, terms.server, number, client)
    if not truth.ended:
        yield Deed(FATE, Outcome.MISSING, terms.server, None)


def _false_alarms(truth: Truth, terms: Terms, deeds: Sequence[Deed], audit: Json) -> Iterator[str]:
    """An auditor that doubts everything misses nothing, so every finding needs a cause."""
    tampering = {d.party for d in deeds if d.outcome in (Outcome.PROVEN, Outcome.ALTERED)}
    troubled = {
        deed.round for deed in deeds if deed.outcome in VERDICTS and deed.actor != COMPLAINT
    }
    for number, certified_us in truth.certified_us.items():
        if certified_us > truth.closed_us[number] + terms.anchor_deadline_us - GREY_US:
            troubled.add(number)
    gaps = {deed.round for deed in deeds if deed.outcome is Outcome.MISSING} - {None}
    unsettled = not truth.ended or not truth.is_final(max(truth.seals, default=0))
    for finding in audit["findings"]:
        match finding["strength"]:
            case "altered":
                caused = finding["party"] in tampering
            case "disputed":
                caused = finding["round"] in troubled or bool(truth.excuses or truth.spoiled)
            case "missing":
                caused = unsettled or bool(tampering) or truth.spoiled or finding["round"] in gaps
                if finding["code"] == "replay_unavailable":
                    caused = caused or truth.has_replay_gap or bool(gaps)
            case _:
                caused = True
        if not caused:
            yield f"false alarm in round {finding['round']}: {finding['message']}"
    if audit["verdict"] != "verified" and all(
        f["strength"] == "statistical" for f in audit["findings"]
    ):
        yield f"false alarm: the verdict is {audit['verdict']} with nothing found"


def _intrusions(truth: Truth) -> Iterator[str]:
    for number, client in sorted(truth.forbidden):
        if number in truth.conclusions and client in truth.conclusions[number].accepted:
            yield f"{client}'s update was accepted in round {number}, and had to be kept out"


def _stall(truth: Truth, terms: Terms) -> Iterator[str]:
    """Faults pass, so with an honest server and witness every run must be sealed in the end."""
    live = not truth.dishonest & {terms.server, terms.witness}
    if live and not (truth.ended and truth.is_final(max(truth.seals))):
        yield "the run stalled, though server and witness are honest"
