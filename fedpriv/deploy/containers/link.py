"""The server app's side of a SuperLink: admitting nodes, and opening a run.

It does what `flwr supernode register`, `flwr run` and SuperExec do, through the pinned Flower
version's internal clients, so that the server app can live in one restartable process.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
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
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity

from fedpriv.deploy.containers.executor import heartbeats
from fedpriv.deploy.containers.link_grid import LinkGrid
from fedpriv.errors import FedprivError, InputError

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

    def admit(self, keys: Path) -> dict[str, int]:
        """Admit exactly the nodes with a NAME.pub in `keys`, and return their Flower ids."""
        wanted = {path.read_bytes(): path for path in sorted(keys.glob("*.pub"))}
        ids = {}
        with self._control() as control:
            for node in control.ListNodes(control_pb2.ListNodesRequest()).nodes_info:
                if node.status == NodeStatus.UNREGISTERED:
                    continue
                if node.public_key in wanted:
                    ids[wanted.pop(node.public_key).stem] = node.node_id
                else:
                    control.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=node.node_id))
            for key, path in wanted.items():
                try:
                    request = control_pb2.RegisterNodeRequest(public_key=key)
                    ids[path.stem] = control.RegisterNode(request).node_id
                except httpx.HTTPStatusError:
                    raise InputError(
                        f"{path} is not a public key, or is one that was revoked. Remove the file"
                    ) from None
        return dict(sorted(ids.items()))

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
            with heartbeats(client):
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
