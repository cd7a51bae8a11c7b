"""Files that are absent, damaged, stale or short of something (steps 1 to 3, 4.8 and 5)."""

from collections.abc import Iterator

from flforensics.audit.findings import Rule
from flforensics.records.access import Decision
from flforensics.records.base import REGISTRY, Level, Role
from flforensics.records.evidence import Kept
from flforensics.records.ledger import LedgerRow
from flforensics.records.registry import Action
from flforensics.records.retention import Owner
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO
from flforensics_conformance.generate.world.bundle import (
    REQUIRED,
    VALIDATOR,
    Bundle,
    Entry,
    retained,
)
from flforensics_conformance.generate.world.cases import case, files, unreadable
from flforensics_conformance.generate.world.edits import (
    before,
    change,
    plus,
    rework,
    signed_by,
)
from flforensics_conformance.generate.world.federation import (
    AUTHORITY,
    EXPERIMENT,
    OTHER_RUN,
    SERVER,
    STRANGER,
    TIME,
    WITNESS,
    spoiled,
)
from flforensics_conformance.generate.world.run import (
    Run,
    at_us,
)
from flforensics_conformance.vector import Vector

NOTHING = "0/0 0/0 0/0 0/0 0/0"
NO_FILE, SHORT = (Rule.FILE_MISSING,), (Rule.REGISTRY_SHORT,)
NO_END = (Rule.END_MISSING, SERVER)


def vectors() -> Iterator[Vector]:
    for cases in (
        _unreadable,
        _absent,
        _validators,
        _export_times,
        _damaged,
        _log,
        _items,
        _placement,
        _access,
        _gaps,
    ):
        yield from cases()


def _without(custodian: str) -> Bundle:
    return Bundle(Run(), *(name for name in REQUIRED if name != custodian))


def _unreadable() -> Iterator[Vector]:
    nothing = files()
    nothing.drafts.clear()
    yield unreadable("no-files", nothing)
    finishes = {
        "empty-file": lambda frames: [],
        "no-magic": lambda frames: frames[1:],
        "format-version-2": lambda frames: [frames[0][:-1] + b"2", *frames[1:]],
        "no-header": lambda frames: [frames[0], *frames[2:]],
        "only-the-magic": lambda frames: frames[:1],
        "header-cut-off": lambda frames: [frames[0], frames[1][:-1]],
    }
    for name, finish in finishes.items():
        yield unreadable(name, files().set(VALIDATOR, finish=finish), "FILE-1")
    yield unreadable("files-of-two-runs", files().header(VALIDATOR, experiment=OTHER_RUN))
    for party in (REGISTRY, SERVER, WITNESS):
        bundle = files().file(party, "later").trailer("later", time_us=plus(1))
        yield unreadable(f"two-files-from-the-{party}", bundle)


def _absent() -> Iterator[Vector]:
    yield case("no-registry-file", _without(REGISTRY), NO_FILE, metrics=NOTHING)
    yield case("no-server-file", _without(SERVER), NO_FILE, metrics="0/11 0/0 0/8 0/3 24/24")
    yield case("no-witness-file", _without(WITNESS), NO_FILE, metrics="11/11 11/11 0/0 1/3 24/24")
    unanchored = ((Rule.ANCHOR_MISSING, None, number) for number in (1, 2, 3))
    metrics = "11/11 11/11 8/8 0/3 21/24"
    yield case("no-validator-file", _without(VALIDATOR), NO_FILE, *unanchored, metrics=metrics)
    for party in (REGISTRY, SERVER, WITNESS):
        run = Run(before(2, lambda run, party=party: run.rotate(party)))  # type: ignore[misc]
        bundle = Bundle(run).set(party, key=f"{party}#0")
        yield case(f"{party}-trailer-under-an-ended-key", bundle, (Rule.FILE_MISSING, party))


def _validators() -> Iterator[Vector]:
    yield case("one-validator-file-short", files().withhold("validator-2"), NO_FILE)
    bundle = files().withhold("validator-2").file("validator-1", "later")
    yield case("two-files-from-one-validator", bundle.trailer("later", time_us=plus(1)), NO_FILE)
    bundle = files(validators=7, rounds=1).withhold("validator-4")
    yield case("four-files-of-seven-validators", bundle, NO_FILE)
    run = Run(before(2, lambda run: run.rotate("validator-2")))
    bundle = Bundle(run).set("validator-2", key="validator-2#0")
    yield case("validator-file-under-an-ended-key-does-not-count", bundle, NO_FILE)
    bundle = Bundle(Run(), REGISTRY, VALIDATOR).trailer(level=Level.PUBLIC).withhold("validator-2")
    yield case("public-one-validator-file-short", bundle, NO_FILE, scope="anchors")


