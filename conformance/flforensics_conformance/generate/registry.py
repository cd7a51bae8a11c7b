"""The registry's log, and which records it makes authentic (REG-1 to REG-7)."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from flforensics.records.base import REGISTRY, Role
from flforensics.records.registry import Action, Policy
from flforensics.records.retention import Hold, Tombstone
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO
from flforensics_conformance.generate.world.bundle import (
    VALIDATOR,
)
from flforensics_conformance.generate.world.edits import (
    changed,
)
from flforensics_conformance.generate.world.federation import (
    AUTHORITY,
    EPOCH_US,
    EXPERIMENT,
    OTHER_RUN,
    SERVER,
    STRANGER,
    TIME,
    WITNESS,
    Federation,
    spoiled,
)
from flforensics_conformance.generate.world.run import (
    Run,
    plan_of,
)
from flforensics_conformance.vector import Vector

Act = Callable[[Run], object]
POLICY, SIGNATURE = "against_policy", "bad_signature"
IDENTITY = b"\x01" + bytes(31)


def vectors() -> Iterator[Vector]:
    for cases in (_events, _keys, _terms, _retention, _authors):
        yield from cases()


def _log(rule: str, name: str, reason: str | None, *acts: Act) -> Vector:
    """The acts extend a log that ends with a run's charter. Only the last may break it."""
    run = Run(rounds=0)
    for act in acts:
        act(run)
    good = {"length": run.length, "head": run.head(run.length)}
    expected = {"refused": reason, "length": run.length - 1} if reason else good
    return Vector(
        name,
        (rule,),
        bool(reason),
        {"op": "log", **run.trust()},
        expected,
        {} if reason else run.working(),
    )


def _key(action: str, key: str, **changes: Any) -> Act:
    return lambda run: run.order(run.statement(Action(action), key, **changes))


def _event(by: str = REGISTRY, author: str = AUTHORITY, **changes: Any) -> Act:
    def act(run: Run) -> None:
        run.append(run.sign(author, run.statement(Action.ENROLL, "client-9")), by, **changes)

    return act


def _events() -> Iterator[Vector]:
    def rotate(run: Run) -> None:
        run.rotate(REGISTRY)

    def spoil_event(run: Run) -> None:
        run.events[-1] = spoiled(run.events[-1])

    def spoil_statement(run: Run) -> None:
        run.append(spoiled(run.sign(AUTHORITY, run.statement(Action.ENROLL, "client-9"))))

    founded = _log("REG-1", "founding-log", None)
    run = Run(rounds=0)
    seeds = {party: run.seed(party) for party in (AUTHORITY, *run.generations)}
    yield replace(founded, working={"seeds": seeds, "ids": [event.id for event in run.events]})
    yield _log("REG-1", "position-skipped", "out_of_order", _event(position=run.length + 2))
    yield _log("REG-1", "position-repeated", "out_of_order", _event(position=run.length))
    yield _log("REG-1", "event-unlinked", "out_of_order", _event(previous=ZERO))
    yield _log("REG-1", "event-by-the-witness", SIGNATURE, _event(WITNESS))
    yield _log("REG-1", "event-by-the-authority", SIGNATURE, _event(AUTHORITY))
    yield _log("REG-1", "event-signature-bad", SIGNATURE, spoil_event)
    yield _log("REG-1", "event-by-the-key-that-it-enrols", SIGNATURE, _event("client-9"))
    yield _log("REG-1", "rotation-signed-by-the-new-key", None, rotate, _event())
    yield _log("REG-1", "rotation-signed-by-the-old-key", None, _key("rotate", "registry#1"))
    yield _log("REG-1", "event-by-a-rotated-key", SIGNATURE, rotate, _event("registry#0"))
    lost = _key("lost", REGISTRY)
    yield _log("REG-1", "lost-key-replaced", None, lost, lambda run: run.enroll(REGISTRY), _event())
    yield _log("REG-1", "event-by-a-lost-key", SIGNATURE, lost, _event())
    marked = run.statement(Action.REVOKE, "registry#0", compromised_since=0)
    by_old: Act = lambda run: run.append(run.sign(AUTHORITY, marked), "registry#0")  # noqa: E731
    yield _log("REG-1", "event-by-the-ended-key-that-it-names", SIGNATURE, rotate, by_old)
    yield _log("REG-2", "statement-by-the-registry", SIGNATURE, _event(author=REGISTRY))
    yield _log("REG-2", "statement-signature-bad", SIGNATURE, spoil_statement)


