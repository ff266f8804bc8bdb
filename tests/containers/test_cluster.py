"""A head and workers that share no disk, on a network with no way out. The tests go in order."""

import io
import json
import os
import re
import shutil
import subprocess
import tarfile
import time
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
from PIL import Image

from fedpriv import __version__
from fedpriv.deploy.containers.packages import write_lists
from fedpriv.runtime.cluster.depot import PIECE_BYTES

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="removing a route needs root")

PATIENCE = 900
CODE = {"nets.py", "nets.cpython-311.pyc"}  # all that a machine without power still holds
STUDY, JOBS, SIDE, IMAGES, ROUNDS = "/tmp/study", "/tmp/.local/state/fedpriv/jobs", 100, 400, 100
ONCE_CUT_OFF = r'while grep -Eq "^\w+\s0{8}" /proc/net/route; do sleep 0.1; done; exec "$@"'
SCRATCH = "find /tmp -name nets.py || true"
NETS = """
import os, time
from torch import nn

def small(input_shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, outputs))

class Paced(nn.Sequential):
    def forward(self, images):
        time.sleep(os.path.exists("/tmp/slowly"))
        return super().forward(images)

def paced(input_shape, outputs):
    wide = nn.Conv2d(3, 1000, 4)  # enough for the workers to add up the answers
    return Paced(nn.AvgPool2d(25), wide, nn.Flatten(), nn.Linear(1000, outputs))
"""
CONFIG = """
seed = 0
data = {{ public = true, nodes = 6, {data} }}
model = {{ {model} }}
training = {{ rounds = {rounds}, eval_every = 100, clients_per_round = 12, learning_rate = 0.1 }}
privacy = {{ mechanism = "dp-sgd", epsilon = 8.0 }}
"""
CONFIGS = {
    "own": CONFIG.format(data='dataset = "digits"', model='name = "nets:small"', rounds=3)
    + "calibration = { epsilon = 4.0, delta = 1e-5, records = 300 }",
    "hub": CONFIG.format(
        data='dataset = "reviews.csv", text_column = "text", target = "label"',
        model='name = "somebody/bert", max_tokens = 8',
        rounds=3,
    ),
    "images": CONFIG.format(
        data=f'dataset = "pictures", image_size = {SIDE}, memory_mb = 1',
        model='name = "nets:paced"',
        rounds=ROUNDS,
    ),
}


