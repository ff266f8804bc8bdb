"""A pool's Ray actors: asking for them, waiting for the first, and replacing the dead."""

import functools
import importlib
import pickle
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits

from fedpriv import plugins
from fedpriv.collector import rest_collector, wake_collector
from fedpriv.errors import FedprivError, InputError, describe, notice
from fedpriv.files import remote
from fedpriv.runtime.cluster.depot import Depot
from fedpriv.runtime.ray_launcher import autoscaler_limits, is_private
from fedpriv.runtime.scratch import scratch_folder
from fedpriv.version import __version__

# Ray lets an actor that it cannot place wait for ever, in silence.
_PLACING_SECONDS = 18.0
_BOOTING_SECONDS = 900.0
_FAILED_STARTS = 5
_MACHINE_LOST = "its node has died"  # Ray gives the cause only in words
# An autoscaler adds machines only for requests that wait. This many do, unless more are asked for.
_MOST_WAITING = 64


@dataclass(frozen=True)
class Parcel:
    """Ray's reference to a shared value, with the users' code and the files that it may need."""

    reference: Any
    code: plugins.Shipment
    depot: Depot | None
    offers: remote.Offers

    def unpack(self) -> Any:
        import ray

        if self.depot:
            remote.receive_through(self.depot.fetch, self.offers)
            _leave_no_files()
        self.code.unpack()
        return ray.get(self.reference)


@functools.cache
def _leave_no_files() -> ExitStack:
    """The users' code, and the key of a sweep's run, must not outlive a cluster's worker."""
    lasting = ExitStack()
    tempfile.tempdir = lasting.enter_context(scratch_folder())
    return lasting


class NotHeld:
    """A new worker's answer, before it has been sent the shared value."""


class _Worker:
    """Keep its methods' names: a worker of another release must load it, to be named."""

    def __init__(self) -> None:
        rest_collector()
        self._held: dict[bool, tuple[int, Any]] = {False: (-1, None), True: (-1, None)}

    def load(self, modules: Sequence[str]) -> None:
        for name in modules:
            importlib.import_module(name)

    def call(self, task: bytes, item: bytes, parcel: Parcel | None = None) -> Any:
        shared_id, aside, function = pickle.loads(task)
        if self._held[aside][0] != shared_id:
            if parcel is None:
                return NotHeld()
            self._held[aside] = (shared_id, parcel.unpack())
            threadpool_limits(1)
            wake_collector()
        # Only now, since these may need the users' code too.
        return pickle.loads(function)(self._held[aside][1], pickle.loads(item))

    def keep(self, task: bytes, item: bytes, parcel: Parcel | None = None) -> Any:
        """For a function with two results. The caller need not fetch the second."""
        results = self.call(task, item, parcel)
        return (results, None) if isinstance(results, NotHeld) else results

    def merge(self, task: bytes, *parts: Any) -> tuple[None, Any]:
        *_, function = pickle.loads(task)
        return None, pickle.loads(function)(parts)


