"""`python bound_process.py SCRIPT ARGUMENTS...` runs a script that dies with its parent.

Ray's node manager dies with the process that started it, but its own children stay: a busy worker
until its task ends, and a starting one for a minute. Where there is a fork server, the script runs
in a child of that instead, and dies with it.
"""

import ctypes
import gc
import json
import os
import runpy
import signal
import socket
import sys
from pathlib import Path

# Holds the path of the fork server's socket.
FORK_SERVER = "FEDPRIV_FORK_SERVER"

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """On Linux only. A parent that is already dead sends no signal, so check for that next."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _forked(address: str) -> bool:
    """Ask the fork server to run the script as this process would. False if it will not."""
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    request = {"argv": sys.argv, "path": sys.path, "environ": dict(os.environ), "files": files}
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(address)
            server.sendall(json.dumps(request).encode() + b"\n")
            return bool(server.recv(1))
    except OSError:
        return False


def main() -> None:
    if sys.platform == "linux":  # elsewhere, a process of Ray's own ends the whole group
        die_with_parent()
        # Even as a zombie, a dead parent has no program.
        if not Path("/proc", os.environ["RAY_RAYLET_PID"], "exe").exists():
            return
    gc.set_threshold(int(os.environ["FEDPRIV_GC_THRESHOLD"]))
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    if FORK_SERVER not in os.environ or not _forked(os.environ[FORK_SERVER]):
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
