"""From a config to its plan: the defaults filled in, the budget solved for, and the warnings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedpriv import plugins
from fedpriv.accounting.delta import weak_delta
from fedpriv.accounting.parts import SurveyCost
from fedpriv.config import Config, PrivacyConfig
from fedpriv.data.clients.federation import Coverage
from fedpriv.data.examples import Schema
from fedpriv.errors import InputError, notice, notices
from fedpriv.noise.noise_plan import NoisePlan
from fedpriv.plan.frozen import Plan
from fedpriv.plan.nodes import idle_node_keys, planned_aggregator, planned_attack, with_node_rate
from fedpriv.plan.outlook import outlook
from fedpriv.plan.personal import (
    algorithm_defaults,
    check_memory,
    has_own_models,
    testing_within,
)
from fedpriv.plan.rates import default_momentum, default_rate, node_rate
from fedpriv.plan.recipe import Recipe, recipe_defaults, recipe_for, weighting_defaults
from fedpriv.plan.spending import Spending
from fedpriv.plan.table_defaults import AVERAGE, TableDefaults, compressor_defaults
from fedpriv.trust import TRUST_MODELS, trust_for
from fedpriv.trust.seams import PrivacyPlan, Sizes, TrustModel
from fedpriv.updates.clip_rules import Clip
from fedpriv.wire.terms import Spans

_MOST_CLIENTS = 2**32 - 1
_DEFAULT_PASSES = 5
_ROUNDS, _ROUNDS_OF_REPORTS, _FEWEST_AVERAGES = 100, 50, 10
# Keys whose defaults follow a rule, which another release or other nodes could apply differently.
# Each has the value that a stored run which lacks it ran with.
_DERIVED = {
    "privacy.clip": None,
    "training.rounds": None,
    "training.clients_per_round": None,
    "training.learning_rate": None,
    "training.node_learning_rate": None,
    "training.momentum": None,
    "training.average": 0.0,
    "training.weighting": None,
}
# Values that a node should compute in a round, for its message to be worth sending.
_WORK_PER_NODE = 1.5e7
_MOST_NODES = 64

Filled = dict[str, Any]


def make_plan(
    config: Config,
    *,
    clients: int,
    dim: int,
    schema: Schema | None = None,
    noise: NoisePlan | None = None,
    node_sizes: Sequence[int] | None = None,
    most_rate: float = math.inf,
    warn: bool = True,
    coverage: Coverage = Coverage(),  # noqa: B008
    tested: bool = True,
    resumed: bool = False,
    personal: Spans = (),
) -> Plan:
    """Plan for `clients` training clients, who in a deployment lie on nodes of `node_sizes`.

    A `resumed` run passes the `noise` and options that it began with. `most_rate` caps the default
    rate.
    """
    trust = trust_for(config.privacy, dim)
    # Rules only say what to fill in. First comes what the recipe depends on, then what the noise
    # depends on, and last what depends on the noise.
    config = config.replace(
        weighting_defaults(config, trust)
        | algorithm_defaults(config, trust)
        | idle_node_keys(config, trust)
    )
    if coverage.sites and not trust.one_party:
        node_sizes = coverage.sites.sizes
    recipe = recipe_for(config, schema, personal)
    if trust.adjacency and not recipe.clip.protects:
        raise InputError(
            f'privacy.clip is "none", but {config.privacy.mechanism} can hide only updates of a '
            'bounded size. Set it to a number or "adaptive", or set privacy.mechanism = "none"'
        )
    table, asked = TableDefaults.of(config, recipe, trust, schema), config.training
    config = config.replace(
        _privacy_defaults(config.privacy, trust, clients)
        | _schedule_defaults(config, trust, clients, table)
        | recipe_defaults(config, recipe)
        | _unless_set(config, "training.average", table and AVERAGE)
        | _unless_set(config, "training.momentum", default_momentum(config, recipe, trust, table))
        | (compressor_defaults(config.privacy) if table and not resumed else {})
        | ({} if config.public else {"data.public": False})
    )
    shape = _shape(config, trust, recipe, clients, dim, node_sizes)
    survey = coverage.survey.cost if coverage.survey else None
    within = testing_within(config, trust, survey)
    privacy = _after_survey(trust, config.privacy, recipe.clip, shape, noise, within or survey)
    check_memory(config, trust, privacy)
    if table and config.privacy.clip is None:
        recipe = replace(recipe, clip=Clip(table.clip(privacy.noise_to_signal)))
        # Noise is planned in units of the clip, so all has been said.
        with notices(lambda text: False):
            privacy = _after_survey(
                trust, config.privacy, recipe.clip, shape, privacy.stored, within or survey
            )
    suited = min(most_rate, default_rate(config, recipe, privacy, schema, table))
    rate = asked.learning_rate or (recipe.rule.linear and asked.node_learning_rate) or suited
    own = asked.node_learning_rate
    if asked.node_steps:
        own = own or node_rate(config, recipe, privacy, schema, table, rate)
        privacy = with_node_rate(privacy, own)
    private_tests, every = tested and not config.public, config.training.eval_every or 1
    own_models = bool(config.data.test_within) and has_own_models(config, recipe)
    spending = Spending(privacy, survey, private_tests, every, within, own_models)
    _decay(config, rate)
    config = config.replace(
        {
            "data.nodes": shape.nodes,
            "training.learning_rate": rate,
            "training.node_learning_rate": own,
        }
        | _unless_set(config, "privacy.clip", recipe.clip.bound)
    )
    if (whole := spending.after(shape.rounds)) and (weak := weak_delta(whole.delta, clients)):
        notice(weak)
    ahead = outlook(privacy, rate, suited, of_table=table is not None)
    if warn and ahead.warning:
        notice(ahead.warning)
    cohort, rounds = shape.clients_per_round, shape.rounds
    return Plan(
        config,
        clients,
        cohort,
        rounds,
        dim,
        shape.nodes,
        trust,
        privacy,
        recipe,
        spending,
        coverage,
        ahead,
        planned_aggregator(config, privacy),
        planned_attack(config, privacy, coverage.sites),
    )


def _after_survey(
    trust: TrustModel,
    settings: PrivacyConfig,
    clip: Clip,
    shape: Sizes,
    noise: NoisePlan | None,
    survey: SurveyCost | None,
) -> PrivacyPlan:
    """Training has what a survey of the same clients has left."""
    settings = settings.model_copy(update={"clip": clip.bound})
    if survey is None or (left := survey.training) is None:
        return trust.plan(settings, shape, noise)
    budget = {"delta": left.delta, "epsilon": settings.epsilon and left.epsilon}
    privacy = trust.plan(settings.model_copy(update=budget), shape, noise)
    claim, amplified = privacy.guarantee, survey.gaussian and privacy.sampler.secret
    if claim and (claim.epsilon > left.epsilon or claim.delta > left.delta or amplified):
        raise InputError(
            "training needs more than the survey has left of the budget. Set privacy.epsilon, or "
            "give a bounds file"
        )
    return privacy


def on_nodes(config: Config, nodes: int) -> Config:
    """For a deployment with this many nodes. Before any is invited, the config's word is taken."""
    return config.replace({"data.nodes": nodes or config.data.nodes or config.privacy.honest_nodes})


