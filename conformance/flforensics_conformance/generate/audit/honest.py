"""Runs in which nobody deviates, however odd they look."""

from collections.abc import Iterator

from flforensics.audit.findings import Rule
from flforensics.records.base import REGISTRY, Level, Reason
from flforensics.records.ledger import Refused
from flforensics.records.private import Disclosure
from flforensics.records.registry import Action
from flforensics.records.rounds import CloseRequest, Refusal
from flforensics_conformance.generate.world.bundle import (
    REQUIRED,
    VALIDATOR,
    Bundle,
)
from flforensics_conformance.generate.world.cases import case, files
from flforensics_conformance.generate.world.edits import (
    DETECTING,
    SCREENING,
    absent,
    before,
    change,
    flag,
    plus,
    put,
    screen,
    told,
)
from flforensics_conformance.generate.world.federation import (
    AUTHORITY,
    EXPERIMENT,
    OTHER,
    OTHER_RUN,
    SERVER,
    TIME,
    WITNESS,
    filler,
)
from flforensics_conformance.generate.world.run import (
    Run,
    plan_of,
)
from flforensics_conformance.vector import Vector

WHOLE = "11/11 11/11 8/8 3/3 24/24"


def vectors() -> Iterator[Vector]:
    yield from _rounds()
    yield from _screening()
    yield from _keys()
    yield from _files()


def _rounds() -> Iterator[Vector]:
    yield case("honest", files(), metrics=WHOLE, rules="OUT-1 FILE-1 FILE-2 FILE-3 FILE-4")
    yield case("no-rounds", files(rounds=0), metrics="1/1 1/1 0/0 1/1 2/2")
    yield case("one-validator", files(validators=1), metrics=WHOLE)
    yield case("seven-validators", files(validators=7, rounds=1))
    yield case("client-absent", files(absent(1, "client-1")), metrics="10/10 10/10 7/7 3/3 22/22")
    nobody = absent(1, "client-0", "client-1", "client-2")
    yield case("nobody-commits", files(nobody), metrics="8/8 8/8 5/5 3/3 18/18")
    replies = [Refused(None, Reason.NO_EVIDENCE, None), Refused("client-1", Reason.REPLAYED, OTHER)]
    bundle = files(put("refused", 1, value=replies))
    yield case("replies-refused", bundle, metrics="11/11 13/13 8/8 3/3 24/24", rules="SRV-9")
    checkable = "bad_sample_count wrong_names wrong_shape wrong_dtype non_finite unusable"
    for reason in checkable.split():
        bundle = files(told(1, "client-1", "rejected", reason), rounds=1)
        yield case(f"rejected-as-{reason.replace('_', '-')}", bundle, rules="SRV-4")
    edits = (told(1, f"client-{index}", "excluded", "not_aggregated") for index in range(3))
    yield case("strategy-makes-no-model", files(*edits), rules="SRV-6")
    yield case("aggregated-in-reply-order", files(put("order", 1, value=[2, 0, 1])), rules="SRV-8")
    stop = (change("plan", rounds=5), change("end", 3, aborted=True, cause=OTHER))
    yield case("aborted-between-rounds", files(*stop), metrics=WHOLE, rules="SRV-11")
    yield case("aborted-in-a-round", files(*stop, put("aborted", 2, value=True)), rules="SRV-11")
    yield case("sequence-has-a-gap", files(change("commitment", 2, "client-0", sequence=9)))
    yield case("first-sequence-is-zero", files(change("commitment", 1, "client-0", sequence=0)))
    yield case("no-loss-reported", files(change("commitment", 1, "client-0", loss=None)))
    run = Run(absent(1, "client-1"))
    refusal = Refusal(EXPERIMENT, 1, "client-1", Reason.CLOCK_SKEW, OTHER)
    refusals = (run.sign(WITNESS, r) for r in (refusal, refusal.replace(reason=Reason.REPLAYED)))
    yield case("witness-refuses-twice", Bundle(run).add(WITNESS, 1, *refusals), rules="WIT-7")


def _screening() -> Iterator[Vector]:
    first, second = ((Rule.CLIENT_FLAGGED, f"client-{index}", 1) for index in (1, 2))
    yield case("flagged-and-used", files(DETECTING, flag(1, "client-1")), first, rules="SRV-5")
    bundle = files(SCREENING, screen(1, "client-1"))
    yield case("screened-with-just-enough-left", bundle, first, rules="SRV-6 SRV-7")
    edits = (flag(1, "client-1"), flag(1, "client-2"))
    bundle = files(SCREENING, *edits, put("override", 1, value=True))
    yield case("screening-overridden", bundle, first, second, rules="SRV-7")
    again = (flag(2, "client-1"), flag(2, "client-2"), put("override", 2, value=True))
    bundle = files(SCREENING, *edits, put("override", 1, value=True), *again)
    later = ((rule, party, 2) for rule, party, _ in (first, second))
    yield case("screening-overridden-twice", bundle, first, second, *later, rules="SRV-7")
    yield case("most-flagged-without-screening", files(DETECTING, *edits), first, second)
    yield case("few-clients-and-no-flag", files(SCREENING, clients=1), rules="SRV-7")


