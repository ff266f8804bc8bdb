"""The caller's functions that follow a run, and what stopping early does to its statement."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fedpriv.errors import InputError

# Gets a round's public line of metrics once the round is on disk. True ends the run there.
Callback = Callable[[dict[str, Any]], object]


def checked_callbacks(callbacks: Callback | Iterable[Callback] | None) -> tuple[Callback, ...]:
    if callbacks is None:
        return ()
    found = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
    if not all(map(callable, found)):
        raise InputError(
            "callbacks must be functions that take a round's line of metrics, "
            "as in callbacks=[print]"
        )
    return found


def asked_to_stop(callbacks: Iterable[Callback], line: dict[str, Any]) -> bool:
    """All are called, each with its own copy. A result that is merely truthy stops nothing."""
    answers = [callback(copy.deepcopy(line)) for callback in callbacks]
    return any(isinstance(answer, bool | np.bool_) and answer for answer in answers)
