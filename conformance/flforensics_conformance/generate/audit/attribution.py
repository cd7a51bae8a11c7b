"""What a proof may rest on: forked logs, compromised keys, outsiders and the plan (OUT-2)."""

from collections.abc import Iterator

from flforensics.audit.findings import Rule, Strength
from flforensics.records.base import SECOND_US, Reason
from flforensics.records.evidence import Kept
from flforensics.records.ledger import Refused
from flforensics.records.registry import Action, Setting
from flforensics.records.rounds import Complaint
from flforensics.wire.hashing import ZERO
from flforensics_conformance.generate.world.bundle import Bundle
from flforensics_conformance.generate.world.cases import case, files
from flforensics_conformance.generate.world.edits import (
    Edit,
    absent,
    before,
    change,
    plus,
    put,
    rework,
    signed_by,
    told,
)
from flforensics_conformance.generate.world.federation import (
    AUTHORITY,
    EXPERIMENT,
    OTHER,
    SERVER,
    STRANGER,
    WITNESS,
)
from flforensics_conformance.generate.world.run import Run, at_us
from flforensics_conformance.vector import Vector

DISPUTED = Strength.DISPUTED
OMITTED = (Rule.RECEIPT_OMITTED, SERVER, 1)
OMIT_FIRST_UPDATE = rework("disposed", 1, by=lambda entries, _: entries[1:])


def vectors() -> Iterator[Vector]:
    for generate in (
        _generate_forked_logs,
        _generate_later_keys,
        _generate_contradicting_thieves,
        _generate_low_pins,
        _generate_later_thefts,
        _generate_stolen_signatures,
        _generate_complaints,
        _generate_plan_minimums,
    ):
        yield from generate()


def _restore_registry(run: Run) -> Run:
    """Replace the log's last event, as a registry does that was restored from a backup."""
    run.events.pop()
    run.enroll("client-9")
    return run


def _generate_forked_logs() -> Iterator[Vector]:
    forked = (Rule.ADMISSION_IMPROPER, WITNESS, 2, DISPUTED)
    run = _restore_registry(Run(before(2, lambda run: run.enroll("client-8"))))
    yield case("registry-issues-a-position-twice", Bundle(run), forked, rules="OUT-2")
    run = _restore_registry(Run(before(2, lambda run: run.rotate("client-0"))))
    entered = (Rule.LEDGER_CONTRADICTS, SERVER, 2, DISPUTED)
    yield case("forked-log-lacks-a-clients-key", Bundle(run), forked, entered, rules="OUT-2")
    run = Run(before(2, lambda run: run.enroll("client-8")))
    run.events.pop()
    run.revoke("client-0")
    yield case("forked-log-revokes-a-clients-key", Bundle(run), forked, entered, rules="OUT-2")
    edits = (
        before(2, lambda run: run.enroll("client-8")),
        change("receipt", 2, "client-0", time_us=plus(1)),
    )
    bundle = Bundle(_restore_registry(Run(*edits)))
    misdated = (Rule.RECEIPT_IMPROPER, WITNESS, 2)
    yield case("forked-log-excuses-no-misdated-receipt", bundle, forked, misdated)
    grow_log = rework("listed", 1, by=lambda pairs, run: run.enroll("client-8") or pairs)
    forge = rework(
        "summary", 1, by=lambda s, run: s.replace(manifest=run.sign(STRANGER, s.manifest.record))
    )
    unknown = (Rule.SUMMARY_INVALID, SERVER, 1, DISPUTED)
    yield case("manifests-key-may-follow-the-pin", files(grow_log, forge), unknown, rules="OUT-2")


def _report_later_key(run: Run, party: str) -> Run:
    """After the run, `party` gets a second key, which is reported compromised, and a third."""
    run.rotate(party)
    run.revoke(party, compromised_since=run.length)
    run.enroll(party)
    return run


def _generate_later_keys() -> Iterator[Vector]:
    run = _report_later_key(Run(OMIT_FIRST_UPDATE), SERVER)
    yield case("later-compromised-key-undoes-no-proof", Bundle(run), OMITTED, rules="AUD-7")
    second = run.again("server#1", "summary", 1, time_us=plus(1))
    doubted = (Rule.EQUIVOCATION, SERVER, 1, DISPUTED)
    bundle = Bundle(run).add("validator-0", 1, second)
    yield case("record-under-a-compromised-key-undoes-no-proof", bundle, OMITTED, doubted)
    run = _report_later_key(Run(change("opening", 2, base_model=OTHER)), SERVER)
    bundle = Bundle(run).add(WITNESS, 1, run.again("server#1", "summary", 1, model=OTHER))
    broken = (Rule.LINEAGE_BROKEN, SERVER, 2)
    yield case("record-under-a-compromised-key-mends-no-lineage", bundle, broken, doubted)
    run = _report_later_key(Run(), SERVER)
    bundle = Bundle(run).add(WITNESS, 1, run.again("server#1", "summary", 1, strategy="krum"))
    yield case("thief-of-a-later-key-frames-nobody", bundle, doubted, rules="AUD-7")
    second = run.again("server#0", "opening", 1, deadline_us=1)
    bundle = Bundle(run).add(WITNESS, 1, second)
    bundle.add("validator-0", 1, run.again("server#1", "opening", 1, deadline_us=2))
    proven = (Rule.EQUIVOCATION, SERVER, 1)
    yield case("compromised-record-hides-no-equivocation", bundle, proven, doubted)