class Crew:
    """`ready` actors take work. Those in `coming` wait for a place, and join when they get one."""

    def __init__(self, count: int, *, gpu: bool, imports: Sequence[str] = ()) -> None:
        import ray

        total, limits = ray.cluster_resources(), autoscaler_limits()
        if gpu and not most_gpus():
            raise InputError(
                'the device is "cuda", but Ray finds no GPU. Set it to "cpu", or give '
                "--ray-address a cluster that has one"
            )
        self._gpu, self._imports = gpu, imports
        self._may_grow = any(limits.get(kind, 0) > total.get(kind, 0) for kind in ("CPU", "GPU"))
        free = ray.available_resources()
        self._expected = min(count, int(free.get("CPU", 0)))
        self._has_room = self._expected > 0 and (not gpu or free.get("GPU", 0) > 0)
        self._has_worked = False
        self._depot = None if is_private() else Depot.open()
        # An actor has a GPU to itself, unless more are asked for than there can be GPUs.
        sharing = -(-count // most_gpus()) if gpu else 0
        self._class = ray.remote(_Worker).options(
            num_cpus=1,
            num_gpus=1 / sharing if gpu else 0,
            scheduling_strategy="SPREAD",
            enable_task_events=False,
        )
        self._failed_starts = 0
        self.ready: list[Any] = []
        self.coming: dict[Any, Any] = {}
        for _ in range(count):
            self._hire()

    def _hire(self) -> None:
        def introduce(_: object) -> tuple[str, str]:
            """It travels as code, so a worker of any release can run it."""
            import socket

            from fedpriv.version import __version__

            return socket.gethostname(), __version__

        actor: Any = self._class.remote()
        self.coming[actor.__ray_call__.remote(introduce)] = actor
        actor.load.remote(self._imports)

    def admit(self, greeting: Any) -> Any:
        """Take in the actor of `coming` that has answered. None if it died, and is replaced."""
        import ray

        actor = self.coming.pop(greeting)
        try:
            machine, version = ray.get(greeting)
        except ray.exceptions.RayError as error:
            # A lost machine takes with it all the requests that were waiting for its cores.
            self._failed_starts += _MACHINE_LOST not in str(error)
            if self._failed_starts > _FAILED_STARTS:
                raise FedprivError(
                    f"Ray's workers cannot start ({describe(error)}). Check that every machine "
                    "has the same fedpriv installed, and memory to spare"
                ) from error
            self._hire()
            return None
        if version != __version__:
            ray.kill(actor)
            raise InputError(
                f"the worker on {machine} has fedpriv {version}, and this command {__version__}. "
                "Install the same on every machine, or take that one out of the cluster"
            )
        self._failed_starts, self._has_worked = 0, True
        self.ready.append(actor)
        return actor

    def parcel(self, value: object) -> Parcel:
        import ray

        return Parcel(ray.put(value), plugins.shipment(), self._depot, remote.offers())

    def replace(self, actor: Any) -> None:
        import ray

        if actor in self.ready:
            self.ready.remove(actor)
            ray.kill(actor)
            self._hire()

    def gather(self) -> None:
        """Wait for one actor at least; the first time, for all that the cluster has room for."""
        wanted, self._expected = max(1, self._expected), 0
        self._wait(wanted, _BOOTING_SECONDS if is_private() else _PLACING_SECONDS)
        if not self.ready and (awaited := self._awaited()):
            notice(f"no Ray worker is ready: waiting for {awaited}")
            self._wait(1, _BOOTING_SECONDS)
        if not self.ready:
            raise FedprivError(self._no_place())

    def _awaited(self) -> str | None:
        if self._may_grow:
            return "the autoscaler to add machines"
        if self._has_worked:
            return "a machine to join, in place of those that were lost"
        return "one to start" if self._has_room and not is_private() else None

    def _wait(self, wanted: int, seconds: float) -> None:
        import ray

        deadline = time.monotonic() + seconds
        while len(self.ready) < wanted and (left := deadline - time.monotonic()) > 0:
            for greeting in ray.wait(list(self.coming), timeout=left)[0]:
                self.admit(greeting)

    def _no_place(self) -> str:
        import ray

        total, free = ray.cluster_resources(), ray.available_resources()
        kinds = ("CPU", "GPU") if self._gpu else ("CPU",)
        room = " and ".join(f"{free.get(k, 0):g} of its {total.get(k, 0):g} {k}s" for k in kinds)
        return (
            f"Ray cannot place a worker: the cluster has {room} free, and a worker needs "
            f"{'a CPU and a GPU on one machine' if self._gpu else 'one'}. "
            "Free or add machines, or use --workers 0"
        )

    def dismiss(self) -> None:
        import ray

        for actor in [*self.coming.values(), *self.ready]:
            ray.kill(actor)
        if self._depot:
            self._depot.close()


def most_gpus() -> int:
    """Those that the cluster has, or may grow to."""
    import ray

    return int(max(ray.cluster_resources().get("GPU", 0), autoscaler_limits().get("GPU", 0)))


def cluster_crew_size(workers: int | None, most: int | None) -> int:
    """How many actors to ask a cluster for. It may be more than the cluster has room for."""
    import ray

    cores = int(ray.cluster_resources().get("CPU", 0))
    if workers is None:
        return min(most, cores + _MOST_WAITING) if most else max(1, cores)
    if workers > cores:
        notice(
            f"the Ray cluster has {cores} CPUs for {workers} workers. The others wait, and join "
            "if an autoscaler or someone else adds machines"
        )
    return workers
