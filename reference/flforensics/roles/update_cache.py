"""A client's latest update in each run, encrypted, to answer a repeated request (CLI-3, CLI-7).

Each update has its own AES-256-GCM key, derived with HKDF from the client's signature over a
random salt. Ed25519 signatures are deterministic (RFC 8032), and this one is never stored or sent.
So the store holds no secret, and a passphrase or a PKCS#11 token protects the update too.
"""

from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from flforensics.errors import StoreError
from flforensics.records.base import Reason, RefusedError, Round
from flforensics.roles.party import Means
from flforensics.roles.storage import Table, key
from flforensics.wire.hashing import labelled
from flforensics.wire.schema import Digest, Id, Struct, Uint

# Present while the storage medium may still hold the bytes of deleted private rows.
PURGE_PENDING_KEY = key("purge-pending")


class Held(Struct):
    """A run's latest commitment, and the number of parts of the update that is cached for it."""

    experiment: Id
    round: Round
    sequence: Uint
    deadline_us: Uint
    parts: Uint


class KeyDerivation(Struct):
    """The public inputs of a cached update's key. An update without this row is in plaintext."""

    signing_key_id: Id
    salt: Digest


class UpdateCache:
    """Callers hold a transaction of `means.store` around each method that writes."""

    def __init__(self, means: Means) -> None:
        self._means, self._store = means, means.store
        self.entries = Table(means.store, "held", Held)
        self._derivations = Table(means.store, "update-key", KeyDerivation)

    def list_cached(self) -> list[Held]:
        """Return the entries whose update has not been deleted."""
        return [entry for entry in self.entries.scan() if entry.parts]

    def put_update(self, entry: Held, parts: Sequence[bytes], signing_key_id: bytes) -> None:
        """Replace the cached update of `entry.experiment` with `parts`."""
        if (previous := self.entries.get(entry.experiment)) is not None:
            self.delete_update(previous)
        derivation = KeyDerivation(signing_key_id, self._means.random(32))
        cipher = self._derive_cipher(derivation)
        for index, part in enumerate(parts):
            # The key encrypts one update only, so the index is a unique nonce.
            ciphertext = cipher.encrypt(index.to_bytes(12), part, entry.experiment)
            self._store.put(key("update", entry.experiment, index), ciphertext)
        self._derivations.put(derivation, entry.experiment)
        self.entries.put(entry, entry.experiment)

    def get_update(self, entry: Held) -> list[bytes]:
        """Return the plaintext parts of `entry`.

        Raises:
            RefusedError: The signing key that the encryption key derives from is absent.
            StoreError: A part fails authentication.
        """
        rows = (value for _, value in self._store.scan(key("update", entry.experiment)))
        derivation = self._derivations.get(entry.experiment)
        if derivation is None:
            return list(rows)
        cipher = self._derive_cipher(derivation)
        try:
            return [
                cipher.decrypt(index.to_bytes(12), ciphertext, entry.experiment)
                for index, ciphertext in enumerate(rows)
            ]
        except InvalidTag:
            message = f"the cached update of round {entry.round} fails AES-GCM authentication"
            raise StoreError(message) from None

    def delete_update(self, entry: Held) -> None:
        """Delete the update of `entry`. Its round and sequence number stay."""
        if entry.parts:
            for index in range(entry.parts):
                self._store.delete(key("update", entry.experiment, index))
            self._derivations.delete(entry.experiment)
            self.entries.put(entry.replace(parts=0), entry.experiment)
            self._store.put(PURGE_PENDING_KEY, b"")

    def is_encrypted(self, entry: Held) -> bool:
        """Return `False` for an update that an earlier release stored in plaintext."""
        return self._derivations.get(entry.experiment) is not None

    def _derive_cipher(self, derivation: KeyDerivation) -> AESGCM:
        signer = self._means.keyring(derivation.signing_key_id)
        if signer is None:
            raise RefusedError(
                Reason.KEY_NOT_VALID,
                f"{self._means.name} needs key {derivation.signing_key_id.hex()} "
                "to decrypt its cached update",
            )
        # Records are signed as a COSE Sig_structure, which is never 32 bytes long.
        secret = signer.sign(labelled("update-key", derivation.salt))
        return AESGCM(HKDF(SHA256(), 32, derivation.salt, b"flf/1/update-key").derive(secret))
