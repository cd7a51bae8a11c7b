"""False, late and absent anchors, and audits of a public export (step 4.7)."""

from collections.abc import Iterator
from typing import Any

from flforensics.audit.findings import Rule
from flforensics.records.base import REGISTRY, SECOND_US, Level
from flforensics.wire.hashing import ZERO
from flforensics_conformance.generate.plain import timestamps
from flforensics_conformance.generate.world.bundle import (
    VALIDATOR,
    Bundle,
)
from flforensics_conformance.generate.world.cases import case, files
from flforensics_conformance.generate.world.edits import (
    Edit,
    before,
    change,
    changed,
    plus,
    put,
    rework,
    signed_by,
)
from flforensics_conformance.generate.world.federation import (
    OTHER,
    SERVER,
    STRANGER,
    spoiled,
)
from flforensics_conformance.generate.world.run import (
    CLOSE_S,
    Run,
    at_us,
)
from flforensics_conformance.vector import Vector

INVALID, MISSING = (Rule.CERTIFICATE_INVALID, VALIDATOR, 1), (Rule.ANCHOR_MISSING, None, 1)


def vectors() -> Iterator[Vector]:
    for cases in (_contradictions, _certificates, _times, _outside_times, _public):
        yield from cases()


def _contradictions() -> Iterator[Vector]:
    def head(**fields: Any) -> Edit:
        return change("draft", 1, head=lambda head: changed(head, **fields))

    for name, number, edit in (
        ("anchor-names-another-summary", 1, change("draft", 1, seal=OTHER)),
        ("anchor-names-another-manifest", 1, head(manifest=OTHER)),
        ("anchor-miscounts-receipts", 1, head(receipts=plus(1))),
        ("anchor-has-another-receipts-root", 1, head(receipts_root=OTHER)),
        ("anchor-miscounts-dispositions", 1, head(dispositions=plus(-1))),
        ("anchor-has-another-dispositions-root", 1, head(dispositions_root=OTHER)),
        ("anchor-of-a-summary-has-no-head", 1, change("draft", 1, head=None)),
        ("first-anchor-has-a-predecessor", 1, change("draft", 1, previous=OTHER)),
        ("anchor-unlinked", 2, change("draft", 2, previous=ZERO)),
        ("ends-anchor-unlinked", 3, change("draft", 3, previous=OTHER)),
    ):
        yield case(name, files(edit), (Rule.ANCHOR_CONTRADICTS, SERVER, number), rules="SRV-10")
    bundle = files(change("draft", 3, seal=OTHER))
    found = (Rule.ANCHOR_CONTRADICTS, SERVER, 3)
    yield case("anchor-names-another-end", bundle, found, metrics="11/11 11/11 8/8 2/3 24/24")
    run = Run()
    vote = run.again("validator-3", "vote", 1, VALIDATOR, anchor=OTHER)
    stray = (Rule.VOTE_STRAY, "validator-3", 1)
    yield case("vote-for-another-anchor", Bundle(run).add(SERVER, 1, vote), stray)
    vote = run.again("validator-3", "vote", 1, VALIDATOR, round=4)
    yield case("vote-past-the-end", Bundle(run).add(SERVER, 4, vote), (*stray[:2], 4))


def _certificates() -> Iterator[Vector]:
    run = Run(before(1, lambda run: run.enroll("validator-9")))
    votes, forged = run["certificate", 1].votes, (Rule.RECORD_INVALID, VALIDATOR, 1)
    elsewhere = run.again("validator-3", "vote", 1, VALIDATOR, anchor=OTHER)
    cases: dict[str, tuple[Any, list[Any]]] = {
        "certificate-one-vote-short": (votes[:2], []),
        "certificate-repeats-a-vote": ((*votes[:2], votes[0]), []),
        "certificate-has-a-quorum-and-a-repeat": ((*votes, votes[0]), []),
        "certificate-has-a-forged-vote": ((*votes[:2], spoiled(votes[2])), [forged]),
        "certificate-has-an-outsiders-vote": (
            (*votes[:2], run.sign("validator-9", votes[2].record)),
            [forged],
        ),
        "certificate-has-a-strangers-vote": (
            (*votes[:2], run.sign(STRANGER, votes[2].record)),
            [forged],
        ),
        "certificate-has-a-stray-vote": (
            (*votes, elsewhere),
            [(Rule.VOTE_STRAY, "validator-3", 1)],
        ),
    }
    for name, (cast, also) in cases.items():
        bundle = Bundle(run).alter(VALIDATOR, 1, "certificate", votes=cast)
        yield case(name, bundle, INVALID, MISSING, *also, rules="VAL-3")
    bundle = Bundle(run).alter(VALIDATOR, 1, "certificate", votes=votes[:2]).file("validator-1")
    yield case(
        "bad-certificate-beside-a-good-one", bundle, INVALID, metrics="11/11 11/11 8/8 3/3 24/24"
    )
    for name, edit in {
        "anchor-names-another-token": change("anchor", 1, token=OTHER),
        "anchors-token-covers-another": change("time-token", 1, "anchor", subjects=(OTHER,)),
        "anchor-has-an-undue-rfc3161-token": change("anchor", 1, rfc3161=b"\x30\x00"),
    }.items():
        yield case(name, files(edit), INVALID, MISSING, rules="VAL-1")
    bundle = files(rounds=0, rfc3161_root=b"\x30\x00")
    yield case("anchor-lacks-its-rfc3161-token", bundle, INVALID, MISSING, rules="TIME-2")
    strays = ((Rule.VOTE_STRAY, f"validator-{index}", 1) for index in range(3))
    bundle = files(change("endorsement", 1, anchor=OTHER))
    yield case("another-anchor-endorsed", bundle, INVALID, MISSING, *strays)
    yield case("certificate-skipped", Bundle(run).drop(VALIDATOR, 1), MISSING, (*INVALID[:2], 2))
    yield case(
        "certificate-repeated", Bundle(run).add(VALIDATOR, 1, run["certificate", 1]), INVALID
    )
    bundle = Bundle(run).drop(VALIDATOR, 3)
    yield case("end-not-anchored", bundle, (*MISSING[:2], 3), metrics="11/11 11/11 8/8 2/3 23/24")


