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

from fedpriv.deploy.containers import parcels
from fedpriv.deploy.layout import ALIVE, PART_BYTES
from fedpriv.errors import describe, notice

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.08, 1.0
# Besides its payload, a reply has a message, a dictionary, two records and an array.
_ENVELOPE_PARTS = 8
# An upload that keeps moving may take this many time-outs.
_MOST_TIMEOUTS = 10


def pause(active: float) -> None:
    """Sleep between two polls: briefly just after the moment `active`, and longer later on."""
    time.sleep(min(_SHORTEST_PAUSE + (time.monotonic() - active) / 10, _LONGEST_PAUSE))


@dataclass
class _Upload:
    """A reply that a node has announced, and those of its parts that have arrived."""

    envelope: Message
    missing: list[str]
    parts: dict[str, bytes] = field(default_factory=dict)
    moved: float = field(default_factory=time.monotonic)


class LinkGrid(HttpGrid):
    """`ids` are the admitted nodes' Flower ids by name. No payload over `most_bytes` is fetched."""

    def __init__(self, address: str, authority: bytes, token: str, ids: Mapping[str, int]) -> None:
        super().__init__(address, root_certificates=authority, token=token)
        self.ids = ids
        self.most_bytes = 0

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
        """At most one reply to each message. Late and malformed ones are left out.

        A reply must begin within `timeout`, and no part of it may take longer than that.
        """
        began, limit = time.monotonic(), timeout or math.inf
        messages = list(messages)
        for message in messages:
            # So that a node that returns after the round is not asked any more.
            message.metadata.ttl = timeout or message.metadata.ttl
        awaited = set(filter(None, self.push_messages(messages)))
        uploads: list[_Upload] = []
        replies = []
        while (awaited or uploads) and time.monotonic() < began + _MOST_TIMEOUTS * limit:
            pause(began)
            uploads += self._announced(awaited) if awaited else ()
            for upload in [upload for upload in uploads if self._fetch(upload)]:
                uploads.remove(upload)
                if (reply := self._unpack(upload)) is not None:
                    replies.append(reply)
            now = time.monotonic()
            uploads = [upload for upload in uploads if now < upload.moved + limit]
            awaited = awaited if now < began + limit else set()
            ALIVE.touch()
        return replies

    def _announced(self, awaited: set[str]) -> Iterable[_Upload]:
        """New replies. The messages that they answer are taken out of `awaited`."""
        found = self.client.PullMessages(PullAppMessagesRequest(message_ids=awaited))
        most = _ENVELOPE_PARTS + math.ceil(self.most_bytes / PART_BYTES)
        for proto, tree in zip(found.messages_list, found.message_object_trees, strict=True):
            if proto.metadata.reply_to_message_id in awaited:
                awaited.remove(proto.metadata.reply_to_message_id)
                parts = dict.fromkeys(part.object_id for part in iterate_object_tree(tree))
                yield _Upload(message_from_proto(proto), list(parts)[-most:])

    def _fetch(self, upload: _Upload) -> bool:
        """Take the parts that are there by now, in the order sent. True when no more will come."""
        while upload.missing:
            part = self.client.PullObject(
                PullObjectRequest(
                    node=self.node, run_id=self.run.run_id, object_id=upload.missing[0]
                )
            )
            if part.object_found and not part.object_available:
                return False
            upload.parts[upload.missing.pop(0)] = part.object_content
            upload.moved = time.monotonic()
        return True

    def _unpack(self, upload: _Upload) -> Message | None:
        metadata = upload.envelope.metadata
        self.client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(
                node=self.node, run_id=self.run.run_id, message_object_id=metadata.message_id
            )
        )
        name = {node: name for name, node in self.ids.items()}.get(metadata.src_node_id)
        if name is None:  # the SuperLink's word that the node is gone or the time is up
            return None
        if upload.envelope.has_error():
            return upload.envelope
        try:
            packed = inflate_object_from_contents(metadata.message_id, upload.parts)
            assert isinstance(packed, Message)
            parcels.join(packed.content)
            # Only the envelope's sender was checked by the SuperLink, not the one packed inside.
            return make_message(metadata, packed.content)
        except Exception as error:
            notice(f"dropped a malformed reply of node {name}: {describe(error)}")
            return None