def _keys() -> Iterator[Vector]:
    revoke, marked = _key("revoke", "client-0"), _key("revoke", "client-0", compromised_since=3)
    taken = Federation().public_key("client-1")
    refused = {
        "enrol-a-party-with-a-key": [_key("enroll", "client-0#1")],
        "enrol-anothers-key": [_key("enroll", "client-9", public_key=taken)],
        "enrol-a-revoked-key": [revoke, _key("enroll", "client-0")],
        "enrol-a-key-of-small-order": [_key("enroll", "client-9", public_key=IDENTITY)],
        "enrol-a-key-off-the-curve": [_key("enroll", "client-9", public_key=b"\x02" + bytes(31))],
        "enrol-a-second-registry": [_key("enroll", "registry-2")],
        "enrol-the-authority": [_key("enroll", "client-9", role=Role.AUTHORITY)],
        "enrol-a-client-named-authority": [_key("enroll", "client-9", party=AUTHORITY)],
        "enrol-in-another-role": [revoke, _key("enroll", "client-0#1", role=Role.WITNESS)],
        "rotate-into-another-role": [_key("rotate", "client-0#1", role=Role.VALIDATOR)],
        "rotate-an-unknown-party": [_key("rotate", "client-9")],
        "rotate-after-revocation": [revoke, _key("rotate", "client-0#1")],
        "rotate-to-the-same-key": [_key("rotate", "client-0")],
        "revoke-an-unknown-key": [_key("revoke", "client-0#1")],
        "revoke-anothers-key": [_key("revoke", "client-0", public_key=taken, compromised_since=0)],
        "revoke-twice": [revoke, revoke],
        "lose-a-revoked-key": [revoke, _key("lost", "client-0")],
        "mark-a-key-compromised-twice": [marked, marked],
    }
    for name, acts in refused.items():
        yield _log("REG-3", name, POLICY, *acts)
    yield _log("REG-3", "enrol-again-after-revocation", None, revoke, _key("enroll", "client-0#1"))
    yield _log("REG-3", "mark-an-ended-key-compromised", None, revoke, marked)
    own_key = _key("enroll", "client-9", public_key=Run(rounds=0).public_key(AUTHORITY))
    yield _log("REG-3", "enrol-the-authoritys-key-for-a-party", None, own_key)
    yield _log("REG-3", "rotate-twice", None, *(_key("rotate", f"client-0#{n}") for n in (1, 2)))


def _terms() -> Iterator[Vector]:
    def policy(serial: int = 2, **terms: Any) -> Act:
        return lambda run: run.order(Policy(serial, run.terms.replace(**terms)))

    def charter(by: str = REGISTRY, asked_by: str = SERVER, **changes: Any) -> Act:
        def act(run: Run) -> None:
            record = changed(run.charter(plan_of(1), OTHER_RUN, asked_by), **changes)
            run.append(run.sign(by, record))

        return act

    yield _log("REG-4", "policy-serial-jumps", None, policy(7))
    yield _log("REG-4", "policy-serial-repeated", POLICY, policy(1))
    yield _log("REG-4", "policy-serial-falls", POLICY, policy(7), policy(6))
    for role in (SERVER, WITNESS, TIME, "escrow"):
        yield _log("REG-4", f"policy-{role}-not-enrolled", POLICY, policy(2, **{role: STRANGER}))
    yield _log("REG-4", "policy-witness-is-the-server", POLICY, policy(witness=SERVER))
    one = policy(validators=("client-0",), quorum=1)
    yield _log("REG-4", "policy-validator-is-a-client", POLICY, one)
    yield _log(
        "REG-4", "policy-with-an-escrow", None, _key("enroll", "escrow"), policy(escrow="escrow")
    )
    yield _log("REG-5", "second-charter", None, charter())
    yield _log("REG-2", "charter-by-the-authority", SIGNATURE, charter(AUTHORITY))
    yield _log("REG-5", "charter-id-repeated", POLICY, charter(experiment=EXPERIMENT))
    yield _log(
        "REG-5", "charter-on-other-terms", POLICY, charter(terms=lambda t: t.replace(skew_us=1))
    )
    yield _log("REG-5", "charter-on-the-policy-before", POLICY, policy(skew_us=1), charter())
    yield _log("REG-5", "request-key-unknown", "unknown_key", charter(asked_by=STRANGER))
    yield _log("REG-5", "request-signature-bad", SIGNATURE, charter(request=spoiled))
    yield _log("REG-5", "request-by-a-client", "key_not_valid", charter(asked_by="client-0"))
    yield _log(
        "REG-5", "request-by-a-revoked-key", "key_not_valid", _key("revoke", SERVER), charter()
    )


