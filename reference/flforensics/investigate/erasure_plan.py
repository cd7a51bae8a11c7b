"""The tombstones that an erasure needs, and the replays that it makes impossible.

A round's output is a function of its updates, and it reaches clients and deployments. With the
other updates, it gives a client's update by subtraction; the others' detector scores depend on
that update too. So erasing a client erases each round that used or scored its update.

If the output is close to the client's update, the next round reveals it, because that round's
updates are trained from it. A stateful strategy carries it into every later round.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from flforensics.aggregation.replayer import NoReplayerError, load_replayer
from flforensics.audit.auditor import examine
from flforensics.audit.case import Case
from flforensics.audit.docket import Docket
from flforensics.audit.findings import Finding, Rule
from flforensics.errors import InputError
from flforensics.records.base import Role
from flforensics.records.directory import Directory
from flforensics.records.erasure import find_covering_positions
from flforensics.records.evidence import EvidenceFile
from flforensics.records.ledger import Status, Summary
from flforensics.records.registry import Charter
from flforensics.records.retention import Owner, Tombstone
from flforensics.records.rounds import Admission, Commitment, Opening
from flforensics.wire.hashing import labelled
from flforensics.wire.model import Model

DOMINANT_FRACTION = 0.5  # of a round's samples

# Findings that cannot be made once the retained data is gone and a tombstone excuses its absence.
_MISMATCH_CODES = {
    rule.code
    for rule in (
        Rule.FILE_DAMAGED,
        Rule.RETENTION_GAP,
        Rule.RETAINED_ALTERED,
        Rule.REJECTION_FALSE,
        Rule.FLAG_FALSE,
        Rule.AGGREGATION_FALSE,
    )
}


@dataclass
class RoundUsage:
    """Whose updates one round holds, and how its output depends on them."""

    position: int
    clients: set[str]  # that have, or may yet have, an update in the round
    contributors: set[str]  # those whose update was not rejected or lost
    dominant_clients: set[str] = field(default_factory=set)
    has_output: bool = True
    opened_us: int | None = None


@dataclass
class RunUsage:
    """A run's rounds by number, and the result of replaying them."""

    rounds: dict[int, RoundUsage] = field(default_factory=dict)
    replayed_rounds: list[int] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    is_ended: bool = False
    replay_obstacle: str = ""  # why a round is not in `replayed_rounds`


@dataclass(frozen=True)
class ErasurePlan:
    """What one erasure destroys in one run."""

    charter: Charter
    erased_rounds: list[int]  # all their updates, disclosures and outputs
    successor_rounds: list[int]  # those of `erased_rounds` that only follow a dominated round
    clients_by_round: Mapping[int, list[str]]  # every update that is destroyed
    new_tombstone_rounds: list[int]  # those of `erased_rounds` that no tombstone covers yet
    verified_rounds: list[int]  # replayed now without a mismatch, and not replayable afterwards
    unverified_rounds: list[int]  # not replayable now, nor afterwards
    mismatches: list[Finding]
    is_ended: bool
    loses_last_output: bool


def analyze_usage(files: Sequence[EvidenceFile], authority: bytes) -> RunUsage:
    """Audit and replay one run's `files`.

    Raises:
        InputError: The files are not those of one run, or do not show its rounds.
    """
    usage = RunUsage()

    def record_round(docket: Docket) -> None:
        if any(map(docket.all, (Opening, Summary))):
            round_usage = usage.rounds[docket.number] = _get_round_usage(docket)
            opening_times_us = (signed.record.opened_us for signed in docket.all(Admission))
            round_usage.opened_us = max(opening_times_us, default=None)

    case = Case(files, authority)
    result = examine(case, record_round, replay=True)
    server_file = case.sole[Role.SERVER]
    if result.coverage.experiment is None or not (server_file or case.sole[Role.WITNESS]):
        raise InputError("the evidence needs the registry's file, and the server's or witness's")
    if not case.knows_all_keys:
        raise InputError("the registry's file is damaged, or older than the other files")
    if server_file is None or not server_file.level.is_private:
        usage.replay_obstacle = "supply the server's investigator-level file with --evidence"
    else:
        causes = [f.message for f in result.findings if f.code == Rule.REPLAY_UNAVAILABLE.code]
        # The replay does not need the witness's or the validators' files.
        skipped = [text for text in result.coverage.not_checked if not text.endswith("'s file")]
        causes = list(dict.fromkeys(causes or skipped))
        usage.replay_obstacle = "; ".join(causes[:3]) or "the round has no summary yet"
    usage.replayed_rounds, usage.findings = result.coverage.replayed, result.findings
    usage.is_ended = result.coverage.status in ("completed", "aborted")
    return usage


