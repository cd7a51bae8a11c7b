"""A generated app gives bare Flower's model, metrics and errors, or an exception with the cause.

`FLF_EQUIVALENCE_EXAMPLES` sets the number of apps; `pytest -s` shows the share of each outcome.
"""

import logging
import os
import re
from collections import Counter

from generated_apps import CORRUPT_BEHAVIOURS, INCOMPATIBLE_BEHAVIOURS, generate_apps, run_app
from hypothesis import HealthCheck, Phase, given, seed, settings
from memory_federation import MemoryFederation

from flforensics.errors import InputError

EXAMPLE_COUNT = int(os.environ.get("FLF_EQUIVALENCE_EXAMPLES", "60"))


def is_equal(actual, expected):
    if isinstance(expected, Exception):
        return (type(actual), str(actual)) == (type(expected), str(expected))
    return actual == expected


def list_permitted_causes(app):
    """Return a pattern for each reason that `app` has to raise. An ordinary app has none."""
    behaviours = {behaviour for behaviour, _, _ in app.events}
    patterns = INCOMPATIBLE_BEHAVIOURS | CORRUPT_BEHAVIOURS
    causes = [patterns[behaviour] for behaviour in behaviours & patterns.keys()]
    if app.has_infinite_buffer:
        causes.append("the global model has such values too")
    if "NaN tensor" in behaviours:  # NaN turns an integer tensor into float64
        causes.append(patterns["float64"])
    if app.strategy_name == "clipping" and any(dtype == "int64" for dtype, _ in app.tensor_types):
        causes.append(r"cannot clip tensor '\w+': it is int64")
    if app.strategy_name == "QFedAvg" and "no loss" in behaviours:
        causes.append("QFedAvg needs the training loss")
    is_positional = app.strategy_name in ("FedAvgM", "MultiKrum", "QFedAvg")
    if is_positional and "reversed tensors" in behaviours:
        causes.append("matches by position")
    return causes


def classify_outcome(app, actual):
    """Return the name of the outcome. Fails if the wrapped app's `actual` result is wrong."""
    expected = run_app(app, is_wrapped=False)
    if is_equal(actual, expected):
        return "equal error" if isinstance(actual, Exception) else "equal result"
    if isinstance(actual, Exception):
        notes = getattr(actual, "__notes__", [])
        text = " ".join([str(actual), *notes] if isinstance(actual, InputError) else notes)
        if any(re.search(cause, text) for cause in list_permitted_causes(app)):
            return "exception with the cause"
    assert any(event[0] in CORRUPT_BEHAVIOURS for event in app.events), (actual, expected)
    expected = run_app(app, is_wrapped=False, fails_if_corrupt=True)
    assert is_equal(actual, expected), (actual, expected)
    return "corrupt reply treated as an error reply"


def test_wrapped_app_equals_bare_app_or_raises_with_the_cause(caplog):
    caplog.set_level(logging.CRITICAL, "flwr")
    outcome_counts, ordinary_apps = Counter(), []

    @seed(13)
    @settings(
        max_examples=EXAMPLE_COUNT,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(generate_apps())
    def check_app(app):
        with MemoryFederation(app.client_count).install() as federation:
            actual = run_app(app, is_wrapped=True)
        outcome_counts[classify_outcome(app, actual)] += 1
        if not list_permitted_causes(app):
            assert not isinstance(actual, InputError)
            ordinary_apps.append(app)
        assert federation.list_blaming_findings() == []

    check_app()
    total = outcome_counts.total()
    print(f"\n{total} apps, of which {len(ordinary_apps)} are ordinary")
    for outcome, count in outcome_counts.most_common():
        print(f"{count / total:6.1%} {count:5} {outcome}")
    assert outcome_counts["equal result"] > total / 3
    assert outcome_counts["exception with the cause"] > 0
