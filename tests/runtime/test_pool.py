"""The pool on a cluster that is full, that grows and that shrinks, and under a CPU limit."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from fedpriv import __version__
from fedpriv.errors import FedprivError, InputError
from fedpriv.runtime import bound_process, crew
from fedpriv.runtime import pool as pool_module
from fedpriv.runtime.pool import open_pool
from fedpriv.runtime.ray_launcher import (
    NO_TPU,
    SETTINGS,
    Workers,
    loopback_only,
    ray_session,
    starting,
)


@pytest.fixture(scope="module")
def empty_cluster():
    """A head without CPUs, as an autoscaler leaves an idle cluster."""
    with loopback_only(), starting(Workers(early=0)):
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            head = {"include_dashboard": False, "_system_config": dict(SETTINGS)}
            cluster.add_node(num_cpus=0, num_gpus=0, resources=dict(NO_TPU), **head)
            with ray_session(0, cluster.address):
                yield cluster
        finally:
            cluster.shutdown()


def requests_waiting():
    import ray

    actors = ray._private.state.actors().values()
    states = [actor["State"] for actor in actors if actor["ActorClassName"] == "_Worker"]
    return len(states) - states.count("ALIVE") - states.count("DEAD")


@pytest.mark.slow
class TestOnACluster:
    def test_a_missing_gpu_is_named_at_once(self, empty_cluster):
        with pytest.raises(InputError, match="no GPU"), open_pool(1, gpu=True):
            pass

    def test_a_worker_without_a_place_is_named(self, empty_cluster, monkeypatch, notices):
        monkeypatch.setattr(crew, "_PLACING_SECONDS", 0.3)
        with pytest.raises(FedprivError, match="0 of its 0 CPUs free"), open_pool(2) as pool:
            pool.map(max, pool.share(0), [1])
        assert "0 CPUs for 2 workers" in notices()

    def test_rays_warnings_stay_off_standard_output(self, empty_cluster, capfd, notices):
        import ray

        worker = ray._private.worker.global_worker
        ray._private.utils.push_error_to_driver(worker, "any", "a worker died")
        deadline = time.monotonic() + 30
        while "a worker died" not in notices() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert "Ray says: a worker died" in notices() and not capfd.readouterr().out

    def test_the_pool_asks_for_machines_and_uses_those_that_come(
        self, empty_cluster, monkeypatch, notices
    ):
        def add_machine():
            empty_cluster.add_node(num_cpus=1, resources=dict(NO_TPU))

        def work(offset, item):
            time.sleep(0.02)
            return offset + item, os.getpid()

        monkeypatch.setattr(crew, "_PLACING_SECONDS", 0.0)
        monkeypatch.setattr(crew, "autoscaler_limits", lambda: {"CPU": 10})
        with open_pool(None, most=3) as pool:
            shared, results = pool.share(100), {}
            add_machine()
            assert pool.size == 1 and "waiting for the autoscaler" in notices()
            assert requests_waiting() == 2
            add_machine()
            items = iter(lambda: len({pid for _, pid in results.values()}) < 2, False)
            for position, result in pool.as_completed(work, shared, items):
                results[position] = result
                assert len(results) < 3000
            assert pool.size == 2 and {value for value, _ in results.values()} == {101}

    def test_the_driver_merges_only_a_few_parts(self, empty_cluster):
        driver, merged_here = os.getpid(), []

        def merge(parts):
            if os.getpid() == driver:
                merged_here.append(len(parts))
            return np.concatenate(parts)

        with open_pool(2) as pool:
            folded = pool.fold(
                lambda _, n: (-n, np.full(20_000, n)), merge, pool.share(0), range(70)
            )
        assert folded[0] == [-n for n in range(70)]
        assert np.array_equal(folded[1], np.repeat(range(70), 20_000)) and merged_here == [9]

    @pytest.mark.parametrize("items", [4, 20])
    def test_parts_that_go_with_their_machine_are_made_again(
        self, empty_cluster, monkeypatch, items
    ):
        def then_lose_a_machine(done):
            passes.append(in_order(done))
            if len(passes) == 1:
                empty_cluster.remove_node(doomed)
            return passes[-1]

        def work(_, item):
            import ray

            return ray.get_runtime_context().get_node_id(), np.full(20_000, item)

        passes, in_order = [], pool_module._sorted
        doomed, _ = (empty_cluster.add_node(num_cpus=1, resources=dict(NO_TPU)) for _ in range(2))
        monkeypatch.setattr(pool_module, "_sorted", then_lose_a_machine)
        with open_pool(None, most=items) as pool:
            machines, merged = pool.fold(work, np.concatenate, pool.share(0), range(items))
        assert doomed.node_id in set(passes[0][0]) - set(machines)
        assert np.array_equal(merged, np.repeat(range(items), 20_000))

    def test_requests_that_wait_for_a_lost_machine_are_no_failed_starts(self, empty_cluster):
        doomed, _ = (empty_cluster.add_node(num_cpus=1, resources=dict(NO_TPU)) for _ in range(2))
        with open_pool(None, most=60) as pool:
            assert pool.size < 20
            empty_cluster.remove_node(doomed)
            assert pool.map(max, pool.share(0), range(200)) == list(range(200))

    def test_workers_that_cannot_start_end_the_work(self, empty_cluster, monkeypatch):
        class Broken(crew._Worker):
            def __init__(self):
                raise ImportError("no such library")

        monkeypatch.setattr(crew, "_Worker", Broken)
        monkeypatch.setattr(crew, "_FAILED_STARTS", 1)
        with pytest.raises(FedprivError, match="cannot start"), open_pool(1) as pool:
            pool.map(max, pool.share(0), [1])

    def test_a_worker_of_another_release_is_refused_by_name(self, empty_cluster, monkeypatch):
        monkeypatch.setattr(crew, "__version__", "99.0")
        named = f"{socket.gethostname()} has fedpriv {__version__}, and this command 99.0"
        with pytest.raises(InputError, match=re.escape(named)), open_pool(1) as pool:
            pool.map(max, pool.share(0), [1])

    def test_each_worker_has_a_gpu_of_its_own(self, empty_cluster):
        def seen(_, item):
            return os.environ["CUDA_VISIBLE_DEVICES"]

        empty_cluster.add_node(num_cpus=3, num_gpus=2, resources=dict(NO_TPU))
        with open_pool(None, most=8, gpu=True) as pool:
            assert sorted(pool.map(seen, pool.share(0), range(pool.size))) == ["0", "1"]


BUSY = """
import os, pathlib, sys
from fedpriv.runtime.pool import open_pool

