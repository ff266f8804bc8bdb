"""What a plan promises, and what it will cost, as plain data for summaries and dry runs."""

from collections.abc import Iterable
from typing import Any

from fedpriv.accounting.shuffle import shuffled_epsilon
from fedpriv.plan.frozen import Plan

_ADJACENCY = {"local": "replacement", "central": "zero-out", "none": None}
_SHUFFLE_DELTA = 1e-6


def privacy_statement(plan: Plan, caveats: Iterable[str] = ()) -> dict[str, Any]:
    """ε and δ are per client, for the whole run. `caveats` lists what they do not cover."""
    guarantee = plan.guarantee
    statement: dict[str, Any] = {
        "trust": plan.trust,
        "mechanism": plan.config.privacy.mechanism,
        "unit": "client",
        "adjacency": _ADJACENCY[plan.trust],
        "epsilon": guarantee.epsilon if guarantee else None,
        "delta": guarantee.delta if guarantee else None,
        "clip": plan.config.privacy.clip,
        "sampling": plan.sampling,
        "reports_per_client": plan.reports_after(plan.rounds),
    }
    if plan.reports:
        statement["epsilon_per_report"] = plan.reports.epsilon_per_report
        statement["delta_per_report"] = plan.reports.delta_per_report
        statement["options"] = dict(plan.reports.options)
    if plan.noise:
        names = ("noise_multiplier", "sensitivity", "rmse", "bands", "separation")
        statement |= {name: getattr(plan.noise, name) for name in names}
    return statement | {"caveats": [*_caveats(plan), *caveats]}


def _caveats(plan: Plan) -> list[str]:
    if plan.trust == "none":
        return ["This run has no privacy: updates are clipped, but no noise is added."]
    caveats = [
        "Test metrics, timings, counts of failed or zero updates, and any tuning done with them "
        "are outside the guarantee."
    ]
    if plan.config.seed is not None:
        caveats.append("This run is seeded, and seeded noise protects nobody.")
    if plan.config.data.partition == "resample":
        caveats.append(
            "Clients are resampled: ε is for each simulated client, not for the source records "
            "that they share."
        )
    if plan.trust == "central":
        caveats.append("The server and the nodes are trusted: the server sees sums without noise.")
    if plan.secret_schedule:
        caveats.append(
            "The schedule is secret, so reports and bytes are the planned ones and timings are "
            "withheld. The guarantee does not hold against someone who sees the nodes' traffic."
        )
    if plan.trust == "local" and ":" in plan.config.privacy.mechanism:
        caveats.append("ε is the custom compressor's own claim: check it with `fedpriv audit`.")
    return caveats


def planned_traffic(plan: Plan) -> tuple[int, int]:
    """The reports and uplink bytes of one round in which nobody drops out."""
    reports = round(plan.expected_cohort)
    if plan.reports:
        return reports, -(-reports * plan.bits_per_report // 8)
    return reports, min(plan.nodes, reports) * plan.bits_per_report // 8


def describe_plan(plan: Plan, caveats: Iterable[str] = ()) -> dict[str, Any]:
    """What `--dry-run` prints."""
    reports, uplink_bytes = planned_traffic(plan)
    description: dict[str, Any] = {
        "clients": plan.clients,
        "nodes": plan.nodes,
        "parameters": plan.dim,
        "rounds": plan.rounds,
        "clients_per_round": reports,
        "reports_per_client": plan.reports_after(plan.rounds),
        "bits_per_report": plan.bits_per_report,
        "uplink_bytes": uplink_bytes * plan.rounds,
        "learning_rate": plan.config.training.learning_rate,
        "noise_to_signal": plan.noise_to_signal,
        "privacy": privacy_statement(plan, caveats),
    }
    if plan.reports:
        description["epsilon_per_report"] = plan.reports.epsilon_per_report
        description["noise_per_round"] = (plan.reports.error * plan.dim / reports) ** 0.5
    if plan.reports and not plan.reports.delta_per_report:
        description["if_shuffled"] = _if_shuffled(plan, plan.reports.epsilon_per_report)
    return description


def _if_shuffled(plan: Plan, epsilon_per_report: float) -> dict[str, float]:
    """A what-if: fedpriv runs no shuffler. It counts on nobody dropping out."""
    delta = plan.config.privacy.delta or _SHUFFLE_DELTA
    visits = plan.reports_after(plan.rounds)
    epsilon = shuffled_epsilon(epsilon_per_report, plan.clients_per_round, visits, delta)
    return {"epsilon": epsilon, "delta": delta}