def _get_round_usage(docket: Docket) -> RoundUsage:
    summaries = [signed.record for signed in docket.all(Summary)]
    if not summaries:
        invited = {client for signed in docket.all(Opening) for client in signed.record.invited}
        return RoundUsage(docket.view.position, invited, invited, invited)
    dispositions = [d for summary in summaries for d in summary.dispositions]
    contributors = {d.client for d in dispositions if d.status in (Status.USED, Status.EXCLUDED)}
    usage = RoundUsage(docket.view.position, {d.client for d in dispositions}, contributors)
    usage.has_output = any(s.model != s.admission.record.base_model for s in summaries)
    used = {d.client: d.samples for d in dispositions if d.status is Status.USED}
    disclosures = {client: docket.disclosures.get(digest) for client, digest in used.items()}
    counts = {client: d.number for client, d in disclosures.items() if d and d.numbers}
    if len(counts) < len(used):
        usage.dominant_clients = set(used)  # the weights are unknown
    else:
        threshold = DOMINANT_FRACTION * sum(counts.values())
        usage.dominant_clients = {client for client in used if counts[client] > threshold}
    # A strategy such as Krum outputs one of the updates, whatever its weight.
    for commitment in (signed.record for signed in docket.all(Commitment)):
        if any(
            commitment.update == labelled("update", commitment.nonce, s.model) for s in summaries
        ):
            usage.dominant_clients.add(commitment.client)
    return usage


def _may_have_state(charter: Charter) -> bool:
    def refuse_root_set() -> Model:
        raise NoReplayerError("the root set is not loaded")

    try:
        return load_replayer(charter.plan, refuse_root_set).has_state
    except NoReplayerError:
        return True


def _find_successor_rounds(usage: RunUsage, number: int, has_state: bool) -> set[int]:
    """Return the later rounds that depend on the output, or strategy state, of round `number`."""
    successors = set()
    for later_number in sorted(later for later in usage.rounds if later > number):
        successors.add(later_number)
        if usage.rounds[later_number].has_output and not has_state:
            break
    return successors


def _was_found_not_dominant(
    tombstones: set[Tombstone],
    experiment: bytes,
    client: str | None,
    number: int,
    successors: Mapping[int, RoundUsage],
) -> bool:
    """Whether an earlier erasure of `client` erased round `number` and kept one of `successors`.

    That erasure destroyed the weights, so a repetition cannot compute them again. All tombstones
    of one erasure have one `time_us`, which precedes its reading of the run.
    """
    erased_rounds = {t.round for t in tombstones if t.experiment == experiment and not t.client}
    kept_times_us = [
        usage.opened_us
        for later_number, usage in successors.items()
        if later_number not in erased_rounds and usage.opened_us is not None
    ]
    return any(
        tombstone.client == client
        and tombstone.covers(experiment, number, Owner.CLIENT, client)
        and Tombstone(experiment, number, None, tombstone.time_us) in tombstones
        and any(opened_us < tombstone.time_us for opened_us in kept_times_us)
        for tombstone in tombstones
    )


def plan_erasure(
    directory: Directory,
    charter: Charter,
    usage: RunUsage,
    client: str | None,
    round_number: int | None,
    journaled_tombstones: Sequence[Tombstone] = (),
) -> ErasurePlan:
    """Plan the erasure of `client`'s updates, or all, in round `round_number`, or all.

    `journaled_tombstones` are those of an interrupted erasure with the same arguments.
    """
    tombstones = {*journaled_tombstones, *(tombstone for _, tombstone in directory.tombstones)}
    rounds, has_state = usage.rounds, _may_have_state(charter)
    selected = {number for number in rounds if round_number in (None, number)}
    direct = {n for n in selected if client is None or client in rounds[n].contributors}
    successors = set[int]()
    for number in direct:
        if client in rounds[number].dominant_clients:
            later = {n: rounds[n] for n in _find_successor_rounds(usage, number, has_state)}
            if not _was_found_not_dominant(tombstones, charter.experiment, client, number, later):
                successors.update(later)
    erased = direct | successors
    clients_by_round = {number: sorted(rounds[number].clients) for number in erased}
    for number in selected - erased:
        if client is not None and client in rounds[number].clients:
            clients_by_round[number] = [client]
    lost = set(clients_by_round)
    for number in erased:
        if rounds[number].has_output or has_state:
            lost |= _find_successor_rounds(usage, number, has_state)

    def is_covered(number: int) -> bool:
        round_key = (charter.experiment, number, rounds[number].position)
        return bool(find_covering_positions(directory, *round_key, Owner.OUTPUT, None))

    mismatches = [
        finding
        for finding in usage.findings
        if finding.code in _MISMATCH_CODES and lost and finding.round in (None, *lost)
    ]
    unmatched = lost - {finding.round for finding in mismatches}
    last_output_round = max((n for n in rounds if rounds[n].has_output), default=None)
    return ErasurePlan(
        charter=charter,
        erased_rounds=sorted(erased),
        successor_rounds=sorted(successors - direct),
        clients_by_round=clients_by_round,
        new_tombstone_rounds=sorted(number for number in erased if not is_covered(number)),
        verified_rounds=sorted(unmatched & set(usage.replayed_rounds)),
        unverified_rounds=sorted(unmatched - set(usage.replayed_rounds)),
        mismatches=mismatches,
        is_ended=usage.is_ended,
        loses_last_output=last_output_round in erased,
    )
