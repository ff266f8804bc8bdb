"""From one study to the next, with the same nodes, and a config that was edited in between."""

import shutil
import tempfile
from pathlib import Path

from fedpriv.clients.policy import read_policy
from fedpriv.config import Config
from fedpriv.deploy import docker
from fedpriv.deploy.activity import Journal
from fedpriv.deploy.layout import Deployment, NodeFolder, ServerFolder
from fedpriv.deploy.operator.orders import TO_TRAIN, AnyDesign, JobOrder, design_for
from fedpriv.deploy.owner.consent import lacking, needed_cap
from fedpriv.deploy.owner.features import provide_model
from fedpriv.deploy.rendering import write_compose_files
from fedpriv.deploy.study import Study, transcript_file
from fedpriv.errors import InputError, notice
from fedpriv.files import write_atomically, write_failure
from fedpriv.runs.folder import RunFolder
from fedpriv.server.calibration.spend_book import SpendBook
from fedpriv.server.checkpoints import State


def begin_next(
    deployment: Deployment, config: Config, name: str, abandon: bool, order: JobOrder = TO_TRAIN
) -> tuple[Study, Path]:
    """Put the last study aside and set up a new one. Returns that, and where the last one is."""
    server, run = deployment.server, RunFolder(deployment.run)
    lines = run.read_metrics() if run.metrics_file.exists() else []
    if not State(run).finished and any(line["reports"] for line in lines) and not abandon:
        raise InputError(
            f"the last study has stopped after round {len(lines)}, and its clients have paid. "
            "Finish it with `fedpriv deploy up`, keep its last model with `fedpriv deploy close`, "
            "or give it up with --abandon"
        )
    if transcript_file(run).exists() and not run.summary_file.exists() and not abandon:
        raise InputError(
            "the last study has begun its questions, and its clients have paid. Finish it with "
            "`fedpriv deploy up`, or give it up with --abandon"
        )
    planned = design_for(
        config, order, len({*server.names(), *server.names("invited")}), deployment
    )
    last = Study.of(server)
    lost = tuple(Journal.of(server).activity.lost)
    study = order.study(name, last.number + 1).model_copy(update={"lost": lost})
    shelf = deployment.path / "studies" / last.title
    docker.remove_service(deployment, "server")
    try:
        with run.locked(), tempfile.TemporaryDirectory(dir=deployment.path) as scratch:
            staged = ServerFolder(Path(scratch))
            planned.write_server(staged, study)
            _swap(deployment, staged, shelf)
        for node in map(deployment.node, deployment.manifest.nodes):
            _propose(node, planned)
    except OSError as error:
        raise write_failure(deployment.path, error) from None
    write_compose_files(deployment)
    if remote := sorted(set(server.names()) - set(deployment.manifest.nodes)):
        notice(
            f"if the schema, the code or the terms are new to {', '.join(remote)}, invite each "
            "again: its owner then joins with the same folder"
        )
    return study, shelf


def _swap(deployment: Deployment, staged: ServerFolder, shelf: Path) -> None:
    """The run moves last, so that no new run can begin under the old study's files."""
    server, kept = deployment.server, ServerFolder(shelf / "server")
    kept.path.mkdir(parents=True, exist_ok=True)
    server.state.mkdir(exist_ok=True)
    SpendBook(server.spend_book).enter_run(RunFolder(deployment.run))
    parts = (server.config, server.schema, server.data, server.code, server.activity, server.study)
    for part in parts:
        if part.exists() and not (kept.path / part.name).exists():
            part.rename(kept.path / part.name)
        if (staged.path / part.name).exists():
            shutil.rmtree(part, ignore_errors=True)  # left by an attempt that broke off
            (staged.path / part.name).replace(part)
    for name in ("test", "calibration"):  # private records never go on the shelf
        server.held_out(name, public=False).unlink(missing_ok=True)
        if (records := staged.held_out(name, public=False)).exists():
            records.replace(server.held_out(name, public=False))
    transcript_file(RunFolder(deployment.run)).unlink(missing_ok=True)
    State(RunFolder(deployment.run)).destroy()
    deployment.run.rename(shelf / "run")


def _propose(node: NodeFolder, planned: AnyDesign) -> None:
    """A node on this host gets the study's files. Its policy is still its owner's to change."""
    shutil.rmtree(node.code, ignore_errors=True)
    planned.write_shared(node)
    provide_model(node, planned.public)
    write_atomically(node.proposal, planned.policy_text())
    policy, proposal = read_policy(node.policy), read_policy(node.proposal)
    keys = list(lacking(policy, proposal))
    if total := needed_cap(node):
        keys.append(f"the cap (to ε = {total.epsilon:g}, δ = {total.delta:g})")
    if keys:
        notice(
            f"for every client to take part, {node.policy} must change in {', '.join(keys)}. "
            "See `fedpriv deploy allow`"
        )
