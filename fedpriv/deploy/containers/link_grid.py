"""Flower's Grid for a SuperLink, with a time-out that holds whatever a node does.

The stock one polls every 3 s, waits minutes for the rest of an upload that a killed node began,
and fails on a reply that it cannot unpack. This adapter uses the pinned version's internals.
"""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.app.message import make_message
from flwr.common.serde import message_from_proto
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, PullObjectRequest
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.grid import HttpGrid

from fedpriv.deploy.layout import ALIVE
from fedpriv.errors import describe, notice

_POLL_SECONDS = 0.25
# A reply is a message, its record dictionary and one record. More parts are not fetched.
_MOST_PARTS = 8


@dataclass
class _Upload:
    """A reply that a node has announced, and those of its parts that have arrived."""

    envelope: Message
    missing: list[str]
    parts: dict[str, bytes] = field(default_factory=dict)


class LinkGrid(HttpGrid):
    """`ids` are the admitted nodes' Flower ids by name. `refusals` has each node's latest."""

    def __init__(self, address: str, authority: bytes, token: str, ids: Mapping[str, int]) -> None:
        super().__init__(address, root_certificates=authority, token=token)
        self.ids = ids
        self.refusals: dict[str, str] = {}
        self._names = {node: name for name, node in ids.items()}

    @property
    def client(self) -> RuntimeHttpClient:
        return self._runtime_client

    def sign_ins(self) -> dict[str, str]:
        """When each node that is online signed in."""
        online = {node.node_id: node.last_activated_at for node in self.get_nodes()}
        ALIVE.touch()
        return {name: online[node] for name, node in self.ids.items() if node in online}

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """At most one reply to each message. Late and malformed ones are left out."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        messages = list(messages)
        for message in messages:
            # So that a node that returns after the round is not asked any more.
            message.metadata.ttl = timeout or message.metadata.ttl
        awaited = set(filter(None, self.push_messages(messages)))
        uploads: list[_Upload] = []
        replies = []
        while (awaited or uploads) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            uploads += self._announced(awaited)
            for upload in [upload for upload in uploads if self._fetch(upload)]:
                uploads.remove(upload)
                if (reply := self._unpack(upload)) is not None:
                    replies.append(reply)
            ALIVE.touch()
        return replies

    def _announced(self, awaited: set[str]) -> Iterable[_Upload]:
        """New replies. The messages that they answer are taken out of `awaited`."""
        found = self.client.PullMessages(PullAppMessagesRequest(message_ids=awaited))
        for proto, tree in zip(found.messages_list, found.message_object_trees, strict=True):
            if proto.metadata.reply_to_message_id in awaited:
                awaited.remove(proto.metadata.reply_to_message_id)
                parts = [part.object_id for part in iterate_object_tree(tree)]
                yield _Upload(message_from_proto(proto), parts[-_MOST_PARTS:])

    def _fetch(self, upload: _Upload) -> bool:
        """Take the parts that are there by now. True when no more will come."""
        while upload.missing:
            part = self.client.PullObject(
                PullObjectRequest(
                    node=self.node, run_id=self.run.run_id, object_id=upload.missing[-1]
                )
            )
            if part.object_found and not part.object_available:
                return False
            upload.parts[upload.missing.pop()] = part.object_content
        return True

    def _unpack(self, upload: _Upload) -> Message | None:
        metadata = upload.envelope.metadata
        self.client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(
                node=self.node, run_id=self.run.run_id, message_object_id=metadata.message_id
            )
        )
        name = self._names.get(metadata.src_node_id)
        if name is None:  # the SuperLink's word that the node is gone or the time is up
            return None
        if upload.envelope.has_error():
            reason = repr(upload.envelope.error.reason)[:300]
            if self.refusals.get(name) != reason:
                notice(f"node {name} refuses: {reason}")
            self.refusals[name] = reason
            return upload.envelope
        self.refusals.pop(name, None)
        try:
            packed = inflate_object_from_contents(metadata.message_id, upload.parts)
            assert isinstance(packed, Message)
            # Only the envelope's sender was checked by the SuperLink, not the one packed inside.
            return make_message(metadata, packed.content)
        except Exception as error:
            notice(f"dropped a malformed reply of node {name}: {describe(error)}")
            return None
