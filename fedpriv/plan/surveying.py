"""Whom a run's survey asks, and with how much of the budget. Only public sizes decide that."""

from dataclasses import replace

import numpy as np

from fedpriv.accounting.parts import Budget, SurveyCost
from fedpriv.config import AttackConfig, Config
from fedpriv.data.clients.federation import Groups
from fedpriv.data.clients.partitions import Listed
from fedpriv.data.examples import Survey
from fedpriv.data.unknowns import People, Surveyor, Unknowns
from fedpriv.errors import InputError
from fedpriv.numerics.randomness import Key
from fedpriv.plan.data_defaults import division_defaults
from fedpriv.plan.defaults import make_plan
from fedpriv.sampling import SAMPLERS
from fedpriv.trust import resolve_trust
from fedpriv.trust.asking import Asker
from fedpriv.trust.seams import TrustModel, default_delta

# The survey takes what makes a count's noise this share of the clients, within these limits.
_WANTED_NOISE, _LEAST, _MOST = 0.003, 0.02, 0.3
_ENOUGH_CLIENTS = 50_000  # more only cost time, once the noise is small enough
_USUAL_NODES = 2


def surveyor(config: Config, *, looks: bool = True) -> Surveyor:
    """Unless it `looks`, it plans the same cost, and assumes a schema in place of the answers."""

    def conduct(unknowns: Unknowns, people: People) -> Survey:
        from fedpriv.analyses.questions import Gathered
        from fedpriv.analyses.records import Records
        from fedpriv.analyses.survey import survey

        cost, asker, clients = _planned(config, unknowns, people)
        if not looks:
            return Survey(unknowns.assumed(), cost, assumed=True)
        rows = people.rows[clients.order[: clients.offsets[-1]]]
        whose = np.repeat(np.arange(clients.clients), np.diff(clients.offsets))
        records = Records(people.table, rows, whose, asker.key.generator("rows"))
        order = people.table.reading.options.date_order
        found = survey(Gathered.of(asker, records), unknowns.columns, unknowns.target, order)
        return Survey(unknowns.schema_for(found), cost)

    return conduct


def _planned(
    config: Config, unknowns: Unknowns, people: People
) -> tuple[SurveyCost, Asker, Listed]:
    has_ids = people.owners is not None
    division = division_defaults(config.data, has_ids, people.has_test)
    config = config.replace(division | {"data.nodes": people.nodes or config.data.nodes})
    trust = resolve_trust(config.privacy, quiet=True)
    groups = Groups(len(people.rows), people.owners, config, 0)
    clients = groups.clients()
    whole = _whole_budget(config, trust, clients.clients)
    # Invented clients that share people protect nobody, so the people are asked.
    if trust.sends_reports or has_ids or not isinstance(clients, Listed):
        clients = groups.training
    nodes, key = config.data.nodes or trust.default_nodes or _USUAL_NODES, Key.from_seed(None)

    def asker_with(cost: SurveyCost) -> Asker:
        asker = Asker.under(trust, config.privacy, nodes, cost.noise, key)
        return replace(asker, threshold_delta=cost.threshold_delta)

    def clients_wanted(cost: SurveyCost) -> float:
        return asker_with(cost).deviation(0.45 / (len(unknowns.columns) + 1)) / _WANTED_NOISE

    need = clients_wanted(SurveyCost.of_others(whole, 0)) / clients.clients
    if trust.sends_reports:  # a report costs its whole ε, and such clients are plenty
        count = max(1, round(min(_MOST, max(_LEAST, need)) * clients.clients))
        cost = SurveyCost.of_others(whole, count)
        clients = Groups(len(people.rows), people.owners, config, count).surveyed or clients
    else:
        gaussian = not getattr(SAMPLERS.get(config.privacy.sampling or ""), "secret", False)
        share = min(_MOST, max(_LEAST, need**2) if gaussian else max(_LEAST**0.5, need))
        cost = SurveyCost.sharing(whole, share, gaussian=gaussian)
    most = min(clients.clients, max(_ENOUGH_CLIENTS, round(clients_wanted(cost))))
    return cost, asker_with(cost), Listed(clients.order, clients.offsets[: most + 1])


def _whole_budget(config: Config, trust: TrustModel, clients: int) -> Budget:
    """Where the config gives the noise and not ε, one that leaves training what it will need."""
    privacy = config.privacy
    filled = trust.defaults(privacy, clients)
    delta = filled.get("delta", default_delta(clients) if privacy.delta is None else privacy.delta)
    if privacy.epsilon:
        return Budget(privacy.epsilon, delta)
    config = config.model_copy(update={"attack": AttackConfig()})
    trial = config if trust.sends_reports else config.replace({"privacy.delta": delta / 2})
    plan = make_plan(trial, clients=clients, dim=64, warn=False).privacy
    if (found := plan.guarantee or plan.stored) is None:
        raise InputError("the survey needs a budget. Set privacy.epsilon, or give a bounds file")
    return Budget(found.epsilon / (1 if trust.sends_reports else 1 - _MOST), delta)
