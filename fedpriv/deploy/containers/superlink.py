"""Flower's own SuperLink, with TLS, node authentication and a database."""

import contextlib
import logging
import sys
import threading
import time
from pathlib import Path

import httpx
from flwr.superlink.cli import flower_superlink

from fedpriv.deploy.containers.link import Link
from fedpriv.deploy.layout import AUTHORITY_FILE, ServerFolder

_POLL_SECONDS = 1.0


def run(folder: Path, host: str, port: int) -> None:
    logging.getLogger("uvicorn.access").addFilter(lambda _: False)  # a line for every poll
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
        f"--database={folder / 'state' / 'superlink.sqlite'}",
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
