"""Audits of a server's private file, with and without a replay (AUD-34 to AUD-39)."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flforensics.audit.findings import Rule
from flforensics.records.base import Level
from flforensics.records.private import MILLION, Disclosure
from flforensics.records.registry import Setting
from flforensics.records.retention import Owner, Tombstone
from flforensics.wire.model import model_digest
from flforensics_conformance.generate.world.bundle import VALIDATOR, Bundle, retained
from flforensics_conformance.generate.world.cases import case, files
from flforensics_conformance.generate.world.edits import (
    DETECTING,
    SCREENING,
    Edit,
    absent,
    before,
    change,
    flag,
    put,
    rework,
    screen,
    told,
)
from flforensics_conformance.generate.world.federation import (
    EPOCH_US,
    EXPERIMENT,
    OTHER,
    SERVER,
    filler,
)
from flforensics_conformance.generate.world.run import Run, at_us
from flforensics_conformance.vector import Vector

FIRST = (1, "client-0")
GAP, ALTERED = (Rule.RETENTION_GAP, SERVER, 1), (Rule.RETAINED_ALTERED, SERVER, 1)
UNAVAILABLE = (Rule.REPLAY_UNAVAILABLE,)
EXAMPLE = "worked-example"


def example_run() -> Run:
    return Run(rounds=1, clients=1, validators=1)


def _private(run: Run) -> Bundle:
    """A round's models are retained in this order: each client's, the output, the initial one."""
    bundle = Bundle(run).trailer(SERVER, level=Level.INVESTIGATOR)
    for number in range(1, run.rounds + 1):
        for client in run["committers", number]:
            bundle.add(SERVER, number, run["samples", number, client], run["loss", number, client])
            bundle.add(
                SERVER,
                number,
                retained(number, Owner.CLIENT, client, run["update", number, client]),
            )
        bundle.add(SERVER, number, retained(number, Owner.OUTPUT, None, run["output", number]))
    initial = [retained(1, Owner.INITIAL, None, run["output", 0])] if run.rounds else []
    return bundle.add(SERVER, 1, *initial)


def _before_last_event(bundle: Bundle) -> Bundle:
    """The server's trailer does not show the tombstone, so what remains is no AUD-41."""
    return bundle.trailer(SERVER, registry_length=bundle.run.length - 1)


def _run(*edits: Edit, **sizes: Any) -> Bundle:
    return _private(Run(*edits, **sizes))


def _replayed(name: str, bundle: Bundle, *found: Any, rules: str = "") -> Vector:
    return case(name, bundle, *found, rules=rules, scope="computation", replay=True)


def _incomplete(name: str, bundle: Bundle, *found: Any, rules: str = "") -> Vector:
    """A replay that leaves out a round, and so gives AUD-36."""
    return case(name, bundle, *found, UNAVAILABLE, rules=rules, replay=True)


def _tensor(*values: float, dtype: str = "float32", name: str = "weight") -> dict[str, Any]:
    return {name: np.array(values, dtype)}


def vectors() -> Iterator[Vector]:
    for cases in (_scopes, _retention, _root_sets, _erasure, _rejections, _flags, _scores, _models):
        yield from cases()


