"""Making a deployment's folder, and renewing its certificates."""

import datetime
from pathlib import Path

import numpy as np

from fedpriv.config import Config
from fedpriv.deploy import party_data
from fedpriv.deploy.address import Address
from fedpriv.deploy.keys import Authority, read_certificates, write_node_key
from fedpriv.deploy.layout import (
    PROXY_PORT,
    Deployment,
    Manifest,
    check_name,
    new_folder,
    require_empty,
)
from fedpriv.deploy.operator.members import register_local
from fedpriv.deploy.operator.orders import TO_TRAIN, AnyDesign, JobOrder, design_for
from fedpriv.deploy.owner.adoption import start_ledger
from fedpriv.deploy.owner.features import provide_model
from fedpriv.deploy.rendering import write_compose_files
from fedpriv.errors import InputError, notice
from fedpriv.files import write_atomically


def new_manifest(names: list[str], server: str | None, listen: str) -> Manifest:
    """From the options of `deploy init`."""
    for name in names:
        check_name(name)
        if names.count(name) > 1:
            raise InputError(f"--nodes names {name!r} twice. Give each node its own name")
    given = Address.parse(server, "--server", PROXY_PORT) if server is not None else None
    published = Address.parse(listen, "--listen", given.port if given else PROXY_PORT)
    if published.host == "localhost":
        published = Address("127.0.0.1", published.port)
    if published.ip is None:
        raise InputError(f"--listen takes an IP address such as 0.0.0.0, not the name {listen!r}")
    if server is None and published.ip.is_unspecified:
        raise InputError("with this --listen, the certificate needs this host's name: add --server")
    reached = Address.parse(server, "--server", published.port) if server else published
    if published.is_loopback and not reached.is_loopback:
        notice(f"only this host can reach {published}. For nodes elsewhere, add --listen 0.0.0.0")
    return Manifest(server=str(reached), listen=str(published), nodes=tuple(names))


def create(
    config: Config, name: str, out: Path, manifest: Manifest, order: JobOrder = TO_TRAIN
) -> Deployment:
    """Every check comes before the folder is made, and a failure leaves nothing behind."""
    require_empty(out)
    planned = design_for(config, order, len(manifest.nodes))
    deployment = Deployment(out.resolve(), manifest)
    with new_folder(out):
        for folder in ("superlink", "proxy", "server/nodes"):
            (out / folder).mkdir(parents=True)
        planned.write_server(deployment.server, order.study(name))
        for place in range(len(manifest.nodes)):
            _write_node(deployment, place, planned)
        _certify(deployment, Authority.create())
        deployment.write_manifest()
        write_compose_files(deployment)
    return deployment


def _write_node(deployment: Deployment, place: int, planned: AnyDesign) -> None:
    names = deployment.manifest.nodes
    node = deployment.node(names[place])
    node.data.mkdir(parents=True)
    planned.write_shared(node)
    provide_model(node, planned.public)
    write_atomically(node.policy, planned.policy_text())
    write_node_key(node)
    register_local(deployment, names[place])
    start_ledger(node)
    if planned.demo is not None:
        share = np.arange(place, planned.demo.clients, len(names))
        party_data.write_demo_clients(node, planned.demo, share, planned.client_column)


def renew(deployment: Deployment) -> None:
    """New certificates from a new authority. ca.crt trusts the old one too, while that lasts.

    So owners can install it before the operator's `up` makes the services use the new ones.
    """
    now = datetime.datetime.now(datetime.UTC)
    trusted = read_certificates(deployment.server.authority)
    authority = Authority.create(one for one in trusted if one.not_valid_after_utc > now)
    _certify(deployment, authority)
    deployment.give_to_container_user()


def _certify(deployment: Deployment, authority: Authority) -> None:
    """Those who check a certificate come first, so that a failure in between locks nobody out."""
    for party in (deployment.server, *map(deployment.node, deployment.manifest.nodes)):
        authority.write_certificate(party.path)
    host = Address.parse(deployment.manifest.server, "--server", PROXY_PORT).host
    authority.issue(deployment.path / "proxy", [host, "proxy", "localhost"])
    authority.issue(deployment.path / "superlink", ["superlink", "localhost"])
