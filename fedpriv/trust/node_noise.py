"""A node's side of distributed trust. It checks a plan that may be hostile, and keeps to it."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedpriv.config import MOST_NODE_STEPS
from fedpriv.errors import Refusal
from fedpriv.noise.factorizations import Factorization, Structure
from fedpriv.noise.mechanisms import could_give
from fedpriv.noise.memory import NoiseMemory
from fedpriv.noise.workload import Workload
from fedpriv.numerics.randomness import Key
from fedpriv.sampling import Sampler, make_sampler
from fedpriv.trust.seams import Indices, Membership, NodeSide, Peers, Price, Train, Trainer
from fedpriv.trust.summing.secure_sum import Masks
from fedpriv.trust.summing.sums import clipped_sum
from fedpriv.updates.clip_rules import UPDATE
from fedpriv.wire import Reply, Request, Terms
from fedpriv.wire.ranges import (
    LARGEST_WEIGHT,
    Checked,
    Delta,
    Headcount,
    Rounds,
    left_out_unless_set,
)
from fedpriv.wire.terms import NoisePurpose

if TYPE_CHECKING:
    from fedpriv.noise.streams import NoiseStream

_FINEST_GRID = 2.0**-30  # of a round's noise
_FEWEST_STEPS = 8  # in a node's fresh noise, for rounding before the sum to cost no privacy
_MOST_REGENERATED_BANDS = 4096


class NoiseTerms(Checked):
    """The plan, as a node gets it. `multiplier` is the central σ, and `step` the grid's γ.

    A node's cohort is the same share of its clients as `clients_per_round` is of `clients`.
    `rounds` counts steps, of which it takes `node_steps` for one answer, at `node_rate`.
    """

    shape: Structure
    weights: list[float]
    rates: list[float]
    rounds: Rounds
    clients: Headcount
    clients_per_round: Headcount
    nodes: Headcount
    multiplier: Annotated[float, Field(ge=1e-9, le=1e12)]
    delta: Annotated[Delta, Field(gt=0)]
    step: Annotated[float, Field(ge=1e-30, le=1e30)]
    keeps_noise: bool
    node_steps: int = left_out_unless_set(1, ge=1, le=MOST_NODE_STEPS)
    node_rate: float = left_out_unless_set(0.0, ge=0, le=1e12)

    @property
    def factorization(self) -> Factorization:
        return Factorization(self.shape, tuple(self.weights), tuple(self.rates))

    def fault(self, honest_nodes: int, spares: int = 0) -> str | None:
        own = self.multiplier / math.sqrt(honest_nodes - spares)
        if fault := self.factorization.fault(self.rounds):
            return fault
        if honest_nodes > self.nodes or self.clients_per_round > self.clients:
            return "it counts more honest nodes than nodes, or more clients a round than clients"
        if self.rounds % self.node_steps or (self.node_steps > 1 and honest_nodes > 1):
            return "a node's own steps need all of the noise at that node, and whole rounds"
        if math.frexp(self.step)[0] != 0.5:
            return "its grid's step is no power of two, so dividing by it would round"
        if self.step < _FINEST_GRID * own * self.factorization.spread(self.rounds):
            return "its grid is finer than 2⁻³⁰ of the noise"
        if spares:
            # Later sums of fewer nodes show part of a node's earlier draws. What no other round
            # shows is white noise of at least this deviation, and that must hide the rounding.
            own /= np.abs(self.factorization.expand(self.rounds)[0]).sum()
        if honest_nodes > 1 and own < _FEWEST_STEPS * self.step:
            return "its noise is too small for the grid on which 32 bits hold a round's sum"
        return None


def outlives(honest: int, spares: int, sampler: Sampler, factorization: Factorization) -> bool:
    """Whether the central guarantee is proved for any lists of members that a server may show.

    Two groups with no honest node in common could each go on, and the server choose late whose
    noise covers a client. Gaussian privacy allows that, but amplified correlated noise may not.
    """
    one_group = honest > 2 * spares or honest - spares <= 1
    return one_group or not (sampler.secret and factorization.vectors)


@dataclass
class NoisyNode(NodeSide):
    chooses_clients = True

    terms: Terms
    dim: int
    plan: NoiseTerms
    masks: Masks | None
    _run: "tuple[Key, Sampler, NoiseStream] | None" = field(default=None, repr=False)
    _samplers: dict[int, Sampler] = field(default_factory=dict, repr=False)

    @property
    def rounds(self) -> int:
        return self.plan.rounds // self.plan.node_steps

    def settled(self, clients: int) -> bytes:
        """The roster, and the cohorts of an owner's schedule, for which the price holds."""
        return ((self.masks.binding if self.masks else "") + self._sampler(clients).digest).encode()

    def check(self, request: Request) -> None:
        if self.masks is None:
            return super().check(request)
        return self.masks.check(request.members, self.terms.encoding.spare_nodes or 0)

    def price(self, clients: int) -> Price:
        """The honest nodes of any sum add up to the central mechanism."""
        plan, claim, encoding = self.plan, self.terms.guarantee, self.terms.encoding
        workload = Workload(plan.rounds, **dict(encoding.purpose or NoisePurpose()))
        if not could_give(encoding.mechanism, workload, plan.factorization):
            raise Refusal(
                f"the plan's coefficients are not those of {encoding.mechanism}, as this node "
                "works them out. Server and node must run the same release of fedpriv"
            )
        epsilon = self._sampler(clients).checked_epsilon(
            plan.factorization.expand(plan.rounds)[0],
            plan.multiplier,
            plan.delta,
            claim.epsilon if claim else math.inf,
        )
        return Price(epsilon, plan.delta, "zero-out")

    def _sampler(self, clients: int) -> Sampler:
        if clients in self._samplers:
            return self._samplers[clients]
        plan = self.plan
        sampler = make_sampler(
            self.terms.encoding.sampling,
            clients=clients,
            clients_per_round=Fraction(clients * plan.clients_per_round, plan.clients),
            rounds=plan.rounds,
        ).over_nodes([clients])
        if plan.factorization.vectors and not sampler.allows_correlated_noise:
            raise Refusal(f"correlated noise has no valid analysis under {sampler.name} sampling")
        honest, spares = self.terms.encoding.honest_nodes, self.terms.encoding.spare_nodes
        if not outlives(honest or 1, spares or 0, sampler, plan.factorization):
            raise Refusal(f"so many spare nodes have no valid analysis under {sampler.name}")
        return self._samplers.setdefault(clients, sampler)

    def chosen(self, request: Request, membership: Membership | None) -> Indices:
        assert membership is not None
        return membership.slots[self._begun(membership)[0].cohort(request.round)]

    def answer(self, request: Request, train: Train, membership: Membership | None) -> Reply:
        if self.plan.node_steps > 1:
            raise Refusal("this node cannot take steps of its own")
        self._check_paid(request)
        return self._reply(request, self._noisy_sum(request, train, membership))

    def answer_from(
        self,
        request: Request,
        weights: NDArray[np.float32],
        trainer: Trainer,
        membership: Membership | None,
    ) -> Reply:
        """Its copy of the model moves only by noisy sums that the price counts as released."""
        if (steps := self.plan.node_steps) == 1:
            return super().answer_from(request, weights, trainer, membership)
        assert membership is not None
        self._check_paid(request)
        clip = self.terms.encoding.clip if request.clip is None else request.clip / UPDATE
        cohort = self._sampler(len(membership.slots)).expected_cohort
        pace, total = self.plan.node_rate * self.plan.step * clip / cohort, np.zeros(self.dim)
        for number in range((request.round - 1) * steps + 1, request.round * steps + 1):
            step, moved = replace(request, round=number), weights + pace * total[: len(weights)]
            here = moved.clip(-LARGEST_WEIGHT, LARGEST_WEIGHT).astype(np.float32)
            total += self._noisy_sum(step, trainer(step, here), membership)
        return self._reply(request, total)

    def _check_paid(self, request: Request) -> None:
        self.check(request)
        if request.round > self.rounds:
            raise Refusal(f"the run was paid for {self.rounds} rounds, and no more")

    def _noisy_sum(
        self, request: Request, train: Train, membership: Membership | None
    ) -> NDArray[np.float64]:
        """One row of the plan, in whole steps of the grid."""
        assert membership is not None
        sampler, noise = self._begun(membership)
        slots, clip = self.chosen(request, membership), self.terms.encoding.clip
        total = clipped_sum(train, slots, clip, self.dim) / clip
        if sampler.secret and membership.timed:
            # The time that an answer takes would show the size of the cohort.
            clipped_sum(
                train, membership.slots[len(slots) : sampler.largest_cohort], clip, self.dim
            )
        return np.asarray(np.rint((total + noise.draw(request.round)) / self.plan.step))

    def _reply(self, request: Request, on_grid: NDArray[np.float64]) -> Reply:
        words = np.fmod(on_grid, 2.0**32).astype(np.int64).astype(np.uint32)
        if self.masks is not None:
            words = self.masks.applied(words, request.round, request.members, request.subject)
        return Reply(request.round, words.astype("<u4").tobytes())

    def _begun(self, membership: Membership) -> "tuple[Sampler, NoiseStream]":
        from fedpriv.noise.streams import NoiseStream

        if self._run is None or self._run[0] != membership.key:
            plan, key = self.plan, membership.key
            noise = NoiseStream(
                plan.factorization,
                scale=plan.multiplier / math.sqrt(self.terms.encoding.least_honest),
                rounds=plan.rounds,
                key=key.derive("noise"),
                dim=self.dim,
                buffered=plan.keeps_noise and _fits(plan, self.dim),
            )
            sampler = self._sampler(len(membership.slots)).keyed(key.derive("schedule"))
            self._run = key, sampler, noise
        return self._run[1:]


