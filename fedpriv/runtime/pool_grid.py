"""A Flower Grid over the worker pool: no polling, and the app is shipped only once."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedpriv.numerics.sum_tree import Branch, Term, branches_of, joined, root
from fedpriv.runtime import patching
from fedpriv.runtime.pool import INLINE_BYTES, Pool

_RUN_ID = 1


@contextmanager
def server_identity() -> Iterator[Context]:
    """Flower makes instructions only in a process that has a task's identity."""
    with patching.attributes(TaskIdentity, _task_id=1, _run_id=_RUN_ID, _node_id=SUPERLINK_NODE_ID):
        yield Context(_RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), {})


# Takes the payload out of the reply to a message, and gives its term of the round's sum.
TermOf = Callable[[Message, Message], Any]
_Held = tuple[ClientApp, TermOf | None]


def _reply(common: dict[str, ArrayRecord], app: ClientApp, message: Message) -> Message:
    message.content.update(common)
    return app(message, Context(_RUN_ID, message.metadata.dst_node_id, {}, RecordDict(), {}))


def _serve(common: dict[str, ArrayRecord], held: _Held, messages: list[Message]) -> list[Message]:
    return [_reply(common, held[0], message) for message in messages]


def _serve_and_add(
    common: dict[str, ArrayRecord], held: _Held, bundle: tuple[int, list[Message]]
) -> tuple[list[Message], list[Branch[Any]]]:
    (app, term_of), (start, messages) = held, bundle
    replies: list[Message] = []

    def term(message: Message) -> Any:
        assert term_of is not None
        replies.append(_reply(common, app, message))
        return term_of(message, replies[-1])

    return replies, branches_of(map(term, messages), start)


class PoolGrid(Grid):
    """Its nodes keep no state between messages, so any worker serves any node.

    With `term_of`, it `can_add` the answers on the workers.
    """

    def __init__(
        self, pool: Pool, app: ClientApp, nodes: int, term_of: TermOf | None = None
    ) -> None:
        self.can_add = term_of is not None
        self._pool = pool
        self._held = pool.share((app, term_of))
        self._nodes = range(SUPERLINK_NODE_ID + 1, SUPERLINK_NODE_ID + 1 + nodes)
        self._run = Run.create_empty(_RUN_ID)
        self._replies: dict[str, Message] = {}
        self._message_ids = map(str, itertools.count())

    def wait_until_ready(self) -> None:
        """Have every worker import its libraries and unpack the app."""
        self._pool.map(partial(_serve, {}), self._held, [[] for _ in range(self._pool.size)])

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, group_id=group_id, ttl=ttl)

    def get_node_ids(self) -> Iterable[int]:
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        replies = dict(zip(self._message_ids, self.send_and_receive(messages), strict=False))
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(name) for name in message_ids if name in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Replies come in the messages' order. There is no time-out: it would change results."""
        common, rest = _apart(list(messages))
        bundles = [bundle for _, bundle in _bundles(rest, self._pool.size)]
        replies = self._pool.map(partial(_serve, common), self._held, bundles, depth=2)
        return list(itertools.chain(*replies))

    def send_and_add(self, messages: list[Message], zero: Term) -> tuple[list[Message], Term]:
        """The replies without payloads, and the sum of their terms in the fixed tree."""
        common, rest = _apart(messages)
        bundles, serve = list(_bundles(rest, self._pool.size)), partial(_serve_and_add, common)
        replies, branches = self._pool.fold(serve, joined, self._held, bundles)
        return list(itertools.chain(*replies)), root(branches, zero)


def _apart(messages: list[Message]) -> tuple[dict[str, ArrayRecord], list[Message]]:
    """The large arrays that all share, which go once to each machine, and what is left of each."""
    common = {
        name: record
        for name, record in (messages[0].content.items() if messages else ())
        if isinstance(record, ArrayRecord)
        and record.count_bytes() >= INLINE_BYTES
        and all(message.content.get(name) is record for message in messages)
    }
    if not common:
        return common, messages
    rest = list(map(copy.copy, messages))
    for message in rest:
        own = {name: record for name, record in message.content.items() if name not in common}
        message.content = RecordDict(own)
    return common, rest


def _bundles(messages: list[Message], workers: int) -> Iterator[tuple[int, list[Message]]]:
    """Each with its first message's place. A bundle costs one call, and one decoding of the model.

    Where there are many nodes, the later bundles are smaller, so that workers of unequal speed
    finish together. Their sizes are then powers of two, so that each is one branch of the tree.
    """
    start, size, few = 0, -(-len(messages) // workers), len(messages) <= 4 * workers
    while (left := len(messages) - start) > 0:
        size = size if few else 2 ** int(math.log2(math.ceil(left / (2 * workers))))
        yield start, messages[start : start + size]
        start += size
