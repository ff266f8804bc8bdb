"""Distributed trust: each node adds its share of a central plan's noise, from its own secret key.

Guarantee: the central plan's (ε, δ) for each client, under zero-out adjacency, against the server
together with all nodes but h honest ones, the client's own included. Above h = 1 the server sees
only the secure sum, which outlives the loss of f spare nodes. Cost: √(K/(h − f)) times the central
noise, for K nodes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from fedpriv.config import PrivacyConfig
from fedpriv.errors import FedprivError, InputError
from fedpriv.noise.mechanisms import is_noise
from fedpriv.noise.noise_plan import NoisePlan
from fedpriv.numerics.randomness import Key
from fedpriv.numerics.rounding import grid_step
from fedpriv.trust import gaussian_plan
from fedpriv.trust.node_noise import NoiseTerms, accept_noise, outlives
from fedpriv.trust.seams import (
    Contribution,
    Estimate,
    PrivacyPlan,
    ServerSide,
    Sizes,
    Statement,
    TrustModel,
    Words,
)
from fedpriv.trust.summing.subtotals import UNSOUND, Checker, Subtotal, SummingServer
from fedpriv.trust.summing.sums import is_within
from fedpriv.trust.views import Sight, Sum, SumView, View
from fedpriv.wire import Encoding
from fedpriv.wire.terms import NoisePurpose

_NAME = "distributed"
_DEVIATIONS = 10  # no honest noise is ever this far out


class _Plan(gaussian_plan.GaussianPlan):
    @property
    def honest(self) -> int:
        return self.privacy.honest_nodes or 1

    @property
    def spares(self) -> int:
        return self.privacy.spare_nodes or 0

    @property
    def least_honest(self) -> int:
        return self.privacy.least_honest

    @cached_property
    def node_deviation(self) -> float:
        """Of one node's noise in a round, at most, in clips."""
        own = self.noise.noise_multiplier * self.noise_share / math.sqrt(self.least_honest)
        return self.shape.node_steps * own * self.noise.factorization.spread(self.shape.steps)

    @cached_property
    def noise_terms(self) -> NoiseTerms:
        shape, factorization = self.shape, self.noise.factorization
        multiplier = self.noise.noise_multiplier * self.noise_share
        noise = _DEVIATIONS * math.sqrt(shape.nodes) * self.node_deviation
        fitting = 2.0 ** math.ceil(math.log2((self._most_clients + noise) / (2**31 - 1)))
        return NoiseTerms.planned(
            shape=factorization.shape,
            weights=list(factorization.weights),
            rates=list(factorization.rates),
            rounds=shape.steps,
            node_steps=shape.node_steps,
            node_rate=shape.node_rate,
            clients=shape.clients,
            clients_per_round=shape.clients_per_round,
            nodes=shape.nodes,
            multiplier=multiplier,
            delta=self.noise.delta,
            # No finer than central trust's grid, which hides more of a float than 32 bits need to.
            step=max(fitting, grid_step(multiplier / math.sqrt(self.least_honest))),
            keeps_noise=self.noise.memory == factorization.vectors,
        )

    @property
    def _most_clients(self) -> int:
        """In a round. Each node rounds its own share, and may have more clients than it said."""
        return 2 * (self.sampler.largest_cohort + self.shape.nodes) * self.shape.node_steps

    def encoding(self, key: Key) -> Encoding:
        noise = self.noise
        return Encoding.planned(
            trust=_NAME,
            mechanism=self.privacy.mechanism,
            clip=self.clip,
            sampling=self.sampler.name,
            honest_nodes=self.honest,
            spare_nodes=self.spares or None,
            details=self.noise_terms.model_dump(),
            purpose=NoisePurpose.planned(
                separation=noise.separation, momentum=noise.momentum, decay=noise.decay
            ),
        )

    def server(self, key: Key) -> ServerSide:
        together = self.shape.nodes if self.honest > 1 else 1
        noise = self.node_deviation * math.sqrt(together) + self.noise_terms.step * together
        longest = self._most_clients + noise * (math.sqrt(self.shape.dim) + _DEVIATIONS)
        return _Server(self, longest)

    @property
    def noise_to_signal(self) -> float:
        return super().noise_to_signal * math.sqrt(self.shape.nodes / self.least_honest)

    @property
    def needs_the_mean(self) -> str | None:
        if self.honest > 1:
            return "a secure sum shows the server only the total. Set privacy.honest_nodes = 1"
        if self.noise.factorization.vectors:
            return (
                f"the noise of {self.privacy.mechanism} cancels over the rounds only in a mean. "
                'Set privacy.mechanism = "dp-sgd"'
            )
        return None

    @property
    def round_bytes(self) -> int:
        return self.shape.nodes * self.largest_reply

    def figures(self) -> dict[str, Any]:
        figures = super().figures() | {"nodes": self.shape.nodes, "honest_nodes": self.honest}
        if self.shape.node_steps > 1:
            figures["node_steps"] = self.shape.node_steps
        if self.spares:
            figures["spare_nodes"] = self.spares
        if self._against_one_owner is not None:
            figures["epsilon_against_one_owner"] = self._against_one_owner
        return figures

    @cached_property
    def _against_one_owner(self) -> float | None:
        """An owner can take its own noise out of the model. If all are counted on, that shows."""
        nodes, noise = self.shape.nodes, self.noise
        if not 1 < self.honest == nodes or self.guarantee is None:
            return None
        if not outlives(nodes - 1, self.spares, self.sampler, noise.factorization):
            return None
        least = self.least_honest
        others = noise.noise_multiplier * math.sqrt(max(1, least - 1) / least)
        strategy, _ = noise.factorization.expand(noise.rounds)
        return self.sampler.epsilon(strategy, others, noise.delta, 1.0)

    def caveats(self) -> list[str]:
        if self.guarantee is None:
            return super().caveats()
        caveats = [
            "The server is not trusted. A client trusts its own node to keep its noise, keys and "
            "cohorts secret" + _others(self.honest) + ". A node can spoil the model."
        ]
        if self.spares:
            caveats.append(
                f"The run outlives the loss of {self.spares} of its {self.shape.nodes} nodes, and "
                "ε holds whichever the server leaves out, since the others add more noise."
            )
        if self._against_one_owner is not None:
            caveats.append(
                "An owner can subtract its own noise from the model. Against one such owner, "
                f"ε is {self._against_one_owner:.3g}."
            )
        if self.sampler.secret:
            caveats.append(
                "Each node's schedule is secret, so reports are the planned ones. A deployed node "
                "does the same work for every cohort up to a public size, but what its timing "
                "still shows of the cohort is not covered."
            )
        return [*caveats, *super().caveats()]

    def view(self, key: Key) -> View:
        """The server sees each answer, which its noise or its mask must protect, and the total."""
        multiplier, nodes = self.noise.noise_multiplier, self.shape.nodes

        def answer(node: int, payloads: Sequence[bytes], mean: Sum) -> Sum:
            return np.asarray(np.frombuffer(payloads[node], "<i4") * self.noise_terms.step)

        sights = [
            Sight(f"node {node + 1}'s answers", multiplier, partial(answer, node), node)
            for node in range(nodes)
        ]
        total = self.released(multiplier * math.sqrt(nodes / self.least_honest))
        return SumView(self.noise.factorization, [*sights, total])

    def remedy(self) -> str:
        return f"{super().remedy()}, or lower data.nodes"


