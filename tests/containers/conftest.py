"""Real containers: one image for the session, and deployments that are removed afterwards."""

import contextlib
import json
import os
import runpy
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fedpriv.cli.main import main
from fedpriv.clients.ledger import Ledger
from fedpriv.deploy import docker
from fedpriv.deploy.layout import Deployment
from fedpriv.runs.folder import RunFolder

# Several times what anything takes on two cores. Only a failing test waits this long.
PATIENCE = 1200


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.containers)


def run(*command, check=True):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", timeout=PATIENCE
    )
    assert not (check and result.returncode), f"{command}\n{result.stdout}\n{result.stderr}"
    return result


@pytest.fixture(scope="session")
def image():
    """The project's image, on FEDPRIV_BASE_IMAGE or else on a base made with debootstrap."""
    if reason := docker.missing():
        pytest.skip(reason)
    base = os.environ.get("FEDPRIV_BASE_IMAGE")
    if base is None:
        recipe = runpy.run_path(str(Path(__file__).with_name("base_image.py")))
        if os.geteuid() or not all(map(shutil.which, recipe["TOOLS"])):
            pytest.skip(f"the base image needs root and {recipe['TOOLS']}: set FEDPRIV_BASE_IMAGE")
        base = recipe["build"]()
    name = f"fedpriv-test:{secrets.token_hex(4)}"
    docker.build(name, base)
    yield name
    run("docker", "rmi", "--no-prune", name, check=False)


class Stack:
    """One deployment, driven through the command line as its operator would."""

    run = staticmethod(run)

    def __init__(self, path, image):
        self.path, self.image = path, image
        self.folder = RunFolder(path / "run")

    @property
    def deployment(self):
        return Deployment.read(self.path)

    def command(self, verb, *options, check=True):
        program = Path(sys.executable).with_name("fedpriv")
        image = ["--image", self.image] if verb == "up" else []
        return run(program, "deploy", verb, self.path, *image, *options, check=check)

    def json(self, verb, *options):
        return json.loads(self.command(verb, *options, "--json").stdout)

    def container(self, service):
        return docker.containers(self.deployment)[service]

    def inspect(self, service):
        return json.loads(run("docker", "inspect", self.container(service).id).stdout)[0]

    def log(self, service):
        result = run("docker", "logs", self.container(service).id)
        return result.stdout + result.stderr

    def execute(self, service, *command):
        return run("docker", "exec", self.container(service).id, *command, check=False)

    def network(self, name):
        return f"{self.deployment.manifest.project}_{name}"

    def ledger(self, node):
        return Ledger.open(self.deployment.node(node).ledger)

    def rounds(self):
        return self.folder.read_metrics() if self.folder.metrics_file.exists() else []

    def crash_after(self, service, text):
        """SIGKILL a service as soon as it logs `text`. Bringing it back is Docker's job."""
        details = self.inspect(service)
        follow = ["timeout", str(PATIENCE), "docker", "logs", "-f", "--tail=0", details["Id"]]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(follow, **output) as log:
            try:
                assert any(text in line for line in log.stdout), f"{service} never logged {text}"
                os.kill(details["State"]["Pid"], signal.SIGKILL)
            finally:
                log.terminate()

    def wait(self, condition, what):
        deadline = time.monotonic() + PATIENCE / 3
        while not (found := condition()):
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            time.sleep(0.3)
        return found

    def remove(self):
        """The logs are printed first, so that pytest shows them beside a failure."""
        for service in docker.containers(self.deployment):
            print(f"--- {service}", *self.log(service).splitlines()[-25:], sep="\n")
        docker.compose(self.deployment, "down", "--remove-orphans", "--timeout=0")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def deploy(image, tmp_path_factory):
    """A function that runs `deploy init`. Its `.adopt(path)` takes charge of a bundle."""
    with contextlib.ExitStack() as cleanup:

        def adopt(path):
            stack = Stack(path, image)
            cleanup.callback(stack.remove)
            return stack

        def init(source, *options, settings=None):
            path = tmp_path_factory.mktemp("containers") / "deployment"
            options += tuple(f"--set={key}={value}" for key, value in (settings or {}).items())
            place = [f"--out={path}", f"--listen=127.0.0.1:{free_port()}"]
            assert main(["deploy", "init", str(source), *place, *options]) == 0
            return adopt(path)

        init.adopt = adopt
        yield init
