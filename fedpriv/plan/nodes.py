"""What a plan says of its nodes: their own steps, their bad ones, and how answers are combined."""

from dataclasses import replace
from typing import Any

from fedpriv.config import Config
from fedpriv.data.clients.sites import Sites
from fedpriv.errors import InputError, notice, unknown
from fedpriv.plan.recipe import algorithm_name
from fedpriv.trust.robustness.aggregation import MEAN, Aggregator, aggregator_for
from fedpriv.trust.robustness.attacks import FLIP_LABELS, Attack
from fedpriv.trust.seams import PrivacyPlan, TrustModel


def idle_node_keys(config: Config, trust: TrustModel) -> dict[str, Any]:
    """None for those that have no effect, or say the default and must equal their absence."""
    training, dropped = config.training, dict[str, Any]()
    steps = training.node_steps or 1
    if steps > 1 and trust.adjacency is None:
        notice("training.node_steps is ignored: without noise, the server takes every step")
        steps = 1
    if steps > 1 and (not trust.nodes_step or (config.privacy.honest_nodes or 1) > 1):
        raise InputError(
            "training.node_steps needs each node to add all of the noise itself. Set "
            'privacy.trust = "distributed" and privacy.honest_nodes = 1, or remove it'
        )
    if steps > 1 and (algorithm_name(config) or training.personal):
        raise InputError(
            "training.node_steps is for clients that keep no state. Remove it, or "
            "training.algorithm and training.personal"
        )
    if steps == 1:
        dropped["training.node_steps"] = None
        dropped |= _unless_unset(config, "training.node_learning_rate", "node_steps above 1")
    if training.aggregate in (None, MEAN):
        dropped["training.aggregate"] = None
        dropped |= _unless_unset(config, "training.aggregate_options", "another aggregate")
    return dropped


def _unless_unset(config: Config, key: str, needs: str) -> dict[str, None]:
    if key in config.dotted():
        notice(f"{key} is ignored: it needs {needs}")
    return {key: None}


def with_node_rate(privacy: PrivacyPlan, rate: float) -> PrivacyPlan:
    return replace(privacy, shape=replace(privacy.shape, node_rate=rate))


def planned_aggregator(config: Config, privacy: PrivacyPlan) -> Aggregator | None:
    """None for the mean."""
    if (name := config.training.aggregate) is None:
        return None
    shape = privacy.shape
    rule = aggregator_for(name, config.training.aggregate_options or {}, shape.nodes, shape.dim)
    if fault := privacy.needs_the_mean:
        raise InputError(f"training.aggregate is {name}, but {fault}")
    if shape.nodes < 3:
        notice(f"{shape.nodes} nodes cannot outvote a bad one. For {name}, raise data.nodes")
    return rule


def planned_attack(config: Config, privacy: PrivacyPlan, sites: Sites | None) -> Attack | None:
    table, shape = config.attack, privacy.shape
    if table.nodes is None and (table.kind or table.options):
        raise InputError("[attack] does not say which nodes are bad. Set attack.nodes")
    if not table.nodes:
        return None
    if isinstance(table.nodes, list):
        if sites is None:
            raise InputError("attack.nodes names nodes. Set data.node_column, or give a number")
        if strangers := [name for name in table.nodes if name not in sites.names]:
            raise unknown("node", strangers[0], sites.names)
        places = tuple(sorted(set(map(sites.names.index, table.nodes))))
    elif table.nodes > shape.nodes:
        raise InputError(
            f"attack.nodes is {table.nodes}, but there are only {shape.nodes} nodes. Lower it, or "
            "raise data.nodes"
        )
    else:
        places = tuple(range(table.nodes))
    kind = table.kind or FLIP_LABELS
    return Attack.named(kind, table.options or {}, places, shape.dim - shape.votes)
