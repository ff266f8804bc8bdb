"""Shuffled reports: pure-ε reports leave in a secret order, with no names.

Guarantee: everything that the server receives is (ε, δ)-DP for each client, under replacement, if
the order stays secret; and passes × the ε of a report if it does not. The bound is for a whole
pass. A server that skips rounds or stops early sees a part of that, so the bound still holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from fedpriv import plugins
from fedpriv.accounting.composition import even_share
from fedpriv.accounting.shuffle import largest_report_epsilon, shuffled_epsilon
from fedpriv.compressors.protocol import Compressor, has_report_coins
from fedpriv.compressors.registry import needs_delta
from fedpriv.compressors.report_plan import plan_reports
from fedpriv.config import PrivacyConfig
from fedpriv.errors import InputError, Refusal, notice
from fedpriv.noise.noise_plan import NoisePlan
from fedpriv.numerics.randomness import Key
from fedpriv.sampling.fixed import Fixed
from fedpriv.trust import reporting
from fedpriv.trust.seams import (
    Indices,
    Membership,
    NodeSide,
    Peers,
    Price,
    PrivacyPlan,
    Sizes,
    Statement,
    Train,
    TrustModel,
    Words,
    budget_defaults,
)
from fedpriv.wire import Encoding, Guarantee, Reply, Request, Terms
from fedpriv.wire.ranges import Checked, Delta, Headcount, Rounds

_NAME = "shuffle"
_WORTH_A_DELTA = 1.001


class _Passes(Checked):
    """The plan, as a node gets it. δ is 0 where shuffling gains nothing."""

    rounds: Rounds
    rounds_per_pass: Headcount
    delta: Delta

    def begun(self, round: int) -> int:
        return -(-round // self.rounds_per_pass)

    def places(self, round: int, clients: int) -> range:
        """The round's stretch of its pass's order. No round spans two passes."""
        step = (round - 1) % self.rounds_per_pass
        return range(*(n * clients // self.rounds_per_pass for n in (step, step + 1)))

    def epsilon(self, per_report: float, clients: int, round: int) -> float:
        if self.delta == 0 or round == 0:
            return self.begun(round) * per_report
        return shuffled_epsilon(per_report, clients, self.begun(round), self.delta)


@dataclass(frozen=True)
class _Plan(reporting.ReportingPlan):
    passes: _Passes
    crowd: int  # the clients in one secret order

    @property
    def guarantee(self) -> Guarantee:
        epsilon = self.privacy.epsilon or max(self._spent(self.shape.rounds), 1e-6)
        turns = self.passes.begun(self.shape.rounds)
        return Guarantee.planned(epsilon=float(epsilon), delta=self.passes.delta, reports=turns)

    def epsilon_after(self, round: int) -> float:
        if self.passes.begun(round) == self.guarantee.reports:
            return self.guarantee.epsilon
        return min(self._spent(round), self.guarantee.epsilon)

    def _spent(self, round: int) -> float:
        return self.passes.epsilon(self.reports.epsilon_per_report, self.crowd, round)

    def encoding(self, key: Key) -> Encoding:
        return self.compressor_encoding(_NAME, key, details=self.passes.model_dump())

    def one_pass_server(self, key: Key) -> reporting.ReportServer:
        return _Server(self.builder(key)(), self.clip, self.passes, self.shape.clients)

    def figures(self) -> dict[str, Any]:
        return super().figures() | {
            "sampling": "shuffled",
            "shuffled_clients": self.crowd,
            "epsilon_if_order_leaks": self.guarantee.reports * self.reports.epsilon_per_report,
        }

    def caveats(self) -> list[str]:
        shuffler = (
            f"Each node shuffles its own clients, and ε is that of the smallest, with "
            f"{self.crowd:,}. A node does the same work for every client, but timing is not covered"
            if self.shape.node_sizes
            else f"This simulation assumes one trusted shuffler over all {self.crowd:,} clients. "
            "In a deployment each node shuffles only its own, which needs more noise"
        )
        leaked = self.figures()["epsilon_if_order_leaks"]
        return [
            f"{shuffler}. If the order leaks, ε = {leaked:.4g} still holds.",
            "ε counts on the other clients of the same shuffle keeping their reports secret.",
            *super().caveats(),
        ]

    def preview(self) -> dict[str, Any]:
        """The same run on nodes of equal size, each of which shuffles by itself."""
        clients, budget = max(1, self.shape.clients // self.shape.nodes), self.guarantee
        if self.shape.node_sizes or not budget.delta:
            return super().preview()
        deployed = {
            "nodes": self.shape.nodes,
            "epsilon_per_report": largest_report_epsilon(
                budget.epsilon, clients, budget.reports, budget.delta
            ),
            "epsilon_with_these_reports": self.passes.epsilon(
                self.reports.epsilon_per_report, clients, self.shape.rounds
            ),
        }
        return super().preview() | {"if_deployed": deployed}


@dataclass(frozen=True)
class _Server(reporting.ReportServer):
    passes: _Passes
    clients: int

    def first_reports(self, round: int, asked: Sequence[int]) -> list[int]:
        """Equal shares: exact in a simulation, and in a deployment a harmless guess."""
        size = len(self.passes.places(round, self.clients)) * has_report_coins(self.compressor)
        return [node * size // len(asked) for node in range(len(asked))]


def _plan(privacy: PrivacyConfig, shape: Sizes, stored: NoisePlan | None) -> PrivacyPlan:
    if plugins.is_reference(privacy.sampling or ""):
        raise InputError("a shuffle draws its own secret order: remove privacy.sampling")
    if shape.dropout:
        raise InputError(
            "the shuffle's ε counts on every client reporting, so it cannot be simulated with "
            "training.dropout. Remove that, and lower data.clients instead"
        )
    assert privacy.delta
    per_pass = shape.clients // shape.clients_per_round
    count, crowd = -(-shape.rounds // per_pass), min(shape.node_sizes or [shape.clients])
    each, delta = privacy.epsilon_per_report, privacy.delta
    if privacy.epsilon is not None:
        each = largest_report_epsilon(privacy.epsilon, crowd, count, delta)
        if each * count < privacy.epsilon * _WORTH_A_DELTA:
            notice(f"shuffling {crowd:,} clients gains nothing here, so each report has plain ε")
            each, delta = even_share(privacy.epsilon, count), 0.0
    planned = plan_reports(
        privacy.mechanism,
        dim=shape.dim,
        reports_per_client=count,
        epsilon_per_report=each,
        value_bits=privacy.value_bits,
        options=reporting.compressor_options(privacy),
    )
    # The places follow a public cycle. Only who stands in each is secret.
    places = Fixed(_NAME, shape.clients, Fraction(shape.clients, per_pass), shape.rounds)
    passes = _Passes.planned(rounds=shape.rounds, rounds_per_pass=per_pass, delta=float(delta))
    return _Plan(privacy, shape, places, planned, passes, crowd)


def secret_order(membership: Membership, number: int) -> Indices:
    """The slots in the order of one pass."""
    return membership.key.generator("order", number).permutation(membership.slots)


@dataclass
class _Node(NodeSide):
    chooses_clients = True

    codec: Compressor
    passes: _Passes
    _order: tuple[Key, int, Indices] | None = field(default=None, repr=False)

    @property
    def rounds(self) -> int:
        return self.passes.rounds

    def reports(self, round: int, clients: int) -> int:
        return len(self.passes.places(round, clients))

    def price(self, clients: int) -> Price:
        epsilon = self.passes.epsilon(self.codec.epsilon, clients, self.rounds)
        return Price(epsilon, self.passes.delta, "replacement")

    def chosen(self, request: Request, membership: Membership | None) -> Indices:
        assert membership is not None
        if request.round > self.rounds:
            raise Refusal(f"the run was paid for {self.rounds} rounds, and no more")
        number = self.passes.begun(request.round)
        if self._order is None or self._order[:2] != (membership.key, number):
            self._order = membership.key, number, secret_order(membership, number)
        places = self.passes.places(request.round, len(membership.slots))
        part, parts = membership.part
        first, stop = (places.start + n * len(places) // parts for n in (part, part + 1))
        return self._order[2][first:stop]

    def answer(self, request: Request, train: Train, membership: Membership | None) -> Reply:
        slots = self.chosen(request, membership)
        return Reply(
            request.round, reporting.encoded(self.codec, request, train, slots), len(slots)
        )


def _accept(terms: Terms, dim: int, peers: Peers | None) -> NodeSide:
    codec = reporting.requested_compressor(terms.encoding, dim)
    if codec.delta:
        raise Refusal("the shuffle's bound holds only for reports with δ = 0")
    passes = _Passes.read(terms.encoding.details)
    if terms.training and terms.training.remembers and passes.begun(passes.rounds) > 1:
        raise Refusal("over several passes, a client's state would give the secret order away")
    return _Node(codec, passes)


def _trusted(statement: Statement) -> str:
    return (
        "The server is not trusted. Each client's report is randomised, and then hidden among "
        f"those of {statement['shuffled_clients']:,} clients, in a secret order and with no names. "
        "Whoever shuffles is trusted to keep that order secret: in a deployment, the node that "
        "holds the client's data anyway."
    )


SHUFFLE = TrustModel(
    name=_NAME,
    adjacency="replacement",
    takes=lambda mechanism: reporting.is_compressor(mechanism) and not needs_delta(mechanism),
    keys=frozenset({"epsilon", "epsilon_per_report", "delta", "value_bits"}),
    defaults=lambda privacy, clients: budget_defaults(privacy, clients, needing="shuffling"),
    plan=_plan,
    accept=_accept,
    words=Words(_trusted, "sequence of reports"),
    sends_reports=True,
    nodes_choose=True,
    one_party=True,
    hides_order=True,
    best_mechanism="frame-cap",
    trusted_party="a client's own node, with its order",
)