def _keys() -> Iterator[Vector]:
    for party in ("client-0", SERVER, WITNESS, TIME, VALIDATOR, REGISTRY):
        run = Run(before(2, lambda run, party=party: run.rotate(party)))  # type: ignore[misc]
        yield case(f"{party}-rotates-between-rounds", Bundle(run), metrics=WHOLE, rules="REG-3")
    run = Run(before(3, lambda run: run.rotate(SERVER)))
    yield case("server-ends-the-run-under-a-later-key", Bundle(run), rules="REG-6")
    run = Run()
    run.revoke("client-0")
    yield case("client-revoked-after-the-run", Bundle(run), rules="REG-3")
    run = Run()
    run.revoke("client-0", compromised_since=run.position + 1)
    yield case("key-compromised-only-after-the-run", Bundle(run), rules="AUD-7")
    run = Run(before(2, lambda run: run.rotate(SERVER)))
    stale = run.again("server#0", "opening", 2, deadline_us=1)
    bundle = Bundle(run).add(WITNESS, 2, stale)
    yield case("record-under-an-ended-key-is-ignored", bundle, rules="REG-6 OUT-2")
    run = Run(before(2, lambda run: run.rotate(SERVER)))
    bundle = Bundle(run).add(WITNESS, 1, run.again("server#1", "opening", 1))
    yield case("same-payload-under-a-second-key", bundle, rules="SRV-2 AUD-6")
    run = Run()
    later = run.again("client-0", "commitment", 1, "client-0", time_us=plus(1))
    yield case("commitment-signed-again-later", Bundle(run).add(WITNESS, 1, later), rules="CLI-4")
    other = run.again("client-0", "commitment", 1, "client-0", opening=OTHER, update=OTHER)
    yield case("updates-for-two-openings", Bundle(run).add(SERVER, 1, other), rules="AUD-6")
    twin = run.sign_again(SERVER, run["summary", 1])
    bundle = Bundle(run, *reversed(REQUIRED)).alter(WITNESS, 1, "summary", record=twin)
    yield case("summary-under-a-second-signature", bundle, metrics=WHOLE, rules="ENC-7 AUD-21")
    vote = run.again(VALIDATOR, "vote", 1, VALIDATOR, time_us=plus(1))
    yield case("same-vote-at-two-times", Bundle(run).add(SERVER, 1, vote), rules="AUD-6")
    run.append(run.sign(REGISTRY, run.charter(plan_of(1), OTHER_RUN)))
    yield case("log-has-another-run", Bundle(run), rules="REG-5")


def _files() -> Iterator[Vector]:
    run = Run()
    yield case("files-in-another-order", Bundle(run, *reversed(REQUIRED)), metrics=WHOLE)
    yield case("same-file-twice", Bundle(run).file(SERVER, "copy"), metrics=WHOLE)
    yield case("every-validators-file", Bundle(run, *REQUIRED, *run.terms.validators[1:]))
    bundle = Bundle(run).file("validator-1").drop("validator-1", 3)
    yield case("one-validator-lags", bundle, metrics=WHOLE)
    bundle = Bundle(run).file("client-0").add("client-0", 1, run["witnessed", 1, "client-0"])
    yield case("clients-file", bundle, metrics=WHOLE)
    name = Disclosure("name", filler("salt", 16), text="A hospital")
    named = Run()
    named.order(named.statement(Action.ENROLL, "client-9", name=name.digest))
    bundle = Bundle(named).file(AUTHORITY).add(AUTHORITY, 0, name, name.replace(text="Unknown"))
    yield case("authoritys-file", bundle.trailer(AUTHORITY, level=Level.INVESTIGATOR))
    bundle = Bundle(run).add(SERVER, 7, run.sign(SERVER, CloseRequest(EXPERIMENT, 7)))
    yield case("harmless-record-past-the-end", bundle, metrics=WHOLE)
    run = Run(before(2, lambda run: run.rotate("validator-3")))
    bundle = Bundle(run).file("validator-3").set("validator-3", key="validator-3#0")
    yield case("validators-trailer-under-an-ended-key", bundle, rules="AUD-1")
    run = Run()
    bundle = Bundle(run).set(SERVER, key="server#0")
    run.rotate(SERVER)
    yield case("trailers-key-ends-after-the-run", bundle.file(REGISTRY), rules="AUD-1")
