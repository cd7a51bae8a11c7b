"""A retained model, read from its evidence file a chunk at a time."""

import threading
from types import SimpleNamespace
from typing import IO, Any, cast

import numpy as np

from flforensics.errors import DecodeError
from flforensics.records.evidence import Located, frame_bytes
from flforensics.records.retention import TensorInfo
from flforensics.wire.hashing import CHUNK_BYTES
from flforensics.wire.model import Tensor, dtype_named


class _Chunks:
    """Remembers the last chunk, since arithmetic walks through it in smaller steps."""

    def __init__(self, stream: IO[bytes], lock: threading.Lock) -> None:
        self._stream, self._lock = stream, lock
        self._last = (-1, b"")

    def read(self, offset: int, size: int) -> bytes:
        last = self._last
        if last[0] != offset:
            with self._lock:
                self._stream.seek(offset + frame_bytes(size) - size)
                self._last = last = (offset, self._stream.read(size))
        if len(last[1]) != size:
            raise DecodeError("a retained model is cut off")
        return last[1]


class _StoredTensor:
    """As much of an array as `wire.model.values` needs of one that is not contiguous."""

    flags = SimpleNamespace(c_contiguous=False)

    def __init__(self, info: TensorInfo, chunks: _Chunks, offset: int) -> None:
        self.dtype = dtype_named(info.dtype)
        self.shape, self.nbytes, self.itemsize = info.shape, info.size_bytes, info.dtype.itemsize
        self.size = self.nbytes // self.itemsize
        self._chunks, self._offset = chunks, offset

    @property
    def flat(self) -> "_StoredTensor":
        return self

    def __getitem__(self, index: Any) -> Tensor:
        if not isinstance(index, slice):
            return cast(Tensor, self[:][index])
        start, stop, _ = index.indices(self.size)
        width, parts = CHUNK_BYTES // self.itemsize, []
        for chunk in range(start // width, -(-stop // width)):
            size = min(CHUNK_BYTES, self.nbytes - chunk * CHUNK_BYTES)
            data = self._chunks.read(self._offset + chunk * frame_bytes(CHUNK_BYTES), size)
            first = chunk * width
            parts.append(np.frombuffer(data, self.dtype)[max(0, start - first) : stop - first])
        result = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, self.dtype), *parts])
        # The digest covers only whether a bool's byte is 0, so no result may depend on the rest.
        return result.view(np.uint8) != 0 if self.dtype.kind == "b" else result


class ModelReader:
    """Opens the models in one file. Threads may read them at once."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._lock = stream, threading.Lock()

    def model(self, located: Located) -> dict[str, Tensor]:
        """Return the tensors of `located`, which are read on demand.

        Raises:
            DecodeError: Two tensors have the same name.
        """
        chunks, offset, model = _Chunks(self._stream, self._lock), located.offset, {}
        for info in located.retained.tensors:
            if info.name in model:
                raise DecodeError(f"a retained model repeats the tensor name {info.name[:80]!r}")
            model[info.name] = cast(Tensor, _StoredTensor(info, chunks, offset))
            offset += Located.span_bytes(info)
        return model
