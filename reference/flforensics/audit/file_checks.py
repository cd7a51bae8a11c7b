"""Are the required files present, recent and signed by their custodians? (AUD-1, AUD-2, AUD-5)"""

from flforensics.audit.case import SOLE_CUSTODIANS, Case
from flforensics.audit.findings import Rule
from flforensics.audit.result import format_time
from flforensics.records.base import Level, RefusedError, Role
from flforensics.records.checks import require
from flforensics.records.evidence import EvidenceFile
from flforensics.records.registry import Charter

_ROLES_WITH_PUBLIC_FILE = (Role.REGISTRY, Role.VALIDATOR)


def check_inventory(case: Case) -> None:
    """Report absent, damaged and outdated files, and set the audit's `as_of_us`."""
    roles = {file.header.role for file in case.files}
    for role in (*([Role.REGISTRY] if case.is_public else SOLE_CUSTODIANS), Role.VALIDATOR):
        if role not in roles:
            case.report(Rule.FILE_MISSING, None, f"no file from a {role} was supplied")
            case.skip(f"everything that needs the {role}'s file")
    for file in case.files:
        custodian, role = file.header.custodian, file.header.role
        entry = {"name": file.name, "custodian": custodian, "content": file.content.hex()}
        case.result.coverage.files.append(entry | {"level": file.level})
        if file.damage is not None:
            case.report(Rule.FILE_DAMAGED, custodian, f"{file.name}: {file.damage}")
        if file.level is Level.PUBLIC and role not in _ROLES_WITH_PUBLIC_FILE:
            message = f"{file.name} is at the public level, and a {role} has no public file"
            case.report(Rule.RECORD_INVALID, custodian, message)
        elif (
            role is Role.AUTHORITY
            and file.item_count
            and file.trailer
            and not file.level.is_private
        ):
            message = f"{file.name} is at the {file.level} level, and must hold no real name"
            case.report(Rule.RECORD_INVALID, custodian, message)
        _check_export_time(case, file)
    export_times_us = (file.trailer.record.time_us for file in case.files if file.trailer)
    case.result.as_of_us = min(export_times_us, default=None)


def _check_export_time(case: Case, file: EvidenceFile) -> None:
    if file.trailer is None or case.not_before_us is None:
        return
    export_time_us = file.trailer.record.time_us
    if export_time_us < case.not_before_us:
        message = (
            f"{file.name} was exported at {format_time(export_time_us)}, expected "
            f"{format_time(case.not_before_us)} or later; export it again"
        )
        case.report(Rule.FILE_MISSING, file.header.custodian, message)


def check_trailers(case: Case, charter: Charter, position: int) -> None:
    """Verify each trailer, and require the files of a quorum of validators.

    `position` is the run's last registry position: a key that had ended by then is not accepted.
    Nor is a key that is reported compromised, once the custodian has one that is not.
    """
    validators: set[str] = set()
    for file in case.files:
        header = file.header
        has_ended_key = _check_trailer(case, charter, file, position)
        if has_ended_key and header.role in SOLE_CUSTODIANS:
            message = f"{file.name} is signed with an ended or compromised key; export it again"
            case.report(Rule.FILE_MISSING, header.custodian, message)
        if header.role is Role.VALIDATOR and not has_ended_key:
            validators.add(header.custodian)
    terms = charter.terms
    absent = [name for name in terms.validators if name not in validators]
    case.result.coverage.absent_validators = absent
    file_count = len(terms.validators) - len(absent)
    # With no validator file at all, `check_inventory` has reported it.
    has_validator_file = any(file.header.role is Role.VALIDATOR for file in case.files)
    if file_count < terms.quorum and has_validator_file:
        message = (
            f"the files of {file_count} validators were supplied, expected at least "
            f"{terms.quorum}; absent, or signed with an ended or compromised key: "
            f"{', '.join(absent)}"
        )
        case.report(Rule.FILE_MISSING, None, message)


def _check_trailer(case: Case, charter: Charter, file: EvidenceFile, position: int) -> bool:
    """Report a forged trailer. Return whether its key had ended at `position`, or was stolen."""
    header, trailer, directory = file.header, file.trailer, case.directory
    if trailer is None:
        return False
    if header.role is Role.AUTHORITY and trailer.is_signed_by(directory.authority):
        return False
    if not case.knows_all_keys and trailer.key_id not in directory.keys:
        return False
    try:
        key = directory.signer(trailer)
        is_own_key = (key.party, key.role) == (header.custodian, header.role)
        is_entitled = is_own_key and charter.terms.allows(key.party, key.role)
        require(is_entitled, f"{key.party} is not this run's {header.role}")
    except RefusedError as refusal:
        case.report(Rule.FILE_DAMAGED, header.custodian, f"{file.name}: {refusal.message}")
        return False
    if key.has_ended_at(position):
        return True
    if key.compromised_since is None:
        return False
    # A thief can omit any record from the file and sign the trailer again.
    if any(other.until is None for other in directory.parties[key.party]):
        return True
    case.skip(
        f"whether {file.name} is complete: its key is reported compromised, and {key.party} has "
        "no valid key with which to export it again"
    )
    return False