def _generate_contradicting_thieves() -> Iterator[Vector]:
    def expect_ending(number: int, strength: Strength | None = None) -> tuple[object, ...]:
        return Rule.END_CONTRADICTS, SERVER, number, strength

    run = _report_later_key(Run(), SERVER)
    stolen_end = run.again("server#1", "end", 3, round=1, aborted=True)
    bundle = Bundle(run).add(WITNESS, 1, stolen_end)
    doubted = expect_ending(1, DISPUTED)
    yield case("compromised-end-record-ends-no-run", bundle, doubted, rules="AUD-7")
    model = run["summary", 1].record.model
    early_end = run.again("server#0", "end", 3, round=2, aborted=True, model=model)
    bundle = Bundle(run).add(WITNESS, 1, stolen_end).add(WITNESS, 2, early_end)
    proven = (expect_ending(2), expect_ending(3))
    yield case("compromised-end-record-undoes-no-proof", bundle, doubted, *proven)
    run = _report_later_key(Run(), SERVER)
    second_anchor = run.again("server#0", "anchor", 3, seal=OTHER)
    stolen_summary = run.again("server#1", "summary", 2, round=3)
    bundle = Bundle(run).add(WITNESS, 3, second_anchor, stolen_summary)
    proven = ((Rule.EQUIVOCATION, SERVER, 3), (Rule.ANCHOR_CONTRADICTS, SERVER, 3))
    doubted = expect_ending(3, DISPUTED)
    yield case("compromised-summary-beside-the-end-undoes-no-proof", bundle, doubted, *proven)
    run = _report_later_key(Run(), SERVER)
    stolen_end = run.again("server#1", "end", 3)
    extra_opening = run.again("server#0", "opening", 2, round=4)
    bundle = Bundle(run).drop_rounds(3).add(WITNESS, 3, stolen_end).add(WITNESS, 4, extra_opening)
    absences = [
        (rule, party, number)
        for number in (3, 4)
        for rule, party in (
            (Rule.ANCHOR_MISSING, None),
            (Rule.RECORD_MISSING, SERVER),
        )
    ]
    absences.append((Rule.RECORD_MISSING, WITNESS, 4))
    yield case("compromised-end-record-excuses-no-extra-round", bundle, expect_ending(4), *absences)


def _generate_low_pins() -> Iterator[Vector]:
    misdate = change("receipt", 1, "client-0", time_us=plus(1))
    misdated = (Rule.RECEIPT_IMPROPER, WITNESS, 1)
    doubted = (Rule.EQUIVOCATION, WITNESS, 1, DISPUTED)
    run = _report_later_key(Run(before(1, lambda run: run.rotate("client-0")), misdate), WITNESS)
    pin = run["admission", 1].record.registry_position - 1
    fields = {"registry_position": pin, "registry_head": run.head(pin)}
    second = run.again("client-0", "commitment", 1, "client-0", update=OTHER)
    equivocated = (Rule.EQUIVOCATION, "client-0", 1)
    bundle = Bundle(run).add(SERVER, 1, second, run.again("witness#1", "admission", 1, **fields))
    yield case("compromised-lower-pin-undoes-no-proof", bundle, misdated, equivocated, doubted)
    run = _report_theft(Run(before(1, lambda run: run.rotate("client-0"))), WITNESS, at_us(9))
    bundle = Bundle(run).add(SERVER, 1, second, run.again("witness#0", "admission", 1, **fields))
    yield case("carried-admission-pins-under-a-stolen-key", bundle, equivocated, doubted)
    run = Run(before(1, lambda run: run.rotate("client-0")))
    admission = run.again(WITNESS, "admission", 1, registry_position=0, registry_head=ZERO)
    bundle = Bundle(run).add(SERVER, 1, second, admission)
    proven = (Rule.EQUIVOCATION, WITNESS, 1)
    yield case("pin-before-the-charter-undoes-no-proof", bundle, equivocated, proven)


def _report_theft(run: Run, party: str, time_us: int) -> Run:
    """Report the key of `party` as compromised from `time_us`, and enroll a new one."""
    statement = run.statement(Action.REVOKE, party, compromised_since=run.length + 1)
    run.append(run.sign(AUTHORITY, statement), time_us=time_us)
    run.enroll(party)
    return run