def _scopes() -> Iterator[Vector]:
    yield _replayed(EXAMPLE, _private(example_run()))
    yield _replayed("honest", _run(), rules="AGG-1 SRV-13 FILE-5")
    yield _replayed("honest-at-the-admin-level", _run().trailer(SERVER, level=Level.ADMIN))
    yield case("not-asked-for", _run(put("output", 1, value=_tensor(0, 0, 0))))
    yield _incomplete("server-file-not-private", files())
    yield _incomplete("charter-retains-nothing", files(retention_days=0), rules="AUD-36")
    named = (change("plan", strategy="other"), change("summary", 1, strategy="other"))
    yield _incomplete("strategy-unknown", _run(*named, rounds=1))
    bundle = _run(*named, change("plan", detector="other"), rounds=1)
    yield case("strategy-and-detector-unknown-and-not-asked-for", bundle, rules="AUD-36")
    bundle = _run(rounds=1).drop(SERVER, 1, "ledger-row", 4)
    yield _replayed(
        "summary-only-in-the-witnesss-file",
        bundle,
        *((Rule.LEDGER_ALTERED, SERVER, n) for n in (1, 2)),
    )
    bundle = _run().drop_rounds(1)
    gaps = ((Rule.RECORD_MISSING, None, 1), (Rule.LEDGER_ALTERED, SERVER, 2))
    yield _incomplete("first-round-absent", bundle, *gaps, (Rule.CERTIFICATE_INVALID, VALIDATOR, 2))
    yield _incomplete("detector-unknown", _run(change("plan", detector="other")))
    random = change("plan", settings=(Setting("flf.random", "noise"),))
    yield _incomplete(
        "strategy-random", _run(random, put("output", 1, value=_tensor(0, 0, 0))), rules="AUD-36"
    )
    bundle = _run(random, *named, rounds=1)
    yield _incomplete("strategy-random-and-unknown", bundle, rules="AUD-36")
    bundle = _run(random, change("plan", detector="other"))
    yield _incomplete("strategy-random-and-detector-unknown", bundle)
    bundle = _run(random, told(*FIRST, "rejected", "non_finite"))
    yield _incomplete(
        "strategy-random-and-rejection-false", bundle, (Rule.REJECTION_FALSE, SERVER, 1)
    )
    bundle = _run(change("plan", detector="other"), retention_days=0)
    yield _incomplete("detector-unknown-and-nothing-retained", bundle, rules="AUD-36")
    yield case("no-rounds", _run(rounds=0), rules="AUD-36", replay=True)
    first_aborted = (put("aborted", 1, value=True), change("end", 2, aborted=True))
    yield case("only-round-aborted", _run(*first_aborted, rounds=1), rules="AUD-36", replay=True)
    declared = change("plan", settings=(Setting("flf.not_replayable", "it is a subclass"),))
    yield _incomplete("strategy-declared-not-replayable", _run(declared))
    bundle = _run(random, told(*FIRST, "rejected", "unusable"))
    yield _incomplete("strategy-random-and-rejection-unusable", bundle)
    yield _incomplete("no-rounds-and-server-file-not-private", files(rounds=0))
    aborted = (put("aborted", 2, value=True), change("end", 3, aborted=True))
    yield _replayed("aborted-round-retains-nothing", _run(*aborted).drop(SERVER, 2, "retained"))
    bundle = _run(absent(1, "client-0", "client-1", "client-2")).drop(SERVER, 1, "retained", 0)
    yield _replayed("round-with-no-updates", bundle)
    bundle = _run(told(*FIRST, "not_received")).drop(SERVER, 1, "retained", 0)
    yield _replayed("update-not-received", bundle, (Rule.UPDATE_DISPUTED, SERVER, 1))
    yield _replayed("no-loss-reported", _run(change("commitment", *FIRST, loss=None)))


def _retention() -> Iterator[Vector]:
    for name, index in {"update": 0, "output": 3, "initial-model": 4}.items():
        bundle = _run().drop(SERVER, 1, "retained", index)
        yield case(f"{name}-absent", bundle, GAP, rules="SRV-13")
        yield _incomplete(f"{name}-absent-in-a-replay", bundle, GAP, rules="OUT-2")
        bundle = _run()
        bundle.entry(SERVER, 1, "retained", index).chunks = [bytes(12)]
        yield _incomplete(f"{name}-changed", bundle, ALTERED, rules="OUT-2")
    for name, index in {"sample-count": 0, "loss": 1}.items():
        yield _incomplete(f"{name}-absent", _run().drop(SERVER, 1, "disclosure", index), GAP)
    yield _incomplete(
        "sample-count-changed", _run().alter(SERVER, 1, "disclosure", numbers=(1,)), GAP
    )
    bundle = _run(told(*FIRST, "rejected", "non_finite")).drop(SERVER, 1, "retained", 0)
    yield _incomplete("rejected-update-absent", bundle, GAP)
    bundle = _run().alter(SERVER, 1, "retained", tensors=lambda ts: (ts[0].replace(name="bias"),))
    yield _incomplete("tensor-renamed", bundle, ALTERED)
    for name, chunks in {
        "short": [bytes(11)],
        "long": [bytes(13)],
        "split": [bytes(6)] * 2,
    }.items():
        bundle = _run(rounds=1)
        bundle.entry(SERVER, 1, "retained", 4).chunks = chunks
        # The initial model is the round's last item, so the end record's row is lost with it.
        lost = ((Rule.RECORD_INVALID, SERVER, 1), GAP, (Rule.RECORD_DELETED, SERVER, 2))
        yield _incomplete(f"chunk-{name}", bundle, *lost, rules="FILE-5")
    bundle = _run().drop(SERVER, 1, "disclosure", 0)
    bundle.add(SERVER, 2, bundle.run["samples", *FIRST])
    yield _incomplete("disclosure-in-another-round", bundle, GAP)
    bundle = _run().drop(SERVER, 1, "disclosure", 0)
    bundle.file("client-0").add("client-0", 1, bundle.run["samples", *FIRST])
    bundle.trailer("client-0", level=Level.INVESTIGATOR)
    yield _replayed("disclosure-in-another-file", bundle, rules="AUD-34")
    bundle = _run(change("disposition", *FIRST, receipt=OTHER))
    invented = ((Rule.RECEIPT_OMITTED, SERVER, 1), (Rule.RECEIPT_INVENTED, SERVER, 1))
    yield _incomplete(
        "commitment-absent", bundle, GAP, *invented, (Rule.LEDGER_CONTRADICTS, SERVER, 1)
    )
    bundle = _run(change("loss", *FIRST, numbers=()))
    yield _incomplete("loss-has-no-number", bundle, GAP)
    bundle = _run(change("samples", *FIRST, field="other"))
    yield _replayed("disclosure-field-is-ignored", bundle, rules="AUD-34")
    bundle = _run().alter(SERVER, 1, "retained", tensors=lambda tensors: tensors * 2)
    bundle.entry(SERVER, 1, "retained", 0).chunks *= 2
    yield _incomplete("tensor-name-repeated", bundle, ALTERED)
    for name, index in {"first": 0, "last": 5}.items():
        bundle = _run()
        update = bundle.run["update", *FIRST]
        bundle.add(SERVER, 1, retained(1, Owner.CLIENT, "client-0", update))
        bundle.entry(SERVER, 1, "retained", index).chunks = [bytes(12)]
        invalid = (Rule.RECORD_INVALID, SERVER, 1)
        yield _incomplete(f"retained-item-repeated-and-{name}-changed", bundle, invalid, GAP)


