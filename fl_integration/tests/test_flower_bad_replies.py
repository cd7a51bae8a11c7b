"""A bad training reply reaches the strategy as an error reply, and the run completes."""

import numpy as np
import pytest
from flower_world import (
    FIRST_NODE,
    bare,
    bits,
    changing,
    copied,
    dropping,
    initial,
    round_of,
    set_metric,
    set_tensor,
)
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.clientapp.mod import adaptiveclipping_mod
from flwr.serverapp import strategy as flower

from flforensics.aggregation.detector import Assessment
from flforensics.errors import InputError
from flforensics_flower import ForensicStrategy


def fail(_):
    raise RuntimeError("out of memory")


def add(key, make):
    return lambda content: content.update({key: make()})


def raw_bias(stype, data):
    return lambda content: content["arrays"].update(bias=Array("float32", (3,), stype, data))


def fill(value, dtype=None):
    return set_tensor("bias", lambda t: np.full_like(t, value, dtype))


def drop_metric(key):
    return lambda content: content["metrics"].pop(key)


def drop_bias(content):
    del content["arrays"]["bias"]


def assert_without_client_0(outcome, make, rounds=1, **app):
    mods = [changing(fail), *app.pop("mods", ())]
    assert outcome.model == bits(bare(make(), rounds, mods, **app).arrays)


NPY = initial()["bias"].data
UNREADABLE = {
    "no arrays": (lambda content: content.pop("arrays"), "empty_reply"),
    "empty arrays": (add("arrays", ArrayRecord), "empty_reply"),
    "second ArrayRecord": (add("more", initial), "extra_records"),
    "second MetricRecord": (add("more", MetricRecord), "extra_records"),
    "no metrics": (lambda content: content.pop("metrics"), "missing_metric"),
    "no count": (drop_metric("num-examples"), "missing_metric"),
    "not npy": (raw_bias("numpy.ndarray", b"\x93NUMPY junk"), "malformed"),
    "cut short": (raw_bias("numpy.ndarray", NPY[:-1]), "malformed"),
    "other stype": (raw_bias("torch", NPY), "malformed"),
    "text": (set_tensor("bias", lambda t: t.astype(str)), "malformed"),
}
# The client has nothing to commit to, so the mod sends an error reply that names the reason.
REFUSED = UNREADABLE | {
    "exception": (fail, "error_reply"),
    "empty": (lambda content: content.clear(), "empty_reply"),
    "NaN count": (set_metric("num-examples", np.nan), "bad_sample_count"),
    "list count": (set_metric("num-examples", [1]), "bad_sample_count"),
    "NaN loss": (set_metric("train_loss", np.nan), "non_finite"),
}
REJECTED = {
    "NaN": (fill(np.nan), "non_finite"),
    "infinity": (fill(-np.inf), "non_finite"),
    "broadcastable shape": (set_tensor("bias", lambda t: t[:1]), "wrong_shape"),
    "no elements": (set_tensor("bias", lambda t: t[:0]), "wrong_shape"),
    "transposed": (set_tensor("weight", np.transpose), "wrong_shape"),
    "float64": (fill(0, np.float64), "wrong_dtype"),
    "complex": (fill(0, np.complex64), "wrong_dtype"),
    "missing tensor": (drop_bias, "wrong_names"),
    "extra tensor": (lambda c: c["arrays"].update(more=c["arrays"]["bias"]), "wrong_names"),
    "zero count": (set_metric("num-examples", 0), "bad_sample_count"),
    "negative count": (set_metric("num-examples", -5), "bad_sample_count"),
    "huge count": (set_metric("num-examples", 1e308), "bad_sample_count"),
}
CORRUPT_OR_FAILED = ("exception", "NaN", "infinity", "no elements", "negative count", "huge count")
CHANGED = UNREADABLE | {
    "tensor": (fill(0.5), "digest_mismatch"),
    "NaN": (fill(np.nan), "digest_mismatch"),
    "missing tensor": (drop_bias, "digest_mismatch"),
    "count": (set_metric("num-examples", 1000), "metadata_mismatch"),
    "loss": (set_metric("train_loss", 0.0), "metadata_mismatch"),
    "no loss": (drop_metric("train_loss"), "metadata_mismatch"),
}
STRIPPED = {
    "removed": lambda content: content.pop("flf"),
    "junk": add("flf", lambda: ConfigRecord({"submission": b"\xff"})),
    "not bytes": add("flf", lambda: ConfigRecord({"submission": 7})),
}


