"""Flower's own SuperLink, with TLS, node authentication and a database."""

import logging
import sys
from pathlib import Path

from flwr.superlink.cli import flower_superlink

from fedpriv.deploy.keys import AUTHORITY_FILE


def run(folder: Path, host: str, port: int) -> None:
    logging.getLogger("uvicorn.access").addFilter(lambda _: False)  # a line for every poll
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
