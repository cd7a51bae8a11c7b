"""The paper's ablation (5.6): the same evidence, audited again with a control withheld."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache, partial
from pathlib import Path
from typing import Any

from flforensics.audit import Finding, Strength
from flforensics.audit.auditor import examine
from flforensics.audit.case import Case
from flforensics.audit.docket import Docket
from flforensics.errors import InputError
from flforensics.records.anchors import Anchor, Endorsement
from flforensics.records.base import Reason, RefusedError, Role
from flforensics.records.directory import Directory, Key
from flforensics.records.evidence import EvidenceFile
from flforensics.records.ledger import Summary
from flforensics.roles.server import Server
from flforensics.roles.storage import MemoryStore
from flforensics.stores.encrypted import EncryptedStore
from flforensics.stores.files import TRUST_FILE, open_evidence
from flforensics.stores.keys import read_public_key
from flforensics.wire.cose import Record, Signed
from flforensics_sim import scores
from flforensics_sim.changes import CHANGES
from flforensics_sim.scenario import named
from flforensics_sim.simulation import audit_and_recover, scan
from flforensics_sim.world import World


class Control(StrEnum):
    WITNESS = "witness"
    SIGNATURES = "signatures"
    ANCHORING = "anchoring"
    TIME = "trusted time"
    ENCRYPTION = "encryption/RBAC"


PROFILES = {
    "complete": frozenset[Control](),
    **{f"no {control}": frozenset({control}) for control in Control},
    "local only": frozenset(Control),
}
_AUTHORS = {
    Control.WITNESS: Role.WITNESS,
    Control.ANCHORING: Role.VALIDATOR,
    Control.TIME: Role.TIME,
}
# The manipulations of the paper's section 5.7, by a server that re-signs what it changes.
MANIPULATIONS = [f"{change}-{when}-signed" for change in CHANGES for when in ("before", "after")]
MANIPULATIONS += ["delay-anchor", "anchor-selectively"]


class _Credulous(Directory):
    """Takes the word of some keys without looking at their signatures."""

    unchecked: frozenset[Role] = frozenset()
    checked: dict[bytes, Key]  # by envelope; shared, since each profile audits the same records

    def signer(self, signed: Signed[Record]) -> Key:
        key = self.keys.get(signed.key_id)
        if Role.CLIENT in self.unchecked and key is None:
            # With no signatures, a record is from whoever it names.
            name = (
                getattr(signed.record, "client", None) if signed.record.author == "client" else None
            )
            key = next(iter(self.parties.get(name or signed.record.author, ())), None)
        if key is None:
            raise RefusedError(Reason.UNKNOWN_KEY, "its key is not enrolled")
        if key.role not in self.unchecked and self.checked.get(signed.raw) != key:
            self.checked[signed.raw] = super().signer(signed)
        return key


class AblatedCase(Case):
    """The real auditor, without a control's files, records or signatures."""

    def __init__(
        self,
        files: Sequence[EvidenceFile],
        key: bytes,
        without: frozenset[Control],
        checked: dict[bytes, Key],
    ):
        self._without = without
        self._authors = frozenset(_AUTHORS[c] for c in without if c in _AUTHORS)
        super().__init__([file for file in files if file.header.role not in self._authors], key)
        self.directory = credulous = _Credulous(key)
        credulous.checked = checked
        credulous.unchecked = frozenset(Role) if Control.SIGNATURES in without else self._authors

    def relies_on(self, record_type: type[Record]) -> bool:
        anchoring = record_type in (Anchor, Endorsement) and Control.ANCHORING in self._without
        return not anchoring and record_type.author not in self._authors


@dataclass
class Row:
    detected: list[str] = field(default_factory=list)
    recovered: list[str] = field(default_factory=list)
    attributed: list[str] = field(default_factory=list)
    privacy: float = 0
    f1: float | None = None
    fqi: float | None = None


@dataclass(frozen=True)
class Capture:
    files: Sequence[EvidenceFile]
    authority: bytes
    server: str
    witnessed: set[bytes]  # the commitments, as they were signed


