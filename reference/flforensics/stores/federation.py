"""A federation folder: the trust root, the services' addresses, and each local party's files.

```text
trust.pub                  the authority's public key
flf.toml                   addresses, and the clients in partition order
parties/NAME/keys/         private keys, or pointers to those on a token
parties/NAME/store.db      what the party has signed and seen
parties/server/runs/       one encrypted store for each run, and its wrapped key
```
"""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from flforensics.errors import InputError
from flforensics.records.registry import Charter
from flforensics.roles.party import Means
from flforensics.roles.storage import Store
from flforensics.stores.config import CONFIG_FILE, read_config
from flforensics.stores.encrypted import EncryptedStore
from flforensics.stores.files import TRUST_FILE
from flforensics.stores.keys import AskPassphrase, KeyFolder, read_public_key
from flforensics.stores.master_key import MasterKey
from flforensics.stores.sqlite import Access, SqliteStore
from flforensics.wire.ed25519 import Signer


def now_us() -> int:
    return time.time_ns() // 1000


class Federation:
    def __init__(self, folder: Path, ask: AskPassphrase | None = None) -> None:
        """`ask` is for commands that a person attends. Other processes never prompt."""
        if not (folder / CONFIG_FILE).is_file():
            raise InputError(
                f"{folder} is not a federation folder; `flf init` or `flf keys new` makes one"
            )
        self.folder, self._ask = folder, ask
        self.config = read_config(folder / CONFIG_FILE)
        self.authority = read_public_key(folder / TRUST_FILE)

    def home(self, party: str) -> Path:
        return self.folder / "parties" / party

    def keys(self, party: str) -> KeyFolder:
        return KeyFolder(self.home(party) / "keys", self._ask)

    def local_parties(self) -> list[str]:
        """Those whose keys are in this folder."""
        return sorted(keys.parent.name for keys in self.folder.glob("parties/*/keys"))

    def storage_key_path(self, server: str) -> Path:
        return self.keys(server).folder / "storage.key"

    def rotate_master_key(self) -> int:
        server = self.config.server
        self._require_keys(server)
        return MasterKey(self.storage_key_path(server)).rotate(self.home(server) / "runs")

    def any_key(self, key_id: bytes) -> Signer | None:
        """Whichever local party's key it is."""
        found = self.folder.glob(f"parties/*/keys/{key_id.hex()}.*")
        return next((self.keys(path.parent.parent.name).get(key_id) for path in found), None)

    def run_path(self, server: str, nonce: bytes) -> Path:
        """A run's store is named before it has a charter, by the nonce that asks for one."""
        return self.home(server) / "runs" / f"{nonce.hex()}.db"

    def charter_path(self, charter: Charter) -> Path:
        return self.run_path(charter.terms.server, charter.request.record.nonce)

    def means(self, party: str, store: Store) -> Means:
        self._require_keys(party)
        return Means(party, self.authority, self.keys(party).get, store, now_us, os.urandom)

    def _require_keys(self, party: str) -> None:
        if not self.keys(party).folder.is_dir():
            raise InputError(f"{self.folder} holds no keys of {party}")

    def _open_newest_key(self, means: Means) -> Means:
        """A missing passphrase or PIN should stop a process as it starts, not in mid-round."""
        for id_ in self.keys(means.name).ids()[:1]:
            means.keyring(id_)
        return means

    @contextmanager
    def party(self, party: str, access: Access = "owner") -> Iterator[Means]:
        self._require_keys(party)
        with closing(SqliteStore(self.home(party) / "store.db", access)) as store:
            means = self.means(party, store)
            yield self._open_newest_key(means) if access == "owner" else means

    @contextmanager
    def run(self, server: str, path: Path, access: Access = "owner") -> Iterator[Means]:
        self._require_keys(server)
        secret = MasterKey(self.storage_key_path(server)).run_key(path)
        with closing(SqliteStore(path, access)) as store:
            yield self.means(server, EncryptedStore(store, secret))