def _root_sets() -> Iterator[Vector]:
    samples = _tensor(1, 0, 1, name="labels")
    digest = model_digest(samples).hex()

    def naming(value: str = digest) -> Run:
        return Run(change("plan", settings=(Setting("flf.root_set", value),)))

    def keeping(model: Any, number: int = 1) -> Bundle:
        return _private(naming()).add(SERVER, number, retained(number, Owner.ROOT_SET, None, model))

    yield _replayed("root-set-retained", keeping(samples), rules="SRV-13")
    yield _incomplete("root-set-absent", _private(naming()), GAP, rules="SRV-13")
    yield _incomplete("root-set-in-another-round", keeping(samples, 2), GAP)
    yield _incomplete("root-set-changed", keeping(_tensor(1, 1, 1, name="labels")), ALTERED)
    for name, texts in {"first": (digest, "no"), "last": ("no", digest)}.items():
        gaps = [GAP] if name == "first" else []
        repeated = change("plan", settings=tuple(Setting("flf.root_set", text) for text in texts))
        yield case(f"repeated-setting-names-root-set-{name}", _run(repeated), *gaps, rules="SRV-13")
    yield _replayed("root-set-not-named", _private(naming(digest.upper())), rules="SRV-13")
    for name, number, found in (("the-run", None, ()), ("round-1", 1, [GAP])):
        run = naming()
        run.order(Tombstone(EXPERIMENT, number, None, at_us(9)))
        bundle = _before_last_event(_private(run))
        yield _incomplete(f"root-set-erased-with-{name}", bundle, *found, rules="REG-7")