def _generate_stolen_signatures() -> Iterator[Vector]:
    run = _report_theft(Run(), SERVER, at_us(9))
    bundle = Bundle(run).drop(SERVER, 1, "ledger-row", -1)
    bundle.entry(WITNESS, 1, "summary").body = Kept(run.sign_again("server#0", run["summary", 1]))
    altered = [(Rule.LEDGER_ALTERED, SERVER, number) for number in (1, 2)]
    doubted = (Rule.LEDGER_CONTRADICTS, SERVER, 2, DISPUTED)
    yield case("thief-replaces-an-anchored-signature", bundle, *altered, doubted, rules="AUD-7")
    bundle = Bundle(_report_later_key(Run(), WITNESS)).set(WITNESS, key="witness#1")
    yield case("file-under-a-compromised-key", bundle, (Rule.FILE_MISSING, WITNESS))
    bundle = Bundle(_report_later_key(Run(), "validator-1")).set("validator-1", key="validator-1#1")
    yield case("validators-file-under-a-compromised-key", bundle, (Rule.FILE_MISSING,))


def _generate_later_thefts() -> Iterator[Vector]:
    def report_theft(delay_us: int, *edits: Edit) -> Bundle:
        """The server's own key counts as compromised from `delay_us` after round 1's finality."""
        run = Run(*edits)
        finality_us = run["vote", 1, "validator-1"].record.time_us
        return Bundle(_report_theft(run, SERVER, finality_us + delay_us))

    limit_us = 10 * SECOND_US
    bundle = report_theft(limit_us + 1, OMIT_FIRST_UPDATE)
    yield case("summary-final-before-the-theft", bundle, OMITTED, rules="AUD-7")
    bundle = report_theft(limit_us, OMIT_FIRST_UPDATE)
    yield case("summary-final-too-near-the-theft", bundle, (*OMITTED, DISPUTED), rules="AUD-7")
    bundle = report_theft(at_us(9), change("receipt", 1, "client-0", time_us=plus(1)))
    yield case("theft-excuses-no-other-party", bundle, (Rule.RECEIPT_IMPROPER, WITNESS, 1))
    run = Run(before(1, lambda run: run.rotate(SERVER)), signed_by("server#1", "summary", 1))
    run.revoke("server#0", compromised_since=0)
    yield case("key-that-signed-only-the-plan-is-compromised", Bundle(run), rules="AUD-7")


def _generate_complaints() -> Iterator[Vector]:
    def add_complaint(run: Run, client: str) -> Bundle:
        complaint = Complaint(EXPERIMENT, 1, client, Reason.WRONG_DISPOSITION, OTHER)
        return Bundle(run).add(WITNESS, 1, run.sign(client, complaint))

    run = Run()
    run.enroll("client-9")
    yield case("complaint-by-a-later-client", add_complaint(run, "client-9"), rules="AUD-32")
    run = Run(before(1, lambda run: run.enroll("client-9")))
    yield case("complaint-by-an-uninvited-client", add_complaint(run, "client-9"), rules="AUD-32")
    run = Run(change("opening", 1, invited=lambda names: (*names, "client-9")))
    run.enroll("client-9")
    bundle = add_complaint(run, "client-9")
    yield case("complaint-by-a-client-invited-before-its-enrolment", bundle, rules="AUD-32")
    run = Run(absent(1, "client-1"))
    run.rotate("client-1")
    bundle = add_complaint(run, "client-1")
    yield case("complaint-under-a-later-key", bundle, (Rule.COMPLAINT, SERVER, 1))


def _generate_plan_minimums() -> Iterator[Vector]:
    def plan_with(*pairs: tuple[str, str]) -> Edit:
        return change("plan", settings=tuple(Setting(*pair) for pair in pairs))

    three, four = ("flf.min_invited", "3"), ("flf.min_invited", "4")
    argument = ("FedAvg.min_train_nodes", "4")
    broken = (Rule.PLAN_BROKEN, SERVER, 1)
    refuse_node = put("refused", 1, value=[Refused(None, Reason.NO_EVIDENCE, None)])
    no_model = [told(1, f"client-{index}", "excluded", "not_aggregated") for index in range(3)]
    cases: dict[str, tuple[list[Edit], list[tuple[object, ...]]]] = {
        "round-invites-the-plans-minimum": ([plan_with(three), absent(1, "client-0")], []),
        "round-invites-too-few": ([plan_with(four)], [broken]),
        "refused-node-counts-toward-the-minimum": ([plan_with(four), refuse_node], []),
        "small-round-keeps-the-model": ([plan_with(four), *no_model], []),
        "round-below-a-strategys-argument": ([plan_with(argument)], [(*broken, DISPUTED)]),
        "round-below-a-legacy-argument": (
            [plan_with(("FedAvg.min_fit_clients", "4"))],
            [(*broken, DISPUTED)],
        ),
        "declared-minimum-overrides-an-argument": ([plan_with(argument, three)], []),
        "first-of-two-minimums-counts": ([plan_with(three, four)], []),
        "minimum-is-not-a-number": ([plan_with(("flf.min_invited", "4.0"))], []),
    }
    for name, (edits, findings) in cases.items():
        yield case(name, files(*edits, rounds=1), *findings, rules="SRV-15 AUD-40")
