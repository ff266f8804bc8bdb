"""Whole runs as child processes: what they contact, and what they leave behind."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

FEDPRIV = str(Path(sys.executable).with_name("fedpriv"))
# As a user's shell has it: the safeguards must come from fedpriv itself.
PLAIN = {name: v for name, v in os.environ.items() if not name.startswith(("RAY_", "FLWR_"))}
ISOLATED = ["unshare", "--net", *([] if os.getuid() == 0 else ["--map-root-user"])]
TRACE = 'ip link set lo up && exec strace -f -qq --seccomp-bpf -o trace -e trace={} "$@"'.format(
    "connect,bind,sendto,sendmsg,sendmmsg"
)


def can_isolate():
    tools = all(map(shutil.which, ("unshare", "strace", "ip")))
    return tools and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0


needs_isolation = pytest.mark.skipif(
    not can_isolate(), reason="needs strace, iproute2 and network namespaces"
)


def addresses(folder, *command):
    """Every address that the command's processes send to or listen on, with loopback alone up."""
    subprocess.run(
        [*ISOLATED, "sh", "-c", TRACE, "sh", *command], cwd=folder, env=PLAIN, check=True
    )
    trace = (folder / "trace").read_text(errors="replace")
    assert "htons(53)" not in trace, "a name was looked up"
    found = re.findall(r'(\w+)\(.*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace)
    return {(call, address.removeprefix("::ffff:")) for call, address in found}


@needs_isolation
def test_a_run_contacts_nothing_but_loopback(tmp_path):
    command = [FEDPRIV, "run", "--set", "training.rounds=3", "--workers", "2", "--out", "run"]
    used = addresses(tmp_path, *command)
    assert ("connect", "127.0.0.1") in used
    assert {address for call, address in used if call != "bind"} <= {"127.0.0.1", "::1"}
    assert (tmp_path / "run" / "summary.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_stopped_run_listened_on_loopback_and_leaves_no_process(tmp_path, how):
    folder, log = tmp_path / "run", tmp_path / "errors"
    run = subprocess.Popen(
        [FEDPRIV, "run", "--set=training.rounds=50000", "--workers=2", "--out", folder],
        env=PLAIN,
        stderr=log.open("w"),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        deadline = time.monotonic() + 300
        while not ((metrics := folder / "metrics.jsonl").exists() and metrics.read_text()):
            assert run.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        sockets = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
        workers = [p for p in family if "ray::_Worker" in "".join(p.cmdline())]
        parents = [" ".join(worker.parent().cmdline()) for worker in workers]
        (ray_folder,) = {
            word.removeprefix("--temp_dir=")
            for process in family
            for word in process.cmdline()
            if word.startswith("--temp_dir=")
        }
        # A terminal sends Ctrl-C to the whole process group.
        (os.killpg if how == signal.SIGINT else os.kill)(run.pid, how)
        run.wait(120)
    finally:
        run.kill()
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
    assert len(family) > 4
    if sys.platform == "linux":  # a library that starts a thread at import would end the forking
        assert ["fork_server" in parent for parent in parents] == [True, True]
    _, alive = psutil.wait_procs(family, timeout=5)
    assert not [process.name() for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    assert not Path(ray_folder).exists()
    if how == signal.SIGINT:
        assert run.returncode == 130 and "Traceback" not in log.read_text()