def _erasure() -> Iterator[Vector]:
    def erased(number: int | None, client: str | None, *indexes: int) -> Bundle:
        run = Run()
        run.order(Tombstone(EXPERIMENT, number, client, at_us(9)))
        bundle = _before_last_event(_private(run))
        for index in indexes:
            bundle.drop(SERVER, 1, "retained", index)
        return bundle

    yield _incomplete("client-erased", erased(None, "client-0", 0), rules="REG-7")
    bundle = erased(1, "client-0").drop(SERVER, 1, "disclosure", 0)
    yield _incomplete("disclosure-erased", bundle, rules="REG-7")
    run = Run(put("output", 1, value=_tensor(0, 0, 0)), rounds=1)
    run.order(Tombstone(EXPERIMENT, None, "client-0", at_us(9)))
    bundle = _before_last_event(_private(run)).drop(SERVER, 1, "retained", 0)
    yield _incomplete("false-model-and-client-erased", bundle, rules="REG-7")
    yield _incomplete("round-erased", erased(1, None, 3, 2, 1, 0), rules="REG-7")
    yield _incomplete("run-erased", erased(None, None, 4, 3, 2, 1, 0), rules="REG-7")
    yield _incomplete(
        "tombstone-for-another-client", erased(None, "client-1", 0), GAP, rules="REG-7"
    )
    yield _incomplete("tombstone-for-another-round", erased(2, None, 0), GAP, rules="REG-7")
    yield _incomplete(
        "rounds-tombstone-spares-the-initial-model", erased(1, None, 4), GAP, rules="REG-7"
    )
    yield _incomplete(
        "clients-tombstone-spares-the-output", erased(1, "client-0", 3), GAP, rules="REG-7"
    )
    sooner = before(1, lambda run: run.order(Tombstone(EXPERIMENT, None, "client-0", EPOCH_US)))
    bundle = _run(sooner).drop(SERVER, 1, "retained", 0)
    yield _incomplete("tombstone-older-than-the-round", bundle, GAP, rules="REG-7")


def _rejections() -> Iterator[Vector]:
    false = (Rule.REJECTION_FALSE, SERVER, 1)
    defects = {
        "bad_sample_count": change("samples", *FIRST, numbers=(0,)),
        "wrong_names": put("update", *FIRST, value=_tensor(1, 2, 3, name="bias")),
        "wrong_shape": put("update", *FIRST, value=_tensor(1, 2)),
        "wrong_dtype": put("update", *FIRST, value=_tensor(1, 2, 3, dtype="float64")),
        "non_finite": put("update", *FIRST, value=_tensor(1, 2, np.inf)),
    }
    # The builder cannot average a bad update, so the server only says that it used it.
    unmixed = rework("weighted", 1, by=lambda weighted, _: weighted[1:])
    for reason, defect in defects.items():
        rejected, name = told(*FIRST, "rejected", reason), reason.replace("_", "-")
        yield _replayed(f"rightly-{name}", _run(defect, rejected, rounds=1), rules="AUD-37 SRV-4")
        yield _replayed(f"falsely-{name}", _run(rejected, rounds=1), false)
        yield _incomplete(f"used-despite-{name}", _run(defect, unmixed, rounds=1), false)
    yield _replayed("falsely-unusable", _run(told(*FIRST, "rejected", "unusable")), false)


def _flags() -> Iterator[Vector]:
    false, flagged = (Rule.FLAG_FALSE, SERVER, 1), (Rule.CLIENT_FLAGGED, "client-0", 1)
    outlier = (
        put("update", *FIRST, value=_tensor(-40, -40, -40)),
        change("loss", *FIRST, numbers=(9 * MILLION,)),
    )

    def five(*edits: Edit, rounds: int = 1) -> Bundle:
        return _run(*edits, clients=5, rounds=rounds)

    yield _replayed("nobody-flagged", five(DETECTING), rules="AUD-38 AGG-2")
    yield _replayed(
        "outlier-screened", five(SCREENING, *outlier, screen(*FIRST)), flagged, rules="AUD-38"
    )
    yield _replayed("flag-invented", five(SCREENING, screen(*FIRST)), false, flagged)
    yield _replayed("flag-withheld", five(SCREENING, *outlier), false)
    bundle = five(DETECTING, flag(*FIRST)).drop(SERVER, 1, "retained", 1)
    yield _incomplete("flag-unchecked-without-an-update", bundle, GAP, flagged, rules="OUT-2")
    # This loss has z = 6.1 and a score of about 3: enough for a streak, and not for a flag.
    suspect = [change("loss", number, "client-0", numbers=(1_690_000,)) for number in (1, 2)]
    again = [(rule, party, 2) for rule, party, _ in (false, flagged)]
    yield _replayed(
        "streak-flagged", five(DETECTING, *suspect, flag(2, "client-0"), rounds=2), again[1]
    )
    flagged_early = five(DETECTING, suspect[0], flag(*FIRST))
    yield _replayed("streak-flagged-in-its-first-round", flagged_early, false, flagged)
    yield _replayed("streak-ignored", five(DETECTING, *suspect, rounds=2), again[0])
    for name, edits in {"flagged": [flag(2, "client-0")], "not-flagged": []}.items():
        bundle = five(DETECTING, suspect[1], *edits, rounds=2).drop(SERVER, 1, "retained", 1)
        yield _incomplete(
            f"streak-unknown-and-{name}", bundle, GAP, *again[1 : 1 + len(edits)], rules="AUD-38"
        )


