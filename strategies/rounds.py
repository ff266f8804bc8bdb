"""The Flower strategy of every fedpriv run: ask, check, aggregate, step."""

import logging
from collections.abc import Callable, Iterable, Mapping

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
from fedpriv.learning.optimizers import ServerOptimizer, Vector
from fedpriv.numerics.randomness import Key
from fedpriv.numerics.rounding import grid_step
from fedpriv.plan.frozen import Plan
from fedpriv.strategies.aggregators import Aggregator, Contribution, ReportAggregator, SumAggregator
from fedpriv.wire import RECORD_KEY, WEIGHTS_KEY, Reply, Request, Terms, flatten

# For a round: the slots of the clients to ask on each Flower node. Sums follow this order.
Cohorts = Callable[[int, Grid], Mapping[int, NDArray[np.int64]]]


class RoundStrategy(Strategy):
    """Each round runs once, in order, and within the optimiser's planned rounds.

    `aggregate_train` gives the realised `reports`, `bytes`, `dropped` payloads and `absent` nodes.
    """

    def __init__(
        self, terms: Terms, aggregator: Aggregator, optimizer: ServerOptimizer, cohorts: Cohorts
    ) -> None:
        self.terms = terms
        self.aggregator = aggregator
        self.optimizer = optimizer
        self.cohorts = cohorts
        self.finished_round = 0
        self._sent = ArrayRecord()
        self._asked: dict[int, int] = {}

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
        cohorts = {n: slots for n, slots in self.cohorts(server_round, grid).items() if len(slots)}
        self._sent = arrays
        self._asked = {node: len(slots) for node, slots in cohorts.items()}
        config = ConfigRecord({**config, "server-round": server_round})
        messages = []
        for node, slots in cohorts.items():
            request = ConfigRecord(Request(self.terms, server_round, slots).to_record())
            content = RecordDict({WEIGHTS_KEY: arrays, "config": config, RECORD_KEY: request})
            messages.append(Message(content, node, MessageType.TRAIN, group_id=str(server_round)))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        self._check_turn(server_round)
        self.finished_round = server_round
        first: dict[int, Message] = {}
        for reply in replies:
            if reply.metadata.src_node_id in self._asked and reply.has_content():
                first.setdefault(reply.metadata.src_node_id, reply)
        offered = [
            Contribution(clients, _payload(first[node], server_round))
            for node, clients in self._asked.items()
            if node in first
        ]
        mean, sound = self.aggregator.mean(server_round, offered)
        before = {name: array.numpy() for name, array in self._sent.items()}
        weights = self.optimizer.step(server_round, flatten(before.values()), mean)
        return _unflatten(weights, before), MetricRecord(
            {
                "reports": sum(part.clients for part in sound),
                "bytes": sum(len(part.payload) for part in offered),
                "dropped": len(offered) - len(sound),
                "absent": len(self._asked) - len(offered),
            }
        )

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Clients never evaluate: their metrics would be outside the guarantee."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        encoding = self.terms.encoding
        logging.getLogger("flwr").info(
            "\t└──> %s (%s trust), clip %g: %s",
            *(encoding.mechanism, encoding.trust, encoding.clip, self.terms.guarantee),
        )


def strategy_for(plan: Plan, key: Key, cohorts: Cohorts) -> RoundStrategy:
    terms, clip = plan.terms(key), plan.config.privacy.clip
    aggregator: Aggregator
    if plan.trust == "local":
        aggregator = ReportAggregator(terms.encoding.compressor(plan.dim), clip)
    else:
        noise = plan.noise.stream(key.derive("noise"), plan.dim) if plan.noise else None
        step = grid_step(plan.noise.noise_multiplier) if plan.noise else 0.0
        aggregator = SumAggregator(plan.dim, clip, plan.expected_cohort, noise, step)
    return RoundStrategy(terms, aggregator, plan.optimizer(), cohorts)


def _payload(message: Message, round: int) -> bytes:
    """Empty, which no aggregator accepts, unless the message is a reply to this round."""
    # Flower's `config_records` would tie the payload into a cycle, and keep it past its round.
    record = message.content.get(RECORD_KEY)
    try:
        reply = Reply.from_record(record if isinstance(record, ConfigRecord) else {})
    except PayloadError:
        return b""
    return reply.payload if reply.round == round else b""


def _unflatten(weights: Vector, like: Mapping[str, NDArray[np.generic]]) -> ArrayRecord:
    arrays, start = {}, 0
    for name, array in like.items():
        if array.dtype.kind == "f":
            stop = start + array.size
            array, start = weights[start:stop].reshape(array.shape).astype(array.dtype), stop
        arrays[name] = Array(array)
    return ArrayRecord(arrays)