@pytest.mark.parametrize("name", REFUSED | REJECTED)
def test_bad_reply_from_the_app(world, name, caplog):
    change, reason = (REFUSED | REJECTED)[name]
    outcome = world.run(flower.FedAvg(), mods=[changing(change)], nodes=3)
    assert_without_client_0(outcome, flower.FedAvg, nodes=3)
    expected = ("refused", "error_reply") if name in REFUSED else ("rejected", reason)
    assert outcome.set_aside == [(1, "client-0", *expected)]
    assert f"({reason})" in caplog.text
    assert outcome.audit.verdict == "verified"
    if name in CORRUPT_OR_FAILED:
        assert outcome.incompatibility is None
    else:
        assert "round 1: excluded the reply of client-0" in outcome.incompatibility
        assert reason in outcome.incompatibility


@pytest.mark.parametrize("name", CHANGED)
def test_reply_changed_after_the_commitment(world, name):
    change, reason = CHANGED[name]
    outcome = world.run(flower.FedAvg(), outer=[changing(change)], nodes=3)
    assert_without_client_0(outcome, flower.FedAvg, nodes=3)
    assert outcome.set_aside == [(1, "client-0", "rejected", reason)]
    assert (outcome.audit.verdict, outcome.incompatibility) == ("unresolved", None)


@pytest.mark.parametrize("name", STRIPPED)
def test_reply_without_its_evidence(world, name):
    outcome = world.run(flower.FedAvg(), outer=[changing(STRIPPED[name])], nodes=3)
    assert_without_client_0(outcome, flower.FedAvg, nodes=3)
    assert outcome.set_aside == [(1, "client-0", "refused", "no_evidence")]
    assert outcome.audit.coverage.dispositions == {"used": 2, "not_received": 1}


def replacing(victim, number):
    """A route on which a client's reply in round `number` is the very first training reply."""
    seen = []

    def route(message, deliver):
        if message.metadata.message_type != "train" or not round_of(message):
            return [deliver(message)]
        if (message.metadata.dst_node_id - FIRST_NODE, round_of(message)) == (victim, number):
            return [Message(copied(seen[0]).content, reply_to=message)]
        seen.append(deliver(message))
        return [copied(seen[-1])]

    return route


@pytest.mark.parametrize(("victim", "number"), [(0, 2), (1, 1)], ids=["old", "another's"])
def test_replayed_commitment(world, victim, number):
    outcome = world.run(flower.FedAvg(), 2, route=replacing(victim, number))
    expected = bare(flower.FedAvg(), 2, [changing(fail, (victim,), rounds=(number,))])
    assert outcome.model == bits(expected.arrays)
    assert outcome.set_aside == [(number, f"client-{victim}", "refused", "replayed")]
    assert outcome.audit.verdict == "verified"


def test_round_whose_updates_are_all_rejected_raises_and_is_recorded(world):
    strategy = ForensicStrategy(flower.FedAdam())
    with pytest.raises(InputError, match="round 2 has no usable update: client-0: tensor 'bias'"):
        world.run(strategy, 3, [changing(fill(np.nan), range(4), rounds=(2,))])
    audit = world.audit(strategy.experiment)
    assert audit.coverage.dispositions == {"used": 4, "rejected": 4}
    assert (audit.verdict, audit.coverage.status) == ("verified", "aborted")


def test_too_few_for_bulyan_are_not_aggregated(world):
    outcome = world.run(flower.Bulyan(), mods=[changing(fill(np.nan))], nodes=3)
    assert outcome.model == []
    assert [entry[3] for entry in outcome.set_aside] == ["non_finite", *["not_aggregated"] * 2]
    assert outcome.audit.verdict == "verified"


def q_fed_avg():
    return flower.QFedAvg(0.1, q=2)


def server_clipping():
    return flower.DifferentialPrivacyServerSideAdaptiveClipping(flower.FedAvg(), 0.1, 4)


BREAKS_ONE_STRATEGY = {
    "QFedAvg, no loss": (q_fed_avg, drop_metric("train_loss"), "unusable"),
    "QFedAvg, negative loss": (q_fed_avg, set_metric("train_loss", -1.0), "unusable"),
    "QFedAvg, huge loss": (q_fed_avg, set_metric("train_loss", 1e200), "unusable"),
    "QFedAvg, huge delta": (q_fed_avg, fill(3e38), "unusable"),
    "FedYogi, huge delta": (flower.FedYogi, fill(3e38), "unusable"),
    "clipping, no delta": (server_clipping, add("arrays", initial), "unusable"),
}


