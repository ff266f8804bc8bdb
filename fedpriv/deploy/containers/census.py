"""The one query that a deployed node answers: how many clients it hosts, which is public."""

from collections.abc import Iterable

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedpriv.clients.budget import Refusal
from fedpriv.wire import RECORD_KEY, VERSION

_ACTION = "clients"


def add_census(app: ClientApp, clients: int, schema_digest: str) -> None:
    @app.query(_ACTION)
    def count(message: Message, context: Context) -> Message:
        if dict(message.content.config_records.get(RECORD_KEY, {})) != _question(schema_digest):
            raise Refusal("this node has another schema.json, or another fedpriv release")
        answer = ConfigRecord({"version": VERSION, "clients": clients})
        return Message(RecordDict({RECORD_KEY: answer}), reply_to=message)


def take_census(
    grid: Grid, nodes: Iterable[int], schema_digest: str, timeout: float
) -> dict[int, int]:
    """The counts of those nodes that give a sound one in time."""
    question = RecordDict({RECORD_KEY: ConfigRecord(dict(_question(schema_digest)))})
    messages = [Message(question, node, f"{MessageType.QUERY}.{_ACTION}") for node in nodes]
    counts = {}
    for reply in grid.send_and_receive(messages, timeout=timeout):
        record = reply.content.config_records.get(RECORD_KEY) if reply.has_content() else None
        count = record.get("clients") if record else None
        if type(count) is int and 0 < count < 2**32:
            counts[reply.metadata.src_node_id] = count
    return counts


def _question(schema_digest: str) -> dict[str, int | str]:
    return {"version": VERSION, "schema": schema_digest}
