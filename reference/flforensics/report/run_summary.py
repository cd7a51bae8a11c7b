"""Sentences about a run's extent and checks, which the text report and the page share."""

from flforensics.audit import Audit
from flforensics.audit.result import Coverage, format_time

INITIAL_MODEL = "the server's own initial model, which no update changed"
# These average every update that they are given. Any other strategy may select among them.
_AVERAGING_STRATEGIES = frozenset(
    {"flf.fedavg", "FedAvg", "FedAvgM", "FedProx", "FedAdagrad", "FedAdam", "FedYogi", "QFedAvg"}
)


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count} {noun}{'s' * (count != 1)}"


def describe_computation(audit: Audit) -> str:
    """Return what was not checked of the model's computation, or "" if all of it was."""
    if audit.scope == "computation":
        return ""
    replayed_count = len(audit.coverage.replayed)
    if replayed_count and replayed_count == audit.coverage.rounds:
        return "The model's computation was not fully checked."
    if replayed_count:
        rounds = format_count(audit.coverage.rounds, "round")
        return f"The model's computation was checked in only {replayed_count} of {rounds}."
    return "The model's computation was not checked."


def describe_as_of(audit: Audit) -> str:
    """Return the time up to which the verdict holds."""
    if audit.as_of_us is None:
        return "unknown: no file has an export time"
    return f"{format_time(audit.as_of_us)}, when the oldest file was exported"


def describe_progress(audit: Audit) -> str:
    """Return how many of the planned rounds were completed, and how the run ended."""
    coverage = audit.coverage
    planned = format_count(coverage.rounds_planned or 0, "round")
    if audit.scope == "anchors":
        # An anchor does not show whether its round was aborted.
        return f"{coverage.rounds} of {planned} anchored, {coverage.status}"
    progress = f"{coverage.completed_rounds} of {planned} completed"
    if coverage.status == "completed":
        return progress
    if coverage.aborted_round is not None:
        progress += f", aborted in round {coverage.aborted_round}"
    elif coverage.status == "aborted":
        progress += ", then aborted"
    elif coverage.unfinished_rounds:
        progress += f", round {coverage.unfinished_rounds[-1]} unfinished"
    return progress + ", unsealed" * (coverage.status == "unsealed")


def describe_smallest_round(smallest_round: dict[str, int]) -> str:
    """Return `Coverage.smallest_round` in words."""
    updates = format_count(smallest_round["used"], "update")
    return f"round {smallest_round['round']}, with {updates} used"


def describe_deviation(coverage: Coverage) -> str:
    """Return how far the replayed models are from the signed ones, at most."""
    largest = coverage.largest_deviation
    if largest is None:
        return "no recomputed model differs from the signed one"
    deviation, bound = (
        "infinite" if largest[key] is None else f"{largest[key]:.3g}"
        for key in ("deviation", "bound")
    )
    return (
        f"the largest is {deviation}, in tensor {largest['tensor']} of round {largest['round']}, "
        f"where the error bound is {bound}"
    )


def has_no_trained_model(coverage: Coverage) -> bool:
    """Whether the run's end record names the initial model."""
    return coverage.status in ("completed", "aborted") and coverage.final_model is None


def get_absences(coverage: Coverage) -> dict[str, list[int]]:
    """Return each client's absences. In an unfinished round it may have had no time to reply."""
    unfinished = set(coverage.unfinished_rounds)
    absences = {
        client: [number for number in rounds if number not in unfinished]
        for client, rounds in coverage.invited_and_absent.items()
    }
    return {client: rounds for client, rounds in absences.items() if rounds}


def describe_selection(coverage: Coverage) -> str:
    """Return a caveat if the strategy may ignore some of its updates, and "" otherwise."""
    if (coverage.strategy or "").removeprefix("legacy.") in _AVERAGING_STRATEGIES:
        return ""
    return (
        f"The evidence shows which updates were given to the strategy ({coverage.strategy}), "
        "and not which of them it selected."
    )
