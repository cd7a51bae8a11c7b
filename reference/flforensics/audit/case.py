"""The files under audit and the keys that they establish (AUD-3, AUD-4)."""

from collections.abc import Iterable, Sequence

from flforensics.audit.findings import Finding, Rule, Strength
from flforensics.audit.limits import AuditLimits
from flforensics.audit.result import Audit
from flforensics.errors import DecodeError, InputError
from flforensics.records.access import Decision
from flforensics.records.base import Level, Reason, RefusedError, Role
from flforensics.records.checks import require
from flforensics.records.directory import Directory, Key
from flforensics.records.evidence import EvidenceFile, Item, Kept
from flforensics.records.names import resolve_names
from flforensics.records.private import Disclosure
from flforensics.records.registry import Charter, RegistryEvent
from flforensics.wire import ed25519
from flforensics.wire.cose import Record, Signed
from flforensics.wire.hashing import ZERO

SOLE_CUSTODIANS = (Role.REGISTRY, Role.SERVER, Role.WITNESS)


class Case:
    def __init__(
        self, files: Sequence[EvidenceFile], authority: bytes, not_before_us: int | None = None
    ) -> None:
        files_by_key = {_get_sort_key(file): file for file in files}
        self.files = [files_by_key[key] for key in sorted(files_by_key)]
        self.not_before_us = not_before_us
        self.directory = Directory(authority)
        self.is_public = all(file.level is Level.PUBLIC for file in self.files)
        self.result = Audit("anchors" if self.is_public else "records")
        self.experiment = _experiment(self.files)
        self.sole = {role: _only(self.files, role) for role in SOLE_CUSTODIANS}
        # While this is false, a key that we do not know may still have been enrolled.
        self.knows_all_keys = False
        # Set once an admission pins an event that is not the log's: the parties saw other keys.
        self.is_log_forked = False
        self.compromised_keys: dict[bytes, Key] = {}  # by key id
        # The author of each record that a thief may have signed, by record id.
        self.compromised_records: dict[bytes, str] = {}
        # The author and type of those that the audit uses, for lack of any other.
        self.compromised_types: set[tuple[str, type[Record]]] = set()
        self.limits = AuditLimits()
        self._reported: set[Finding] = set()

    def report(
        self,
        rule: Rule,
        party: str | None,
        message: str,
        *evidence: Signed[Record] | bytes,
        round_: int | None = None,
        client: str | None = None,
        strength: Strength | None = None,
    ) -> None:
        ids = tuple((e.id if isinstance(e, Signed) else e).hex() for e in evidence)
        strength = strength or rule.strength
        finding = Finding(rule.id, rule.code, strength, party, round_, client, ids, message)
        if finding not in self._reported:
            self._reported.add(finding)
            self.result.findings.append(finding)
        if rule is Rule.RECORD_INVALID:
            self.limits.count_invalid_item(message)

    def relies_on(self, record_type: type[Record]) -> bool:
        """An ablation study overrides this, to see what each kind of record contributes."""
        return True

    def skip(self, check: str) -> None:
        self.result.coverage.not_checked.append(check)

    def read_registry(self) -> Charter | None:
        file = self.sole[Role.REGISTRY]
        if file is None:
            return None
        try:
            for item in file.items():
                event = _event(item)
                if self.directory.length == 0 and not self._is_ours(event):
                    message = "the registry's log was not issued under the trusted key"
                    self.report(Rule.REGISTRY_SHORT, None, message)
                    return None
                self.directory.append(event)
        except (DecodeError, RefusedError) as error:
            message = f"event {self.directory.length + 1} of the registry's log: {error}"
            self.report(Rule.REGISTRY_BROKEN, file.header.custodian, message)
        else:
            claimed = [(f.trailer.record.registry_length, f.name) for f in self.files if f.trailer]
            length, name = max(claimed, default=(0, ""))
            self.knows_all_keys = self.reaches(length, name)
        for key_id, key in self.directory.keys.items():
            if key.compromised_since is not None:
                self.compromised_keys[key_id] = key
        charter = self.directory.charters.get(self.experiment)
        if charter is None:
            self.report(Rule.REGISTRY_SHORT, None, "the registry's log has no charter for this run")
        return charter

    def _is_ours(self, event: Signed[RegistryEvent]) -> bool:
        return event.record.statement.key_id == ed25519.key_id(self.directory.authority)

    def reaches(self, position: int, source: str = "other evidence") -> bool:
        """Return whether the log has `position`, which `source` relies on; if not, report AUD-4."""
        if position > self.directory.length:
            message = f"{source} relies on later events; export the registry's file again"
            self.report(Rule.REGISTRY_SHORT, None, message)
        return position <= self.directory.length

    def describe(self, charter: Charter) -> None:
        coverage, directory = self.result.coverage, self.directory
        coverage.experiment, coverage.strategy = charter.experiment.hex(), charter.plan.strategy
        coverage.rounds_planned = charter.plan.rounds
        coverage.other_runs = [run.hex() for run in directory.charters if run != self.experiment]
        self._read_names()
        self._read_access_logs()

    def _read_names(self) -> None:
        """Where files of the authority differ, the latest that it signed decides (FILE-5)."""
        files = [file for file in self.files if file.header.role is Role.AUTHORITY]
        for file in sorted(files, key=lambda file: self._get_authority_time_us(file) or 0):
            bodies = (item.body for item in file.items() if isinstance(item, Item))
            disclosures = (body for body in bodies if isinstance(body, Disclosure))
            is_authenticated = self._get_authority_time_us(file) is not None
            names = resolve_names(self.directory, disclosures, is_authenticated)
            self.result.coverage.names.update(names)

    def _get_authority_time_us(self, file: EvidenceFile) -> int | None:
        """Return the export time of `file`, if it is intact and signed by the authority."""
        trailer = None if file.damage else file.trailer
        is_signed = trailer is not None and trailer.is_signed_by(self.directory.authority)
        return trailer.record.time_us if trailer and is_signed else None

    def _read_access_logs(self) -> None:
        """An admin's export has them at the start of the witness's file."""
        file, ends = self.sole[Role.WITNESS], dict[str, tuple[int, bytes]]()
        for item in file.items() if file else ():
            signed = access_decision(item)
            if file is None or signed is None:
                return
            try:
                custodian, decision = self.directory.custodian(signed), signed.record
                linked = (decision.position, decision.previous) == ends.get(custodian, (1, ZERO))
                ends[custodian] = (decision.position + 1, signed.id)
                require(linked, f"the access log of {custodian} has a gap")
            except RefusedError as refusal:
                if refusal.reason is not Reason.UNKNOWN_KEY or self.knows_all_keys:
                    self.report(Rule.RECORD_INVALID, file.header.custodian, refusal.message, signed)
            else:
                if decision.experiment == self.experiment:
                    self.result.coverage.access.append(decision.to_json(custodian))