def with_begun_values(config: Config, begun: Config) -> Config:
    """What the config leaves open stays as the stored run began, whatever today's defaults are."""
    asked, stored = config.dotted(), begun.dotted()
    derived = {key: stored.get(key, absent) for key, absent in _DERIVED.items() if key not in asked}
    options = compressor_defaults(config.privacy, begun.privacy.options)
    return config.replace(derived | options)


def _unless_set(config: Config, key: str, default: object) -> Filled:
    return {} if key in config.dotted() else {key: default}


def unused_keys(privacy: PrivacyConfig, trust: TrustModel) -> list[str]:
    """The keys of [privacy] that only other trust models read."""
    known = {key for model in TRUST_MODELS.values() for key in model.keys}
    # A user's schedule is public, so it suits every trust model that names clients.
    used = trust.keys | ({"sampling"} if plugins.is_reference(privacy.sampling or "") else set())
    return [key for key in PrivacyConfig.model_fields if key in known - used]


def _privacy_defaults(privacy: PrivacyConfig, trust: TrustModel, clients: int) -> Filled:
    unused = unused_keys(privacy, trust)
    filled: Filled = {key: None for key in unused if getattr(privacy, key) is not None}
    for key in filled:
        user = (
            f"{trust.name} trust" if privacy.trust or key.endswith("_nodes") else privacy.mechanism
        )
        notice(f"privacy.{key} is ignored: {user} does not use it")
    filled |= trust.defaults(privacy.model_copy(update=filled), clients)
    return {f"privacy.{key}": value for key, value in filled.items()}