def _times() -> Iterator[Vector]:
    skew_us, allowed_us = 5 * SECOND_US, 300 * SECOND_US
    closed_us, token_us = at_us(1, CLOSE_S), at_us(1, CLOSE_S + 2)
    due_us, last = closed_us + allowed_us, "validator-2"
    late, clock = Rule.ANCHOR_LATE, Rule.CLOCK_DISPUTED
    # The limit is the latest time, or with a step of -1 the earliest, that gives no finding.
    for name, rule, slot, limit_us, step in (
        ("anchors-token", late, ("time-token", 1, "anchor"), due_us, 1),
        ("summary-after-its-token", clock, ("summary", 1), token_us + skew_us, 1),
        ("summary-before-the-close", clock, ("summary", 1), closed_us - skew_us, -1),
        ("end-after-its-token", clock, ("end", 3), at_us(3, 1) + skew_us, 1),
    ):
        yield case(f"{name}-at-the-limit", files(change(*slot, time_us=limit_us)), rules=rule.id)
        bundle = files(change(*slot, time_us=limit_us + step))
        yield case(f"{name}-past-the-limit", bundle, (rule, SERVER, slot[1]))
    for name, number, limit_us in (
        ("quorum", 1, due_us + skew_us),
        ("ends-quorum", 3, at_us(3, 1) + allowed_us + skew_us),
    ):
        latest = change("vote", number, last, time_us=at_us(9))
        bundle = files(latest, change("vote", number, "validator-1", time_us=limit_us))
        yield case(f"{name}-at-the-limit", bundle, rules="AUD-28")
        bundle = files(latest, change("vote", number, "validator-1", time_us=limit_us + 1))
        yield case(f"{name}-past-the-limit", bundle, (late, SERVER, number))
    bundle = files(change("vote", 1, last, time_us=at_us(9)))
    yield case("one-vote-of-a-quorum-is-dated-late", bundle, rules="AUD-28")
    everyone = put("voters", 1, value=[f"validator-{index}" for index in range(4)])
    bundle = files(everyone, change("vote", 1, VALIDATOR, time_us=at_us(9)))
    yield case("late-vote-beyond-the-quorum", bundle, rules="AUD-28")
    run = Run(*(change("vote", 1, name, time_us=at_us(9)) for name in (VALIDATOR, last)))
    bundle = Bundle(run).add(SERVER, 1, run.again(last, "vote", 1, last, time_us=token_us))
    yield case("earliest-vote-counts", bundle, rules="AUD-28")
    yield case("end-long-before-its-token", files(change("end", 3, time_us=0)), rules="AUD-31")


def _outside_times() -> Iterator[Vector]:
    """A run of no rounds has one anchor, whose token is from second 1."""

    def stamped(seconds: int = 1, more: bytes = b"", **how: Any) -> Bundle:
        def stamp(anchor: Any, _: Run) -> Any:
            response = timestamps.response(anchor.seal + more, at_us(1, seconds), **how)
            return anchor.replace(rfc3161=response)

        return files(rework("anchor", 1, by=stamp), rounds=0, rfc3161_root=timestamps.root())

    for algorithm in timestamps.HASHES:
        yield case(f"rfc3161-with-{algorithm}", stamped(algorithm=algorithm), rules="TIME-2")
    chain = [("intermediate", "root"), ("another", "another"), ("root", "root")]
    for name, bundle in {
        "granted-with-modifications": stamped(status=1),
        "signed-with-sha1": stamped(signer_hash="sha1"),
        "signed-with-sha224": stamped(signer_hash="sha224"),
        "ess-cert-id-version-1": stamped(ess_hash="sha1"),
        "signer-before-intermediate": stamped(issuer="intermediate", chain=chain[:1]),
        "signer-after-intermediate": stamped(
            issuer="intermediate", chain=chain[:1], signer_index=1
        ),
        "with-root-and-unrelated-certificate": stamped(issuer="intermediate", chain=chain),
    }.items():
        yield case(f"rfc3161-{name}", bundle, rules="TIME-2")
    yield case("rfc3161-at-the-limit", stamped(306), rules="TIME-2 AUD-28")
    yield case("rfc3161-past-the-limit", stamped(307), (Rule.ANCHOR_LATE, SERVER, 1))
    for name, bundle in {
        "for-other-bytes": stamped(more=b"\0"),
        "under-another-root": stamped(issuer="another"),
        "signer-not-for-time-stamping": stamped(signer="web"),
        "rejected": stamped(status=2),
        "under-another-root-that-it-includes": stamped(issuer="another", chain=[("another",) * 2]),
        "without-its-intermediate": stamped(issuer="intermediate"),
        "issuer-is-not-a-ca": stamped(issuer="web", chain=[("web", "root")]),
        "without-ess-cert-id": stamped(ess_hash=None),
        "ess-cert-id-of-another-certificate": stamped(ess_subject="web", chain=[("web", "root")]),
        "after-its-certificate-expired": stamped(10**7),
    }.items():
        yield case(f"rfc3161-{name}", bundle, INVALID, MISSING, rules="TIME-2")


