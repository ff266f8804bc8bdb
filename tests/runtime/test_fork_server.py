"""The fork server, asked as Ray's node manager asks: by starting `bound_process`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from fedpriv.runtime import bound_process
from fedpriv.runtime.fork_server import fork_server
from fedpriv.runtime.ray_launcher import ONE_THREAD

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers fork on Linux only")

WORKER = """
import json, os, pathlib, sys, time
import numpy.random

seen = {"pid": os.getpid(), "warm": "ray" in sys.modules, "draw": numpy.random.random()}
seen |= {"word": os.environ["WORD"], "path": sys.path}
pathlib.Path("draft").write_text(json.dumps(seen))
os.rename("draft", sys.argv[1])
time.sleep(60 * seen["warm"])
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A short path, as a socket needs."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "worker.py").write_text(WORKER)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        yield short


def start(address, word, job="01000000"):
    own = {bound_process.FORK_SERVER: address, "FEDPRIV_GC_THRESHOLD": "700", "WORD": word}
    own |= {"RAY_RAYLET_PID": str(os.getpid()), "RAY_JOB_ID": job}
    command = [sys.executable, bound_process.__file__, "worker.py", word]
    subprocess.run(command, env=os.environ | own, check=True, timeout=120)
    deadline = time.monotonic() + 60
    while not Path(word).exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return json.loads(Path(word).read_text())


def test_workers_are_warm_and_their_own_and_die_with_the_server(folder, monkeypatch):
    monkeypatch.syspath_prepend("the-servers-alone")
    with fork_server(folder, ["numpy.random"], ONE_THREAD) as address:
        first, second = start(address, "first"), start(address, "second")
        workers = [psutil.Process(seen["pid"]) for seen in (first, second)]
        assert not start(address, "another", job="02000000")["warm"]
    assert first["warm"] and second["warm"] and first["draw"] != second["draw"]
    assert (first["word"], second["word"]) == ("first", "second")
    assert "the-servers-alone" not in first["path"]
    deadline = time.monotonic() + 5
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


THREAD = "import threading, time; threading.Thread(target=time.sleep, args=[60], daemon=1).start()"


@pytest.mark.parametrize("library", ["raise ImportError", THREAD], ids=["broken", "threaded"])
def test_a_worker_starts_by_itself_if_the_server_cannot_fork(
    folder, tmp_path, monkeypatch, library
):
    (tmp_path / "library.py").write_text(library)
    monkeypatch.syspath_prepend(tmp_path)
    with fork_server(folder, ["library"], {}) as address:
        assert not start(address, "alone")["warm"]
