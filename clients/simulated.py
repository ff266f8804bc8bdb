"""Nodes in a simulation: any worker can stand in for any of them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

import torch

from fedpriv.clients.node import Node
from fedpriv.data.clients.sites import Homes, Sites
from fedpriv.models.weights import Vector
from fedpriv.numerics.devices import computing_on
from fedpriv.numerics.randomness import Key
from fedpriv.trust import accept
from fedpriv.trust.robustness.attacks import Attack
from fedpriv.trust.seams import Indices, Membership, NodeSide, Train
from fedpriv.trust.summing.secure_sum import RingPeers
from fedpriv.updates.health import Health
from fedpriv.updates.remembering import Memory
from fedpriv.wire import DIAGNOSTICS_KEY, RECORD_KEY, STATES_KEY, Fields, Request, Terms


@dataclass(frozen=True)
class SimulatedNodes:
    """A handler that holds the whole population, so a request's slots are the clients' ids.

    Clients live on the nodes that `Homes` gives, unless all nodes act as `one_party`.
    """

    node: Node
    key: Key
    nodes: int = 1
    one_party: bool = False
    dropout: float = 0.0
    sites: Sites | None = None
    attack: Attack | None = None
    _sides: dict[int, tuple[Terms, NodeSide, Membership | None]] = field(default_factory=dict)

    @property
    def _homes(self) -> Homes:
        return Homes(self.nodes, self.sites)

    def __call__(
        self, request: Request, weights: Vector, states: Mapping[str, bytes] | None = None
    ) -> dict[str, Fields]:
        """`states` are those of the clients that are `chosen`. The changed ones go back."""
        torch.set_num_threads(1)  # sums must round alike on every machine
        with computing_on(self.node.device):
            if states is None:
                return self._answer(request, weights, None)
            memory = Memory({int(slot): state for slot, state in states.items()})
            records = self._answer(request, weights, memory)
        return records | {STATES_KEY: {str(slot): new for slot, new in memory.changed.items()}}

    def chosen(self, request: Request, length: int) -> Indices:
        """The clients that will answer it with a vector of this length, unless they drop out."""
        side, membership = self._side(request.terms, length, request.node)
        return side.chosen(request, membership)

    def _answer(
        self, request: Request, weights: Vector, memory: Memory | None
    ) -> dict[str, Fields]:
        health = Health()
        training = request.terms.training
        assert training is not None
        length = training.length(self.node.learner(training).dim)
        side, membership = self._side(request.terms, length, request.node)

        def trainer(step: Request, at: Vector) -> Train:
            train = self.node.trainer(step, at, self.key, health, memory)
            if self.attack is not None:
                place = step.node if step.slots is None else int(self._homes(step.slots[:1]).sum())
                rng = self.key.generator("attack", step.round, place)
                train = self.attack.tampered(train, place, rng)
            drops = membership is not None and self.dropout
            return self._with_dropout(train, step) if drops else train

        reply = side.answer_from(request.about(weights), weights, trainer, membership)
        return {RECORD_KEY: reply.to_record(), DIAGNOSTICS_KEY: asdict(health)}

    def _side(self, terms: Terms, dim: int, place: int) -> tuple[NodeSide, Membership | None]:
        party = 0 if self.one_party else place
        if party not in self._sides or self._sides[party][0] != terms:
            peers = None
            if (terms.encoding.honest_nodes or 1) > 1:
                peers = RingPeers.of(self.key, self.nodes, place)
            side, membership = accept(terms, dim, peers), None
            if side.chooses_clients:
                slots = (Homes() if self.one_party else self._homes).members(
                    party, self.node.clients
                )
                membership = Membership(slots, self.key.derive("node", party), timed=False)
            self._sides[party] = terms, side, membership
        _, side, membership = self._sides[party]
        if membership is not None and self.one_party:
            membership = Membership(membership.slots, membership.key, (place, self.nodes), False)
        return side, membership

    def _with_dropout(self, train: Train, request: Request) -> Train:
        def stays(slots: Indices) -> Indices:
            draws = self.key.generator("dropout", request.round, request.node).random(len(slots))
            return slots[draws >= self.dropout]

        return lambda slots: train(stays(slots))
