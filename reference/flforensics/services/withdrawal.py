"""An investigator takes a client's update back out of the escrow (ESC-3)."""

import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np

from flforensics.audit.stored import ModelReader
from flforensics.errors import DecodeError, ForensicsError
from flforensics.records import api
from flforensics.records.base import Reason, RefusedError
from flforensics.records.rounds import Commitment
from flforensics.roles.exchange import ask
from flforensics.services.transport import HttpTransport
from flforensics.stores.federation import Federation
from flforensics.stores.files import open_evidence
from flforensics.wire.model import Model, loaded, update_digest


@contextmanager
def withdrawn(
    federation: Federation, transport: HttpTransport, escrow: str, commitment: Commitment
) -> Iterator[Model]:
    """The very update that was committed to. It can be read until the block ends."""
    at = (commitment.experiment, commitment.round, commitment.client)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, f"the deposit of {commitment.client}")).open("wb") as sealed:
            for index in count():
                part = transport.run(ask(escrow, api.WITHDRAW, api.Withdraw(*at, index)))
                sealed.write(part.data)
                if part.is_last or index == api.MAX_PARTS:
                    break
        [file] = open_evidence([path], federation.any_key)
        located = next((located for _, located in file.placed_items() if located), None)
        with file.open() as stream:
            model, is_true = ModelReader(stream).model(located) if located else {}, False
            with suppress(DecodeError):
                is_true = update_digest(commitment.nonce, model) == commitment.update
            if not is_true:
                raise RefusedError(
                    Reason.DIGEST_MISMATCH, "the deposit is not the committed update"
                )
            yield model


def withdraw_all(
    federation: Federation, caller: str, escrow: str, commitments: Iterable[Commitment], out: Path
) -> list[dict[str, object]]:
    """Write each as `round-N/CLIENT.npz`, in clear. One that fails does not stop the others."""
    results: list[dict[str, object]] = []
    with closing(HttpTransport(federation, caller)) as transport:
        for commitment in commitments:
            path = out / f"round-{commitment.round}" / f"{commitment.client}.npz"
            facts = {"round": commitment.round, "client": commitment.client}
            try:
                with withdrawn(federation, transport, escrow, commitment) as model:
                    _write_npz(path, model)
            except ForensicsError as error:
                results.append(facts | {"file": None, "error": str(error)})
            else:
                results.append(facts | {"file": str(path), "error": None})
    return results


def _write_npz(path: Path, model: Model) -> None:
    """Not `np.savez`: it takes the names as keywords, and a tensor may be called `file`."""
    path.parent.mkdir(exist_ok=True)
    path.touch(0o600)
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in model.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, loaded({name: tensor})[name], allow_pickle=False)
