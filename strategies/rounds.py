"""The Flower strategy of every fedpriv run: ask, check, aggregate, step."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fedpriv.errors import FedprivError, PayloadError
from fedpriv.numerics.randomness import Key
from fedpriv.optimisers.server_optimizer import ServerOptimizer, Shapes, Vector
from fedpriv.plan.frozen import Plan
from fedpriv.trust.seams import Contribution, Estimate, ServerSide
from fedpriv.trust.summing.subtotals import Checker, Subtotal, SummingServer
from fedpriv.updates.algorithms.server_half import ServerHalf
from fedpriv.updates.clip_rules import Clip
from fedpriv.wire import RECORD_KEY, WEIGHTS_KEY, Reply, Request, Terms, flatten

# For a round: the slots of the clients to ask on each Flower node, or None where the node
# chooses. Sums follow this order.
Cohorts = Callable[[int, Grid], Mapping[int, NDArray[np.int64] | None]]


class NeverEvaluating(Strategy):
    """Clients never evaluate: their metrics would be outside the guarantee."""

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None


class RoundStrategy(NeverEvaluating):
    """Each round runs once, in order, and within the optimiser's planned rounds.

    `aggregate_train` gives the realised `reports`, `bytes`, `dropped` payloads and `absent` nodes.
    If it lacks a node that it needs, nothing has changed, and the round may be asked for again.
    While there are spares, it gives up that round instead, and goes on without the node: `lost`
    holds the round in which each was lost, by its place among the nodes.
    """

    def __init__(
        self,
        terms: Terms,
        server: ServerSide,
        optimizer: ServerOptimizer,
        cohorts: Cohorts,
        clip: Clip | None = None,
        half: ServerHalf | None = None,
    ) -> None:
        self.terms = terms
        self.server = server
        self.optimizer = optimizer
        self.cohorts = cohorts
        self.clip = clip or Clip(terms.encoding.clip)
        self.half = half or ServerHalf()
        self.finished_round = 0
        self.lost: dict[int, int] = {}
        self._sent = ArrayRecord()
        self._asked: dict[int, Request] = {}

    def _check_turn(self, round: int) -> None:
        if round > self.optimizer.rounds:
            raise FedprivError(
                f"round {round} is past the {self.optimizer.rounds} that the privacy budget was "
                "planned for. Plan a new run with more rounds"
            )
        if round != self.finished_round + 1:
            raise FedprivError(
                f"round {round} is out of turn after round {self.finished_round}: a round's noise "
                "is used once. Make a new strategy for a new run"
            )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._check_turn(server_round)
        due = self.cohorts(server_round, grid).items()
        cohorts = {node: slots for node, slots in due if slots is None or len(slots)}
        sizes = [0 if slots is None else len(slots) for slots in cohorts.values()]
        firsts = self.server.first_reports(server_round, sizes)
        self._sent, clip = arrays, self.clip.announced(self.optimizer.state)
        left = tuple(place for place in range(len(cohorts)) if place not in self.lost)
        shared = Request(self.terms, server_round, None, clip=clip)
        shared = replace(shared, members=left) if self.server.spares else shared
        self._asked = {
            node: replace(shared, slots=slots, first=firsts[place], node=place * (slots is None))
            for place, (node, slots) in enumerate(cohorts.items())
            if place not in self.lost
        }
        config = ConfigRecord({**config, "server-round": server_round})
        if (broadcast := self.half.broadcast(self.optimizer.state)) is not None:
            arrays = ArrayRecord({**arrays, "broadcast": Array(broadcast)})
        messages = []
        for node, asked in self._asked.items():
            request = ConfigRecord(asked.to_record())
            content = RecordDict({WEIGHTS_KEY: arrays, "config": config, RECORD_KEY: request})
            messages.append(Message(content, node, MessageType.TRAIN, group_id=str(server_round)))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        self._check_turn(server_round)
        offered: dict[int, Contribution] = {}
        for reply in replies:
            node = reply.metadata.src_node_id
            if node in self._asked and node not in offered and reply.has_content():
                offered[node] = _contribution(reply, self._asked[node])
        missing = [node for node in self._asked if self.server.lacks(offered.get(node))]
        if len(self.lost) + len(missing) > self.server.spares:
            raise FedprivError(
                f"round {server_round} needs every node, but those with the Flower ids {missing} "
                "gave no usable answer. The last model stands; resume once they are back"
            )
        self.finished_round = server_round
        in_order = [offered[node] for node in self._asked if node in offered]
        counts = {
            "reports": 0,
            "bytes": sum(len(part.payload) for part in in_order),
            "dropped": 0,
            "absent": len(self.lost) + len(self._asked) - len(offered),
        }
        if missing:
            # The others' masks for them never cancel, and no node answers a round twice.
            self.lost |= {self._asked[node].node: server_round for node in missing}
            return self._sent, MetricRecord({**counts})
        return self._step(server_round, self.server.estimate(server_round, in_order), counts)

    def aggregate_total(
        self, server_round: int, whole: Subtotal
    ) -> tuple[ArrayRecord, MetricRecord]:
        """The same from the sum of `subtotal_of` every reply, as a simulation's workers form it."""
        self._check_turn(server_round)
        assert isinstance(self.server, SummingServer)
        self.finished_round = server_round
        counts = {"reports": 0, "bytes": whole.bytes, "dropped": 0, "absent": len(self.lost)}
        return self._step(server_round, self.server.release(server_round, whole), counts)

    def _step(
        self, round: int, estimate: Estimate, counts: dict[str, int]
    ) -> tuple[ArrayRecord, MetricRecord]:
        mean = self.clip.mean_update(self.optimizer.state, estimate.mean)
        mean = self.half.heard(self.optimizer.state, mean)
        before = {name: array.numpy() for name, array in self._sent.items()}
        weights = self.optimizer.step(round, flatten(before.values()), mean)
        return _unflatten(weights, before), MetricRecord(
            {**counts, "reports": estimate.reports, "dropped": estimate.dropped}
        )

    def summary(self) -> None:
        encoding = self.terms.encoding
        logging.getLogger("flwr").info(
            "\t└──> %s (%s trust), clip %g: %s",
            *(encoding.mechanism, encoding.trust, encoding.clip, self.terms.guarantee),
        )