def _public() -> Iterator[Vector]:
    def public(run: Run, *custodians: str) -> Bundle:
        return Bundle(run, *(custodians or (REGISTRY, VALIDATOR))).trailer(level=Level.PUBLIC)

    def anchors(name: str, bundle: Bundle, *found: Any, bcs: str = "") -> Vector:
        metrics = bcs and f"0/0 0/0 0/0 {bcs} 0/0"
        return case(f"public-{name}", bundle, *found, scope="anchors", metrics=metrics)

    run = Run()
    yield anchors("honest", public(run), bcs="3/3")
    yield anchors("key-rotated", public(Run(before(2, lambda run: run.rotate(SERVER)))), bcs="3/3")
    yield anchors("end-cut-off", public(run).drop_rounds(3), (Rule.END_MISSING, SERVER), bcs="2/2")
    yield anchors("round-skipped", public(run).drop_rounds(2), (*INVALID[:2], 3), bcs="2/2")
    bundle = public(run).alter(VALIDATOR, 1, "certificate", votes=lambda votes: votes[:2])
    yield anchors("one-vote-short", bundle, INVALID, MISSING, bcs="2/3")
    bundle = public(Run(change("draft", 2, previous=OTHER)))
    yield anchors("anchor-unlinked", bundle, (Rule.ANCHOR_CONTRADICTS, SERVER, 2))
    bundle = public(run).add(VALIDATOR, 1, run.again(SERVER, "anchor", 1, seal=OTHER))
    yield anchors("two-anchors", bundle, (Rule.EQUIVOCATION, SERVER, 1))
    bundle = public(run).set(VALIDATOR, is_spoiled=True)
    yield anchors("trailer-signature-bad", bundle, (Rule.FILE_DAMAGED, VALIDATOR))
    bundle = public(Run(before(2, lambda run: run.rotate(REGISTRY)))).set(
        REGISTRY, key="registry#0"
    )
    yield anchors("trailer-under-an-ended-key", bundle, (Rule.FILE_MISSING, REGISTRY))
    yield anchors("no-registry-file", public(run, VALIDATOR), (Rule.FILE_MISSING,), bcs="0/0")
    found = ((Rule.FILE_MISSING,), (Rule.END_MISSING, SERVER))
    yield anchors("no-validator-file", public(run, REGISTRY), *found, bcs="0/0")
    ended = Run(before(2, lambda run: run.rotate(SERVER)), signed_by("server#0", "anchor", 2))
    yield anchors("anchor-under-an-ended-key", public(ended), (*INVALID[:2], 2), (*MISSING[:2], 2))
    bundle = public(run).drop(VALIDATOR, 3).add(VALIDATOR, 3, run["vote", 3, VALIDATOR])
    bundle.add(VALIDATOR, 3, run.again(VALIDATOR, "vote", 3, VALIDATOR, anchor=OTHER))
    bundle.set(VALIDATOR, key=f"{VALIDATOR}#0")
    later = Run()
    later.rotate(VALIDATOR)
    bundle.drafts[REGISTRY] = public(later).drafts[REGISTRY]
    twice = ((Rule.EQUIVOCATION, VALIDATOR, 3), (*MISSING[:2], 3), (Rule.END_MISSING, SERVER))
    yield anchors("uncertified-round-keeps-the-position", bundle, *twice, bcs="2/3")
    rotated = Run(before(2, lambda run: run.rotate(REGISTRY)))
    bundle = public(rotated).drop_rounds(2, 3).set(REGISTRY, key="registry#0")
    bundle.add(VALIDATOR, 2, rotated["opening", 2], rotated["admission", 2])
    unanchored = ((*MISSING[:2], 2), (Rule.END_MISSING, SERVER))
    yield anchors("admission-does-not-raise-the-position", bundle, *unanchored)
    bundle = Bundle(run).trailer(REGISTRY, VALIDATOR, level=Level.PUBLIC)
    yield case("public-files-beside-full-ones", bundle, metrics="11/11 11/11 8/8 3/3 24/24")
