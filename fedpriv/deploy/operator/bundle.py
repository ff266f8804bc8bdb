"""Handing one node over to its owner."""

import shutil
from pathlib import Path

from fedpriv.deploy import layout
from fedpriv.deploy.layout import Deployment, Manifest
from fedpriv.deploy.rendering import write_compose_files
from fedpriv.errors import InputError, notice, unknown
from fedpriv.files import write_failure


def hand_over_node(deployment: Deployment, name: str, out: Path) -> Deployment:
    """Move a node into a deployment of its own. Two copies of a ledger could each spend the cap."""
    manifest = deployment.manifest
    if not manifest.nodes:
        raise InputError(f"every node of {deployment.path} has been handed over already")
    if name not in manifest.nodes:
        raise unknown("node", name, manifest.nodes)
    if out.resolve().is_relative_to(deployment.path):
        raise InputError(f"{out} lies inside the deployment. Choose an --out beside it")
    layout.require_empty(out)
    deployment.warn_if_unreachable()
    own = Deployment(out.resolve(), Manifest(server=manifest.server, listen=None, nodes=(name,)))
    node = own.node(name)
    with deployment.node(name).exclusive():
        try:
            node.path.parent.mkdir(parents=True)
            own.path.chmod(0o700)
            own.write_manifest()
            shutil.move(deployment.node(name).path, node.path)
            # A secure sum hides nothing from whoever has seen its keys, so the owner makes those.
            listed = deployment.server.node_keys / f"{name}.exchange"
            for path in (node.exchange_key, node.roster, listed):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise write_failure(out, error) from None
    rest = deployment.with_manifest(nodes=tuple(n for n in manifest.nodes if n != name))
    write_compose_files(rest)
    write_compose_files(own)
    notice(
        "warning: a bundle holds a private key that was made on this host, so its owner cannot "
        "know that nobody else has it. With `fedpriv deploy invite`, owners make their own"
    )
    return own
