"""Simulated clients' states travel with their node's message, so a worker keeps nothing.

Any worker can then serve any node, on any machine, and work that is done again gives the same bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, Message

from fedpriv.clients.store import ClientStore
from fedpriv.data.clients.partitions import Indices
from fedpriv.wire import RECORD_KEY, STATES_KEY, Request

# The clients that will answer a request.
Chosen = Callable[[Request], Indices]


@dataclass(frozen=True)
class StateCarrier:
    """The new states count once their round is committed."""

    store: ClientStore
    chosen: Chosen

    def load(self, messages: list[Message]) -> None:
        for message in messages:
            record: Any = message.content[RECORD_KEY]
            clients = map(str, self.chosen(Request.from_record(record)).tolist())
            message.content[STATES_KEY] = ConfigRecord({c: self.store.get(c) for c in clients})

    def unload(self, round: int, messages: list[Message], replies: list[Message]) -> None:
        for message in messages:
            del message.content[STATES_KEY]
        for reply in filter(Message.has_content, replies):
            states: Any = reply.content.pop(STATES_KEY)
            self.store.put(round, states)
