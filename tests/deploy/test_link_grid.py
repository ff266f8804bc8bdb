"""The Grid's collecting of replies, against a stand-in for the SuperLink's Runtime API."""

from types import SimpleNamespace

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import PullObjectResponse
from flwr.proto.runtime_pb2 import PullAppMessagesResponse
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree

from fedpriv.deploy.containers import link_grid
from fedpriv.runtime.pool_grid import server_identity

IDS = {"honest": 10, "odd": 11}


class Runtime:
    """Announces every reply at every poll. A part of b"" has not been uploaded yet."""

    def __init__(self):
        self.announced, self.parts = PullAppMessagesResponse(), {}

    def add(self, request, value, packed_sender=None, content=None):
        reply = Message(RecordDict({"r": ConfigRecord({"value": value})}), reply_to=request)
        envelope = message_to_proto(remove_content_from_message(reply))
        if packed_sender:
            vars(reply.metadata)["_src_node_id"] = packed_sender
        envelope.metadata.message_id = reply.object_id
        self.announced.messages_list.append(envelope)
        self.announced.message_object_trees.append(get_object_tree(reply))
        for name, part in get_all_nested_objects(reply).items():
            self.parts[name] = part.deflate() if content is None else content

    def PullMessages(self, request):
        return self.announced

    def PullObject(self, request):
        part = self.parts[request.object_id]
        return PullObjectResponse(
            object_found=True, object_available=bool(part), object_content=part
        )

    def ConfirmMessageReceived(self, request):
        pass


@pytest.mark.parametrize(
    ("behaviour", "received"),
    [
        ([], {}),
        ([{"value": 2, "content": b""}], {}),
        ([{"value": 2, "content": b"not an object"}], {}),
        ([{"value": 2}, {"value": 3}], {11: 2}),
        ([{"value": 2, "packed_sender": 10}], {11: 2}),
    ],
    ids=["silent", "killed in mid-upload", "malformed", "answers twice", "signs as another"],
)
def test_an_odd_node_neither_stalls_a_round_nor_counts_twice(
    monkeypatch, tmp_path, behaviour, received
):
    runtime = Runtime()
    monkeypatch.setattr(link_grid, "ALIVE", tmp_path / "alive")
    monkeypatch.setattr(link_grid, "_SHORTEST_PAUSE", 0.01)
    monkeypatch.setattr(link_grid.LinkGrid, "client", runtime)
    monkeypatch.setattr(link_grid.LinkGrid, "run", SimpleNamespace(run_id=1))
    monkeypatch.setattr(link_grid.LinkGrid, "push_messages", lambda _, sent: list(IDS))
    with server_identity():
        requests = {name: Message(RecordDict(), node, "train") for name, node in IDS.items()}
        for name, request in requests.items():
            vars(request.metadata)["_message_id"] = name
        runtime.add(requests["honest"], 1)
        for reply in behaviour:
            runtime.add(requests["odd"], **reply)
        link = link_grid.LinkGrid("unused", b"", "token", IDS)
        replies = link.send_and_receive(requests.values(), timeout=0.1)
    found = [(reply.metadata.src_node_id, reply.content["r"]["value"]) for reply in replies]
    assert found == [(10, 1), *received.items()]