def work(mark, _):
    pathlib.Path(mark).touch()
    return 9 ** 9 ** 9  # never lets go of the interpreter

with open_pool(1) as pool:
    pool.map(work, pool.share(sys.argv[1]), [0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Ray's own reaper does this")
def test_a_busy_worker_dies_with_a_killed_command(tmp_path):
    with subprocess.Popen([sys.executable, "-c", BUSY, tmp_path / "busy"]) as command:
        try:
            deadline = time.monotonic() + 120
            while not (tmp_path / "busy").exists():
                assert command.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            family = psutil.Process(command.pid).children(recursive=True)
        finally:
            command.send_signal(signal.SIGKILL)
    _, left = psutil.wait_procs(family, timeout=5)
    left = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
    for process in left:
        process.kill()
    assert len(family) > 2 and not left


def test_the_default_count_of_workers_respects_a_containers_limit():
    private = ["unshare", "--mount", *([] if os.getuid() == 0 else ["--map-root-user"])]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs mount namespaces")
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    limit = 'mount -t tmpfs none /sys/fs/cgroup && echo "$0 100000" > /sys/fs/cgroup/cpu.max'
    ask = "from fedpriv.runtime.pool import usable_cores; print(usable_cores())"

    def cores(quota):
        command = [*private, "sh", "-c", f'{limit} && exec "$@"', quota, sys.executable, "-c", ask]
        return int(subprocess.check_output(command))

    assert cores("100000") == 1 < cores("max")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Ray's own reaper does this")
def test_a_worker_whose_parent_died_as_it_started_does_not_start(tmp_path):
    def started(parent):
        command = [sys.executable, bound_process.__file__, tmp_path / "worker.py"]
        return subprocess.check_output(command, env=environment | {"RAY_RAYLET_PID": str(parent)})

    (tmp_path / "worker.py").write_text("print(end=__name__)")
    environment = os.environ | {"FEDPRIV_GC_THRESHOLD": "700"}
    with subprocess.Popen(["true"]) as zombie:
        os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
        assert (started(os.getpid()), started(zombie.pid)) == (b"__main__", b"")
