"""Signatures under libsodium's acceptance rules (ENC-6)."""

from functools import lru_cache
from typing import Protocol

from nacl import bindings
from nacl.exceptions import BadSignatureError

from flforensics.wire.hashing import sha256


class Signer(Protocol):
    @property
    def public_key(self) -> bytes: ...

    def sign(self, message: bytes) -> bytes: ...


class SeedSigner:
    """A private key held in memory."""

    def __init__(self, seed: bytes) -> None:
        self.public_key, self._secret = bindings.crypto_sign_seed_keypair(seed)

    def sign(self, message: bytes) -> bytes:
        return bindings.crypto_sign(message, self._secret)[:64]

    def unseal(self, box: bytes) -> bytes:
        """Open a sealed box that was made for this key's Curve25519 twin."""
        public = bindings.crypto_sign_ed25519_pk_to_curve25519(self.public_key)
        secret = bindings.crypto_sign_ed25519_sk_to_curve25519(self._secret)
        return bindings.crypto_box_seal_open(box, public, secret)


def key_id(public_key: bytes) -> bytes:
    return sha256(public_key)[:16]


@lru_cache(maxsize=1024)
def is_valid_key(public_key: bytes) -> bool:
    """Canonical and of prime order: the only keys on which all libraries agree."""
    return len(public_key) == 32 and bindings.crypto_core_ed25519_is_valid_point(public_key)


def verify(public_key: bytes, message: bytes, signature: bytes) -> bool:
    if len(public_key) != 32 or len(signature) != 64:
        return False
    try:
        bindings.crypto_sign_open(signature + message, public_key)
    except BadSignatureError:
        return False
    return True
