"""Making a deployment's folder from the config that was simulated."""

import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tomli_w

from fedpriv import plugins
from fedpriv.clients.ledger import Ledger
from fedpriv.config import BUILT_IN_DATA, Config
from fedpriv.data.client_data import ClientData
from fedpriv.data.rows import CLIENTS
from fedpriv.deploy import party_data
from fedpriv.deploy.containers.server import deployable
from fedpriv.deploy.keys import Authority, write_node_key
from fedpriv.deploy.layout import (
    PROXY_PORT,
    Address,
    Deployment,
    Manifest,
    PartyFolder,
    require_empty,
)
from fedpriv.deploy.rendering import render, write_compose_files
from fedpriv.errors import notice
from fedpriv.files import write_atomically, write_failure
from fedpriv.plan.frozen import Plan
from fedpriv.server.preparation import prepare
from fedpriv.server.session import Task, plan_task

# The δ that a plan takes when none is set and there are few clients. With more, it is smaller.
_LARGEST_DEFAULT_DELTA = 1e-5


@dataclass(frozen=True)
class _Blueprint:
    config: Config  # the server's
    task: Task
    plan: Plan
    demo: ClientData | None  # for a built-in data set, the clients to deal out to the nodes


def create(config: Config, out: Path, manifest: Manifest) -> Deployment:
    """Every check comes before the folder is made, and a failure leaves nothing behind."""
    require_empty(out)
    blueprint = _design(config, len(manifest.nodes))
    deployment, existed = Deployment(out.resolve(), manifest), out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        out.chmod(0o700)
        _write(deployment, blueprint)
    except BaseException as error:
        for path in list(out.iterdir()) if out.is_dir() else ():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not existed and out.is_dir():
            out.rmdir()
        if isinstance(error, OSError):
            raise write_failure(out, error) from None
        raise
    return deployment


def _design(config: Config, nodes: int) -> _Blueprint:
    config = deployable(config).replace({"data.nodes": nodes})
    is_demo = config.data.dataset in BUILT_IN_DATA or Path(config.data.dataset).is_dir()
    population = config.data.clients
    # With a client column, `data.clients` says nothing to a simulation. Here it is the population.
    natural = config.data.client_column and config.data.partition in (None, "natural")
    task, clients = prepare(config.replace({"data.clients": None}) if natural else config)
    population = task.clients if is_demo else population
    task = replace(task, clients=population or task.clients)
    plan = plan_task(task)
    if not is_demo:
        _explain_own_data(task.config, population)
    if plan.secret_schedule:
        notice(
            f"{plan.sampling} sampling needs a secret schedule, and whoever sees a node's traffic "
            'or logs learns much of it. Unless nobody can, set privacy.sampling = "fixed"'
        )
    # The schedule's defaults are left open, since they follow the real number of clients.
    server_config = task.config.replace({"data.clients": population})
    return _Blueprint(server_config, task, plan, clients if is_demo else None)


def _explain_own_data(config: Config, population: int | None) -> None:
    column = config.data.client_column or CLIENTS
    notice(
        f"no node gets rows of {config.data.dataset}. Each owner puts a file with the same columns "
        f"in nodes/NAME/data/, with each client's stable id in {column!r}"
    )
    if isinstance(config.data.test, float) or config.calibration.records:
        notice(
            "the server keeps the clients that the config sets aside from that file, to test and "
            "calibrate on. To give it other records, set data.test and calibration.data to files"
        )
    if population is None:
        notice("the run will wait for every node. For nodes to join late, set data.clients")


def _write(deployment: Deployment, blueprint: _Blueprint) -> None:
    server, task, names = deployment.server, blueprint.task, deployment.manifest.nodes
    link, proxy = deployment.path / "superlink", deployment.path / "proxy"
    for folder in (link / "state", proxy, server.node_keys, deployment.run):
        folder.mkdir(parents=True)
    authority = Authority.create()
    authority.issue(link, ["superlink", "localhost"])
    host = Address.parse(deployment.manifest.server, "--server", PROXY_PORT).host
    authority.issue(proxy, [host, "proxy", "localhost"])
    write_atomically(proxy / "nginx.conf", render("nginx.conf", limit_mb=_limit_mb(blueprint)))

    public, code = party_data.PublicSchema(task.schema, task.caveats), _own_code(blueprint.config)

    def equip(party: PartyFolder) -> None:
        party.data.mkdir(parents=True)
        authority.write_certificate(party.path)
        public.write(party.schema)
        for name, source in code.items():
            (party.code / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(party.code / name, source)

    equip(server)
    write_atomically(server.config, blueprint.config.to_toml())
    party_data.write_held_out(server, task.test, task.calibration)
    column = blueprint.config.data.client_column or CLIENTS
    for place, name in enumerate(names):
        node = deployment.node(name)
        equip(node)
        write_node_key(node.key, server.node_keys / f"{name}.pub")
        write_atomically(node.policy, _policy_text(blueprint, column))
        Ledger.create(node.ledger)
        if blueprint.demo is not None:
            share = np.arange(place, blueprint.demo.clients, len(names))
            party_data.write_demo_clients(node, blueprint.demo, share, column)
    deployment.write_manifest()
    write_compose_files(deployment)
    deployment.give_to_container_user()


def _own_code(config: Config) -> dict[str, bytes]:
    """The modules behind a custom model or compressor, for the owners to read and accept."""
    named = any(map(plugins.is_reference, (config.model.name, config.privacy.mechanism)))
    return plugins.shipment().sources if named else {}


def _limit_mb(blueprint: _Blueprint) -> int:
    """Room for one node to send a whole round, twice over if the population is not known yet."""
    plan = blueprint.plan
    reports = plan.clients_per_round if plan.trust == "local" else 1
    margin = 1 if blueprint.config.data.clients else 2
    return 1 + math.ceil(margin * reports * plan.bits_per_report / 8 / 2**20)


def _policy_text(blueprint: _Blueprint, column: str) -> str:
    """A draft that allows this run once, and nothing more."""
    config, plan = blueprint.config, blueprint.plan
    guarantee = plan.guarantee
    delta = guarantee.delta if guarantee else 0.0
    if delta and not config.data.clients:
        delta = config.privacy.delta or _LARGEST_DEFAULT_DELTA
    options = {config.model.name: config.model.options}
    if plan.reports and plugins.is_reference(config.privacy.mechanism):
        options[config.privacy.mechanism] = plan.reports.options
    values = {
        "trust": plan.trust,
        "epsilon": guarantee.epsilon if guarantee else math.inf,
        "delta": delta,
        "client_column": column,
        "mechanisms": [config.privacy.mechanism],
        "models": [config.model.name],
        "options": options,
    }
    return render("policy.toml", lines={k: tomli_w.dumps({k: v}) for k, v in values.items()})
