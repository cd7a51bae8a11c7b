"""Tokens from `openssl ts` (TIME-2)."""

import time

import pytest
from world import World, raises, refused

from flforensics.errors import UnreachableError
from flforensics.records import rfc3161
from flforensics.records.base import SECOND_US, Reason, RefusedError

SUBJECTS = (bytes(32), bytes(range(32)))


def test_a_token_holds_only_for_its_bytes_and_root(tsa, other_tsa):
    token = tsa.stamp(rfc3161.request(SUBJECTS))
    assert abs(rfc3161.verified_time_us(token, SUBJECTS, tsa.root) - time.time() * 1e6) < 600e6
    for wrong in (
        (token, SUBJECTS, other_tsa.root),
        (token, SUBJECTS[:1], tsa.root),
        (token, SUBJECTS, b"no certificate"),
        (token[:-1] + bytes([token[-1] ^ 1]), SUBJECTS, tsa.root),
        (token[:-1], SUBJECTS, tsa.root),
        (token + b"\0", SUBJECTS, tsa.root),
        (tsa.stamp(b"a query that is rejected"), SUBJECTS, tsa.root),
    ):
        with pytest.raises(RefusedError, match="does not hold"):
            rfc3161.verified_time_us(*wrong)
    with refused(Reason.BAD_SIGNATURE, "the RFC 3161 token does not hold: it is over 32768 bytes"):
        rfc3161.verified_time_us(bytes(32_769), SUBJECTS, tsa.root)


@pytest.mark.parametrize(("behind_s", "verdict"), [(0, "verified"), (3600, "unresolved")])
def test_an_anchor_waits_for_a_good_token_whose_time_counts(tsa, other_tsa, behind_s, verdict):
    world = World(rfc3161_root=tsa.root)
    world.now_us = round((time.time() - behind_s) * SECOND_US)
    inside = world.answer

    def stamp_with(stamp):
        world.answer = lambda call: stamp(call.body) if call.party == "rfc3161" else inside(call)

    world.start(1).train()
    stamp_with(lambda _: UnreachableError("no route"))
    with raises(UnreachableError, "no route"):
        world.settle()
    stamp_with(other_tsa.stamp)
    with refused(Reason.BAD_SIGNATURE):
        world.settle()
    stamp_with(tsa.stamp)
    result = world.finish().audit()
    assert result.verdict == verdict
    assert {finding.code for finding in result.findings} <= {"anchor_late"}
