"""A whole trust model in one file: every client sends the signs of its update, each flipped."""

import math
from dataclasses import dataclass

import numpy as np

from fedpriv.trust import seams
from fedpriv.wire import Encoding, Guarantee, Reply


def kept(epsilon, dim):
    return 1 / (1 + math.exp(-epsilon / dim))


class Plan(seams.PrivacyPlan):
    @property
    def guarantee(self):
        turns = self.sampler.turns_after(self.shape.rounds)
        return Guarantee(epsilon=self.privacy.epsilon, delta=0.0, reports=turns)

    def epsilon_after(self, round):
        return self.privacy.epsilon * self.sampler.turns_after(round) / self.guarantee.reports

    def encoding(self, key):
        each = self.privacy.epsilon / self.guarantee.reports
        return Encoding(trust=TOY.name, mechanism="signs", clip=self.privacy.clip, epsilon=each)

    def server(self, key):
        return Server(self.shape.dim)


@dataclass
class Node(seams.NodeSide):
    epsilon: float
    dim: int

    def price(self, clients):
        return seams.Price(self.epsilon, 0.0, "replacement")

    def answer(self, request, train, membership):
        votes = np.zeros(self.dim, "<i4")
        for updates, rng in train(request.named):
            for rows in updates.rows(1.0):
                truthful = rng.random(rows.shape) < kept(self.epsilon, self.dim)
                votes += np.where((rows > 0) == truthful, 1, -1).sum(0)
        return Reply(request.round, votes.tobytes())


@dataclass
class Server(seams.ServerSide):
    dim: int

    def estimate(self, round, offered):
        reports = sum(part.clients for part in offered)
        votes = sum(np.frombuffer(part.payload, "<i4") for part in offered)
        return seams.Estimate((votes / reports).astype(np.float32), reports, 0)


TOY = seams.TrustModel(
    name="toy_trust:TOY",
    adjacency="replacement",
    takes=lambda mechanism: mechanism == "signs",
    keys=frozenset({"epsilon"}),
    plan=lambda privacy, shape, stored: Plan(privacy, shape, shape.sampler(None)),
    accept=lambda terms, dim, peers: Node(terms.encoding.epsilon, dim),
)