def _export_times() -> Iterator[Vector]:
    old_us = at_us(5)
    for custodian in REQUIRED:
        bundle = files().trailer(custodian, time_us=old_us)
        name = f"{custodian}-file-older-than-required"
        stale = (Rule.FILE_MISSING, custodian)
        yield case(name, bundle, stale, rules="OUT-4", not_before_us=old_us + 1, as_of_us=old_us)
    bundle = files().trailer(WITNESS, time_us=old_us)
    yield case("oldest-file-dates-the-verdict", bundle, rules="OUT-4", as_of_us=old_us)
    yield case("file-as-old-as-required", bundle, rules="OUT-4", not_before_us=old_us)


def _placement() -> Iterator[Vector]:
    run = Run()
    model, samples = retained(1, Owner.OUTPUT, None, run.model), run["samples", 1, "client-0"]
    for name, custodian, item in (
        ("model-at-the-auditor-level", SERVER, model),
        ("disclosure-at-the-auditor-level", SERVER, samples),
        ("witnessed-item-in-the-servers-file", SERVER, run["witnessed", 1, "client-0"]),
        ("row-in-the-witnesses-file", WITNESS, LedgerRow(b"", ZERO)),
        ("certificate-in-the-witnesses-file", WITNESS, run["certificate", 1]),
    ):
        bundle = Bundle(run).add(custodian, 1, item)
        yield case(name, bundle, (Rule.RECORD_INVALID, custodian, 1), rules="FILE-4")
    bundle = Bundle(run).add(WITNESS, 1, samples).trailer(WITNESS, level=Level.INVESTIGATOR)
    misplaced = (Rule.RECORD_INVALID, WITNESS, 1)
    yield case("disclosure-in-the-witnesses-private-file", bundle, misplaced, rules="FILE-4")
    bundle = Bundle(run).file(AUTHORITY).add(AUTHORITY, 0, samples.replace(field="name"))
    yield case(
        "name-at-the-auditor-level", bundle, (Rule.RECORD_INVALID, AUTHORITY), rules="FILE-4"
    )
    findings = ((Rule.RECORD_INVALID, party) for party in (SERVER, WITNESS))
    bundle = Bundle(run).trailer(level=Level.PUBLIC)
    yield case("every-file-is-public", bundle, *findings, scope="anchors", rules="FILE-4")
    manifest = run.again(WITNESS, "manifest", 1, size=9)
    findings_too = ((Rule.EQUIVOCATION, WITNESS, 1),)
    for name, order in (("first", REQUIRED), ("last", REQUIRED[::-1])):
        bundle = Bundle(run, *order).add(WITNESS, 0, Entry(1, Kept(manifest)))
        metrics = "11/11 11/11 8/8 3/3 24/24"
        yield case(f"two-manifests-and-the-server-{name}", bundle, *findings_too, metrics=metrics)


