"""A deployed node: the simulation's `Node`, behind its owner's policy and ledger."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from fedpriv.clients.budget import Refusal, Reservation
from fedpriv.clients.ledger import Answered, Ledger
from fedpriv.clients.node import Node
from fedpriv.clients.policy import Policy, Price, local_price, trusted_price
from fedpriv.compressors.registry import LOCAL_MECHANISMS, make_compressor
from fedpriv.data.client_data import ClientData
from fedpriv.errors import InputError
from fedpriv.learning.models import build_model
from fedpriv.learning.weights import Vector, get_weights
from fedpriv.numerics.randomness import Key
from fedpriv.wire import RECORD_KEY, Record, Reply, Request, Terms


class GuardedNode:
    """The ClientApp's handler. Slot i is the client `ids[i]`, and only slots come from outside."""

    def __init__(
        self, data: ClientData, ids: Sequence[str], policy: Policy, ledger: Ledger
    ) -> None:
        self._ids = ids
        self._roster = hashlib.sha256(json.dumps(list(ids)).encode()).digest()
        self._policy = policy
        self._ledger = ledger
        # Built now, from the owner's files alone: no request makes the node import anything new.
        models = {n: build_model(n, policy.options.get(n, {}), data.schema) for n in policy.models}
        self._nodes = {name: Node(data, model) for name, model in models.items()}
        self._dims = {name: len(get_weights(model)) for name, model in models.items()}
        self._priced: tuple[Terms, Price] | None = None

    @property
    def clients(self) -> int:
        return len(self._ids)

    def warm_up(self) -> None:
        """Compile the allowed compressors, which would otherwise use up the first round's time."""
        for name in set(self._policy.mechanisms) & set(LOCAL_MECHANISMS):
            delta = 1e-5 if name == "gaussian-local" else 0.0
            codec = make_compressor(name, dim=8, epsilon=1.0, delta=delta)
            codec.encode(np.zeros((1, 8), np.float32), Key.from_seed(None).generator())

    def __call__(self, request: Request, weights: Vector) -> dict[str, Record]:
        terms = request.terms
        self._policy.check(terms)
        assert terms.training is not None
        node, dim = self._nodes[terms.training.model], self._dims[terms.training.model]
        if not len(request.slots) or request.slots[-1] >= self.clients:
            raise Refusal("the request names no clients, or clients that are not here")
        if weights.shape != (dim,):
            raise Refusal("the request's weights do not fit this node's model")
        price = self._price(terms, node, dim)
        if terms.encoding.trust == "central" and price.reservation:
            self._join_central_run(terms, price, price.reservation)

        asked = hashlib.sha256(self._roster + terms.model_dump_json().encode())
        asked.update(weights.tobytes() + request.slots.tobytes())
        payload = self._ledger.release(
            json.dumps([terms.run, request.round]),
            asked.digest(),
            [self._ids[slot] for slot in request.slots],
            # A key from the operating system for each request: nothing sent here can steer it.
            lambda: node.answer(request, weights, Key.from_seed(None)).payload,
            cost=price.cost,
            cap=self._policy.cap,
            reservation=price.reservation,
        )
        return {RECORD_KEY: Reply(request.round, payload).to_record()}

    def _price(self, terms: Terms, node: Node, dim: int) -> Price:
        if terms.encoding.trust != "local":
            return trusted_price(terms)
        if self._priced is None or self._priced[0] != terms:
            try:
                self._priced = terms, local_price(terms, node.compressor(terms.encoding, dim))
            except (InputError, TypeError) as error:  # TypeError: an option such as "seed"
                raise Refusal(f"cannot build the compressor: {error}") from None
        return self._priced[1]

    def _join_central_run(self, terms: Terms, price: Price, reservation: Reservation) -> None:
        """All clients pay, since amplification counts the chance of not being picked.

        Their order is pinned too: the server's noise assumes that a slot stays one client.
        """
        try:
            self._ledger.reserve(
                json.dumps([terms.run, "joined"]),
                self._roster + reservation.plan.encode(),
                self._ids,
                cost=price.cost,
                cap=self._policy.cap,
                reservation=reservation,
            )
        except Answered:
            raise Refusal("this run's terms, or this node's clients, have changed") from None
