"""`python bound_process.py SCRIPT ARGUMENTS...` runs a script that dies with its parent.

Ray's node manager dies with the process that started it, but its own children stay: a busy worker
until its task ends, and a starting one for a minute.
"""

import ctypes
import gc
import os
import runpy
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def main() -> None:
    if sys.platform == "linux":  # elsewhere, a process of Ray's own ends the whole group
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        # A parent that is already dead sends no signal. Even as a zombie, it has no program.
        if not Path("/proc", os.environ["RAY_RAYLET_PID"], "exe").exists():
            return
    gc.set_threshold(int(os.environ["FEDPRIV_GC_THRESHOLD"]))
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
