"""Real containers: one image for the session, and deployments that are removed afterwards."""

import contextlib
import io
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
PATIENCE = 900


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


def fedpriv_deploy(*arguments, check=True):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(["deploy", *map(str, arguments)])
    assert not (check and status), f"{arguments}\n{out.getvalue()}\n{err.getvalue()}"
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session")
def image():
    """FEDPRIV_TEST_IMAGE, or one built on FEDPRIV_BASE_IMAGE, or else on base_image.py's."""
    if reason := docker.missing():
        pytest.skip(reason)
    if ready := os.environ.get("FEDPRIV_TEST_IMAGE"):
        yield ready
        return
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
        if verb != "up":
            return fedpriv_deploy(verb, self.path, *options, check=check)
        program = Path(sys.executable).with_name("fedpriv")  # a process, so that it can time out
        return run(program, "deploy", verb, self.path, "--image", self.image, *options, check=check)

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

    def route(self):
        """Options for an owner's `up`: this server's network stands in for the way to its host."""
        path = self.path.with_name("route.yml")
        network = {"external": True, "name": self.network("fleet")}
        path.write_text(json.dumps({"networks": {"fleet": network}}))
        return "--override", path

    def ledger(self, node):
        return Ledger.open(self.deployment.node(node).ledger)

    def rounds(self):
        return self.folder.read_metrics() if self.folder.metrics_file.exists() else []

    def next_round(self, wanted=lambda reports: True, what="another round"):
        """Wait for a round, after those that are done, whose number of reports is as `wanted`."""
        done = len(self.rounds())
        self.wait(lambda: any(wanted(line["reports"]) for line in self.rounds()[done:]), what)

    def crash(self, service):
        os.kill(self.inspect(service)["State"]["Pid"], signal.SIGKILL)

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
            print(f"--- {service}", *self.log(service).splitlines()[-15:], sep="\n")
        docker.compose(self.deployment, "down", "--remove-orphans", "--timeout=0")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def deploy(image, tmp_path_factory):
    """A function that runs `deploy init`. Its `.adopt(path)` takes charge of another folder."""
    with contextlib.ExitStack() as cleanup:

        def adopt(path):
            stack = Stack(path, image)
            cleanup.callback(stack.remove)
            return stack

        def init(source, *options, settings=None):
            path = tmp_path_factory.mktemp("containers") / "deployment"
            options += tuple(f"--set={key}={value}" for key, value in (settings or {}).items())
            place = [f"--out={path}", f"--listen=127.0.0.1:{free_port()}"]
            fedpriv_deploy("init", source, *place, *options)
            return adopt(path)

        def enrol(operator, name, rows):
            """An owner who joins from an invitation, in a folder of their own."""
            home = tmp_path_factory.mktemp(name)
            operator.command("invite", name, "--out", home / "invitation")
            fedpriv_deploy("join", home / "invitation", "--out", home / "node", "--data", rows)
            operator.command("admit", home / "node/request.json")
            return adopt(home / "node")

        init.adopt, init.enrol, init.command, init.free_port = (
            adopt,
            enrol,
            fedpriv_deploy,
            free_port,
        )
        yield init
