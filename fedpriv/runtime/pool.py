"""A pool of single-threaded Ray actors. It only schedules: results never depend on its size."""

import itertools
import pickle
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Generic, TypeVar

from threadpoolctl import threadpool_limits

from fedpriv.collector import wake_collector
from fedpriv.errors import FedprivError, describe
from fedpriv.runtime.crew import Crew, NotHeld, Parcel, cluster_crew_size, most_gpus
from fedpriv.runtime.ray_launcher import Workers, is_private, ray_session

Held = TypeVar("Held")
Item = TypeVar("Item")
Result = TypeVar("Result")
Part = TypeVar("Part")

_REPLACEMENTS_PER_TASK = 5
# Ray sends a larger argument through its object store, where one copy serves a whole machine.
INLINE_BYTES = 100_000
_FEW_CALLS = 16
FAN_IN = 8  # the parts that one call merges
_shared_ids = itertools.count()


class Shared(Generic[Held]):
    """A value that each worker unpacks once. Its arrays are shared in memory, and read-only.

    A worker holds the latest one, and the latest of those that are put `aside`.
    """

    def __init__(self, value: Held, parcel: Parcel | None = None) -> None:
        self.value = value
        self.parcel = parcel
        self.id = next(_shared_ids)
        self.aside = False


class Pool:
    """Runs `function(shared.value, item)` for many items, here, in this process."""

    @property
    def size(self) -> int:
        return 1

    @property
    def is_starting(self) -> bool:
        return False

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

    def in_order(
        self, function: Callable[[Held, Item], Result], value: Held, items: Iterable[Item]
    ) -> Iterator[Result]:
        """The same one by one, for a job between others, whose shared value the workers keep."""
        shared, early, turn = self.share(value), {}, 0
        shared.aside = True
        for position, result in self.as_completed(function, shared, items, depth=2):
            early[position] = result
            while turn in early:
                yield early.pop(turn)
                turn += 1

    def fold(
        self,
        function: Callable[[Held, Item], tuple[Result, Part]],
        merge: Callable[[Sequence[Part]], Part],
        shared: Shared[Held],
        items: Sequence[Item],
    ) -> tuple[list[Result], Part]:
        """The items' results in order, and their parts merged into one.

        Workers merge neighbouring parts in groups of any size, which must not change the outcome.
        """
        results, merged = [], merge([])
        for item in items:
            result, part = function(shared.value, item)
            results.append(result)
            merged = merge([merged, part])
        return results, merged


class RayPool(Pool):
    """The same on Ray actors, as many as have a place. A dead one's items are done again."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    @property
    def actors(self) -> list[Any]:
        self._crew.gather()
        return self._crew.ready

    @property
    def size(self) -> int:
        return len(self.actors)

    @property
    def is_starting(self) -> bool:
        """Whether this machine's own workers are all still importing."""
        import ray

        crew = self._crew
        return is_private() and not (crew.ready or ray.wait(list(crew.coming), timeout=0)[0])

    def share(self, value: Held) -> Shared[Held]:
        return Shared(value, self._crew.parcel(value))

    def as_completed(
        self,
        function: Callable[[Held, Item], Result],
        shared: Shared[Held],
        items: Iterable[Item],
        depth: int = 1,
    ) -> Iterator[tuple[int, Result]]:
        for position, result, _ in self._done(_call, function, shared, items, depth):
            yield position, result

    def fold(
        self,
        function: Callable[[Held, Item], tuple[Result, Part]],
        merge: Callable[[Sequence[Part]], Part],
        shared: Shared[Held],
        items: Sequence[Item],
    ) -> tuple[list[Result], Part]:
        import ray

        for _ in range(_REPLACEMENTS_PER_TASK):
            # A part stays on the machine that made it. If that is lost, all is done again.
            with suppress(ray.exceptions.ObjectLostError):
                results, parts = _sorted(self._done(_keep, function, shared, items, 2))
                while len(parts) > 2 * FAN_IN:  # with fewer, another level would save nothing
                    groups = [parts[at : at + FAN_IN] for at in range(0, len(parts), FAN_IN)]
                    _, parts = _sorted(self._done(_merge, merge, shared, groups, 1))
                return results, merge(ray.get(parts))
        raise FedprivError(
            "the cluster keeps losing machines that hold a round's sums. Resume once it is stable"
        )

    def _done(
        self,
        send: Callable[..., tuple[Any, Any]],
        function: Callable[..., Any],
        shared: Shared[Held],
        items: Iterable[Item],
        depth: int,
    ) -> Iterator[tuple[int, Any, Any]]:
        """Each item's position, its result, and Ray's reference to what its worker has kept."""
        import ray

        crew, waiting = self._crew, enumerate(items)
        again: deque[tuple[int, Item]] = deque()
        deaths: Counter[int] = Counter()
        running: dict[Any, tuple[int, Item, Any, Any]] = {}
        ended: deque[Any] = deque()
        # Ray passes bytes as they are, but spends a third of a millisecond on other arguments.
        packed = pickle.dumps((shared.id, shared.aside, ray.cloudpickle.dumps(function)))
        order = packed if len(packed) < INLINE_BYTES else ray.put(packed)

        def submit(position: int, item: Item, actor: Any, *parcel: Parcel | None) -> None:
            call, kept = send(actor, order, item, *parcel)
            running[call] = (position, item, actor, kept)

        def feed(*actors: Any) -> None:
            for actor in actors:
                if job := again.popleft() if again else next(waiting, None):
                    submit(*job, actor)

        feed(*self.actors * depth)
        while running or again:
            if not running:
                feed(*self.actors * depth)
            if not ended:
                ended.extend(_ended([*crew.coming, *running]))
            task = ended.popleft()
            if task in crew.coming and (newcomer := crew.admit(task)):
                feed(*[newcomer] * depth)
            if task not in running:
                continue
            position, item, actor, kept = running.pop(task)
            try:
                result = ray.get(task)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error
            except ray.exceptions.RayError as error:
                deaths[position] += 1
                if deaths[position] > _REPLACEMENTS_PER_TASK:
                    raise FedprivError(
                        f"a Ray worker keeps dying ({describe(error)}), most often for lack of "
                        "memory. Use fewer --workers"
                    ) from error
                crew.replace(actor)
                again.append((position, item))
                busy = {own for _, _, own, _ in running.values()}
                feed(*(own for own in crew.ready if own not in busy))
                continue
            if isinstance(result, NotHeld):
                # Sent only on demand: tracking a reference on every call is slow.
                submit(position, item, actor, shared.parcel)
                continue
            if actor in crew.ready:
                feed(actor)
            yield position, result, kept


