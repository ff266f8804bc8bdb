"""How this package compiles with numba.

Numba checks a cached kernel against its own file only. After editing a function that kernels in
other files call, delete the `*.nbi` files under `__pycache__`.
"""

# mypy: allow-untyped-calls

import contextlib
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])
Array = NDArray[Any]

CACHE_LINE = 64


class _CheckedFiles(caching.IndexDataCacheFile):
    """Machine code is loaded only if its checksum holds. A damaged file counts as absent."""

    def _dump(self, content: object) -> bytes:
        raw: bytes = super()._dump(content)
        return raw + zlib.crc32(raw).to_bytes(4)  # pickle ignores what follows its end

    def _load_data(self, name: str) -> Any:
        raw = Path(self._data_path(name)).read_bytes()
        sound = len(raw) > 4 and zlib.crc32(raw[:-4]).to_bytes(4) == raw[-4:]
        return pickle.loads(raw) if sound else None

    def _load_index(self) -> Any:
        try:
            return super()._load_index()
        except Exception:
            return {}


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs the next start time, and no more
            super().save_overload(signature, result)


def kernel(function: Function) -> Function:
    """Compile on first use, without the GIL, and keep the result on disk where one can write."""
    # Sums may be reordered so that they vectorise; NaN and infinity keep their meaning.
    flags: dict[str, Any] = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": {"reassoc", "contract"},
    }
    compiled: Any = numba.njit(**flags)(function)
    with contextlib.suppress(RuntimeError):  # there is no folder to keep it in
        compiled._cache = _Cache(function)
    return cast(Function, compiled)


def scratch(count: int, length: int) -> tuple[NDArray[np.float32], ...]:
    """`count` work buffers that start on cache lines, so that no vector straddles two."""
    line = CACHE_LINE // 4
    # An odd gap keeps equal positions of different buffers out of one cache set.
    pitch = (-(-length // line) + 13) * line
    memory = np.empty(count * pitch + line, np.float32)
    first = -memory.ctypes.data % CACHE_LINE // 4
    return tuple(memory[first + i * pitch :][:length] for i in range(count))


def read_only(array: Array) -> Array:
    """A read-only view. Numba compiles writable and read-only arguments apart: pass one kind."""
    view = array.view()
    view.flags.writeable = False
    return view
