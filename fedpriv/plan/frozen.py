"""The frozen plan: clipping, sampling, mechanism and horizon, checked before any work starts."""

from dataclasses import dataclass

from fedpriv.config import Config
from fedpriv.data.clients.federation import Coverage
from fedpriv.data.clients.sites import Homes
from fedpriv.numerics.randomness import Key
from fedpriv.optimisers.server_optimizer import ServerOptimizer, Shapes
from fedpriv.plan.outlook import Outlook
from fedpriv.plan.recipe import Recipe
from fedpriv.plan.spending import Spending
from fedpriv.sampling import Sampler
from fedpriv.trust.asking import Asker
from fedpriv.trust.robustness.aggregation import Aggregator, RobustServer
from fedpriv.trust.robustness.attacks import Attack
from fedpriv.trust.seams import PrivacyPlan, ServerSide, TrustModel
from fedpriv.trust.summing.subtotals import Checker, SummingServer
from fedpriv.updates.algorithms.server_half import ServerHalf
from fedpriv.wire import Terms


@dataclass(frozen=True)
class Plan:
    """What is accounted is what runs: the strategy, sampler and requests all come from here."""

    config: Config
    clients: int
    clients_per_round: int
    rounds: int
    dim: int
    nodes: int
    trust: TrustModel
    privacy: PrivacyPlan
    recipe: Recipe
    spending: Spending
    coverage: Coverage
    outlook: Outlook
    aggregator: Aggregator | None  # None for the mean
    attack: Attack | None

    @property
    def guaranteed(self) -> bool:
        """Whether ε holds for the people in the data, and for everything that the run leaves."""
        of_people = not self.config.public and self.coverage.of_people and self.attack is None
        return of_people and bool(self.privacy.guarantee)

    @property
    def homes(self) -> Homes:
        """Gives the nodes of a simulation's clients."""
        return Homes(self.nodes, self.coverage.sites)

    def server(self, key: Key) -> ServerSide:
        server = self.privacy.server(key)
        return server if self.aggregator is None else RobustServer(server, self.aggregator)

    @property
    def workers_add(self) -> bool:
        """Whether a simulation's workers add up the answers. A robust rule needs each of them."""
        return self.aggregator is None and self.privacy.has_large_rounds

    def workers_checker(self, key: Key) -> Checker | None:
        server = self.server(key) if self.workers_add else None
        return server.checker if isinstance(server, SummingServer) else None

    def tester(self, key: Key) -> Asker:
        """It has the whole budget of the clients who do not train."""
        budget, privacy = self.spending.testing, self.config.privacy
        return Asker.under(self.trust, privacy, self.nodes, budget, key.derive("questions"))

    @property
    def secret_schedule(self) -> bool:
        return self.privacy.sampler.secret

    def sampler(self, key: Key) -> Sampler:
        """The server's own. It is not used where the nodes choose their clients."""
        return self.privacy.sampler.keyed(key.derive("schedule"))

    def optimizer(self, shapes: Shapes = ()) -> ServerOptimizer:
        training = self.config.training
        assert training.learning_rate is not None
        return ServerOptimizer(
            self.rounds,
            training.learning_rate,
            self.recipe.rule,
            training.momentum or 0.0,
            training.weight_decay,
            training.schedule,
            training.warmup_rounds,
            shapes,
        )

    @property
    def server_half(self) -> ServerHalf:
        recipe, share = self.recipe, self.privacy.sampler.expected_cohort / self.clients
        personal, unit = recipe.training.personal, recipe.algorithm.unit
        return ServerHalf(recipe.client_algorithm, personal, self.dim, share, unit)

    def terms(self, key: Key) -> Terms:
        """What nodes are told. Its run id and frame seed reveal nothing of `key`."""
        return Terms(
            run=f"{key.public_seed('run'):016x}",
            encoding=self.privacy.encoding(key),
            training=self.recipe.training,
            guarantee=self.privacy.guarantee,
        )