def _call(actor: Any, order: Any, item: object, *parcel: Parcel | None) -> tuple[Any, None]:
    import ray

    return actor.call.remote(order, ray.cloudpickle.dumps(item), *parcel), None


def _keep(actor: Any, order: Any, item: object, *parcel: Parcel | None) -> Any:
    import ray

    return actor.keep.options(num_returns=2).remote(order, ray.cloudpickle.dumps(item), *parcel)


def _merge(actor: Any, order: Any, parts: list[Any]) -> Any:
    return actor.merge.options(num_returns=2).remote(order, *parts)


def _sorted(done: Iterable[tuple[int, Any, Any]]) -> tuple[list[Any], list[Any]]:
    rows = sorted(done, key=lambda row: row[0])
    return [result for _, result, _ in rows], [kept for _, _, kept in rows]


def _ended(calls: list[Any]) -> list[Any]:
    """At least one. A wait takes time for each call, so of many it takes all that have ended."""
    import ray

    first: list[Any] = ray.wait(calls)[0] if len(calls) > 1 else calls
    if len(calls) <= _FEW_CALLS:
        return first
    return list(ray.wait(calls, num_returns=len(calls), timeout=0)[0]) or first


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and a container's CPU limit."""
    from joblib import cpu_count

    return int(cpu_count())


def head_start(
    workers: int | None, address: str | None, imports: Sequence[str]
) -> AbstractContextManager[None]:
    """Start a private Ray for `open_pool` to find, so that its workers' imports run beside ours.

    Where they cannot be forked, two start unless more are asked for: the work may need no more.
    """
    if workers == 0 or address is not None or "torch" in sys.modules:
        return nullcontext()
    cpus = workers or usable_cores()
    return ray_session(cpus, None, Workers(early=workers or min(2, cpus), imports=imports))


@contextmanager
def open_pool(
    workers: int | None,
    address: str | None = None,
    *,
    most: int | None = None,
    gpu: bool = False,
    imports: Sequence[str] = (),
) -> Iterator[Pool]:
    """`workers` actors: by default one a core or a `gpu`, up to `most`. With 0, Ray is not started.

    On a cluster the default is `most`, so that an autoscaler sees the need. Each actor imports
    the modules in `imports` while it waits for work.
    """
    if workers == 0:
        wake_collector()
        with threadpool_limits(1):
            yield Pool()
        return
    size = workers or min(usable_cores(), most or usable_cores())
    # A GPU's driver does not survive a fork.
    with ray_session(size, address, Workers(early=0) if gpu else Workers(imports=imports)):
        if not is_private():
            size = cluster_crew_size(workers, most)
        if gpu and workers is None:
            size = min(size, most_gpus())
        crew = Crew(size, gpu=gpu, imports=imports)
        wake_collector()
        try:
            yield RayPool(crew)
        finally:
            crew.dismiss()