def _get_sort_key(file: EvidenceFile) -> tuple[str, str, bytes, bytes]:
    """The canonical order of files: no result may depend on the order of the arguments."""
    trailer = file.trailer.raw if file.trailer else b""
    return file.header.role, file.header.custodian, file.content, trailer


def access_decision(item: Item | DecodeError) -> Signed[Decision] | None:
    """An access log belongs to no round."""
    match item:
        case Item(0, Kept(signed)):
            return signed.of(Decision)
    return None


def _event(item: Item | DecodeError) -> Signed[RegistryEvent]:
    match item:
        case DecodeError():
            raise item
        case Item(0, Kept(signed)) if (event := signed.of(RegistryEvent)) is not None:
            return event
    raise DecodeError("it is not a registry event")


def _experiment(files: Sequence[EvidenceFile]) -> bytes:
    if not files:
        raise InputError("there are no evidence files to audit")
    registry_files = [file for file in files if file.header.role is Role.REGISTRY]
    intact = [file for file in files if file.damage is None] or (registry_files or files)[:1]
    runs = {file.header.experiment: file.name for file in intact}
    if len(runs) > 1:
        names = " and ".join(runs.values())
        raise InputError(f"{names} are from different runs; audit one run at a time")
    return intact[0].header.experiment


def _only(files: Iterable[EvidenceFile], role: Role) -> EvidenceFile | None:
    found = [file for file in files if file.header.role is role]
    if len(found) > 1:
        names = " and ".join(file.name for file in found)
        raise InputError(f"{names} each claim to be the {role}'s file; audit one at a time")
    return found[0] if found else None
