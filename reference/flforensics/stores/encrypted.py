"""AES-256-GCM over another store (SRV-12)."""

import os
from collections.abc import Iterator

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from flforensics.errors import StoreError
from flforensics.roles.storage import Store

_NONCE_BYTES = 12


class EncryptedStore:
    """A record's key, which for a ledger entry is its run and position, is associated data."""

    def __init__(self, store: Store, secret: bytes) -> None:
        self._store, self._cipher = store, AESGCM(secret)
        self.delete, self.transaction = store.delete, store.transaction

    def _open(self, key: bytes, sealed: bytes) -> bytes:
        try:
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], key)
        except (InvalidTag, ValueError):
            message = "a stored record was changed or moved, or the storage key is the wrong one"
            raise StoreError(message) from None

    def get(self, key: bytes) -> bytes | None:
        sealed = self._store.get(key)
        return None if sealed is None else self._open(key, sealed)

    def put(self, key: bytes, value: bytes) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        self._store.put(key, nonce + self._cipher.encrypt(nonce, value, key))

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        return ((key, self._open(key, sealed)) for key, sealed in self._store.scan(prefix))
