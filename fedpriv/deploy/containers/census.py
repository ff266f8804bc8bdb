"""What a deployed node answers besides training: its number of clients, and a study's end."""

from collections.abc import Callable, Iterable

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedpriv.errors import Refusal
from fedpriv.wire import RECORD_KEY, VERSION

# A key of a request's config: the study's title, for the owner's ledger.
TITLE = "fedpriv-study"
_COUNT, _END = "clients", "finished"


def add_queries(
    app: ClientApp, clients: int, schema_digest: str, on_end: Callable[[], None]
) -> None:
    @app.query(_COUNT)
    def count(message: Message, context: Context) -> Message:
        if dict(message.content.config_records.get(RECORD_KEY, {})) != _question(schema_digest):
            raise Refusal(
                "this node has another schema.json, or another fedpriv release: its owner must "
                "join the study's latest invitation"
            )
        answer = ConfigRecord({"version": VERSION, "clients": clients})
        return Message(RecordDict({RECORD_KEY: answer}), reply_to=message)

    @app.query(_END)
    def end(message: Message, context: Context) -> Message:
        on_end()
        return Message(RecordDict(), reply_to=message)


def questions(nodes: Iterable[int], schema_digest: str) -> list[Message]:
    question = RecordDict({RECORD_KEY: ConfigRecord(dict(_question(schema_digest)))})
    return [Message(question, node, f"{MessageType.QUERY}.{_COUNT}") for node in nodes]


def count_in(reply: Message) -> int | None:
    """The node's number of clients, if the reply gives a sound one."""
    record = reply.content.config_records.get(RECORD_KEY) if reply.has_content() else None
    count = record.get("clients") if record else None
    return count if type(count) is int and 0 < count < 2**32 else None


def farewells(nodes: Iterable[int]) -> list[Message]:
    return [Message(RecordDict(), node, f"{MessageType.QUERY}.{_END}") for node in nodes]


def _question(schema_digest: str) -> dict[str, int | str]:
    return {"version": VERSION, "schema": schema_digest}
