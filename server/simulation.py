"""A simulated federation, from its config to its run folder."""

import importlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from numpy.typing import NDArray
from torch import nn

from fedpriv.clients.app import build_client_app
from fedpriv.clients.node import Node
from fedpriv.clients.simulated import SimulatedNodes
from fedpriv.config import Config
from fedpriv.data.clients.client_data import ClientData
from fedpriv.data.examples import Dataset
from fedpriv.errors import InputError, notice
from fedpriv.numerics.randomness import Key
from fedpriv.plan.frozen import Plan
from fedpriv.plan.personal import has_own_models
from fedpriv.runs.folder import RunFolder
from fedpriv.runtime.hiring import helped_by, on_demand, one_thread
from fedpriv.runtime.pool import open_pool
from fedpriv.runtime.pool_grid import PoolGrid, server_identity
from fedpriv.server import WORKER_IMPORTS, footprint, tensorboard
from fedpriv.server.app import build_server_app
from fedpriv.server.callbacks import Callback
from fedpriv.server.checkpoints import Line, State
from fedpriv.server.memory.personal import personal_metrics
from fedpriv.server.preparation import prepare
from fedpriv.server.resuming import reopen_finished
from fedpriv.server.session import OnRound, Session, finish, open_session, plan_task
from fedpriv.server.task import Task
from fedpriv.strategies.rounds import Cohorts, subtotal_of

_NODE_WAIT_SECONDS = 60


@dataclass(frozen=True)
class RunResult:
    """`summary` is the folder's summary.json, and `model` the trained, uncalibrated module.

    `history` holds the lines of metrics.jsonl, one dict a round.
    """

    summary: dict[str, Any]
    model: nn.Module
    folder: Path
    history: list[Line] = field(default_factory=list, repr=False)


def simulate(
    config: Config,
    out: Path,
    *,
    workers: int | None,
    ray_address: str | None = None,
    resume: bool = False,
    on_round: OnRound | None = None,
    callbacks: Sequence[Callback] = (),
    model: nn.Module | None = None,
    dataset: Dataset | None = None,
    rows: Any = None,
) -> RunResult:
    """Every check on the input comes before the folder is made.

    `dataset` is the config's data, if that has been read already. `rows` are the user's own
    objects, where the config says that its data is in memory.
    """
    began, folder = time.perf_counter(), RunFolder(Path(out))
    folder.check_usable(resume=resume)
    config = config if dataset else folder.as_begun(config)  # a sweep has done so
    tensorboard.check_installed(config)
    with one_thread():
        gpu = (device := config.training.device) == "cuda"
        if gpu and ray_address is None and not torch.cuda.is_available():
            raise InputError('training.device is "cuda", but torch finds no GPU. Set it to "cpu"')
        with on_demand(workers, ray_address, device):
            task, data = prepare(config, model, dataset, rows, folder)
        plan = plan_task(task, folder)
        if has_own_models(plan.config, plan.recipe) and not plan.spending.personal:
            notice("the clients' own models are not tested. To test them, set data.test_within")
        if not folder.summary_file.exists():
            workers = _within_memory(task, plan, workers, ray_address)
        with folder.locked():
            # Again, since another process may have used the folder meanwhile.
            folder.check_usable(resume=resume)
            state = State(folder)
            if state.finished:
                state.destroy()
                reopen_finished(folder, task)
                return _result(folder, task.model)
            with open_pool(
                workers, ray_address, most=plan.nodes, gpu=gpu, imports=WORKER_IMPORTS
            ) as pool:
                session = open_session(task, plan, folder, began)
                session = replace(session, personal_metrics=partial(personal_metrics, data=data))
                with tensorboard.following(folder, plan.config, on_round) as watcher:
                    server_app, client_app = simulation_apps(session, data, watcher, callbacks)
                    checker = plan.workers_checker(session.key)
                    term_of = partial(subtotal_of, checker) if checker else None
                    grid = PoolGrid(pool, client_app, plan.nodes, term_of)
                    importlib.import_module("matplotlib.figure")  # the report's, as workers start
                    grid.wait_until_ready()
                    with server_identity() as context, helped_by(pool, device):
                        server_app(grid, context)
                with helped_by(pool, device):
                    finish(session, pool)
                return _result(folder, task.model)


def _within_memory(task: Task, plan: Plan, workers: int | None, address: str | None) -> int | None:
    """The number of workers. A cluster's are on other machines, whose memory is not known here."""
    needs = footprint.needs_of(plan, task.model, task.step_bytes)
    if address is None and plan.config.training.device == "cpu":
        return footprint.workers_that_fit(needs, workers, plan.nodes)
    footprint.workers_that_fit([need for need in needs if not need.by_each_worker], 0, 0)
    return workers


def _result(folder: RunFolder, model: nn.Module) -> RunResult:
    return RunResult(folder.read_summary(), model, folder.path, folder.read_metrics())


def simulation_apps(
    session: Session,
    data: ClientData,
    on_round: OnRound | None = None,
    callbacks: Sequence[Callback] = (),
) -> tuple[ServerApp, ClientApp]:
    """The two apps. They run on any Flower Grid that has the plan's number of nodes."""
    if (attack := session.plan.attack) is not None:
        data = attack.poisoned(data, session.plan.homes)
    node = Node(data, session.task.model, session.plan.config.training.device)
    plan, key = session.plan, session.key
    cohorts, client_app = simulated_nodes(plan, key, node)
    chosen = None
    if plan.recipe.training.remembers:
        chosen = partial(_nodes(plan, key, node).chosen, length=plan.privacy.shape.dim)
    server_app = build_server_app(
        session, cohorts, on_round=on_round, callbacks=callbacks, simulated=True, chosen=chosen
    )
    return server_app, client_app


def simulated_nodes(plan: Plan, key: Key, node: Node) -> tuple[Cohorts, ClientApp]:
    """Whom the server asks in each round, and the app that answers for every node."""
    return _cohorts(plan, key), build_client_app(_nodes(plan, key, node))


def _nodes(plan: Plan, key: Key, node: Node) -> SimulatedNodes:
    dropout = plan.config.training.dropout
    return SimulatedNodes(
        node,
        key.derive("clients"),
        plan.nodes,
        plan.trust.one_party,
        dropout,
        plan.coverage.sites,
        plan.attack,
    )


def _cohorts(plan: Plan, key: Key) -> Cohorts:
    sampler = plan.sampler(key)

    def cohorts(round: int, grid: Grid) -> dict[int, NDArray[np.int64] | None]:
        if plan.trust.nodes_choose:
            return dict.fromkeys(_node_ids(grid, plan.nodes))
        cohort = sampler.cohort(round)
        if plan.config.training.dropout:
            draws = key.generator("dropout", round).random(len(cohort))
            cohort = cohort[draws >= plan.config.training.dropout]
        homes = plan.homes(cohort)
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
