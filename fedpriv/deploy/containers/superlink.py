"""Flower's own SuperLink, with TLS and node authentication.

It keeps its state in memory. Its database took most of a round's time, put every reply on disk,
and holds nothing that a restart needs: the keys are in server/nodes, and the run has checkpoints.
"""

import contextlib
import logging
import sys
import threading
import time
from pathlib import Path

import httpx
from flwr.superlink import main as application
from flwr.superlink.cli import flower_superlink
from flwr.superlink.routers.control.middlewares import ControlEventLogMiddleware
from flwr.superlink.routers.fleet.middlewares import FleetEventLogMiddleware

from fedpriv.deploy.containers.link import Link
from fedpriv.deploy.layout import AUTHORITY_FILE, ServerFolder

_POLL_SECONDS = 1.0
# No event log is set up, yet these would wrap every request.
_IDLE_LAYERS: tuple[object, ...] = (ControlEventLogMiddleware, FleetEventLogMiddleware)


def run(folder: Path, host: str, port: int) -> None:
    logging.getLogger("uvicorn.access").addFilter(lambda _: False)  # a line for every poll
    layers = [layer for layer in application._get_middleware() if layer.cls not in _IDLE_LAYERS]
    application._get_middleware = lambda: layers
    keys = ServerFolder(folder.absolute().parent / "server").node_keys
    link = Link(f"localhost:{port}", (folder / AUTHORITY_FILE).read_bytes())
    threading.Thread(target=_keep_admitting, args=(link, keys), daemon=True).start()
    sys.argv = [
        "flower-superlink",
        f"--host={host}",
        f"--port={port}",
        f"--ssl-certfile={folder / 'tls.crt'}",
        f"--ssl-keyfile={folder / 'tls.key'}",
        f"--ssl-ca-certfile={folder / AUTHORITY_FILE}",
        "--enable-supernode-auth",
        # The SuperLink starts no app: the server's own container takes the task.
        "--isolation=process",
    ]
    flower_superlink()


def _keep_admitting(link: Link, keys: Path) -> None:
    """So that `admit` and `remove` count at once, also between studies."""
    while keys.is_dir():
        with contextlib.suppress(httpx.HTTPError):
            link.admit(keys)
        time.sleep(_POLL_SECONDS)
