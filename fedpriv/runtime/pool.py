"""A pool of single-threaded Ray actors. It only schedules: results never depend on its size."""

import itertools
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from threadpoolctl import threadpool_limits

from fedpriv import plugins
from fedpriv.errors import FedprivError, describe
from fedpriv.lazy import rest_collector, wake_collector
from fedpriv.runtime.ray_launcher import ray_session

Held = TypeVar("Held")
Item = TypeVar("Item")
Result = TypeVar("Result")
# The users' code that a shared value may need, and Ray's reference to the value.
Parcel = tuple[plugins.Shipment, Any]

_REPLACEMENTS_PER_TASK = 5
_shared_ids = itertools.count()


class Shared(Generic[Held]):
    """A value that each worker unpacks once. Its arrays are shared in memory, and read-only."""

    def __init__(self, value: Held, parcel: Parcel | None = None) -> None:
        self.value = value
        self.parcel = parcel
        self.id = next(_shared_ids)


class Pool:
    """Runs `function(shared.value, item)` for many items, here, in this process."""

    size = 1

    def share(self, value: Held) -> Shared[Held]:
        return Shared(value)

    def as_completed(
        self,
        function: Callable[[Held, Item], Result],
        shared: Shared[Held],
        items: Iterable[Item],
        depth: int = 1,
    ) -> Iterator[tuple[int, Result]]:
        """Yield each item's position and result as soon as it is ready.

        A worker holds `depth` items at a time. A second one spares it the wait between short ones.
        """
        for position, item in enumerate(items):
            yield position, function(shared.value, item)

    def map(
        self,
        function: Callable[[Held, Item], Result],
        shared: Shared[Held],
        items: Iterable[Item],
        depth: int = 1,
    ) -> list[Result]:
        """The results, in the items' order."""
        results = dict(self.as_completed(function, shared, items, depth))
        return [results[position] for position in range(len(results))]


class _NotHeld:
    """A new or replaced worker's answer, before it has been sent the shared value."""


class _Worker:
    """It takes no arguments: Ray cannot restart an actor whose arguments were large."""

    def __init__(self) -> None:
        rest_collector()
        self._held: tuple[int, Any] = (-1, None)

    def call(self, order: bytes, parcel: Parcel | None = None) -> Any:
        function, item, shared_id = pickle.loads(order)
        if self._held[0] != shared_id:
            if parcel is None:
                return _NotHeld()
            import ray

            code, reference = parcel
            code.unpack()
            self._held = (shared_id, ray.get(reference))
            threadpool_limits(1)
            wake_collector()
        return function(self._held[1], item)


class RayPool(Pool):
    """The same on Ray actors. A dead actor is replaced, and its item is done again."""

    def __init__(self, size: int, actors: list[Any]) -> None:
        self.size = size
        self.actors = actors

    def share(self, value: Held) -> Shared[Held]:
        import ray

        return Shared(value, (plugins.shipment(), ray.put(value)))

    def as_completed(
        self,
        function: Callable[[Held, Item], Result],
        shared: Shared[Held],
        items: Iterable[Item],
        depth: int = 1,
    ) -> Iterator[tuple[int, Result]]:
        import ray

        waiting = enumerate(items)
        running: dict[Any, tuple[int, Item, Any]] = {}

        def submit(position: int, item: Item, actor: Any, *parcel: Parcel | None) -> None:
            # Ray passes bytes as they are, but spends a third of a millisecond on other arguments.
            order = ray.cloudpickle.dumps((function, item, shared.id))
            running[actor.call.remote(order, *parcel)] = (position, item, actor)

        def feed(actor: Any) -> None:
            for position, item in itertools.islice(waiting, 1):
                submit(position, item, actor)

        for actor in self.actors * depth:
            feed(actor)
        while running:
            task = ray.wait(list(running))[0][0] if len(running) > 1 else next(iter(running))
            position, item, actor = running.pop(task)
            result = _result(task)
            if isinstance(result, _NotHeld):
                # Sent only on demand: tracking a reference on every call is slow.
                submit(position, item, actor, shared.parcel)
            else:
                feed(actor)
                yield position, result


def _result(task: Any) -> Any:
    import ray

    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise FedprivError(
            f"a Ray worker keeps dying ({describe(error)}), most often for lack of memory. "
            "Use fewer --workers"
        ) from error


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def open_pool(
    workers: int | None, address: str | None = None, *, most: int | None = None, gpu: bool = False
) -> Iterator[Pool]:
    """`workers` actors: by default one a core, up to `most`. With 0, Ray is not started."""
    wake_collector()
    if workers == 0:
        with threadpool_limits(1):
            yield Pool()
        return
    size = workers or min(usable_cores(), most or usable_cores())
    with ray_session(size, address):
        import ray

        resources = ray.cluster_resources()
        if address is not None and workers is None:
            cores = max(1, int(resources.get("CPU", 1)))
            size = min(cores, most or cores)
        if size > resources.get("CPU", 0):
            raise FedprivError(
                f"the Ray cluster has {resources.get('CPU', 0):g} CPUs. "
                "Use at most that many --workers"
            )
        actor_class = ray.remote(_Worker).options(
            num_cpus=1,
            num_gpus=1 / -(-size // max(1, resources.get("GPU", 0))) if gpu else 0,
            max_restarts=-1,
            max_task_retries=_REPLACEMENTS_PER_TASK,
            scheduling_strategy="SPREAD",
            enable_task_events=False,
        )
        actors: list[Any] = [actor_class.remote() for _ in range(size)]
        try:
            yield RayPool(size, actors)
        finally:
            for actor in actors:
                ray.kill(actor)