@pytest.mark.parametrize("name", BREAKS_ONE_STRATEGY)
def test_update_that_this_strategy_cannot_take(world, name):
    make, change, reason = BREAKS_ONE_STRATEGY[name]
    outcome = world.run(make(), mods=[changing(change)])
    assert_without_client_0(outcome, make)
    assert outcome.set_aside[0] == (1, "client-0", "rejected", reason)


def test_widened_tensor_that_overflows_the_initial_dtype(world):
    # FedAvg sums in the first reply's dtype, where this finite number is infinite.
    outcome = world.run(flower.FedAdam(), 2, [changing(fill(1e100, np.float64), (3,), rounds=(2,))])
    expected = bare(flower.FedAdam(), 2, [changing(fail, (3,), rounds=(2,))])
    assert outcome.model == bits(expected.arrays)
    assert outcome.set_aside == [(2, "client-3", "rejected", "unusable")]


def test_integer_buffer_that_flower_would_have_to_clip(world):
    def make():
        return flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 0.1, 5, 4)

    app = {
        "arrays": lambda: ArrayRecord({**initial(), "ids": Array(np.arange(3))}),
        "mods": [
            changing(fill(100)),
            changing(set_tensor("ids", lambda _: np.arange(3)), range(4)),
        ],
    }
    outcome = world.run(make(), **app)
    assert_without_client_0(outcome, make, **app)
    assert "cannot clip tensor 'ids': it is int64" in outcome.incompatibility
    assert outcome.set_aside[0] == (1, "client-0", "rejected", "unusable")


def test_adaptive_clipping_needs_the_norm_bit(world):
    def make():
        return flower.DifferentialPrivacyClientSideAdaptiveClipping(flower.FedAvg(), 0.1, 4)

    outcome = world.run(make(), mods=[changing(drop_metric("norm_bit")), adaptiveclipping_mod])
    assert_without_client_0(outcome, make, mods=[adaptiveclipping_mod])
    assert outcome.set_aside[0] == (1, "client-0", "rejected", "unusable")


def test_evaluation_with_conventions_of_its_own_is_left_alone(world):
    class Counting(flower.FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            return MetricRecord({"records": sum(len(reply.content) for reply in replies)})

    mods = [changing(add("more", MetricRecord), range(4), "evaluate")]
    assert world.run(Counting(), mods=mods).result.evaluate_metrics_clientapp[1]["records"] == 8


POISON = changing(lambda c: (fill(50)(c), set_metric("train_loss", 40.0)(c)))


def flagged(outcome):
    return [f.party for f in outcome.audit.findings if f.strength == "statistical"]


def test_by_default_a_flag_changes_nothing(world):
    outcome = world.run(flower.FedAvg(), mods=[POISON], nodes=7)
    assert outcome.model == bits(bare(flower.FedAvg(), mods=[POISON], nodes=7).arrays)
    assert (flagged(outcome), outcome.audit.verdict) == (["client-0"], "verified")


def test_screening_leaves_a_flagged_update_out(world):
    outcome = world.run(ForensicStrategy(flower.FedAvg(), screening=True), mods=[POISON], nodes=7)
    assert_without_client_0(outcome, flower.FedAvg, nodes=7)
    assert outcome.set_aside == [(1, "client-0", "excluded", "screened")]
    assert (outcome.audit.verdict, outcome.audit.coverage.overrides) == ("verified", [])


def test_screening_does_not_weaken_dp_noise(world):
    def create_strategy(client_count):
        fedavg = flower.FedAvg()
        return flower.DifferentialPrivacyServerSideFixedClipping(fedavg, 0.1, 1, client_count)

    outcome = world.run(
        ForensicStrategy(create_strategy(7), screening=True), mods=[POISON], nodes=7
    )
    assert outcome.model == bits(bare(create_strategy(6), route=dropping(0), nodes=7).arrays) != []


def test_screening_that_leaves_too_few_is_overridden(world):
    class Suspicious:
        name = "suspicious"

        def assess(self, parameters, updates, streaks):
            return [Assessment(update.client != "client-0", (1.0,), 0) for update in updates]

    outcome = world.run(ForensicStrategy(flower.FedAvg(), screening=True, detector=Suspicious()))
    assert outcome.model == bits(bare(flower.FedAvg()).arrays)
    assert (outcome.audit.verdict, outcome.audit.coverage.overrides) == ("verified", [1])
    assert flagged(outcome) == ["client-1", "client-2", "client-3"]
