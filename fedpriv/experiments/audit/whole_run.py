"""Auditing a config's whole run, from what its trust model's adversary sees.

The plan's noise, schedule and clip are kept, and canaries take the place of its clients. A lower
bound on ε above the claim refutes it. So does a run that departs from its plan, since the claim was
worked out for the plan.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedpriv.compressors.protocol import real_number, whole_number
from fedpriv.config import Config
from fedpriv.errors import InputError
from fedpriv.experiments.audit.compressor import Audit
from fedpriv.experiments.audit.of_reports import audit_reports
from fedpriv.experiments.audit.of_sums import audit_sums
from fedpriv.experiments.audit.setting import Setting
from fedpriv.numerics.randomness import Key
from fedpriv.server.preparation import prepare
from fedpriv.server.session import plan_task
from fedpriv.server.simulation import one_thread
from fedpriv.trust.views import SumView


@dataclass(frozen=True)
class RunAudit(Audit):
    """Here ε is for the whole run, and `trials` counts canaries. `dim` is the real model's."""

    compressor: str
    dim: int
    options: dict[str, Any]
    trust: str


def audit_run(
    config: Config,
    *,
    trials: int = 50_000,
    confidence: float = 0.999,
    dim: int = 16,
    seed: int = 0,
    show: Callable[[int, int], None] = lambda done, total: None,
) -> RunAudit:
    """`dim` is the length of the canaries' updates where each sends a report of its own."""
    trials, dim = whole_number("trials", trials, 100, 10**8), whole_number("dim", dim, 1, 2**24)
    risk = 1 - real_number("confidence", confidence, 0.5, 1 - 1e-12)
    key = Key.from_seed(seed).derive("audit")
    plan = plan_task(prepare(config)[0])
    claim, view = plan.privacy.guarantee, plan.privacy.view(key)
    if claim is None:
        raise InputError(
            "this run claims no guarantee, so there is nothing to audit. Choose a private "
            "mechanism, and leave privacy.noise_cohort out"
        )
    if view is None:
        raise InputError(
            f"{plan.trust.name} trust does not say what its adversary sees. Give its plan a `view`"
        )
    setting = Setting(trials, risk, claim.delta, plan.rounds, key, show)
    with one_thread():
        sums = isinstance(view, SumView)
        found = audit_sums(plan, setting) if sums else audit_reports(plan, setting, dim)
    lower = found.bound.epsilon
    failures = [f"its canaries show ε ≥ {lower:.3g}"] * (lower > claim.epsilon) + found.failures
    return RunAudit(
        epsilon_claimed=claim.epsilon,
        delta=claim.delta,
        epsilon_exact=None,
        epsilon_lower_bound=lower,
        epsilon_ceiling=found.bound.ceiling,
        confidence=confidence,
        trials=found.canaries,
        inputs=found.inputs,
        test=found.bound.test,
        rows_independent=found.rows_independent,
        failures=failures,
        passed=not failures,
        compressor=plan.config.privacy.mechanism,
        dim=plan.dim,
        options=plan.privacy.figures().get("options", dict(plan.config.privacy.options)),
        trust=plan.trust.name,
    )
