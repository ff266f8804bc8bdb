"""The deployed server app: it begins or resumes the run in its folder, and exits at its end."""

import math
from pathlib import Path

from fedpriv import plugins
from fedpriv.config import Config, load_config
from fedpriv.deploy.containers.fleet import Fleet
from fedpriv.deploy.containers.link import Link
from fedpriv.deploy.containers.link_grid import LinkGrid
from fedpriv.deploy.containers.seats import Seats
from fedpriv.deploy.keys import AUTHORITY_FILE
from fedpriv.deploy.layout import ServerFolder
from fedpriv.deploy.party_data import read_held_out, read_schema
from fedpriv.errors import InputError, notice
from fedpriv.files import read_bytes
from fedpriv.learning.models import build_model
from fedpriv.runs.folder import RunFolder
from fedpriv.runtime.pool import Pool
from fedpriv.server.app import build_server_app
from fedpriv.server.calibration.in_run import checked_calibration
from fedpriv.server.checkpoints import Line, State
from fedpriv.server.session import OnRound, Session, Task, finish, open_session, plan_task
from fedpriv.strategies.rounds import Cohorts

_SIMULATION_ONLY = {
    "seed": "seeded noise protects nobody, so all keys come from the operating system",
    "training.dropout": "real nodes drop out by themselves",
    "data.validation": "the server holds no training clients to set aside",
}
_TWO_OWNERS = "A person whose data lies with two owners is two clients, and spends ε at each."


def deployable(config: Config) -> Config:
    """The config without what only a simulation can use."""
    for key, reason in _SIMULATION_ONLY.items():
        table, _, name = key.rpartition(".")
        value = getattr(getattr(config, table) if table else config, name)
        if value or (name == "seed" and value is not None):
            notice(f"{key} is dropped: {reason}")
    if config.training.device != "cpu":
        notice("training.device is dropped: the containers train on the processor")
    return config.replace(dict.fromkeys([*_SIMULATION_ONLY, "training.device"]))


def serve(files: ServerFolder, out: Path, address: str) -> None:
    link = Link(address, read_bytes(files.path / AUTHORITY_FILE))
    ids = link.admit(files.node_keys)
    if not ids:
        raise InputError(f"{files.node_keys} holds no node's public key, so nobody could train")
    folder = RunFolder(out)
    folder.check_usable(resume=True)
    with folder.locked():
        if not State(folder).finished:
            with link.open_run(ids) as (grid, context):
                session, cohorts = _open(files, folder, grid)
                build_server_app(session, cohorts, on_round=_watch(session, grid))(grid, context)
            finish(session, Pool())
        State(folder).destroy()
        _seats_file(folder).unlink(missing_ok=True)
    print("the run is finished")


def _seats_file(folder: RunFolder) -> Path:
    return folder.state / "seats.json"


def _open(files: ServerFolder, folder: RunFolder, grid: LinkGrid) -> tuple[Session, Cohorts]:
    plugins.add_folder(files.code)
    config = deployable(load_config(files.config)).replace({"data.nodes": len(grid.ids)})
    public = read_schema(files.schema)
    test, calibration = read_held_out(files)
    config = checked_calibration(config, public.schema, calibration)
    # Built from the same public seed as on the nodes, so that frozen parameters agree.
    model = build_model(config.model.name, config.model.options, public.schema)

    fleet = Fleet(grid, public.digest, config.training.round_timeout)
    seats = Seats.read(_seats_file(folder)) if _seats_file(folder).exists() else None
    if seats is None and folder.metrics_file.exists():
        raise InputError(
            f"{_seats_file(folder)} is missing, and without it clients could take part too often. "
            "Restore it, or begin a new run in a new folder"
        )
    planned = seats.total if seats else config.data.clients
    # Without a planned population, the plan has to wait for everybody's count.
    counts = fleet.gather(config.training.round_timeout if planned else math.inf)
    seats = seats or Seats(_seats_file(folder), planned or sum(counts.values()))

    caveats = (*public.caveats, _TWO_OWNERS)
    task = Task(config, seats.total, public.schema, model, test, None, calibration, caveats)
    session = open_session(task, plan_task(task, folder), folder)
    seats.write()
    return session, fleet.cohorts(session.plan.sampler(session.key), seats)


def _watch(session: Session, grid: LinkGrid) -> OnRound:
    def after_round(line: Line, rounds: int) -> None:
        print(f"round {line['round']} of {rounds} is done")
        if not session.progress.totals["reports"] and len(grid.refusals) == len(grid.ids):
            raise InputError(
                f"every node refuses this run, for instance: {min(grid.refusals.values())}. "
                "Their owners' policies must allow the config, with budget to spare"
            )

    return after_round