def _damaged() -> Iterator[Vector]:
    damaged = (Rule.FILE_DAMAGED, SERVER)
    # The file's last item is a vote, which the certificate holds too.
    finishes = {
        "item-removed-after-signing": lambda frames: [*frames[:-2], frames[-1]],
        "item-repeated-after-signing": lambda frames: [*frames[:-1], *frames[-2:]],
        "no-trailer": lambda frames: frames[:-1],
        "trailer-cut-off": lambda frames: [*frames[:-1], frames[-1][:-1]],
        "trailers-length-cut-off": lambda frames: [*frames[:-1], frames[-1][:1]],
        "frame-length-not-minimal": lambda frames: [*frames[:-1], b"\x59\x00" + frames[-1][1:]],
        "frame-is-text": lambda frames: [*frames[:-1], b"\x78" + frames[-1][1:]],
        "frame-over-the-limit": lambda frames: [*frames[:-1], b"\x5a\x04\x00\x00\x01"],
    }
    for name, finish in finishes.items():
        yield case(name, files().set(SERVER, finish=finish), damaged, rules="FILE-1 FILE-3")
    bundle = files().set(SERVER, finish=lambda frames: [*frames, b"\x00"])
    yield case("byte-after-the-trailer", bundle, damaged, (Rule.RECORD_INVALID, SERVER, 3))
    yield case("trailer-signature-bad", files().set(SERVER, is_spoiled=True), damaged)
    yield case("trailer-key-unknown", files().set(SERVER, key=STRANGER), damaged)
    yield case("trailer-by-another-party", files().set(SERVER, key=WITNESS), damaged)
    bundle = files().set(VALIDATOR, key="validator-1")
    yield case("trailer-by-another-validator", bundle, (Rule.FILE_DAMAGED, VALIDATOR))
    bundle = files(before(1, lambda run: run.enroll("validator-9"))).file("validator-9")
    yield case("file-of-an-unchartered-validator", bundle, (Rule.FILE_DAMAGED, "validator-9"))
    bundle = files().file("client-0").header("client-0", role=Role.VALIDATOR)
    yield case("header-has-another-role", bundle, (Rule.FILE_DAMAGED, "client-0"))
    bundle = files().file(AUTHORITY).set(AUTHORITY, key=SERVER)
    yield case("authoritys-file-by-the-server", bundle, (Rule.FILE_DAMAGED, AUTHORITY))
    bundle = files().set(SERVER, key=AUTHORITY)
    yield case("servers-file-by-the-authority", bundle, damaged)
    cut: dict[str, object] = {"finish": finishes["no-trailer"]}
    kinds: dict[str, dict[str, object]] = {
        "cut": cut,
        "forged": {"is_spoiled": True},
        "the-authoritys": {},
    }
    for name, first in kinds.items():
        custodian = VALIDATOR if first else AUTHORITY
        bundle = Bundle(Run(), custodian, *REQUIRED).set(custodian, **first)
        also = [(Rule.FILE_DAMAGED, custodian)] * bool(first)
        yield case(
            f"bad-trailer-after-a-file-that-is-{name}",
            bundle.set(SERVER, key=WITNESS),
            damaged,
            *also,
        )
    bundle = files().set(SERVER, is_spoiled=True).trailer(WITNESS, registry_length=plus(1))
    yield case("short-log-excuses-no-bad-trailer", bundle, damaged, SHORT)
    bundle = files().trailer(SERVER, registry_length=plus(1))
    bundle.set(SERVER, finish=finishes["item-removed-after-signing"])
    yield case("damaged-files-trailer-still-needs-the-log", bundle, damaged, SHORT)
    bundle = files().file("client-0").header("client-0", experiment=OTHER_RUN)
    for label in bundle.drafts:
        bundle.set(label, **cut)
    yield case("every-file-is-cut", bundle, *((Rule.FILE_DAMAGED, name) for name in bundle.drafts))
    bundle = files().file("client-0").header("client-0", experiment=OTHER_RUN)
    bundle.set("client-0", finish=lambda frames: frames[:-1])
    yield case("damaged-file-of-another-run", bundle, (Rule.FILE_DAMAGED, "client-0"))