def accept_noise(terms: Terms, dim: int, peers: Peers | None) -> NodeSide:
    plan, honest = NoiseTerms.read(terms.encoding.details), terms.encoding.honest_nodes or 1
    if fault := plan.fault(honest, terms.encoding.spare_nodes or 0):
        raise Refusal(f"the plan is unsound: {fault}")
    regenerates = plan.shape == "inverse-banded" and len(plan.weights) <= _MOST_REGENERATED_BANDS
    if not regenerates and not (plan.keeps_noise and _fits(plan, dim)):
        raise Refusal("the plan's past noise does not fit this node's memory: use fewer bands")
    if plan.node_steps > 1 and (terms.training is None or terms.training.remembers):
        raise Refusal("a node takes its own steps only with clients that keep no state")
    if honest == 1:
        return NoisyNode(terms, dim, plan, None)
    if peers is None:
        raise Refusal("a secure sum needs a roster, and this node's owner has approved none")
    if len(peers.roster) != plan.nodes:
        raise Refusal(f"the roster that the owner approved has {len(peers.roster)} nodes")
    return NoisyNode(terms, dim, plan, Masks.agree(peers, terms))


def _fits(plan: NoiseTerms, dim: int) -> bool:
    return plan.factorization.vectors <= NoiseMemory(dim).vectors()
