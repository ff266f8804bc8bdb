"""What the containers run: `python -m fedpriv.deploy ROLE FOLDER`. It is no public command."""

import logging
import os
import signal
import sys
from pathlib import Path

import typer

from fedpriv import offline
from fedpriv.deploy.layout import LINK_PORT, NodeFolder, ServerFolder
from fedpriv.errors import FedprivError

_RUNTIME_PORT = 9094

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def superlink(folder: Path, host: str = "0.0.0.0", port: int = LINK_PORT) -> None:
    from fedpriv.deploy.containers.superlink import run

    run(folder, host, port)


@app.command()
def server(folder: Path, out: Path, link: str = typer.Option()) -> None:
    from fedpriv.deploy.containers.server import serve

    serve(ServerFolder(folder), out, link)


@app.command()
def node(folder: Path, link: str = typer.Option(), port: int = _RUNTIME_PORT) -> None:
    from fedpriv.deploy.containers.node import serve

    serve(NodeFolder(folder), link, port)


@app.command()
def supernode(folder: Path, link: str = typer.Option(), port: int = _RUNTIME_PORT) -> None:
    from fedpriv.deploy.containers.supernode import run

    run(folder, link, port)


def main() -> None:
    offline.silence_telemetry()
    # A host's services would otherwise each start a spinning thread for every core.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    # A container's first process ignores the signal that stops it, unless it has a handler.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    logging.getLogger("fedpriv").addHandler(handler)
    logging.getLogger("fedpriv").propagate = False
    try:
        app()
    except FedprivError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
