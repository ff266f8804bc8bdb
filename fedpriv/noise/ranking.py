"""Every central mechanism planned for the same run, and ordered by `rmse`."""

from collections.abc import Callable
from functools import partial

from fedpriv.errors import notice
from fedpriv.noise.mechanisms import MECHANISMS
from fedpriv.noise.noise_plan import NoisePlan
from fedpriv.noise.request import OverBudget, has_analysis


def rank(
    plan: Callable[..., NoisePlan],
    sampling: str,
    bands: int | None,
    on_step: Callable[[int, int, str], None],
) -> list[NoisePlan]:
    """`plan` is `plan_noise` with the run's arguments bound. Those that cannot run are left out."""
    names = [name for name in MECHANISMS if has_analysis(name, sampling)]
    plans = []
    for done, name in enumerate(names):
        own_bands = bands if MECHANISMS[name].sized_by == "bands" else None
        try:
            plans.append(plan(name, bands=own_bands, on_step=partial(on_step, done, len(names))))
        except OverBudget:
            notice(f"{name} is left out: its noise does not fit the memory budget")
    if len(names) < len(MECHANISMS):
        notice(
            f"only {', '.join(names)} has a valid analysis under {sampling} sampling: "
            "compare its rmse with those under balls-in-bins"
        )
    on_step(len(names), len(names), "")
    return sorted(plans, key=lambda each: each.rmse)