@dataclass(frozen=True)
class _Server(SummingServer):
    plan: _Plan
    longest: float  # of what can be checked: one node's answer, or else the secure sum

    @property
    def spares(self) -> int:
        return self.plan.spares

    def lacks(self, offered: Contribution | None) -> bool:
        whole = 4 * self.plan.shape.dim
        return self.plan.honest > 1 and (offered is None or len(offered.payload) != whole)

    @property
    def checker(self) -> Checker:
        steps = self.longest / self.plan.noise_terms.step if self.plan.honest == 1 else None
        return partial(_subtotal_of_steps, self.plan.shape.dim, steps)

    def release(self, round: int, whole: Subtotal) -> Estimate:
        plan, shape = self.plan, self.plan.shape
        steps = whole.floats(shape.dim)
        if plan.honest > 1:
            steps = steps.astype(np.int64).astype(np.int32)  # the masks cancel modulo 2³²
            if not is_within(steps, self.longest / plan.noise_terms.step):
                raise FedprivError(
                    f"the nodes' masks do not cancel in round {round}, so its sum is random and "
                    "the last model stands. Have every owner approve the same roster, and begin "
                    "a new run"
                )
        cohort = plan.sampler.expected_cohort
        mean = steps * plan.noise_terms.step * (plan.clip / cohort)
        mean[shape.dim - shape.votes :] /= shape.node_steps  # updates add up, and votes do not
        reports = math.ceil(cohort * whole.sound / shape.nodes) * shape.node_steps
        return Estimate(mean.astype(np.float32), reports, whole.dropped)

    def node_mean(self, round: int, part: Contribution) -> Estimate:
        shape, share = self.plan.shape, self.estimate(round, [part])
        times = shape.clients / _node_sizes(shape)[part.node]
        return share._replace(mean=share.mean * np.float32(times))


