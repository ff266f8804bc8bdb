"""The workers and the device that features, testing and prediction use.

Whoever starts a job names them once, and the code far below finds them here. Work is cut into parts
by its sizes alone, so its results never depend on who computes them.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from fedpriv.errors import describe, notice

Held = TypeVar("Held")
Item = TypeVar("Item")
Result = TypeVar("Result")

_WORTH_GOING_ON = 5.0  # seconds of work, some of which will be left for the workers


@dataclass(frozen=True)
class Workforce:
    """`in_order(function, held, items)` maps on the workers, for work of over `least_seconds`.

    `are_starting` sends for them, and says whether it would be a waste to wait.
    """

    device: str = "cpu"
    in_order: Callable[[Any, Any, Iterable[Any]], Iterator[Any]] | None = None
    least_seconds: float = 0.0
    are_starting: Callable[[], bool] = lambda: False


_current = ContextVar("workforce", default=Workforce())  # noqa: B039


@contextmanager
def at_work(workforce: Workforce) -> Iterator[None]:
    token = _current.set(workforce)
    try:
        yield
    finally:
        _current.reset(token)


def current_device() -> str:
    return _current.get().device


def spread(
    function: Callable[[Held, Item], Result],
    held: Held,
    fetch: Callable[[int], Item],
    starts: Sequence[int],
    device: str = "cpu",
) -> Iterator[Result]:
    """`function(held, fetch(start))` for each start, in order. It computes on `device`.

    The first parts are done here, and show whether the rest is worth the workers' start. So are
    more, while those start.
    """
    workforce, task = _current.get(), partial(_alone, function)
    if workforce.in_order and device != "cpu":  # the GPUs are the workers'
        yield from workforce.in_order(task, held, map(fetch, starts))
        return
    done, quickest, failure = 0, float("inf"), None
    while done < len(starts):
        began = time.perf_counter()
        result = task(held, fetch(starts[done]))
        done, quickest = done + 1, min(quickest, time.perf_counter() - began)
        if failure:  # so the data was not its cause
            notice(f"the workers cannot share this work ({failure}), so one process does it")
            failure = None
        yield result
        left = quickest * (len(starts) - done)  # the very first part also pays for loading
        if workforce.in_order and done > 1 and left > workforce.least_seconds:
            try:
                if left > _WORTH_GOING_ON and workforce.are_starting():
                    continue
                for result in workforce.in_order(task, held, map(fetch, starts[done:])):
                    done += 1
                    yield result
            except Exception as error:
                failure, workforce = describe(error), Workforce()


def _alone(function: Callable[[Held, Item], Result], held: Held, item: Item) -> Result:
    with at_work(Workforce()):
        return function(held, item)
