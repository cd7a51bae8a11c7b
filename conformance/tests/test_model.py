"""The Promela models: they hold, they can fail, and the reference decides as they do.

spec/model.md explains them.
"""

import re
from collections import defaultdict
from functools import cache

import pytest
from model_accounting import AccountingReplay
from model_finality import FinalityReplay
from model_progress import ProgressReplay
from model_replay import DisagreementError
from model_spin import ABSENT, MODELS, Model, claims

from flforensics.records import checks
from flforensics.records.base import Reason
from flforensics.roles import receipts, validator, witness

pytestmark = pytest.mark.skipif(bool(ABSENT), reason=f"not on PATH: {', '.join(ABSENT)}")

MANUAL = MODELS.with_suffix(".md")
REPLAYS = {"finality": FinalityReplay, "accounting": AccountingReplay, "progress": ProgressReplay}
PROPERTIES = [
    ("finality", "one_anchor"),
    ("finality", "one_chain"),
    ("finality", "fairness"),
    ("accounting", "accounted"),
    ("accounting", "fairness"),
    ("progress", "fairness"),
    ("progress", "liveness"),
]
# Every other claim denies something that can happen.
DENIALS = [(name, c) for name in REPLAYS for c in claims(name) if (name, c) not in PROPERTIES]
FAULTS = [
    ("finality", "QUORUM_OF_2", "one_anchor"),
    ("finality", "VOTE_NOT_STORED", "one_anchor"),
    ("finality", "VOTE_NOT_STORED", "fairness"),
    ("finality", "UNLINKED_ANCHOR", "one_chain"),
    ("accounting", "RECEIPT_AFTER_CLOSE", "fairness"),
    ("accounting", "COMMITMENT_NOT_STORED", "fairness"),
    ("accounting", "RECEIPT_NOT_STORED", "accounted"),
    ("accounting", "OMISSION_UNCHECKED", "accounted"),
    ("progress", "ANCHOR_NOT_STORED", "fairness"),
    ("progress", "ANCHOR_NOT_STORED", "liveness"),
    ("progress", "SUMMARY_OF_REPLIES", "fairness"),
    ("progress", "NO_SECOND_CANVASS", "liveness"),
    ("progress", "NO_CATCH_UP", "liveness"),
    ("progress", "CERTIFICATE_UNCONFIRMED", "liveness"),
]

WALKS = 400  # of each model
STEPS = {"finality": 30, "accounting": 32, "progress": 60}
# By step, the decisions that the walks have to show.
DECISIONS = {
    "finality": {
        "propose": "vote same_vote lagging mismatch equivocation",
        "certify": "final known lagging mismatch no_quorum",
        "crash": "restarted",
    },
    "accounting": {
        "open": "admission same_admission out_of_order equivocation",
        "train": "commitment same_commitment out_of_order round_closed",
        "submit": "receipt same_receipt round_closed replayed",
        "commit": "receipt same_receipt clock_skew round_closed replayed unknown_round "
        "wrong_opening equivocation",
        "close": "manifest same_manifest too_early unknown_round",
        "expire": "closed",
        "propose": "endorsement same_endorsement out_of_order mismatch equivocation",
        "crash": "restarted",
        "audit": "equivocation clock_disputed anchor_contradicts anchor_missing receipt_omitted "
        "receipt_invented update_disputed",
    },
    "progress": {
        "open": "admission unreachable",
        "reply": "receipt round_closed",
        "close": "manifest too_early silence",
        "endorse": "endorsement silence",
        "canvass": "hasty patient publishing vote no_vote silence failed",
        "byzantine": "hasty patient publishing failed paused settled",
        "crash": "restarted",
    },
}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return cache(lambda name, *variant: Model(tmp_path_factory.mktemp(name), name, *variant))


@pytest.fixture(scope="session")
def walks(model):
    return cache(lambda name: model(name).simulate(range(1, WALKS + 1), STEPS[name]))


