"""What the server retains, each model under a data key of its own (SRV-13, SRV-14)."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from flforensics.errors import InputError, StoreError
from flforensics.records.private import Disclosure
from flforensics.records.retention import MAX_TENSORS, Dtype, Owner, Retained, TensorInfo
from flforensics.roles.storage import KeyPart, Store, Table, key
from flforensics.wire.model import Model, Tensor, chunks_of, dtype_name, dtype_named
from flforensics.wire.schema import Digest, Struct


class Locker(Struct):
    retained: Retained
    data_key: Digest


def check_tensor_count(model: Model) -> None:
    """Raise `InputError` if `model` has more tensors than a `retained` item can list."""
    if len(model) > MAX_TENSORS:
        raise InputError(f"the model has {len(model)} tensors; the limit is {MAX_TENSORS}")


def describe(owner: Owner, client: str | None, model: Model) -> Retained:
    check_tensor_count(model)
    tensors = (TensorInfo(name, Dtype(dtype_name(t)), t.shape) for name, t in model.items())
    return Retained(owner, client, tuple(tensors))


def _place(number: int, owner: Owner, client: str | None) -> tuple[KeyPart, ...]:
    return number, owner, client or ""


class Vault:
    def __init__(self, store: Store, random: Callable[[int], bytes]) -> None:
        self._store, self._random = store, random
        self._lockers = Table(store, "locker", Locker)
        self.disclosures = Table(store, "disclosure", Disclosure)

    def keep(self, number: int, owner: Owner, client: str | None, model: Model) -> None:
        """One chunk at a time: no copy of the model is made."""
        locker, place = (
            Locker(describe(owner, client, model), self._random(32)),
            _place(number, owner, client),
        )
        cipher = AESGCM(locker.data_key)
        chunks = (chunk for tensor in model.values() for chunk in chunks_of(tensor))
        with self._store.transaction():
            self.destroy(number, owner, client)
            self._lockers.put(locker, *place)
            for index, chunk in enumerate(chunks):
                # The key is used for this model only, so a counter is a safe nonce.
                sealed = cipher.encrypt(index.to_bytes(12), chunk, None)
                self._store.put(key("chunk", *place, index), sealed)

    def disclose(self, number: int, client: str | None, disclosure: Disclosure) -> None:
        self.disclosures.put(disclosure, number, client or "", disclosure.digest)

    def subjects(self, number: int) -> set[str | None]:
        """The clients that a round's disclosures are about; `None` for those about nobody."""
        prefix = key("disclosure", number)
        names = (found[len(prefix) :].partition(b"\0")[0] for found, _ in self._store.scan(prefix))
        return {name.decode() or None for name in names}

    def inventory(self, number: int) -> list[Retained]:
        return [locker.retained for locker in self._lockers.scan(number)]

    def chunks(self, number: int, retained: Retained) -> Iterator[bytes]:
        place = _place(number, retained.owner, retained.client)
        cipher = AESGCM(self._lockers[place].data_key)
        for index in range(sum(tensor.chunks for tensor in retained.tensors)):
            try:
                sealed = self._store.get(key("chunk", *place, index)) or b""
                yield cipher.decrypt(index.to_bytes(12), sealed, None)
            except InvalidTag:
                raise StoreError(f"a model retained in round {number} is damaged") from None

    def model(self, number: int, owner: Owner) -> dict[str, Tensor] | None:
        """A global model, in memory; `None` if it is not retained."""
        if (locker := self._lockers.get(*_place(number, owner, None))) is None:
            return None
        chunks = self.chunks(number, locker.retained)
        return {
            info.name: np.frombuffer(
                b"".join(islice(chunks, info.chunks)), dtype_named(info.dtype)
            ).reshape(info.shape)
            for info in locker.retained.tensors
        }

    def destroy(self, number: int, owner: Owner, client: str | None) -> bool:
        """Delete a model's key, and with it the model. Says whether there was one."""
        place = _place(number, owner, client)
        locker = self._lockers.get(*place)
        if locker is not None:
            with self._store.transaction():
                self._lockers.delete(*place)
                for index in range(sum(tensor.chunks for tensor in locker.retained.tensors)):
                    self._store.delete(key("chunk", *place, index))
        return locker is not None
