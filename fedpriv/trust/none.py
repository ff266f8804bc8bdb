"""No privacy: sums without noise. It is FedAvg, and the reference for the private runs."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedpriv.config import PrivacyConfig
from fedpriv.noise.noise_plan import NoisePlan
from fedpriv.numerics.randomness import Key
from fedpriv.trust.seams import (
    Contribution,
    Estimate,
    Indices,
    Membership,
    NodeSide,
    Peers,
    Price,
    PrivacyPlan,
    ServerSide,
    Sizes,
    Train,
    TrustModel,
    Updates,
)
from fedpriv.trust.summing.subtotals import UNSOUND, Checker, Subtotal, SummingServer
from fedpriv.trust.summing.sums import PlainSumNode, SumServer, subtotal_of_sum
from fedpriv.wire import Encoding, Reply, Request, Terms

_NAME = "none"
_WEIGHT = struct.Struct("<d")  # of a node's clients together, after their sum


class _Plan(PrivacyPlan):
    @property
    def guarantee(self) -> None:
        return None

    def epsilon_after(self, round: int) -> None:
        return None

    def encoding(self, key: Key) -> Encoding:
        return Encoding.planned(trust=_NAME, mechanism=_NAME, clip=self.clip)

    def server(self, key: Key) -> ServerSide:
        if self.shape.fixed_denominator:
            return SumServer(self.shape.dim, self.clip, self.sampler.expected_cohort, None)
        return _MeanServer(self.shape, self.clip)

    @property
    def bits_per_report(self) -> int:
        return super().bits_per_report + 8 * _WEIGHT.size * self.shape.weighted

    @property
    def needs_the_mean(self) -> str | None:
        fault = 'training.weighting = "planned" gives no node a mean. Set it to "equal"'
        return fault if self.shape.fixed_denominator else None

    def caveats(self) -> list[str]:
        return ["This run has no privacy: no noise is added."]


@dataclass(frozen=True)
class _MeanServer(SummingServer):
    """Divides by the weight of those who answered. Each of them has one vote on the clip."""

    shape: Sizes
    clip: float

    @property
    def checker(self) -> Checker:
        checker = _subtotal_of_weighed if self.shape.weighted else subtotal_of_sum
        return partial(checker, self.shape.dim, self.clip)

    def release(self, round: int, whole: Subtotal) -> Estimate:
        dim = self.shape.dim
        update, votes = np.split(whole.floats(dim), [dim - self.shape.votes])
        means = update / (whole.weight or math.inf), votes / max(1, whole.reports)
        return Estimate(np.concatenate(means, dtype=np.float32), whole.reports, whole.dropped)


def _subtotal_of_weighed(dim: int, clip: float, round: int, part: Contribution) -> Subtotal:
    (weight,) = _WEIGHT.unpack(part.payload[-_WEIGHT.size :].ljust(_WEIGHT.size))
    own = subtotal_of_sum(dim, clip, round, replace(part, payload=part.payload[: -_WEIGHT.size]))
    return replace(own, weight=weight) if own.sound and 0 <= weight <= part.clients else UNSOUND


class _WeighingNode(PlainSumNode):
    def answer(self, request: Request, train: Train, membership: Membership | None) -> Reply:
        weights: list[float] = []

        def weighed(slots: Indices) -> Iterator[tuple[Updates, np.random.Generator]]:
            is_first_try = not weights
            for updates, rng in train(slots):
                weights.append(updates.weight * is_first_try)
                yield updates, rng

        total = super().answer(request, weighed, membership).payload
        return Reply(request.round, total + _WEIGHT.pack(math.fsum(weights)))


def _accept(terms: Terms, dim: int, peers: Peers | None) -> NodeSide:
    kind = _WeighingNode if terms.training and terms.training.full_weight else PlainSumNode
    return kind(dim, Price(math.inf, 0.0, "zero-out"))


def _plan(privacy: PrivacyConfig, shape: Sizes, stored: NoisePlan | None) -> PrivacyPlan:
    return _Plan(privacy, shape, shape.sampler(privacy.sampling))


NONE = TrustModel(
    name=_NAME,
    adjacency=None,
    takes=lambda mechanism: mechanism == _NAME,
    keys=frozenset(),
    plan=_plan,
    accept=_accept,
    exact_mean=True,
)