def _schedule_defaults(
    config: Config, trust: TrustModel, clients: int, table: TableDefaults | None
) -> Filled:
    training = config.training
    population = max(clients, config.data.clients or 0)
    if population > _MOST_CLIENTS:
        raise InputError(f"data.clients is {population:,}: use at most {_MOST_CLIENTS:,}")
    # Reports do best with one a client; noisy sums can afford several passes.
    visits = population * (1 if trust.sends_reports else _DEFAULT_PASSES)
    rounds, cohort = training.rounds, training.clients_per_round
    usual, steps = _ROUNDS_OF_REPORTS if trust.sends_reports else _ROUNDS, training.node_steps or 1
    usual = steps * max(_FEWEST_AVERAGES, usual // steps)
    # With the noise given, more passes would raise ε.
    if table and not (trust.sends_reports or rounds or cohort or config.privacy.noise_multiplier):
        visits = max(visits, usual * table.least_cohort(population, usual))
    if cohort is None:
        cohort = max(1, min(population, visits // (rounds * steps if rounds else usual)))
    if cohort > population:
        raise InputError(
            f"training.clients_per_round is {cohort:,}, but there are only {population:,} "
            "training clients. Lower it, or add clients"
        )
    rounds = rounds or max(1, visits // (cohort * steps))
    if training.warmup_rounds >= rounds:
        raise InputError(f"training.warmup_rounds must be below the run's {rounds} rounds")
    return {
        "training.rounds": rounds,
        "training.clients_per_round": cohort,
        "training.eval_every": training.eval_every or max(1, rounds // 10),
    }


def _shape(
    config: Config,
    trust: TrustModel,
    recipe: Recipe,
    clients: int,
    dim: int,
    node_sizes: Sequence[int] | None,
) -> Sizes:
    training = config.training
    assert training.rounds is not None and training.clients_per_round is not None
    # Where validation took clients, rounds shrink alike, so that nobody reports more often.
    cohort = max(1, training.clients_per_round * clients // max(clients, config.data.clients or 0))
    work, linear = dim * (4 if trust.sends_reports else 1), recipe.rule.linear
    if recipe.algorithm.sends_change:  # many steps, but a node still needs clients to put together
        work = max(work, min(16 * dim, 10**6))
    nodes = config.data.nodes or trust.default_nodes or _default_nodes(cohort, work)
    decay: float | None = _decay(config, training.learning_rate or 0) if linear else 1.0
    constant = training.schedule == "constant" and not training.warmup_rounds
    if training.node_steps:  # a node's own steps are plain, and its noise is shaped for those
        linear, decay = linear and not (training.momentum or training.weight_decay), 1.0
    return Sizes(
        clients,
        cohort,
        training.rounds,
        recipe.training.length(dim),
        min(nodes, clients),
        momentum=(training.momentum or 0.0) * linear,
        decay=None if training.weight_decay and training.learning_rate is None else decay,
        plain_steps=linear and constant,
        dropout=training.dropout,
        node_sizes=tuple(node_sizes) if node_sizes else None,
        node_steps=training.node_steps or 1,
        votes=recipe.clip.extra,
        weighted=recipe.training.full_weight is not None,
        fixed_denominator=training.weighting == "planned",
    )


def _default_nodes(cohort: int, work_per_client: int) -> int:
    """A power of two, so that common core counts divide it. It never depends on the machine."""
    worthwhile = max(2.0, min(_MOST_NODES, cohort * work_per_client / _WORK_PER_NODE))
    return int(min(cohort, 2 ** int(math.log2(worthwhile))))


def _decay(config: Config, learning_rate: float) -> float:
    decay = 1 - learning_rate * config.training.weight_decay
    if decay <= 0:
        raise InputError("training.learning_rate × weight_decay must be below 1: lower one of them")
    return decay
