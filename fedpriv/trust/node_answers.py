"""Deployed nodes' answers to questions: each adds its share of the noise, and masks its sums.

Guarantee: that of `Asker`, against the server together with all nodes but h honest ones. The masks
are bound to the whole request, so a total opens only if all had the same questions and noise. With
f spare nodes any h − f add all the noise, and it is fresh for each request, which has one total.
"""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from fedpriv.accounting.parts import Budget
from fedpriv.errors import FedprivError, Refusal
from fedpriv.numerics.randomness import Key
from fedpriv.numerics.rounding import grid_step, to_grid
from fedpriv.trust import TRUST_MODELS
from fedpriv.trust.asking import Answer, Asker, Floats
from fedpriv.trust.seams import Peers, Price
from fedpriv.trust.summing.secure_sum import Masks, Uint32s
from fedpriv.wire.jobs import JobTerms

_DEVIATIONS = 10  # no honest noise is ever this far out
_FEWEST_STEPS = 8  # in a node's noise, for rounding before the sum to cost no privacy
_TEXT_BYTES = 2**16  # for the texts that one node names in answer to one question
_NAMED = TypeAdapter(list[list[tuple[str, Annotated[float, Field(gt=0, lt=2**40)]]]])


class Shape(NamedTuple):
    """All that a question's noise depends on."""

    length: int
    share: float
    signed: bool


@dataclass(frozen=True)
class NodeAnswers:
    """Made from the wire alone, by the server and by each node."""

    terms: JobTerms

    def __post_init__(self) -> None:
        trust = TRUST_MODELS.get(self.terms.trust)
        if trust is None or trust.adjacency is None or trust.trusts_server:
            raise Refusal("a node answers questions only with noise of its own")
        if self.terms.honest_nodes > 1 and "honest_nodes" not in trust.keys:
            raise Refusal(f"under {trust.name} trust each node adds all of the noise")

    @property
    def price(self) -> Price:
        terms, adjacency = self.terms, TRUST_MODELS[self.terms.trust].adjacency
        assert adjacency is not None
        return Price(terms.epsilon, terms.delta + terms.threshold_delta, adjacency)

    @cached_property
    def asker(self) -> Asker:
        """It says how much noise there is. Its key draws none."""
        terms, replaces = self.terms, self.price.adjacency != "zero-out"
        budget, key = Budget(terms.epsilon, terms.delta), Key.from_seed(None)
        nodes, honest = terms.nodes, terms.least_honest
        return Asker(budget, key, nodes, honest, replaces, terms.threshold_delta)

    def among(self, members: int) -> Asker:
        """For a total of only so many nodes' answers."""
        return replace(self.asker, parties=members)

    def masks(self, peers: Peers | None) -> Masks | None:
        if self.terms.honest_nodes == 1:
            return None
        if peers is None:
            raise Refusal("a secure sum needs a roster, and this node's owner has approved none")
        if len(peers.roster) != self.terms.nodes:
            raise Refusal(f"the roster that the owner approved has {len(peers.roster)} nodes")
        return Masks.agree(peers, self.terms)

    def _own_noise(self, shape: Shape) -> float:
        return self.asker.scale(shape.share, shape.signed) / math.sqrt(self.asker.honest)

    def _largest_total(self, shape: Shape) -> float:
        noise = _DEVIATIONS * self.asker.deviation(shape.share, shape.signed)
        return 2 * self.terms.clients + noise

    def _step(self, shape: Shape) -> float:
        """Of the grid, on which 32 bits hold the total. The server has no say in it."""
        fitting = 2.0 ** math.ceil(math.log2(self._largest_total(shape) / (2**31 - 1)))
        return max(fitting, grid_step(self._own_noise(shape)))

    def check(self, shape: Shape) -> None:
        fewest = _FEWEST_STEPS if self.terms.honest_nodes > 1 else 0
        if self._own_noise(shape) < fewest * self._step(shape):
            raise Refusal("the noise is too small for the grid on which 32 bits hold a sum")

    def noisy_words(self, totals: Floats, shape: Shape, rng: np.random.Generator) -> Uint32s:
        noisy = totals + self._own_noise(shape) * rng.standard_normal(shape.length)
        steps = np.fmod(np.rint(noisy / self._step(shape)), 2.0**32)
        return np.asarray(steps.astype(np.int64).astype(np.uint32))

    def named(
        self, texts: Counter[str], shape: Shape, rng: np.random.Generator
    ) -> list[tuple[str, float]]:
        """The texts that pass the threshold. A node counts them alone, with all of the noise."""
        sigma, counts = self.asker.scale(shape.share), np.array(list(texts.values()), float)
        noisy = to_grid(counts + sigma * rng.standard_normal(len(counts)), grid_step(sigma))
        least, room, kept = max(0.0, self.asker.threshold(shape.share)), _TEXT_BYTES - 4, []
        for count, text in sorted(zip(noisy.tolist(), texts, strict=True), reverse=True):
            if count > least and (size := len(json.dumps([text, count])) + 2) <= room:
                room -= size
                kept.append((text, count))
        return kept

    def largest_payload(self, shapes: Sequence[Shape]) -> int:
        return sum(4 * shape.length + _TEXT_BYTES for shape in shapes) + 2

    def totals(self, shapes: Sequence[Shape], payloads: Sequence[bytes]) -> list[Answer]:
        """From every member's payload: its words for all the questions, and then its texts."""
        ends, answers = np.cumsum([shape.length for shape in shapes]), []
        size = 4 * int(ends[-1])
        try:
            named = [_NAMED.validate_json(payload[size:]) for payload in payloads]
            by_question = list(zip(shapes, *named, strict=True))
        except (ValidationError, ValueError):
            raise FedprivError(
                "a node's answer is malformed. Check that all run the same release of fedpriv"
            ) from None
        words = [np.frombuffer(payload[:size], "<u4") for payload in payloads]
        summed = np.split(np.sum(words, axis=0, dtype=np.uint32).astype(np.int32), ends[:-1])
        for steps, (shape, *own_texts) in zip(summed, by_question, strict=True):
            totals, texts = steps.astype(np.float64) * self._step(shape), dict[str, float]()
            if np.abs(totals).max() > self._largest_total(shape):
                raise FedprivError(
                    "the nodes' answers add up to an impossible total, so their masks do not "
                    "cancel. Have every owner approve the same roster, and begin a new study"
                )
            for text, count in (pair for own in own_texts for pair in own):
                texts[text] = texts.get(text, 0.0) + count
            deviation = self.among(len(payloads)).deviation(shape.share, shape.signed)
            answers.append(Answer(totals, deviation, dict(sorted(texts.items()))))
        return answers