def _log() -> Iterator[Vector]:
    broken = (Rule.REGISTRY_BROKEN, REGISTRY)
    run = Run()
    run.append(run.sign(SERVER, run.statement(Action.ENROLL, "client-9")))
    yield case("last-event-not-the-authoritys", Bundle(run), broken, rules="REG-2")
    bundle = files().drop(REGISTRY, 0, index=3)
    yield case("event-removed", bundle, broken, SHORT, metrics=NOTHING, rules="REG-1")
    yield case("log-holds-garbage", files().add(REGISTRY, 0, b"\x00"), broken)
    run = Run()
    yield case("log-holds-an-opening", Bundle(run).add(REGISTRY, 0, run["opening", 1]), broken)
    bundle = Bundle(run)
    run.enroll("client-9")
    yield case("event-has-round-1", bundle.add(REGISTRY, 1, run.events[-1]), broken, rules="FILE-2")
    bundle = Bundle(run).cut_log(run.length - 1)
    yield case("log-shorter-than-a-trailer-says", bundle, SHORT)
    bundle = files()
    bundle.authority = run.public_key(STRANGER)
    yield case("log-under-another-authority", bundle, SHORT, metrics=NOTHING)
    run = Run()
    bundle = Bundle(run).cut_log(run.length - 1).trailer(registry_length=0)
    yield case("log-lacks-the-charter", bundle, SHORT, metrics=NOTHING)
    run = Run(before(2, lambda run: run.rotate("client-0")))
    bundle = Bundle(run).cut_log(run.length - 1).trailer(registry_length=0)
    yield case("log-shorter-than-a-pin", bundle, SHORT, metrics="6/8 11/11 4/4 2/3 13/18")
    bundle = files(change("summary", 1, registry_length=plus(1)))
    yield case("log-shorter-than-a-summary-says", bundle, SHORT)
    run = Run(before(3, lambda run: run.rotate(VALIDATOR)))
    bundle = Bundle(run).cut_log(run.length - 1)
    unanchored = (Rule.ANCHOR_MISSING, None, 3)
    yield case("short-log-excuses-a-validators-key", bundle, SHORT, unanchored, rules="OUT-2")
    run = Run(before(3, lambda run: run.rotate(SERVER)))
    bundle = Bundle(run).cut_log(run.length - 1)
    lacking = (Rule.RECORD_MISSING, WITNESS, 3)
    found = (SHORT, unanchored, lacking, NO_END)
    yield case("short-log-excuses-the-servers-key", bundle, *found, rules="OUT-2")
    rotated = rework("pin", 1, by=lambda pin, run: run.rotate(WITNESS) or pin)
    slots = [("receipt", 1, "client-0"), ("manifest", 1), ("endorsement", 1), ("endorsement", 2)]
    run = Run(rotated, *(signed_by("witness#0", *slot) for slot in slots), rounds=1, clients=1)
    bundle, lacking = Bundle(run).cut_log(run.length - 1), (Rule.RECORD_MISSING, WITNESS, 1)
    yield case("short-log-excuses-an-admission", bundle, SHORT, lacking, rules="OUT-2")
    for tag, key in (("manifest", WITNESS), ("time-token", TIME)):
        slot = (tag, 2, *["close"] * (key == TIME))
        run = Run(
            rework("listed", 2, by=lambda pairs, run, key=key: run.rotate(key) or pairs),  # type: ignore[misc]
            signed_by(f"{key}#0", *(("endorsement", 2) if key == WITNESS else (tag, 2, "anchor"))),
            signed_by(f"{key}#0", *(("endorsement", 3) if key == WITNESS else (tag, 3, "anchor"))),
        )
        bundle = Bundle(run).cut_log(run.length - 1)
        gaps = [(Rule.RECORD_MISSING, WITNESS, 2)] * (key == WITNESS)
        yield case(f"short-log-excuses-a-{slot[0]}", bundle, SHORT, *gaps, rules="OUT-2")


def _items() -> Iterator[Vector]:
    run = Run()
    bundle = Bundle(run).add(WITNESS, 2, b"\xa0")
    yield case("item-undecodable", bundle, (Rule.RECORD_INVALID, WITNESS, 2))
    bundle = Bundle(run).add(WITNESS, 0, b"\xa0")
    yield case("first-item-undecodable", bundle, (Rule.RECORD_INVALID, WITNESS))
    bundle = Bundle(run).add(WITNESS, 0, run["opening", 1])
    yield case("item-has-round-0", bundle, (Rule.RECORD_INVALID, WITNESS), rules="FILE-2")
    bundle = Bundle(run).add(WITNESS, 2, Entry(1, Kept(run["opening", 1])))
    yield case("item-out-of-round-order", bundle, (Rule.RECORD_INVALID, WITNESS, 2), rules="FILE-2")
    model = retained(3, Owner.OUTPUT, None, run.model)
    bundle = Bundle(run).file("client-0").add("client-0", 3, model)
    bundle.trailer("client-0", level=Level.INVESTIGATOR)
    yield case("retained-model-is-passed-over", bundle, rules="FILE-5")
    late = Entry(1, model.body, model.chunks)
    bundle = Bundle(run).add(SERVER, 3, late)
    yield case("misplaced-model-takes-its-chunks", bundle, (Rule.RECORD_INVALID, SERVER, 3))
    bundle = Bundle(run).add(SERVER, 3, model.body)
    yield case("chunks-absent", bundle, (Rule.RECORD_INVALID, SERVER, 3), rules="FILE-5")