def _subtotal_of_steps(dim: int, longest: float | None, round: int, part: Contribution) -> Subtotal:
    """A masked answer may be of any norm."""
    if len(part.payload) != 4 * dim:
        return UNSOUND
    steps = np.frombuffer(part.payload, "<i4")
    return Subtotal(steps, 1) if longest is None or is_within(steps, longest) else UNSOUND


def _node_sizes(shape: Sizes) -> Sequence[int]:
    even = (len(range(node, shape.clients, shape.nodes)) for node in range(shape.nodes))
    return shape.node_sizes or list(even)


def _defaults(privacy: PrivacyConfig, clients: int) -> dict[str, Any]:
    return gaussian_plan.defaults(privacy, clients) | {"honest_nodes": privacy.honest_nodes or 1}


def _plan(privacy: PrivacyConfig, shape: Sizes, stored: NoisePlan | None) -> PrivacyPlan:
    if (privacy.honest_nodes or 1) > shape.nodes:
        raise InputError(
            f"privacy.honest_nodes is {privacy.honest_nodes}, but there are only {shape.nodes} "
            "nodes. Lower it, or raise data.nodes"
        )
    _check_spares(privacy.honest_nodes or 1, privacy.spare_nodes or 0)
    sampler = shape.sampler(privacy.sampling).over_nodes(_node_sizes(shape))
    plan = _Plan(
        privacy, shape, sampler, gaussian_plan.planned_noise(privacy, shape, sampler, stored)
    )
    if not outlives(plan.honest, plan.spares, sampler, plan.noise.factorization):
        raise InputError(
            f"with {privacy.mechanism} and {sampler.name} sampling, privacy.spare_nodes must be "
            'below half of privacy.honest_nodes. Lower it, or set privacy.sampling to "fixed"'
        )
    if fault := plan.noise_terms.fault(plan.honest, plan.spares):
        raise InputError(
            f"the nodes would refuse this plan: {fault}. Lower privacy.epsilon or "
            "training.clients_per_round, or set privacy.honest_nodes to 1"
        )
    return plan


def _check_spares(honest: int, spares: int) -> None:
    if spares and honest == 1:
        raise InputError(
            "privacy.spare_nodes is for a secure sum, and with privacy.honest_nodes = 1 there is "
            "none: such a run outlives any lost node. Remove it, or raise privacy.honest_nodes"
        )
    if spares >= honest:
        raise InputError(
            f"privacy.spare_nodes is {spares}, but must be below privacy.honest_nodes, which is "
            f"{honest}, so that an honest node is left to add the noise. Lower it"
        )


def _others(honest: int) -> str:
    return f", and at least {honest - 1} of the other nodes to do the same" * (honest > 1)


def _trusted(statement: Statement) -> str:
    honest = statement["honest_nodes"]
    sees = "only the total, through a secure sum" if honest > 1 else "only noisy sums"
    return (
        f"The server is not trusted. Each of the {statement['nodes']} nodes adds noise to the sum "
        f"of its own clients' clipped updates, and the server sees {sees}. A client trusts the "
        f"node that holds its data to keep that noise secret{_others(honest)}."
    )


DISTRIBUTED = TrustModel(
    name=_NAME,
    adjacency="zero-out",
    takes=is_noise,
    keys=gaussian_plan.KEYS | {"honest_nodes", "spare_nodes"},
    defaults=_defaults,
    plan=_plan,
    accept=accept_noise,
    words=Words(_trusted, "sequence of answers to the server"),
    nodes_choose=True,
    nodes_step=True,
    default_nodes=3,
    best_mechanism="bisr",
    trusted_party="a client's own node, with its noise",
)
