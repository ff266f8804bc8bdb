"""How this package compiles with numba.

Numba checks a cached kernel against its own file only. After editing a function that kernels in
other files call, delete the `*.nbi` files under `__pycache__`.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])
Array = NDArray[Any]

CACHE_LINE = 64


def kernel(function: Function) -> Function:
    """Compile on first use, without the GIL, and keep the result on disk where one can write."""
    # Sums may be reordered so that they vectorise; NaN and infinity keep their meaning.
    compiler: Any = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
    compiled = compiler(function)
    with contextlib.suppress(RuntimeError):  # there is no folder to keep it in
        compiled.enable_caching()
    return cast(Function, compiled)


def scratch(count: int, length: int) -> tuple[NDArray[np.float32], ...]:
    """`count` work buffers that start on cache lines, so that no vector straddles two."""
    line = CACHE_LINE // 4
    # An odd gap keeps equal positions of different buffers out of one cache set.
    pitch = (-(-length // line) + 13) * line
    memory = np.empty(count * pitch + line, np.float32)
    first = -memory.ctypes.data % CACHE_LINE // 4
    return tuple(memory[first + i * pitch :][:length] for i in range(count))


@kernel
def lined(rows: int, length: int) -> Array:
    """Zeros that start on a cache line, for use within a kernel."""
    memory = np.zeros(rows * length + CACHE_LINE // 4, np.float32)
    first = -np.int64(memory.ctypes.data) % CACHE_LINE // 4
    return memory[first : first + rows * length].reshape(rows, length)


def read_only(array: Array) -> Array:
    """A read-only view. Numba compiles writable and read-only arguments apart: pass one kind."""
    view = array.view()
    view.flags.writeable = False
    return view