def replay(name, traces):
    """How many steps the reference decided as the model did. It raises at any other."""
    return sum(REPLAYS[name]().follow(trace) for trace in traces)


@pytest.mark.parametrize(("name", "claim"), PROPERTIES)
def test_a_property_holds_in_every_state(model, name, claim):
    search = model(name).search(claim)
    assert not search.violated, "\n".join(model(name).counterexample())
    assert search.exhaustive, search.report
    # So that no edit can shrink a model unnoticed.
    assert f"| `{name}` | `{claim}` | {search.states:,} |" in MANUAL.read_text()


def test_a_truncated_search_is_not_taken_for_exhaustive(model):
    search = model("finality").search("one_anchor", depth=10)
    assert (search.violated, search.exhaustive) == (False, False)


@pytest.mark.parametrize("flag", ["-DBITSTATE", "-DHC4", "-DMEMLIM=39"])
def test_a_search_that_saves_memory_is_not_taken_for_exhaustive(model, flag):
    search = model("finality", None, flag).search("one_anchor")
    assert (search.violated, search.exhaustive) == (False, False)


@pytest.mark.parametrize(("name", "claim"), DENIALS)
def test_model_and_reference_both_reach_a_hard_case(model, name, claim):
    assert model(name).search(claim).violated
    trace = model(name).counterexample()
    assert replay(name, [trace]) == len(trace) > 0


@pytest.mark.parametrize(("name", "fault", "claim"), FAULTS)
def test_a_planted_fault_gives_a_counterexample_that_does_not_replay(model, name, fault, claim):
    assert model(name, fault).search(claim).violated
    with pytest.raises(DisagreementError):
        replay(name, [model(name, fault).counterexample()])


def test_every_property_has_a_fault_and_every_fault_is_tried():
    assert {(name, claim) for name, _, claim in FAULTS} == set(PROPERTIES)
    source = "".join(path.read_text() for path in MODELS.glob("*.pml"))
    switches = set(re.findall(r"^#ifn?def (\w+)", source, re.M)) - {"STEPS"}
    assert {fault for _, fault, _ in FAULTS} == switches
    assert all(f"`{fault}`" in MANUAL.read_text() for fault in switches)


@pytest.mark.parametrize("name", REPLAYS)
def test_the_reference_decides_as_the_model_on_random_walks(walks, name):
    traces = walks(name)
    assert len(set(traces)) == WALKS
    assert all(trace[-1].startswith("audit") for trace in traces)
    assert replay(name, traces) == sum(map(len, traces))


@pytest.mark.parametrize("name", REPLAYS)
def test_the_walks_show_each_decision(walks, name):
    seen = defaultdict(set)
    for trace in walks(name):
        for line in trace:
            step, decision = line.split("->")
            seen[step.split()[0]].update(re.findall(r"\w+", decision))
    wanted = {(step, word) for step, words in DECISIONS[name].items() for word in words.split()}
    assert {(step, word) for step, word in wanted if word not in seen[step]} == set()


@pytest.mark.parametrize(
    ("name", "module", "waived"),
    [
        pytest.param("finality", checks, Reason.NO_QUORUM, id="any votes are a quorum"),
        pytest.param("finality", validator, Reason.MISMATCH, id="an unlinked anchor gets a vote"),
        pytest.param("finality", validator, Reason.EQUIVOCATION, id="a rival is not refused"),
        pytest.param("accounting", receipts, Reason.ROUND_CLOSED, id="a receipt after close"),
        pytest.param("progress", witness, Reason.TOO_EARLY, id="a round closes early"),
    ],
)
def test_the_walks_catch_a_reference_that_skips_a_check(walks, monkeypatch, name, module, waived):
    require = checks.require

    def lenient(condition, message, reason=Reason.MISMATCH):
        require(condition or reason is waived, message, reason)

    monkeypatch.setattr(module, "require", lenient)
    with pytest.raises(DisagreementError):
        replay(name, walks(name))
