"""The trust models side by side for one population, so that a user can choose before training."""

from collections.abc import Callable, Mapping
from typing import Any

from fedpriv.config import Config
from fedpriv.plan.defaults import make_plan
from fedpriv.plan.statement import privacy_statement
from fedpriv.trust import TRUST_MODELS


def rank_trust_models(
    clients: int,
    dim: int,
    settings: Mapping[str, Any],
    on_step: Callable[[int, int, str], None],
) -> list[dict[str, Any]]:
    """Each with its best mechanism and default schedule, the least noisy first.

    `settings` are dotted keys. Those of [privacy] go only to the trust models that read them.
    """
    models, rows = [model for model in TRUST_MODELS.values() if model.best_mechanism], []
    for done, model in enumerate(models):
        on_step(done, len(models), model.name)
        own = {
            key: value
            for key, value in settings.items()
            if not key.startswith("privacy.") or key.removeprefix("privacy.") in model.keys
        }
        if not model.needs_delta:
            own.pop("privacy.delta", None)
        own |= {"privacy.trust": model.name, "privacy.mechanism": model.best_mechanism}
        nodes = own.get("data.nodes")
        # Without a number of nodes, the clients are taken as one crowd, as in a simulation.
        sizes = [max(1, clients // nodes)] * nodes if nodes else None
        plan = make_plan(
            Config().replace(own), clients=clients, dim=dim, node_sizes=sizes, warn=False
        )
        statement = privacy_statement(plan)
        shown = ("trust", "mechanism", "adjacency", "epsilon", "delta")
        rows.append(
            {name: statement[name] for name in shown}
            | {"rounds": plan.rounds, "noise_to_signal": plan.privacy.noise_to_signal}
            | {"trusted": model.trusted_party}
        )
    on_step(len(models), len(models), "")
    return sorted(rows, key=lambda row: row["noise_to_signal"])
