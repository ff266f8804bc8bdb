"""A simulated federation, from its config to its run folder."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import nn

from fedpriv.clients.app import build_client_app
from fedpriv.clients.node import Node
from fedpriv.clients.simulated import SimulatedNodes
from fedpriv.config import Config
from fedpriv.data.client_data import ClientData
from fedpriv.data.examples import Dataset
from fedpriv.errors import InputError
from fedpriv.runs.folder import RunFolder
from fedpriv.runtime.pool import open_pool
from fedpriv.runtime.pool_grid import PoolGrid, server_identity
from fedpriv.server.app import build_server_app
from fedpriv.server.checkpoints import State
from fedpriv.server.preparation import prepare
from fedpriv.server.session import OnRound, Session, finish, open_session, plan_task
from fedpriv.strategies.rounds import Cohorts

_NODE_WAIT_SECONDS = 60


@dataclass(frozen=True)
class RunResult:
    """`summary` is the folder's summary.json, and `model` the trained, uncalibrated module."""

    summary: dict[str, Any]
    model: nn.Module
    folder: Path


def simulate(
    config: Config,
    out: Path,
    *,
    workers: int | None,
    ray_address: str | None = None,
    resume: bool = False,
    on_round: OnRound | None = None,
    model: nn.Module | None = None,
    dataset: Dataset | None = None,
    rows: Any = None,
) -> RunResult:
    """Every check on the input comes before the folder is made and before Ray starts.

    `dataset` is the config's data, if that has been read already. `rows` are the user's own
    objects, where the config says that its data is in memory.
    """
    began, folder = time.perf_counter(), RunFolder(Path(out))
    folder.check_usable(resume=resume)
    config = folder.as_begun(config)
    if config.data.reading == 1 and dataset and dataset.schema.reading:
        dataset = None  # it was read by later rules than the run began with
    with _one_thread():
        task, data = prepare(config, model, dataset, rows)
        plan = plan_task(task, folder)
        gpu = plan.config.training.device == "cuda"
        if gpu and ray_address is None and not torch.cuda.is_available():
            raise InputError('training.device is "cuda", but torch finds no GPU. Set it to "cpu"')
        with folder.locked():
            # Again, since another process may have used the folder meanwhile.
            folder.check_usable(resume=resume)
            state = State(folder)
            if state.finished:
                state.destroy()
                folder.read_weights(task.model)
                return RunResult(folder.read_summary(), task.model, folder.path)
            most = 1 if gpu and ray_address is None else plan.nodes
            with open_pool(workers, ray_address, most=most, gpu=gpu) as pool:
                session = open_session(task, plan, folder, began)
                server_app, client_app = simulation_apps(session, data, on_round)
                grid = PoolGrid(pool, client_app, plan.nodes)
                grid.wait_until_ready()
                with server_identity() as context:
                    server_app(grid, context)
                return RunResult(finish(session, pool), task.model, folder.path)


def simulation_apps(
    session: Session, data: ClientData, on_round: OnRound | None = None
) -> tuple[ServerApp, ClientApp]:
    """The two apps. They run on any Flower Grid that has the plan's number of nodes."""
    plan, training = session.plan, session.plan.config.training
    node, key = Node(data, session.task.model, training.device), session.key.derive("clients")
    nodes = SimulatedNodes(node, key, plan.nodes, plan.trust.one_party, training.dropout)
    return (
        build_server_app(session, _cohorts(session), on_round=on_round, simulated=True),
        build_client_app(nodes),
    )


def _cohorts(session: Session) -> Cohorts:
    """Client i lives on node i mod nodes, which spreads every round evenly."""
    plan, sampler = session.plan, session.plan.sampler(session.key)

    def cohorts(round: int, grid: Grid) -> dict[int, NDArray[np.int64] | None]:
        if plan.trust.nodes_choose:
            return dict.fromkeys(_node_ids(grid, plan.nodes))
        cohort = sampler.cohort(round)
        if plan.config.training.dropout:
            draws = session.key.generator("dropout", round).random(len(cohort))
            cohort = cohort[draws >= plan.config.training.dropout]
        homes = cohort % plan.nodes
        ends = np.cumsum(np.bincount(homes, minlength=plan.nodes))
        shares = np.split(cohort[np.argsort(homes, kind="stable")], ends[:-1])
        return dict(zip(_node_ids(grid, plan.nodes), shares, strict=True))

    return cohorts


def _node_ids(grid: Grid, count: int) -> list[int]:
    """Flower's own simulation starts the server before its nodes exist."""
    deadline = time.monotonic() + _NODE_WAIT_SECONDS
    while len(found := sorted(grid.get_node_ids())) < count:
        if time.monotonic() > deadline:
            raise InputError(f"the plan needs {count} nodes, but Flower has {len(found)}: add some")
        time.sleep(0.05)
    return found[:count]


@contextmanager
def _one_thread() -> Iterator[None]:
    """The cores belong to the workers, and sums must round alike on every machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)