def docker(*arguments, check=True):
    command = ["docker", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert not (check and done.returncode), f"{command}\n{done.stdout}\n{done.stderr}"
    return done


def write_study(folder, bert):
    rng = np.random.default_rng(0)
    for number in range(IMAGES):
        path = folder / f"pictures/{number % 2}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 128 << number % 2, (4, 4, 3), np.uint8)).save(path)
    texts = [" ".join(rng.choice(["good", "bad", "film", "a"], 5)) for _ in range(200)]
    rows = "".join(f"{text},{'good' in text}\n" for text in texts)
    cached, commit = folder / "hf/hub/models--somebody--bert", "0" * 40
    shutil.copytree(bert, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    files = {"reviews.csv": "text,label\n" + rows, "nets.py": NETS}
    for name, text in (files | {f"{name}.toml": text for name, text in CONFIGS.items()}).items():
        (folder / name).write_text(text)
    shutil.copy(Path(__file__).with_name("cluster_driver.py"), folder)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)


class Cluster:
    def __init__(self, image):
        self.image, self.network = image, f"fedpriv-{uuid4().hex[:8]}"
        self.token, self.machines, self.tries = uuid4().hex, [], {}

    def __getitem__(self, machine):
        return f"{self.network}-{machine}"

    def start(self, machine, *command):
        self.machines.append(machine)
        place = [f"--name={self[machine]}", f"--hostname={machine}", f"--network={self.network}"]
        options = [f"--env=RAY_AUTH_TOKEN={self.token}", "--shm-size=8g", "--detach"]
        docker("run", *place, *options, self.image, "sh", "-c", ONCE_CUT_OFF, "sh", *command)
        self.cut_off(machine)

    def cut_off(self, machine):
        """Docker's firewall may drop a try in silence. With no route for it, it is counted."""
        network = f"--net=/proc/{self.inspect(machine)['State']['Pid']}/ns/net"
        subprocess.run(["nsenter", network, "ip", "route", "flush", "default"], check=True)

    def join(self, machine, cpus=1):
        self.start(machine, "fedpriv", "cluster", "join", f"{self.head}:6379", f"--cpus={cpus}")

    def inspect(self, machine):
        return json.loads(docker("inspect", self[machine]).stdout)[0]

    @property
    def head(self):
        return self.inspect("head")["NetworkSettings"]["Networks"][self.network]["IPAddress"]

    def log(self, machine):
        done = docker("logs", self[machine], check=False)
        return done.stdout + done.stderr

    def execute(self, machine, script, check=True):
        return docker("exec", self[machine], "sh", "-c", script, check=check)

    def wait(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            time.sleep(0.5)

    def wait_until_up(self, machine, times=1):
        def is_up():
            assert self.inspect(machine)["State"]["Running"], self.log(machine)
            return len(re.findall("is up|Joined", self.log(machine))) == times

        self.wait(is_up, machine)

    def count_tries(self, machine):
        """The kernel counts each try to reach an address that is not on this network, since it
        has no route. It also counts each datagram, and so each look-up of a name."""
        folder = Path("/proc", str(self.inspect(machine)["State"]["Pid"]), "net")
        counts = dict(map(str.split, (folder / "snmp6").read_text().splitlines()))
        lines = [line.replace(":", "").split() for line in (folder / "snmp").open()]
        for (kind, *names), (_, *values) in zip(lines[::2], lines[1::2], strict=True):
            counts |= {kind + name: value for name, value in zip(names, values, strict=True)}
        watched = ("IpOutNoRoutes", "Ip6OutNoRoutes", "UdpOutDatagrams", "Udp6OutDatagrams")
        return {name: int(counts[name]) for name in watched if int(counts[name])}

    def kill(self, machine):
        self.tries[f"{machine}, killed"] = self.count_tries(machine)
        docker("kill", self[machine])

    def copies(self, machine):
        """For each process that holds a nameless copy open, that file's number and size."""
        find = "find /proc/[0-9]*/fd -lname '/tmp/.cache/fedpriv/*' -exec stat -Lc '%i %s' {} +"
        return self.execute(machine, find, check=False).stdout.splitlines()

    def left_behind(self, machine):
        """The files in the one folder that it may write to, but for Ray's logs and the kernels."""
        packed = subprocess.check_output(["docker", "cp", f"{self[machine]}:/tmp", "-"])
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            files = [member.name for member in archive if member.isfile() and member.size]
        harmless = r"tmp/(numba/|.*matplotlib/|fedpriv-\w+/session_[^/]+/(logs/|[^/]*port))"
        return [name for name in files if not re.match(harmless, name)]


@pytest.fixture(scope="module")
def cluster_image(image, tmp_path_factory):
    """The deployments' image, with one more layer for Ray and transformers."""
    name = f"fedpriv-test-cluster-{uuid4().hex[:8]}"
    write_lists(
        Path(__file__).parents[2], lists := tmp_path_factory.mktemp("lists"), "cluster,text"
    )
    install = 'echo "$0" > /a; echo "$1" > /b; python -m pip install --no-cache-dir -qr /a -c /b'
    try:
        command = ["sh", "-c", install, *map(Path.read_text, sorted(lists.iterdir()))]
        docker("run", f"--name={name}", "--user=0", "--env=HOME=/root", image, *command)
        docker("commit", "--change=USER 10001:10001", "--change=ENV HOME=/tmp", name, name)
    finally:
        docker("rm", "--force", name, check=False)
    yield name
    docker("rmi", "--no-prune", name, check=False)


@pytest.fixture(scope="module")
def cluster(cluster_image, tiny_models, tmp_path_factory):
    cluster, study = Cluster(cluster_image), tmp_path_factory.mktemp("study")
    docker("network", "create", "--internal", cluster.network)
    docker("network", "create", "--internal", cluster["other"])
    try:
        cluster.start("head", "fedpriv", "cluster", "head", "--jobs", "--cpus=0")
        cluster.start("outside", "sleep", "infinity")
        for worker in ("first", "second"):
            cluster.join(worker)
        write_study(study, tiny_models / "bert")
        for machine in ("head", "outside"):
            docker("cp", study, f"{cluster[machine]}:{STUDY}")
        for machine in ("head", "first", "second"):
            cluster.wait_until_up(machine)
        yield cluster
    finally:
        for machine in cluster.machines:
            print(f"--- {machine}", cluster.log(machine), sep="\n")
            docker("rm", "--force", cluster[machine], check=False)
        docker("network", "rm", cluster.network, cluster["other"])


@pytest.fixture(scope="module")
def results(cluster):
    script = f"cd {STUDY} && HF_HOME={STUDY}/hf python -P cluster_driver.py {cluster.head}:6379"
    return json.loads(cluster.execute("head", script).stdout)


def test_the_machines_share_no_disk(cluster):
    assert [cluster.inspect(machine)["Mounts"] for machine in cluster.machines] == [[]] * 4
    assert cluster.execute("first", f"ls {STUDY}", check=False).returncode


@pytest.mark.parametrize("name", ["own", "hub", "images"])
def test_a_run_gives_the_model_of_one_machine(results, name):
    assert results["cluster"][name]["model_sha256"] == results["alone"][name]["model_sha256"]
    assert results["cluster"][name]["failed_clients"] == 0


def test_so_do_calibration_features_and_a_sweep_that_builds_on_a_run(results):
    there, here = results["cluster"], results["alone"]
    assert there["own"]["calibration"]["after"] == here["own"]["calibration"]["after"]
    assert not [text for text in results["notices"] if "cannot share" in text]
    assert len({cell["model_sha256"] for cell in there["sweep"]}) == 2
    for sent, own in zip(there["sweep"], here["sweep"], strict=True):
        assert (sent["model_sha256"], sent["privacy"]) == (own["model_sha256"], own["privacy"])


def test_no_data_model_or_code_is_left_on_the_workers(cluster, results):
    for worker in ("first", "second"):
        assert not cluster.execute(worker, "ls /tmp/.cache/fedpriv").stdout  # it did get copies
        cluster.wait(lambda w=worker: not cluster.copies(w), "the copies to go")
        cluster.wait(lambda w=worker: not cluster.execute(w, SCRATCH).stdout, "the code to go")
        assert not cluster.left_behind(worker)


def test_strangers_and_other_releases_are_turned_away(cluster):
    def refusal(command):
        done = cluster.execute("outside", command, check=False)
        assert done.returncode == 2 and done.stderr.count("\n") == 1, done.stderr
        return done.stderr

    head = cluster.head
    for command in (f"join {head}:6379", f"submit {head}:8265 run --out /tmp/no"):
        assert "does not accept" in refusal(f"RAY_AUTH_TOKEN=wrong fedpriv cluster {command}")
    older = "import fedpriv.version as v; v.__version__ = '0.0.1'; from fedpriv.cli.main import *"
    said = refusal(f'python -c "{older}; sys.exit(main())" cluster join {head}:6379')
    assert f"fedpriv {__version__}" in said and "outside, has 0.0.1" in said
    status = f"curl -s -o /dev/null -w '%{{http_code}}' {head}:8265/api/jobs/"
    assert cluster.execute("outside", status).stdout == "401"


def test_a_submitted_run_outlives_a_worker_and_resumes_after_the_head(cluster, results):
    def submit(options):
        command = f"fedpriv cluster submit {cluster.head}:8265 run {options} --out /tmp/back --json"
        return ["docker", "exec", "-w", STUDY, cluster["outside"], *command.split()]

    def rounds():
        return cluster.execute("head", f"cat {JOBS}/*/out/metrics.jsonl", False).stdout.count("\n")

    def wait(condition, what):
        cluster.wait(lambda: condition() or job.poll() is not None, what)
        assert job.poll() is None, job.communicate()

    for worker in ("first", "second"):
        cluster.execute(worker, "touch /tmp/slowly")  # so that the run cannot end too soon
    command = submit("images.toml --send pictures --send nets.py")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            wait(rounds, "the first round")
            assert cluster.copies("second")
            cluster.kill("second")
            cluster.join("third", cpus=2)
            wait(lambda: len(cluster.copies("third")) == 3, "two new workers, and their keeper")
            (copy,) = set(cluster.copies("third"))
            assert int(copy.split()[1]) == IMAGES * 3 * SIDE**2 > PIECE_BYTES
            done = rounds()
            wait(lambda: rounds() > done, "a round with the new workers")
            for machine in ("head", "first", "third"):
                cluster.kill(machine)
            assert "--resume" in job.communicate(timeout=PATIENCE)[1] and job.returncode == 1
        finally:
            job.kill()
    assert {Path(path).name for path in cluster.left_behind("second")} <= CODE

    docker("start", cluster["head"])
    cluster.cut_off("head")
    cluster.join("fourth")
    cluster.wait_until_up("head", times=2)
    cluster.wait_until_up("fourth")
    assert done < rounds() < ROUNDS
    summary = json.loads(docker(*submit("--resume")[1:]).stdout)
    assert summary["model_sha256"] == results["alone"]["images"]["model_sha256"]
    back = cluster.execute("outside", "cd /tmp/back; sha256sum model.*; cat config.toml").stdout
    assert summary["model_sha256"] in back and f'"{STUDY}/pictures"' in back and JOBS not in back
    assert not cluster.execute("head", f"ls {JOBS}").stdout
    assert not cluster.execute("fourth", "find /tmp -name files.zip -o -name order.json").stdout


def test_no_container_tried_to_reach_an_outside_address(cluster):
    loaded = cluster.execute("head", "grep -h Loading /tmp/fedpriv-*/session_*/logs/dashboard.log")
    assert set(re.findall(r"(\w+)'>", loaded.stdout)) == {"JobHead"}
    running = [name for name in cluster.machines if cluster.inspect(name)["State"]["Running"]]
    tries = cluster.tries | {machine: cluster.count_tries(machine) for machine in running}
    assert len(tries) >= len(cluster.machines) and not any(tries.values()), tries

    # The counts do show a try, here towards this test's other network, and a datagram.
    other = json.loads(docker("network", "inspect", cluster["other"]).stdout)[0]
    address = other["IPAM"]["Config"][0]["Subnet"].replace(".0/", ".9/").partition("/")[0]
    script = (
        "from socket import *; s = socket(type=SOCK_DGRAM); s.bind(('127.0.0.1', 0)); "
        f"s.sendto(b'', s.getsockname()); socket(type=SOCK_DGRAM).connect_ex(('{address}', 9))"
    )
    cluster.execute("outside", f'python -c "{script}"')
    assert cluster.count_tries("outside") == {"IpOutNoRoutes": 1, "UdpOutDatagrams": 1}