def strategy_for(plan: Plan, key: Key, cohorts: Cohorts, shapes: Shapes = ()) -> RoundStrategy:
    server, optimizer = plan.server(key), plan.optimizer(shapes)
    clip, half = plan.recipe.clip, plan.server_half
    return RoundStrategy(plan.terms(key), server, optimizer, cohorts, clip, half)


def subtotal_of(checker: Checker, message: Message, reply: Message) -> Subtotal:
    """Check a reply as the server would, and take the payload out of it."""
    record: Any = message.content[RECORD_KEY]
    asked = Request.from_record(record)
    part = _contribution(reply, asked)
    reply.content.pop(RECORD_KEY, None)
    return replace(checker(asked.round, part), bytes=len(part.payload))


def _contribution(message: Message, asked: Request) -> Contribution:
    """With an empty payload, which counts as unsound, unless it is a reply to this round."""
    # Flower's `config_records` would tie the payload into a cycle, and keep it past its round.
    record = message.content.get(RECORD_KEY)
    named = None if asked.slots is None else len(asked.slots)
    try:
        reply = Reply.from_record(record if isinstance(record, ConfigRecord) else {})
    except PayloadError:
        reply = None
    if reply is None or reply.round != asked.round:
        return Contribution(named or 1, b"")
    # A node leaves out those with no budget left, but never adds clients to those named.
    counts = [count for count in (named, reply.reports) if count is not None]
    return Contribution(min(counts, default=0), reply.payload, asked.first, asked.node)


def _unflatten(weights: Vector, like: Mapping[str, NDArray[np.generic]]) -> ArrayRecord:
    arrays, start = {}, 0
    for name, array in like.items():
        if array.dtype.kind == "f":
            stop = start + array.size
            array, start = weights[start:stop].reshape(array.shape).astype(array.dtype), stop
        arrays[name] = Array(array)
    return ArrayRecord(arrays)