def _access() -> Iterator[Vector]:
    run, invalid = Run(), (Rule.RECORD_INVALID, WITNESS)
    record = Decision(1, ZERO, EXPERIMENT, "admin", Level.ADMIN, True, at_us(9))
    first = run.sign(SERVER, record)
    second = run.sign(SERVER, record.replace(position=2, previous=first.id))

    def logged(*decisions: Signed[Decision]) -> Bundle:
        return Bundle(run).add(WITNESS, 0, *decisions)

    bundle = logged(first, run.sign(AUTHORITY, record), second)
    yield case("access-logs", bundle, rules="ACC-2 ACC-3")
    yield case("access-log-starts-late", logged(second), invalid, rules="ACC-2")
    unlinked = run.sign(SERVER, record.replace(position=2))
    yield case("access-log-unlinked", logged(first, unlinked), invalid, rules="ACC-2")
    yield case("access-log-signature-bad", logged(spoiled(first)), invalid, rules="ACC-2")
    unknown = run.sign(STRANGER, record)
    yield case("access-log-key-unknown", logged(unknown), invalid, rules="ACC-2")
    bundle = logged(unknown).trailer(SERVER, registry_length=plus(1))
    yield case("short-log-excuses-a-decision", bundle, SHORT, rules="OUT-2")
    bundle = Bundle(run).add(WITNESS, 1, Entry(0, Kept(first)))
    yield case("access-log-after-a-round", bundle, (Rule.RECORD_INVALID, WITNESS, 1))


def _gaps() -> Iterator[Vector]:
    for tag in ("opening", "admission", "manifest", "summary", "anchor", "endorsement", "end"):
        number = 3 if tag == "end" else 1
        bundle = files().drop(WITNESS, number, tag)
        yield case(f"witness-deletes-the-{tag}", bundle, (Rule.RECORD_DELETED, WITNESS, number))
    deleted, metrics = (Rule.RECORD_DELETED, SERVER, 1), "6/11 5/6 4/8 2/3 24/24"
    bundle, unlinked = files().drop(SERVER, 1), (Rule.LEDGER_ALTERED, SERVER, 2)
    yield case("server-deletes-a-round", bundle, deleted, unlinked, metrics=metrics)
    run = Run()
    limit_us = run["vote", 3, "validator-1"].record.time_us + 2 * run.terms.skew_us
    bundle = Bundle(run).drop(SERVER, 3).trailer(SERVER, time_us=limit_us + 1)
    metrics = "10/11 10/10 8/8 2/3 24/24"
    yield case(
        "end-absent-from-a-later-file", bundle, (Rule.RECORD_DELETED, SERVER, 3), metrics=metrics
    )
    missing = (Rule.RECORD_MISSING, SERVER, 3)
    bundle = Bundle(run).drop(SERVER, 3).trailer(SERVER, time_us=limit_us)
    yield case("end-absent-from-an-early-file", bundle, missing)
    bundle = Bundle(run).drop(SERVER, 3).set(SERVER, finish=lambda frames: frames[:-1])
    yield case("end-absent-from-a-cut-file", bundle, missing, (Rule.FILE_DAMAGED, SERVER))
    found = [(Rule.RECORD_MISSING, None, 1), unlinked, (Rule.CERTIFICATE_INVALID, VALIDATOR, 2)]
    metrics = "6/8 5/6 4/4 2/3 13/18"
    yield case("round-absent-from-every-file", files().drop_rounds(1), *found, metrics=metrics)
    found = [(Rule.RECORD_MISSING, None, 2), (Rule.LEDGER_ALTERED, SERVER, 3)]
    found += [(Rule.CERTIFICATE_INVALID, VALIDATOR, 3)]
    yield case("last-round-absent-from-every-file", files().drop_rounds(2), *found)
    yield case("end-cut-off", files().drop_rounds(3), NO_END, metrics="10/11 10/10 8/8 2/3 22/24")
    bundle = files().drop_rounds(2, 3)
    yield case("last-rounds-cut-off", bundle, NO_END, metrics="5/8 5/5 4/4 1/3 11/18")
    unfinished = (NO_END, (Rule.ANCHOR_MISSING, None, 2))
    gaps = [(Rule.RECORD_MISSING, party, 2) for party in (SERVER, WITNESS)]
    bundle = files().drop_rounds(2, 3).add(WITNESS, 2, run["opening", 2], run["admission", 2])
    bundle.add(WITNESS, 2, run["witnessed", 2, "client-0"])
    yield case("round-still-open", bundle, *unfinished, *gaps, metrics="5/9 5/5 4/5 1/3 15/20")
    bundle = files().drop_rounds(3).drop(VALIDATOR, 2).drop(SERVER, 2, "vote")
    bundle.drop(WITNESS, 2, "summary")
    yield case("endorsed-summary-absent", bundle, *unfinished, gaps[1])
    bundle.drop(WITNESS, 2, "anchor").drop(WITNESS, 2, "endorsement")
    yield case("summary-not-yet-endorsed", bundle, *unfinished)
    bundle.add(VALIDATOR, 2, run["endorsement", 2])
    yield case("endorsement-only-in-another-file", bundle, *unfinished, gaps[1])