def _retention() -> Iterator[Vector]:
    def hold(run_id: bytes | None, active: bool = True) -> Act:
        return lambda run: run.order(Hold(run_id, active, EPOCH_US))

    def erase(run_id: bytes | None, number: int | None = None, client: str | None = None) -> Act:
        return lambda run: run.order(Tombstone(run_id, number, client, EPOCH_US))

    def second(run: Run) -> None:
        run.append(run.sign(REGISTRY, run.charter(plan_of(1), OTHER_RUN)))

    ours, everywhere = erase(EXPERIMENT), erase(None, client="client-0")
    cases: dict[str, tuple[str | None, list[Act]]] = {
        "tombstone-for-a-run": (None, [ours]),
        "tombstone-for-a-client-everywhere": (None, [everywhere]),
        "tombstone-after-a-hold-is-lifted": (
            None,
            [hold(EXPERIMENT), hold(EXPERIMENT, False), ours],
        ),
        "tombstone-beside-another-runs-hold": (None, [second, hold(OTHER_RUN), ours]),
        "hold-on-an-unknown-run": ("unknown_run", [hold(OTHER_RUN)]),
        "tombstone-for-an-unknown-run": ("unknown_run", [erase(OTHER_RUN)]),
        "tombstone-for-everything": (POLICY, [erase(None)]),
        "tombstone-for-a-round-of-every-run": (POLICY, [erase(None, 1, "client-0")]),
        "tombstone-under-a-hold": (POLICY, [hold(EXPERIMENT), ours]),
        "tombstone-under-a-general-hold": (POLICY, [hold(None), hold(EXPERIMENT, False), ours]),
        "general-tombstone-under-one-runs-hold": (POLICY, [hold(EXPERIMENT), everywhere]),
    }
    for name, (reason, acts) in cases.items():
        yield _log("REG-7", name, reason, *acts)


def _authors() -> Iterator[Vector]:
    run = Run(rounds=1)
    slots: dict[str, tuple[Any, ...]] = {
        "client-0": ("commitment", 1, "client-0"),
        WITNESS: ("receipt", 1, "client-0"),
        SERVER: ("opening", 1),
        TIME: ("time-token", 1, "opening"),
        VALIDATOR: ("vote", 1, VALIDATOR),
    }
    rotated_at = {}
    for party in slots:
        run.rotate(party)
        rotated_at[party] = run.length
        run.enroll(f"{party.partition('-')[0]}-9")

    def judged(name: str, signed: Signed[Any], position: int, outcome: str) -> Vector:
        request = {"op": "author", **run.trust(), "experiment": EXPERIMENT, "round": 1}
        request |= {"position": position, "record": signed.raw}
        is_refused = outcome not in slots
        expected = {"refused" if is_refused else "author": outcome}
        return Vector(name, ("REG-6",), is_refused, request, expected)

    for party, slot in slots.items():
        old, new, at, tag = run[slot], run.again(party, *slot), rotated_at[party], slot[0]
        early = "key_not_valid" if tag in ("commitment", "receipt") else party
        yield judged(f"{tag}-just-before-its-key-ends", old, at - 1, party)
        yield judged(f"{tag}-as-its-key-ends", old, at, "key_not_valid")
        yield judged(f"{tag}-as-its-key-starts", new, at, party)
        yield judged(f"{tag}-before-its-key-starts", new, at - 1, early)
        for name, signed, reason in (
            ("of-another-round", run.again(party, *slot, round=2), "replayed"),
            ("of-another-run", run.again(party, *slot, experiment=OTHER_RUN), "replayed"),
            ("key-unknown", run.again(STRANGER, *slot), "unknown_key"),
            ("signature-bad", spoiled(new), SIGNATURE),
            ("by-another-role", run.again(REGISTRY, *slot), "wrong_signer"),
            (
                "by-another-of-its-role",
                run.again(f"{party.partition('-')[0]}-9", *slot),
                "wrong_signer",
            ),
        ):
            yield judged(f"{tag}-{name}", signed, run.length, reason)
