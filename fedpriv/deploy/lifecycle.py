"""Starting a deployment's containers, following them, and stopping them."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fedpriv.deploy import docker
from fedpriv.deploy.layout import EXITING, NOT_ADMITTED, PRIVATE_CAUSE, Deployment
from fedpriv.deploy.rendering import DEFAULT_IMAGE, write_compose_files
from fedpriv.deploy.study import edited_keys
from fedpriv.errors import FedprivError, InputError, notice
from fedpriv.runs.folder import RunFolder

_POLL_SECONDS = 2.0
_ADMISSION_SECONDS = 90.0
_CONNECT_SECONDS = 300.0
_CRASHES_TO_GIVE_UP = 4


def start(
    deployment: Deployment, image: str | None, base_image: str | None, override: Path | None
) -> float:
    """Build the image, unless one is named, and start what is not running. Returns the time."""
    if override is not None and not override.is_file():
        raise InputError(f"--override: there is no file {override}. Check the path")
    if deployment.has_server:
        _check_study(deployment)
    docker.require()
    if image is None:
        docker.build(DEFAULT_IMAGE, base_image)
    elif not docker.has_image(image):
        raise InputError(f"Docker has no image {image!r}. Build or pull it, or leave --image out")
    write_compose_files(deployment, image or DEFAULT_IMAGE)
    began = time.time()
    changes = [f"--file={override.resolve()}"] if override else []
    docker.compose(deployment, *changes, "up", "--detach", "--remove-orphans")
    return began


def _check_study(deployment: Deployment) -> None:
    server = deployment.server
    if edited := edited_keys(deployment):
        raise InputError(
            f"{server.config} has changed since its run began: {edited}. Undo that, or start a new "
            "study with `fedpriv deploy next`"
        )
    if not server.names() and not server.names("invited"):
        raise InputError("there is no node, so nobody could train. See `fedpriv deploy invite`")


def stop(deployment: Deployment) -> None:
    """Remove the containers and networks. Keys, ledgers and the run are files, and stay."""
    docker.require()
    docker.compose(deployment, "down", "--remove-orphans")


def follow_run(
    deployment: Deployment, since: float, on_round: Callable[[dict[str, Any], int], None]
) -> dict[str, Any]:
    """Report each round until the server app is done, and return the run's summary."""
    folder, shown = RunFolder(deployment.run), 0
    for containers in _watch(deployment, since):
        lines = folder.read_metrics()[shown:] if folder.metrics_file.exists() else []
        for line in lines:
            on_round(line, folder.read_config().training.rounds or 0)
        shown += len(lines)
        server = containers.get("server")
        if server is None or server.state == "exited":
            break
    if server is None or server.exit_status:
        raise FedprivError("the server was stopped. `fedpriv deploy up` resumes its run")
    return folder.read_summary()


def await_connection(deployment: Deployment, since: float) -> None:
    """Until every node here is connected. One that the server turns away keeps trying."""
    for containers in _watch(deployment, since):
        waiting = [container for container in containers.values() if container.state != "healthy"]
        if containers and not waiting:
            return
        logs = [container.log(since)[-1:] for container in waiting]
        turned_away = containers and all(log == [f"note: {NOT_ADMITTED}"] for log in logs)
        if time.time() > since + (_ADMISSION_SECONDS if turned_away else _CONNECT_SECONDS):
            raise FedprivError(
                f"the node is not connected to {deployment.manifest.server}, and keeps trying. "
                f"For the reason, run `docker compose logs` in {deployment.path}"
            )


def _watch(deployment: Deployment, since: float) -> Iterator[dict[str, docker.Container]]:
    """Yield the containers now and then. Pass on their notices, and raise if one cannot start."""
    before = Counter({name: c.restarts for name, c in docker.containers(deployment).items()})
    said = set()
    while True:
        containers = docker.containers(deployment)
        for name, container in containers.items():
            log, private = container.log(since), _private_notes(deployment, name)
            errors = [line.removeprefix("error: ") for line in log if line.startswith("error: ")]
            crashes = container.restarts - before[name]
            down = container.state == "restarting"
            if (errors and (down or crashes)) or (down and crashes >= _CRASHES_TO_GIVE_UP):
                cause = (errors or log or ["no message"])[-1]
                withheld = cause.startswith(PRIVATE_CAUSE)
                if withheld and not private:
                    continue  # the node is just starting again
                kind = InputError if f"{EXITING}{InputError.exit_status}" in log else FedprivError
                cause = _on_this_host(deployment, name, private[-1] if withheld else cause)
                raise kind(f"{name} stopped: {cause}. Then run `fedpriv deploy up` again")
            notes = [line.removeprefix("note: ") for line in log if line.startswith("note: ")]
            for line in notes + private * (container.state == "healthy"):
                if (name, line) not in said:
                    said.add((name, line))
                    notice(f"{name}: {_on_this_host(deployment, name, line)}")
        yield containers
        time.sleep(_POLL_SECONDS)


def _private_notes(deployment: Deployment, service: str) -> list[str]:
    """What a node on this host keeps out of its log, for its owner's own terminal."""
    try:
        return deployment.node(service.removeprefix("node-")).notes.read_text().splitlines()
    except FileNotFoundError:
        return []


def _on_this_host(deployment: Deployment, service: str, text: str) -> str:
    """A container's message, with the paths under which its owner knows the files."""
    mounts = {
        "/node": deployment.node(service.removeprefix("node-")).path,
        "/server": deployment.server.path,
        "/output": deployment.run,
    }
    return re.sub(r"(?<!\S)(/node|/server|/output)\b", lambda found: str(mounts[found[1]]), text)
