"""Takes the place of Flower's SuperExec beside a SuperNode, and runs only the installed app.

SuperExec unpacks and imports whatever bundle the server sends. This executor never opens it.
It uses the pinned Flower version's internal Runtime API.
"""

import contextlib
import time
from collections.abc import Iterator

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest, PushTaskOutputRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message

from fedpriv.clients.budget import Refusal, refuse
from fedpriv.clients.ledger import LedgerError


def runtime_client(address: str, token: str | None = None) -> RuntimeHttpClient:
    interceptors = [RuntimeTokenHttpInterceptor(token)] if token else []
    return RuntimeHttpClient(f"http://{address}", interceptors=interceptors, verify=False)


@contextlib.contextmanager
def heartbeats(client: RuntimeHttpClient) -> Iterator[None]:
    """Keep a task claimed for as long as the work takes."""
    sender = HeartbeatSender(make_task_heartbeat_fn_http(client))
    sender.start()
    try:
        yield
    finally:
        if sender.is_running:
            sender.stop()


def serve_next(queue: RuntimeHttpClient, address: str, app: ClientApp) -> bool:
    """Answer the SuperNode's next task, if it has one."""
    # An agent's task is taken too, and treated alike: left unanswered, it would block the node.
    kinds = [TaskType.CLIENT_APP, TaskType.AGENT_APP]
    token = queue.AcquireTask(AcquireTaskRequest(supported_task_types=kinds)).token
    if not token:
        return False
    with runtime_client(address, token) as client:
        with heartbeats(client):
            message, sent, _run, _bundle = pull_task_input(client)
            # Nothing of the server's run config reaches the app.
            context = Context(sent.run_id, sent.node_id, {}, RecordDict(), {})
            push_message(client, answer(app, message, context), context)
        client.PushTaskOutput(PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))
    return True


def answer(app: ClientApp, message: Message, context: Context) -> Message:
    """The app's reply or a refusal. The text of any other error is for the owner alone."""
    try:
        if message.metadata.created_at + message.metadata.ttl < time.time():
            raise Refusal("the round is over")  # so no budget is spent on a report nobody reads
        return app(message, context)
    except LedgerError:
        raise
    except Exception as error:
        reason = refuse(error)
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
