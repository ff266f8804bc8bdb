"""A deployed node: it checks its owner's files, then serves a SuperNode that it keeps running."""

import subprocess
import sys
import time

import httpx
from flwr.clientapp import ClientApp

from fedpriv import plugins
from fedpriv.clients.app import build_client_app
from fedpriv.clients.guarded import GuardedNode
from fedpriv.clients.ledger import Ledger, LedgerError
from fedpriv.clients.policy import read_policy
from fedpriv.deploy.containers import executor
from fedpriv.deploy.containers.census import add_census
from fedpriv.deploy.layout import NodeFolder
from fedpriv.deploy.party_data import read_clients, read_schema
from fedpriv.errors import describe, notice

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 3.0
_STOP_SECONDS = 5.0


def build_app(files: NodeFolder) -> ClientApp:
    """Every mistake in the owner's files ends here, before the server has heard of the node."""
    policy, ledger = read_policy(files.policy), Ledger.open(files.ledger)
    public = read_schema(files.schema)
    data, ids = read_clients(files, public.schema, policy.client_column)
    if any(map(plugins.is_reference, (*policy.models, *policy.mechanisms))):
        plugins.add_folder(files.code)
    node = GuardedNode(data, ids, policy, ledger)
    node.warm_up()
    app = build_client_app(node)
    add_census(app, node.clients, public.digest)
    print(f"{node.clients:,} clients, each capped at ε = {policy.epsilon:g}, δ = {policy.delta:g}")
    return app


def serve(files: NodeFolder, link: str, port: int) -> None:
    command = [sys.executable, "-m", "fedpriv.deploy", "supernode", str(files.path)]
    with files.exclusive():
        app = build_app(files)
        while True:
            supernode = subprocess.Popen([*command, f"--link={link}", f"--port={port}"])
            try:
                _execute(app, supernode, f"127.0.0.1:{port}")
            finally:
                _stop(supernode)
            notice(f"not connected to {link}, trying again. The node's log has the reason")
            time.sleep(_RETRY_SECONDS)


def _execute(app: ClientApp, supernode: "subprocess.Popen[bytes]", address: str) -> None:
    """Until the SuperNode exits, or holds a task that cannot be answered and would block it."""
    with executor.runtime_client(address) as queue:
        while supernode.poll() is None:
            try:
                if not executor.serve_next(queue, address, app):
                    time.sleep(_POLL_SECONDS)
            except httpx.ConnectError:  # it is not listening yet
                time.sleep(_POLL_SECONDS)
            except LedgerError:
                raise
            except Exception as error:
                notice(f"dropped a message that could not be handled: {describe(error)}")
                return


def _stop(supernode: "subprocess.Popen[bytes]") -> None:
    """Politely first, so that it signs off and may sign in again at once."""
    supernode.terminate()
    try:
        supernode.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        supernode.kill()
        supernode.wait()
