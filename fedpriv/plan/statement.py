"""What a plan promises, and what it will cost, as plain data for summaries and dry runs."""

from collections.abc import Iterable
from typing import Any

from fedpriv.accounting.delta import weak_delta
from fedpriv.plan.frozen import Plan
from fedpriv.trust import TRUST_MODELS


def privacy_statement(
    plan: Plan, caveats: Iterable[str] = (), *, after: int | None = None
) -> dict[str, Any]:
    """ε and δ are per client, for the whole run or for one that ended early, `after` a round.

    `caveats` lists what they do not cover.
    """
    privacy, guarantee, last = plan.privacy, plan.privacy.guarantee, after or plan.rounds
    return {
        "trust": plan.trust.name,
        "mechanism": plan.config.privacy.mechanism,
        "unit": "client",
        "adjacency": plan.trust.adjacency if guarantee else None,
        "epsilon": privacy.epsilon_after(last),
        "delta": guarantee.delta if guarantee else None,
        "clip": plan.config.privacy.clip,
        "sampling": privacy.sampler.name,
        "reports_per_client": privacy.sampler.turns_after(last),
        **privacy.figures(),
        "caveats": [
            *_common_caveats(plan),
            *_ended_early(plan, last),
            *privacy.caveats(),
            *caveats,
        ],
    }


def _ended_early(plan: Plan, last: int) -> list[str]:
    if last == plan.rounds or (guarantee := plan.privacy.guarantee) is None:
        return []
    return [
        f"The run ended after round {last:,} of {plan.rounds:,}, and ε is what those rounds spend. "
        "If that round was chosen by looking at the run's results, only the planned "
        f"ε = {guarantee.epsilon:.6g} is proved."
    ]


def _common_caveats(plan: Plan) -> list[str]:
    if (guarantee := plan.privacy.guarantee) is None:
        return []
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
    if weak := weak_delta(guarantee.delta, plan.clients):
        caveats.append(weak)
    if plan.trust not in TRUST_MODELS.values():
        caveats.append("ε is the claim of a trust model that is not part of fedpriv.")
    return caveats


def planned_traffic(plan: Plan) -> tuple[int, int]:
    """The reports and uplink bytes of one round in which nobody drops out."""
    return round(plan.privacy.sampler.expected_cohort), plan.privacy.round_bytes


def describe_plan(plan: Plan, caveats: Iterable[str] = ()) -> dict[str, Any]:
    """What `--dry-run` prints."""
    (reports, uplink_bytes), statement = planned_traffic(plan), privacy_statement(plan, caveats)
    return {
        "clients": plan.clients,
        "nodes": plan.nodes,
        "parameters": plan.dim,
        "rounds": plan.rounds,
        "clients_per_round": reports,
        "reports_per_client": statement["reports_per_client"],
        "bits_per_report": plan.privacy.bits_per_report,
        "uplink_bytes": uplink_bytes * plan.rounds,
        "learning_rate": plan.config.training.learning_rate,
        "noise_to_signal": plan.privacy.noise_to_signal,
        "privacy": statement,
        **plan.privacy.preview(),
    }
