"""The server app's side of a SuperLink: admitting nodes, and opening a run.

It does what `flwr supernode register`, `flwr run` and SuperExec do, through the pinned Flower
version's internal clients, so that the server app can live in one restartable process.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from flwr.app import Context
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import Status, SubStatus
from flwr.common.serde import context_from_proto, run_from_proto
from flwr.proto import control_pb2, runtime_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.constant import NodeStatus, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity

from fedpriv.deploy.containers.link_grid import LinkGrid
from fedpriv.errors import FedprivError, notice

_START_SECONDS = 300
# Flower needs an app bundle to open a run. This one holds no code.
EMPTY_APP = {
    "pyproject.toml": b"""
[project]
name = "fedpriv-run"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedpriv"
[tool.flwr.app.components]
serverapp = "installed:server"
clientapp = "installed:client"
"""
}


@dataclass(frozen=True)
class Link:
    address: str
    authority: bytes
    _admitted: dict[tuple[tuple[bytes, str], ...], dict[str, int]] = field(default_factory=dict)

    def admit(self, keys: Path) -> dict[str, int]:
        """Admit exactly the nodes with a NAME.pub in `keys`, and return their Flower ids.

        It is cheap while the folder stays as it is, and two processes may do it at once.
        """
        wanted = {}
        for path in sorted(keys.glob("*.pub")):
            with contextlib.suppress(FileNotFoundError):  # removed just now
                wanted[path.read_bytes()] = path.stem
        if (state := tuple(wanted.items())) not in self._admitted:
            self._admitted.clear()
            self._admitted[state] = self._register(wanted)
        return self._admitted[state]

    def _register(self, wanted: Mapping[bytes, str]) -> dict[str, int]:
        def registered() -> dict[bytes, int]:
            nodes = control.ListNodes(control_pb2.ListNodesRequest()).nodes_info
            return {n.public_key: n.node_id for n in nodes if n.status != NodeStatus.UNREGISTERED}

        with self._control() as control:
            before = registered()
            for key in before.keys() ^ wanted.keys():
                with contextlib.suppress(httpx.HTTPStatusError):
                    if key in wanted:
                        control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=key))
                    else:
                        control.UnregisterNode(
                            control_pb2.UnregisterNodeRequest(node_id=before[key])
                        )
            after = registered()
        for name in (name for key, name in wanted.items() if key not in after):
            notice(f"{name}.pub is no public key, or one that was revoked. Remove node {name}")
        return {name: after[key] for key, name in wanted.items() if key in after}

    @contextlib.contextmanager
    def open_run(
        self, ids: Mapping[str, int], app: Mapping[str, bytes] = EMPTY_APP
    ) -> Iterator[tuple[LinkGrid, Context]]:
        """Stop what a killed server left behind, and hold a new Flower run open."""
        with self._control() as control:
            for run_id, run in control.ListRuns(control_pb2.ListRunsRequest()).run_dict.items():
                if run.status.status != Status.FINISHED:
                    control.StopRun(control_pb2.StopRunRequest(run_id=run_id))
            bundle = Fab(content=build_fab_from_files(app)[0])
            control.StartRun(control_pb2.StartRunRequest(fab=bundle))
        with RuntimeHttpClient.from_server_address(
            self.address, False, self.authority, []
        ) as queue:
            request = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
            token = queue.AcquireTask(request).token
        grid = LinkGrid(self.address, self.authority, token, ids)
        client = grid.client
        with contextlib.closing(grid):
            with _heartbeats(client):
                task = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
                TaskIdentity.task_id = task.task_id
                TaskIdentity.run_id = task.run.run_id
                TaskIdentity.node_id = task.context.node_id
                grid.set_run(run_from_proto(task.run))
                yield grid, context_from_proto(task.context)
            client.PushTaskOutput(runtime_pb2.PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))

    def _control(self) -> ControlHttpClient:
        """A client of the Control API, once the SuperLink answers."""
        control = ControlHttpClient.from_server_address(self.address, False, self.authority, [])
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                control.ListNodes(control_pb2.ListNodesRequest())
                return control
            except httpx.TransportError as error:
                if time.monotonic() > deadline:
                    raise FedprivError(
                        f"the SuperLink at {self.address} does not answer ({error}). See its log"
                    ) from None
                time.sleep(0.5)


@contextlib.contextmanager
def _heartbeats(client: RuntimeHttpClient) -> Iterator[None]:
    """Keep a task claimed for as long as the work takes."""
    sender = HeartbeatSender(make_task_heartbeat_fn_http(client))
    sender.start()
    try:
        yield
    finally:
        if sender.is_running:
            sender.stop()
