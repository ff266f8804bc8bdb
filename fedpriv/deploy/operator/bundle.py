"""Handing one node over to its owner."""

import shutil
from pathlib import Path

from fedpriv.deploy import layout
from fedpriv.deploy.layout import Address, Deployment, Manifest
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
    if Address.parse(manifest.server, "the server", layout.PROXY_PORT).is_loopback:
        notice(
            f"the server's address is {manifest.server}, which no other host can reach. For that, "
            "make the deployment with --server HOST and --listen ADDRESS"
        )
    own = Deployment(out.resolve(), Manifest(server=manifest.server, listen=None, nodes=(name,)))
    with deployment.node(name).exclusive():
        try:
            own.node(name).path.parent.mkdir(parents=True)
            own.path.chmod(0o700)
            own.write_manifest()
            write_compose_files(own)
            shutil.move(deployment.node(name).path, own.node(name).path)
        except OSError as error:
            raise write_failure(out, error) from None
    others = tuple(other for other in manifest.nodes if other != name)
    rest = Deployment(deployment.path, manifest.model_copy(update={"nodes": others}))
    rest.write_manifest()
    write_compose_files(rest)
    return own