def _scores() -> Iterator[Vector]:
    """Three equal updates, whose losses are 0.5, 0.6 and 0.7: the last has z = 1 / 1.4826."""
    false, z, last = (Rule.FLAG_FALSE, SERVER, 1), 674_491, "client-2"
    alike = [put("update", 1, f"client-{index}", value=_tensor(2, 3, 4)) for index in range(3)]
    for name, numbers, found in (
        ("true", (z // 2, 0, 0, z), ()),
        ("one-millionth-high", (z // 2, 0, 0, z + 1), ()),
        ("one-millionth-low", (z // 2, 0, 0, z - 1), ()),
        ("two-millionths-high", (z // 2, 0, 0, z + 2), [false]),
        ("two-millionths-low", (z // 2, 0, 0, z - 2), [false]),
        ("score-too-low", (0, 0, 0, z), [false]),
        # The slack of three values, over ε, is 119 millionths.
        ("cosine-within-the-slack", (z // 2, 120, 0, z), ()),
        ("cosine-past-the-slack", (z // 2, 121, 0, z), [false]),
        ("too-few", (z // 2, 0, 0), [false]),
    ):
        scores = Disclosure("scores", filler("scores", 16), numbers)
        signed = change("disposition", 1, last, scores=scores.digest)
        bundle = _run(DETECTING, *alike, signed, rounds=1)
        yield _replayed(f"scores-{name}", bundle.add(SERVER, 1, scores), *found, rules="AUD-38")
    yield _replayed("scores-withheld", bundle.drop(SERVER, 1, "disclosure", 6), rules="AUD-38")
    # In line with two equal updates, and 1 away: its distance has z = 1 / ε, and its cosine 0.
    steps = [put("update", 1, f"client-{n}", value=_tensor(2 + n // 2, 2, 3)) for n in range(3)]
    flagged = (Rule.CLIENT_FLAGGED, last, 1)
    for name, off, found in (
        ("within-rounding-below", -900_000, ()),
        ("within-rounding-above", 900_000, ()),
        ("past-rounding-below-under-a-wide-margin", -1_100_000, [false]),
        ("past-rounding-above-under-a-wide-margin", 1_100_000, [false]),
    ):
        scores = Disclosure("scores", filler("scores", 16), ((10**15 + z) // 2, 0, 10**15 + off, z))
        signed = change("disposition", 1, last, scores=scores.digest, flagged=True)
        bundle = _run(DETECTING, *steps, signed, rounds=1, margin_ppb=10**8).add(SERVER, 1, scores)
        yield _replayed(f"scores-{name}", bundle, flagged, *found, rules="AUD-38")


def _models() -> Iterator[Vector]:
    false = (Rule.AGGREGATION_FALSE, SERVER, 1)

    def one_bit(model: Any, _: Run) -> dict[str, Any]:
        return {"weight": np.nextafter(model["weight"], np.float32(9))}

    for name, edit in {
        "model-off-by-one-bit": rework("output", 1, by=one_bit),
        "used-update-ignored": rework("weighted", 1, by=lambda weighted, _: weighted[1:]),
        "update-overweighted": rework(
            "weighted", 1, by=lambda weighted, _: [*weighted, weighted[0]]
        ),
        "model-left-as-it-was": put("weighted", 1, value=[]),
    }.items():
        yield _replayed(name, _run(edit), false, rules="AGG-1")
    masked = _tensor(1, 2, -np.inf)
    finite = (put("update", 1, f"client-{index}", value=_tensor(1, 2, 3)) for index in range(3))
    start = (change("plan", initial_model=model_digest(masked)), put("output", 0, value=masked))
    bundle = _run(*start, *finite, put("output", 1, value=_tensor(1, 2, 3)), rounds=1)
    yield _incomplete("base-not-finite", bundle, rules="AGG-1")
    bundle = _run(change("summary", 1, order=(0, 1, 3)), rounds=1)
    yield _incomplete("order-index-out-of-range", bundle, (Rule.SUMMARY_INVALID, SERVER, 1))
    edits = (told(1, f"client-{index}", "excluded", "not_aggregated") for index in range(3))
    yield _replayed("falsely-not-aggregated", _run(*edits), false)
    yield _replayed(
        "aggregated-in-reply-order", _run(put("order", 1, value=[2, 0, 1])), rules="AGG-1"
    )
