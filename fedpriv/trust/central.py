"""Central DP: nodes send sums without noise, and a trusted server adds correlated noise.

Guarantee: the released models are (ε, δ)-DP for each client, under zero-out adjacency.
"""

from fedpriv.config import PrivacyConfig
from fedpriv.noise.mechanisms import is_noise
from fedpriv.noise.noise_plan import NoisePlan
from fedpriv.numerics.randomness import Key
from fedpriv.trust import gaussian_plan
from fedpriv.trust.seams import (
    NodeSide,
    Peers,
    Price,
    PrivacyPlan,
    ServerSide,
    Sizes,
    TrustModel,
    Words,
)
from fedpriv.trust.summing.sums import PlainSumNode, SumServer
from fedpriv.trust.views import SumView, View
from fedpriv.wire import Encoding, Terms

_NAME = "central"


class _Plan(gaussian_plan.GaussianPlan):
    def encoding(self, key: Key) -> Encoding:
        return Encoding.planned(trust=_NAME, mechanism=self.privacy.mechanism, clip=self.clip)

    def server(self, key: Key) -> ServerSide:
        noise = self.noise.stream(key.derive("noise"), self.shape.dim, self.noise_share)
        return SumServer(self.shape.dim, self.clip, self.sampler.expected_cohort, noise)

    def view(self, key: Key) -> View:
        return SumView(self.noise.factorization, [self.released(self.noise.noise_multiplier)])

    def caveats(self) -> list[str]:
        if self.guarantee is None:
            return super().caveats()
        caveats = ["The server and the nodes are trusted: the server sees sums without noise."]
        if self.sampler.secret:
            caveats.append(
                "The schedule is secret, so reports and bytes are the planned ones and timings are "
                "withheld. The guarantee does not hold against someone who sees the nodes' traffic."
            )
        return [*caveats, *super().caveats()]


def _plan(privacy: PrivacyConfig, shape: Sizes, stored: NoisePlan | None) -> PrivacyPlan:
    sampler = shape.sampler(privacy.sampling)
    return _Plan(
        privacy, shape, sampler, gaussian_plan.planned_noise(privacy, shape, sampler, stored)
    )


def _accept(terms: Terms, dim: int, peers: Peers | None) -> NodeSide:
    """The server adds the noise, so the node can only record the server's word."""
    word = terms.guarantee
    # A simulation has no ledger, and may claim no guarantee. No cap admits that price.
    if word is None:
        return PlainSumNode(dim, Price(float("inf"), 0.0, "zero-out"))
    cost = Price(word.epsilon, word.delta, "zero-out", word.reports, charges_everyone=True)
    return PlainSumNode(dim, cost)


CENTRAL = TrustModel(
    name=_NAME,
    adjacency="zero-out",
    takes=is_noise,
    keys=gaussian_plan.KEYS,
    defaults=gaussian_plan.defaults,
    plan=_plan,
    accept=_accept,
    words=Words(
        lambda statement: (
            "The server and the nodes are trusted. They see clipped updates, or their sums, "
            "without noise. The server adds the noise, so the guarantee covers the models that it "
            "releases."
        ),
        "set of released models",
    ),
    trusts_server=True,
    best_mechanism="bisr",
    trusted_party="the server and the nodes",
)
