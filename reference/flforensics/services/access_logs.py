"""Getting this folder's access logs countersigned (ACC-3)."""

from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Any

from flforensics.errors import ForensicsError, UnreachableError
from flforensics.records.base import RefusedError
from flforensics.records.directory import Directory
from flforensics.roles.access_log import AccessLog
from flforensics.roles.exchange import Answer, Calls, run
from flforensics.roles.witness import Witness
from flforensics.services.transport import HttpTransport
from flforensics.stores.access_log import ACCESS_FILE, access_log
from flforensics.stores.federation import Federation
from flforensics.stores.sqlite import StoreBusyError, StoreEmptyError, StoreUnwritableError


def _send_locally(federation: Federation, log: AccessLog, name: str, directory: Directory) -> bool:
    """To a witness whose store is in this folder, while no service holds it."""
    if name not in federation.local_parties():
        return False
    with suppress(StoreBusyError), federation.party(name) as means:
        witness = Witness(means, directory)

        def nobody(calls: Calls) -> list[Answer]:
            return [UnreachableError("a key is not in the log") for _ in calls.calls]

        def deliver(calls: Calls) -> list[Answer]:
            return [run(witness.handle(call.endpoint, call.body), nobody) for call in calls.calls]

        run(log.send(name, directory), deliver)
        return True
    return False


def countersign(
    federation: Federation, directory: Directory, custodians: Iterable[str]
) -> dict[str, ForensicsError]:
    """Returns why, for each custodian whose log the witness has not taken in full."""
    failures: dict[str, ForensicsError] = {}
    witness = directory.policy.terms.witness if directory.policy else ""
    for custodian in custodians:
        try:
            with access_log(federation, custodian, directory) as log:
                if not _send_locally(federation, log, witness, directory):
                    with closing(HttpTransport(federation, custodian)) as transport:
                        transport.run(log.send(witness, directory))
        except (RefusedError, UnreachableError, StoreUnwritableError) as error:
            failures[custodian] = error
    return failures


def local_logs(federation: Federation) -> list[str]:
    return [p for p in federation.local_parties() if (federation.home(p) / ACCESS_FILE).exists()]


def listing(federation: Federation, directory: Directory) -> list[dict[str, Any]]:
    rows = []
    for custodian in local_logs(federation):
        reader = access_log(federation, custodian, directory, "reader")
        with suppress(StoreEmptyError), reader as log:
            countersigned = log.countersigned
            for signed in log.chain.decisions():
                row = signed.record.to_json(custodian)
                rows.append(row | {"countersigned": signed.record.position <= countersigned})
    return sorted(rows, key=lambda row: row["time_us"])
