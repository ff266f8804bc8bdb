"""The default federation, as `make deploy` runs it, and what it refuses afterwards."""

import http.client
import json
import re
import shutil
import ssl
import tarfile
from pathlib import Path

import httpx
import pytest
from flwr.proto.fleet_pb2 import ActivateNodeRequest, RegisterNodeFleetRequest
from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

import fedpriv
from fedpriv.deploy import docker

REPOSITORY = Path(__file__).parents[2]
SERVICES = ("superlink", "proxy", "server", "node-a", "node-b", "node-c")


@pytest.fixture(scope="module")
def stack(deploy):
    stack = deploy("digits-sstq")
    stack.command("up", "--detach")
    stack.wait(stack.rounds, "the first round")
    stack.run_key = json.loads((stack.folder.state / "secrets.json").read_text())["key"]
    stack.summary = stack.json("up")
    return stack


def connect(stack, secure=True):
    address = stack.deployment.manifest.listen
    if not secure:
        return http.client.HTTPConnection(address, timeout=60)
    context = ssl.create_default_context(cafile=stack.path / "proxy" / "ca.crt")
    return http.client.HTTPSConnection(address, timeout=60, context=context)


def post(connection, path, length=0):
    """The status. The body is announced and never sent."""
    try:
        headers = {"Content-Type": "application/protobuf", "Content-Length": str(length)}
        connection.request("POST", path, headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_three_nodes_train_digits_and_leave_an_ordinary_run_folder(stack):
    summary = stack.summary
    assert summary["accuracy"] >= 0.85
    assert summary["reports"] == summary["clients"] == 200_000
    assert (summary["privacy"]["trust"], summary["privacy"]["epsilon"]) == ("local", 4)
    assert summary == stack.folder.read_summary()
    assert (stack.folder.path / "report.html").exists() and not any(stack.folder.state.iterdir())
    assert fedpriv.load(stack.folder.path).predict_proba([[0] * 64]).shape == (1, 10)


def test_status_shows_every_budget_spent_once(stack):
    status = stack.json("status")
    assert status["run"]["finished"]
    assert sum(node["reports"] for node in status["nodes"].values()) == 200_000
    for node in status["nodes"].values():
        assert node["reports"] == node["clients_charged"]
        assert node["epsilon"]["remaining"] == 0 and node["delta"]["spent"] == 0


def test_the_bytes_on_the_wire_are_those_in_the_manual(stack):
    """The proxy logs every request's size. Each node is asked once a round, and once before."""
    sizes = re.findall(r" ([a-z-]+) 200 in=(\d+) out=(\d+)", stack.log("proxy"))
    exchanges = 3 * stack.summary["rounds"]
    measured = {
        "upload": sum(int(up) for call, up, _ in sizes if call.startswith("push")) / exchanges,
        "download": sum(int(down) for call, _, down in sizes if call.startswith("pull"))
        / exchanges,
    }
    print(measured)
    manual = (REPOSITORY / "docs" / "deployment.md").read_text()
    for name, size in measured.items():
        stated = re.search(rf"\| The whole {name}.*?\| ([\d,]+) \|", manual)[1]
        assert size == pytest.approx(int(stated.replace(",", "")), rel=0.2)


def test_containers_are_healthy_without_root_and_only_the_proxy_has_a_port(stack):
    for service in SERVICES:
        details = stack.inspect(service)
        assert details["HostConfig"]["RestartPolicy"]["Name"] in ("unless-stopped", "on-failure")
        assert details["RestartCount"] == 0
        published = (details["HostConfig"]["PortBindings"] or {}).values()
        assert [port["HostIp"] for (port,) in published] == ["127.0.0.1"] * (service == "proxy")
        if service != "server":  # which has finished
            assert int(stack.execute(service, "id", "-u").stdout) > 0
            stack.wait(lambda name=service: stack.container(name).state == "healthy", service)
    for network in ("fleet", "control"):
        found = stack.run("docker", "network", "inspect", stack.network(network)).stdout
        assert json.loads(found)[0]["Internal"]


def test_every_line_of_every_log_has_its_time(stack):
    for service in SERVICES:
        lines = stack.log(service).splitlines()
        assert lines and all(re.match(r"\d{4}.\d\d.\d\d.\d\d:\d\d", line) for line in lines)


def test_status_shows_when_each_node_last_answered(stack):
    status = stack.json("status")
    assert status["problems"] == status["warnings"] == []
    assert all(status[view][name]["last_answered"] for view in ("nodes", "fleet") for name in "abc")


def test_the_image_has_the_pinned_packages_and_without_cuda_is_under_2_gb(stack):
    listed = stack.execute("node-a", "python", "-m", "pip", "list", "--format=freeze").stdout
    installed = dict(line.lower().replace("_", "-").split("==") for line in listed.split())
    lines = (REPOSITORY / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line and "torch" not in line)
    shared = pins.keys() & installed.keys()
    assert "numpy" in shared and all(pins[name] == installed[name] for name in shared)
    if not any(name.startswith("nvidia") for name in installed):
        size = stack.run("docker", "image", "inspect", "--format={{.Size}}", stack.image).stdout
        assert int(size) < 2e9


def test_a_node_without_a_valid_key_is_refused(stack):
    private, public = generate_key_pairs()
    key = public_key_to_bytes(public)
    admitted = (stack.deployment.server.node_keys / "a.pub").read_bytes()
    authority = (stack.path / "proxy" / "ca.crt").read_bytes()
    with FleetHttpClient.from_server_address(
        stack.deployment.manifest.listen,
        False,
        authority,
        [NodeAuthHttpInterceptor(private, public)],
    ) as stranger:
        for call, request in (
            (stranger.RegisterNode, RegisterNodeFleetRequest(public_key=key)),
            (stranger.ActivateNode, ActivateNodeRequest(public_key=key, heartbeat_interval=30)),
            (
                stranger.ActivateNode,
                ActivateNodeRequest(public_key=admitted, heartbeat_interval=30),
            ),
        ):
            with pytest.raises(httpx.HTTPStatusError) as refusal:
                call(request)
            assert refusal.value.response.status_code in (400, 401, 403, 412)


def test_plain_and_oversized_requests_stop_at_the_proxy(stack):
    path = "/v1/fleet/pull-messages"
    assert post(connect(stack), path) == 401  # the SuperLink's own answer to an unsigned call
    assert post(connect(stack, secure=False), path) == 400
    assert post(connect(stack), path, length=3 * 2**20) == 413


def test_the_proxy_writes_no_upload_to_a_file(stack):
    connection = connect(stack)
    headers = {"Content-Type": "application/protobuf"}
    connection.request("POST", "/v1/fleet/push-object", bytes(3 * 2**19), headers)
    assert connection.getresponse().status in (400, 401)  # the SuperLink has read it
    connection.close()
    assert "temporary file" not in stack.log("proxy")


def test_a_node_cannot_reach_the_control_api(stack):
    def status(service, address, path):
        curl = ["curl", "-s", "-o/dev/null", "-w%{http_code}", "-m10", "--path-as-is", "-k"]
        request = ["-HContent-Type: application/protobuf", "-d", "", f"https://{address}{path}"]
        return int(stack.execute(service, *curl, *request).stdout)

    path = "/v1/control/list-nodes"
    link = stack.inspect("superlink")["NetworkSettings"]["Networks"][stack.network("control")]
    direct = f"{link['IPAddress']}:8000"
    assert status("proxy", direct, path) == 200
    assert status("node-a", direct, path) == 0
    for detour in (path, f"/v1/fleet/../..{path}", "/v1/fleet/%2e%2e/control/list-nodes", "/docs"):
        assert status("node-a", "proxy:9092", detour) == 404


def secret_lines(stack):
    keys = list(stack.path.rglob("*.key"))
    assert len(keys) == 8
    # A long key's first line of Base64 is the same in all keys of its kind.
    bodies = [key.read_text().splitlines()[1:-1] for key in keys]
    return [line for body in bodies for line in body[1:-1] or body] + [stack.run_key]


def test_no_secret_is_in_a_log_or_a_public_file(stack):
    texts = [stack.log(service) + json.dumps(stack.inspect(service)) for service in SERVICES]
    public = [*stack.folder.path.glob("*.*"), stack.path / ".env", *stack.path.glob("*.yml")]
    text = "".join(texts) + "".join(path.read_text(errors="replace") for path in public)
    assert not [line for line in secret_lines(stack) if line in text]


def test_no_secret_enters_an_image_or_the_repository(stack, tmp_path):
    """Keys are planted in a copy of the source, and all that a build would see is searched."""
    context = tmp_path / "source"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY / "fedpriv", context / "fedpriv", symlinks=True, ignore=ignored)
    for name in (".dockerignore", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, context)
    for place in ("deployment", "fedpriv/left-here"):
        shutil.copytree(stack.path, context / place, ignore=shutil.ignore_patterns("*.sqlite-*"))
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY . /\n")
    name, saved = f"{stack.image}-context", tmp_path / "image.tar"
    stack.run("docker", "build", "-f", tmp_path / "Dockerfile", "-t", name, context)
    try:
        container = stack.run("docker", "create", name, "nothing").stdout.strip()
        stack.run("docker", "export", "-o", saved, container)
        stack.run("docker", "rm", container)
    finally:
        stack.run("docker", "rmi", name)
    with tarfile.open(saved) as archive:
        names = archive.getnames()
    assert "fedpriv/deploy/keys.py" in names
    assert not [name for name in names if re.search(r"\.(key|sqlite|npz|safetensors)$", name)]
    assert not [line for line in secret_lines(stack) if line.encode() in saved.read_bytes()]

    stack.run("git", "init", context)
    assert ".key" not in stack.run("git", "-C", context, "status", "--short", "-uall").stdout
    header = "BEGIN [A-Z ]*PRIVATE KEY"
    assert not stack.run("git", "-C", REPOSITORY, "grep", "-E", header, check=False).stdout


def test_the_top_level_compose_file_describes_the_same_services(stack, tmp_path):
    shutil.copy(REPOSITORY / "docker-compose.yml", tmp_path)
    listed = docker.compose(stack.deployment, "config", "--services")
    top = type(stack.deployment)(tmp_path, stack.deployment.manifest)
    assert set(docker.compose(top, "config", "--services").split()) == set(listed.split())


def test_down_removes_the_containers_and_keeps_the_ledgers(stack):
    status = stack.json("down")
    assert status["services"] == {} and status["nodes"]["a"]["reports"] > 0
