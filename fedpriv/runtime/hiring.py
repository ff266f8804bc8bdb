"""Giving features, testing and prediction a pool's workers."""

import functools
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from threadpoolctl import threadpool_limits

from fedpriv.runtime.pool import Pool, RayPool, open_pool, usable_cores
from fedpriv.workforce import Workforce, at_work

# Work that takes less than this in one process would not repay sending it, or starting Ray.
SENDING_SECONDS, STARTING_SECONDS = 1.0, 10.0
_SLOW_IMPORTS = r"fedpriv\.(features|tasks|runs)\.\w+|timm|transformers\.models\.\w+\.modeling_\w+"


@contextmanager
def one_thread() -> Iterator[None]:
    """The cores belong to the workers, and sums must round alike on every machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)


def helped_by(pool: Pool, device: str) -> AbstractContextManager[None]:
    """For a pool that is open already."""
    helps = isinstance(pool, RayPool) and (device != "cpu" or pool.size > 1)
    return at_work(Workforce(device, pool.in_order if helps else None, SENDING_SECONDS))


@contextmanager
def on_demand(workers: int | None, address: str | None, device: str) -> Iterator[None]:
    """A pool that opens only when some work within the block is worth it."""
    # One worker, or this machine's one GPU, would do no more than this process does.
    here = usable_cores() if device == "cpu" else torch.cuda.device_count()
    helps = workers != 0 and (address is not None or (workers or here) > 1)
    with one_thread(), ExitStack() as stack:

        @functools.cache
        def pool() -> Pool:
            imports = () if address else _needed_too()
            opened = open_pool(workers, address, gpu=device != "cpu", imports=imports)
            return stack.enter_context(opened)

        in_order = (lambda *job: pool().in_order(*job)) if helps else None
        with at_work(Workforce(device, in_order, STARTING_SECONDS, lambda: pool().is_starting)):
            yield


def _needed_too() -> list[str]:
    """Modules of this process that its workers will need, and can import once for all."""
    return [name for name in list(sys.modules) if re.fullmatch(_SLOW_IMPORTS, name)]