def _privacy(server: Server, without: frozenset[Control]) -> float:
    """The share of private values that someone who reads the server's disk does not find."""
    disk = MemoryStore()
    store = disk if Control.ENCRYPTION in without else EncryptedStore(disk, os.urandom(32))
    for key, value in server.store.scan(b""):
        store.put(key, value)
    readable = b"".join(disk.rows.values())
    secrets = [disclosure.encode() for disclosure in server.vault.disclosures.scan()]
    return sum(secret not in readable for secret in secrets) / len(secrets)


class Ablation:
    """A withheld control draws findings on honest evidence too. Only those beyond them count."""

    def __init__(self) -> None:
        self._rows, self._cases = {profile: Row() for profile in PROFILES}, list[str]()
        self._usual: dict[str, set[Finding]] = {}
        self._checked: dict[bytes, Key] = {}

    def _audit(
        self, capture: Capture, without: frozenset[Control]
    ) -> tuple[set[Finding], set[bytes]]:
        case = AblatedCase(capture.files, capture.authority, without, self._checked)
        audit, recovered = audit_and_recover(case)
        found = (f for f in audit.findings if f.strength is not Strength.STATISTICAL)
        return {replace(finding, evidence=()) for finding in found}, recovered

    def honest(self, capture: Capture, server: Server) -> None:
        for profile, without in PROFILES.items():
            self._usual[profile] = self._audit(capture, without)[0]
            self._rows[profile].privacy = _privacy(server, without)

    def manipulated(self, name: str, capture: Capture) -> None:
        """Of the run last given to `honest`."""
        self._cases.append(name)
        audit = cache(partial(self._audit, capture))
        for profile, without in PROFILES.items():
            found, recovered = audit(without - {Control.ENCRYPTION})
            found = found - self._usual[profile]
            # Without signatures, anybody could have written the record that is to blame.
            named_server = Control.SIGNATURES not in without and any(
                f.party == capture.server and f.strength is Strength.PROVEN for f in found
            )
            self._rows[profile].detected += [name] * bool(found)
            self._rows[profile].recovered += [name] * (capture.witnessed <= recovered)
            self._rows[profile].attributed += [name] * named_server

    def trained(self, files: Sequence[EvidenceFile], authority: bytes, truth: scores.Truth) -> None:
        """F1 and FQI, from the flags in a training run's evidence."""
        for profile, without in PROFILES.items():
            observations: list[scores.Observation] = []

            def observe(docket: Docket, seen: list[scores.Observation] = observations) -> None:
                for summary in docket.all(Summary)[:1]:
                    told = summary.record.dispositions
                    seen += [(d.client, docket.number, d.flagged) for d in told if d.scores]

            metrics = examine(
                AblatedCase(files, authority, without, self._checked), observe
            ).metrics.values()
            attributable = not without & {Control.SIGNATURES, Control.WITNESS}
            if not observations:
                raise InputError("the trained run holds no detector flags under its own trust.pub")
            detection = scores.score(observations, truth, attributable)
            self._rows[profile].f1, self._rows[profile].fqi = detection.f1, detection.fqi(metrics)

    def to_json(self) -> dict[str, Any]:
        profiles = {name: _summary(row, self._cases) for name, row in self._rows.items()}
        return {"cases": len(self._cases), "profiles": profiles}


def _simulated(name: str, seed: int) -> tuple[Capture, Server]:
    world = World(named(name), seed)
    world.run()
    witnessed = {pair.commitment.raw for pair in world.truth.witnessed.values()}
    known = (world.authority.public_key, world.stage.terms.server, witnessed)
    return Capture(scan(world.truth.files), *known), world.app.server


def ablate(seeds: Iterable[int], trained: Path | None) -> dict[str, Any]:
    ablation = Ablation()
    if trained is not None:
        files, truth = open_evidence([trained]), scores.read_truth(trained)
        ablation.trained(files, read_public_key(trained / TRUST_FILE), truth)
    for seed in seeds:
        ablation.honest(*_simulated("honest", seed))
        for name in MANIPULATIONS:
            ablation.manipulated(name, _simulated(name, seed)[0])
    return ablation.to_json()


def _summary(row: Row, cases: list[str]) -> dict[str, Any]:
    return {
        "detection": len(row.detected) / len(cases),
        "recovery": len(row.recovered) / len(cases),
        "attribution": len(row.attributed) / len(cases),
        "f1": row.f1,
        "fqi": row.fqi,
        "privacy": row.privacy,
        "undetected": sorted({n for n in cases if row.detected.count(n) < cases.count(n)}),
    }
