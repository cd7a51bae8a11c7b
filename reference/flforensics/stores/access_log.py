"""A custodian's access log on disk, and decisions deferred while it is unwritable (ACC-2).

No export is made without a durable, signed decision. If the log's store is on a read-only or full
file system, the decision is written beside the export, and `merge_deferred_decisions` appends it
to the log later. It is not sent to the witness before that: the log may meanwhile give the same
position to another decision, and the witness refuses a forked log.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from flforensics.errors import DecodeError, InputError
from flforensics.records.access import Decision
from flforensics.records.base import Level, RefusedError, Role
from flforensics.records.directory import Directory
from flforensics.records.evidence import Item
from flforensics.roles.access_log import AccessLog, Chain
from flforensics.roles.party import Party, R
from flforensics.roles.storage import MemoryStore
from flforensics.stores.federation import Federation, now_us
from flforensics.stores.files import write_private_file
from flforensics.stores.names import name_table
from flforensics.stores.sqlite import Access, SqliteStore, StoreEmptyError, StoreUnwritableError
from flforensics.wire import cose, ed25519
from flforensics.wire.cose import Signed
from flforensics.wire.hashing import ZERO

ACCESS_FILE = "access.db"
DEFERRED_DIRECTORY = "access"
_DEFERRED_SUFFIX = ".decision"


class AuthorityCustodian(Party):
    """The authority as the custodian of the real names."""

    role = Role.AUTHORITY

    def sign(self, record: R) -> Signed[R]:
        signer = self.means.keyring(ed25519.key_id(self.means.authority))
        if signer is None:
            raise InputError("the authority's key is not in this folder")
        return cose.sign(record, signer)

    def items(self, experiment: bytes, level: Level = Level.AUDITOR) -> Iterable[bytes]:
        names = name_table(self.store).scan() if level.is_private else ()
        return (Item(0, name).encode() for name in names)


def _get_signer(
    federation: Federation, custodian: str, directory: Directory
) -> Callable[[Decision], Signed[Decision]]:
    party_class = AuthorityCustodian if custodian == Role.AUTHORITY else Party
    return party_class(federation.means(custodian, MemoryStore()), directory).sign


@contextmanager
def access_log(
    federation: Federation, custodian: str, directory: Directory, access: Access = "shared"
) -> Iterator[AccessLog]:
    """Open the log. It has its own store, because a service may own the custodian's main one."""
    sign = _get_signer(federation, custodian, directory)
    with closing(SqliteStore(federation.home(custodian) / ACCESS_FILE, access)) as store:
        yield AccessLog(store, custodian, sign)


def record_decision(
    federation: Federation,
    custodian: str,
    directory: Directory,
    decision_fields: tuple[bytes, str | None, Level, bool],
    deferred_directory: Path | None,
) -> Signed[Decision]:
    """Sign and store a decision with the given run, recipient, level and `granted` value.

    Raises:
        StoreError: The log is unwritable and `deferred_directory` is `None`, or it is damaged.
        OSError: Neither the log nor `deferred_directory` is writable.
    """
    try:
        with access_log(federation, custodian, directory) as log:
            return log.decide(*decision_fields, now_us())
    except StoreUnwritableError:
        if deferred_directory is None:
            raise
    position, previous_id = 1, ZERO
    log_path = federation.home(custodian) / ACCESS_FILE
    if log_path.exists():
        with suppress(StoreEmptyError), closing(SqliteStore(log_path, "reader")) as store:
            position, previous_id = Chain(store, custodian).next_link()
    sign = _get_signer(federation, custodian, directory)
    signed = sign(Decision(position, previous_id, *decision_fields, now_us()))
    deferred_directory.mkdir(parents=True, exist_ok=True)
    file_name = f"{custodian}-{signed.id.hex()[:16]}{_DEFERRED_SUFFIX}"
    write_private_file(deferred_directory / file_name, signed.raw)
    return signed


def list_deferred_decisions(output_directory: Path) -> list[Path]:
    """Return the files of the decisions that exports to `output_directory` deferred."""
    return sorted((output_directory / DEFERRED_DIRECTORY).glob(f"*{_DEFERRED_SUFFIX}"))


def merge_deferred_decisions(
    federation: Federation, directory: Directory, output_directory: Path
) -> int:
    """Append the local custodians' deferred decisions to their logs. Idempotent.

    A decision whose position has been taken is signed again at the end of the log, with its
    original time. Returns the number of decisions appended.

    Raises:
        InputError: There is no deferred decision, or one is not authentic.
        StoreError: A log is still unwritable.
    """
    paths = list_deferred_decisions(output_directory)
    if not paths:
        raise InputError(f"{output_directory / DEFERRED_DIRECTORY} holds no deferred decision")
    decisions = []
    for path in paths:
        try:
            signed = cose.parse(path.read_bytes(), Decision)
            decisions.append((directory.custodian(signed), signed))
        except (DecodeError, RefusedError) as error:
            raise InputError(f"{path} is not an authentic access decision: {error}") from error
    appended_count, local_parties = 0, federation.local_parties()
    for custodian, signed in sorted(decisions, key=lambda pair: pair[1].record.time_us):
        if custodian in local_parties:
            with access_log(federation, custodian, directory) as log:
                appended_count += _append_decision(log, signed.record)
    return appended_count


def _append_decision(log: AccessLog, decision: Decision) -> bool:
    content = decision.replace(position=0, previous=ZERO)
    if any(s.record.replace(position=0, previous=ZERO) == content for s in log.chain.decisions()):
        return False
    # Ed25519 is deterministic, so at a free position this gives the id that the trailer names.
    log.decide(
        decision.experiment, decision.recipient, decision.level, decision.granted, decision.time_us
    )
    return True
