import pytest

from flforensics_conformance.compare import difference

LATE = {"code": "anchor_late", "strength": "disputed", "party": "server", "round": 1}
SHORT = {"code": "registry_short", "strength": "missing", "party": None, "round": None}
REFUSED = {"refused": "malformed"}


@pytest.mark.parametrize(
    ("expected", "answer"),
    [
        ({"valid": True}, {"valid": True, "message": "fine"}),
        (REFUSED, REFUSED | {"message": "why"}),
        ({"size": 1}, {"size": 1.0}),
        ({"value": {"a": 1, "b": [None]}}, {"value": {"b": [None], "a": 1}}),
        ({"steps": [{"id": "00"}, REFUSED]}, {"steps": [{"id": "00", "more": 1}, REFUSED]}),
        ({"findings": [LATE, SHORT]}, {"findings": [SHORT, LATE, LATE | {"message": "again"}]}),
        ({"findings": [SHORT]}, {"findings": [{"code": "registry_short", "strength": "missing"}]}),
    ],
)
def test_these_pass(expected, answer):
    assert difference(expected, answer) is None


@pytest.mark.parametrize(
    ("expected", "answer", "said"),
    [
        ({"valid": True}, {}, "no such key"),
        ({"party": None}, {}, "no such key"),
        ({"valid": True}, {"valid": 1}, "got 1"),
        ({"sizes": [0]}, {"sizes": [False]}, "got [false]"),
        ({"size": 1}, {"size": "1"}, 'got "1"'),
        ({"root": "ab"}, {"root": "AB"}, 'got "AB"'),
        ({"path": [1]}, {"path": [1, 1]}, "got [1, 1]"),
        ({"value": {"a": 1}}, {"value": {"a": 1, "b": 2}}, "value"),
        ({"valid": False}, {"valid": False} | REFUSED, "malformed"),
        (REFUSED, {"refused": "mismatch"}, "mismatch"),
        ({"steps": [{}, {}]}, {"steps": [{}]}, "a list of 2"),
        ({"steps": [{}, {}]}, {"steps": [{}, REFUSED]}, "steps[1]"),
        ({"steps": [{}]}, {"steps": [None]}, "an object"),
        ({"steps": []}, {"steps": {}}, "a list of 0"),
        ({"findings": [LATE]}, {"findings": []}, 'missing ["anchor_late"'),
        ({"findings": []}, {"findings": [LATE]}, 'unexpected ["anchor_late"'),
        ({"findings": [LATE]}, {"findings": [LATE | {"round": True}]}, "true"),
        ({"findings": [LATE]}, {"findings": [LATE | {"strength": "proven"}]}, "proven"),
        ({"findings": [LATE]}, {"findings": [LATE | {"party": ["server"]}]}, '["server"]'),
        ({"findings": []}, {"findings": None}, "a list of objects"),
        ({"findings": []}, {"findings": ["anchor_late"]}, "a list of objects"),
    ],
)
def test_these_fail_and_say_why(expected, answer, said):
    assert said in difference(expected, answer)
