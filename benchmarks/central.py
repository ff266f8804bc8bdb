"""Speed of central-DP planning, and of a round's noise against independent noise.

Times are this process's CPU time on one thread, the best of a few repeats, without imports.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from fedpriv.noise import noise_plan
from fedpriv.noise.solving import plan_noise
from fedpriv.numerics.randomness import Key

BUDGET = {"epsilon": 1.0, "delta": 1e-5}
LONG = {"rounds": 100_000, "separation": 1000}
SHORT = {"rounds": 1024, "separation": 128}
FASHION = {"rounds": 300, "separation": 60}
PLANS = [
    ("bisr", LONG | {"bands": 1000}),
    ("bisr", LONG),
    ("bsr", LONG),
    ("bisr", LONG | {"momentum": 0.9, "decay": 0.9999}),
    *(("band-inv-mf", SHORT | {"bands": bands}) for bands in (4, 16, 128)),
    ("blt", SHORT),
    ("dp-sgd", FASHION | {"sampling": "poisson"}),
    ("bisr", FASHION | {"sampling": "balls-in-bins"}),
]


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def plan_afresh(mechanism: str, run: dict) -> noise_plan.NoisePlan:
    for value in vars(noise_plan).values():
        if hasattr(value, "cache_info"):
            value.cache_clear()
    return plan_noise(mechanism, **run, **BUDGET)


def time_plans(repeats: int) -> None:
    for mechanism, run in PLANS:
        times = [seconds(lambda m=mechanism, r=run: plan_afresh(m, r)) for _ in range(repeats)]
        plan = plan_noise(mechanism, **run, **BUDGET)
        settings = ", ".join(f"{name} {value}" for name, value in run.items())
        print(f"{mechanism:12}{min(times):7.3f} s  error {plan.error:9.4f}  {settings}", flush=True)


def time_step(mechanism: str, dim: int, bands: int | None, memory_mb: float, repeats: int) -> None:
    """Steps with all their vectors in use, each beside a draw of independent noise."""
    key = Key.from_seed(0)
    plan = plan_noise(mechanism, bands=bands, dim=dim, memory_mb=memory_mb, **SHORT, **BUDGET)
    stream, first = plan.stream(key, dim), (bands or 1) + 1
    stream.draw(first)
    independent, correlated = [], []
    for round in range(first + 1, first + 1 + repeats):
        generator = key.generator("independent", round)
        independent.append(seconds(lambda g=generator: g.standard_normal(dim, np.float32)))
        correlated.append(seconds(lambda r=round: stream.draw(r)))
    step, draw = min(correlated), min(independent)
    print(
        f"{mechanism:12}{1000 * step:7.1f} ms a step, {step / draw:5.2f} × an independent draw "
        f"({1000 * draw:.1f} ms), {plan.memory} vectors kept",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dim", type=int, default=10**7, help="parameters in the model")
    parser.add_argument("--bands", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["plans", "steps"])
    arguments = parser.parse_args()
    with threadpool_limits(1):
        if arguments.only != "steps":
            time_plans(arguments.repeats)
        if arguments.only != "plans":
            dim, bands, repeats = arguments.dim, arguments.bands, arguments.repeats
            time_step("bisr", dim, bands, np.inf, 3 * repeats)
            time_step("bisr", dim, bands, 0, repeats)
            time_step("bsr", dim, bands, np.inf, 3 * repeats)
            time_step("blt", dim, None, np.inf, 3 * repeats)


if __name__ == "__main__":
    main()
