"""From a mechanism, a sampler and a budget to the noise that meets it."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import scipy

from fedpriv.accounting.gaussian import check_budget, gaussian_sigma
from fedpriv.errors import InputError, notice
from fedpriv.noise.factorizations import Factorization
from fedpriv.noise.mechanisms import Mechanism, mechanism_named, own_options
from fedpriv.noise.memory import (
    NoiseMemory,
    checked_effort,
    checked_size,
    keeps_vectors,
    most_bands,
)
from fedpriv.noise.noise_plan import NoisePlan
from fedpriv.noise.workload import Workload
from fedpriv.sampling import DEFAULT_SAMPLING, Sampler, make_sampler


class NoAnalysis(InputError):
    """The sampler's accountant does not hold for the mechanism."""


@dataclass(frozen=True)
class _Problem:
    """With a `multiplier`, ε is what is sought."""

    sampler: Sampler
    workload: Workload
    epsilon: float | None
    multiplier: float | None
    delta: float
    effort: float


def plan_noise(
    mechanism: str, *, rounds: int, separation: int, sampling: str = DEFAULT_SAMPLING, **others: Any
) -> NoisePlan:
    """`solve_noise` by names, for a population of any size."""
    Workload(rounds, separation)
    sampler = make_sampler(sampling, clients=separation, clients_per_round=1, rounds=rounds)
    return solve_noise(mechanism_named(mechanism), sampler, **others)


def solve_noise(
    mechanism: Mechanism,
    sampler: Sampler,
    *,
    delta: float,
    epsilon: float | None = None,
    multiplier: float | None = None,
    bands: int | None = None,
    momentum: float = 0.0,
    decay: float = 1.0,
    dim: int | None = None,
    memory_mb: float | None = None,
    options: Mapping[str, Any] | None = None,
    on_step: Callable[[str], None] = lambda status: None,
) -> NoisePlan:
    """The noise for an ε, or the ε of a `multiplier`. The same arguments give the same plan.

    Without `bands`, it takes those with the lowest `rmse` that `memory_mb` allows for `dim`
    parameters. `on_step` is told of each step of that search.
    """
    name, options = mechanism.name, options or {}
    workload = Workload(sampler.rounds, sampler.separation, momentum, decay)
    check_budget(1.0 if epsilon is None else epsilon, delta)
    own = own_options(mechanism, options)
    for option in options.keys() - own.keys() - {"buffers", "effort"}:
        notice(f"{name} does not use {option}, so that setting is ignored")
    bands = own.pop("bands", bands) if mechanism.sized_by else bands
    memory = NoiseMemory(dim, memory_mb)
    size = checked_size(mechanism, workload.rounds, bands, options.get("buffers"), memory)
    effort = checked_effort(sampler, options.get("effort"))
    problem = _Problem(sampler, workload, epsilon, multiplier, float(delta), effort)
    if not sampler.allows_correlated_noise and (
        mechanism.sized_by or mechanism.build(workload, 1, **own).vectors
    ):
        raise NoAnalysis(
            f"{name} has no valid analysis under {sampler.name} sampling: "
            "use balls-in-bins or fixed sampling, or the mechanism dp-sgd"
        )

    best_of_size = cache(lambda size: _tuned(mechanism, problem, size, own))

    def rough_rmse(bands: int) -> float:
        on_step(f"{name}: trying {bands} bands")
        return _rough_rmse(problem, best_of_size(bands))

    exact = not sampler.estimates and not mechanism.optimised and not mechanism.tuned
    most = most_bands(mechanism, workload.rounds, memory)
    size = size or best_bands(rough_rmse, most, likely=workload.separation, exact=exact)
    on_step(f"{name}: working out the noise")
    factorization = best_of_size(size)
    plan, limited = _solved(name, problem, factorization)
    if not keeps_vectors(mechanism, factorization.vectors, memory):
        plan = dataclasses.replace(plan, memory=0)
    if limited:
        notice(
            f"delta = {delta:g} is too small to verify all of the amplification of {name} "
            f"in reasonable time, so its noise multiplier is {plan.noise_multiplier:.4g}, "
            f"against {plan.sensitivity * gaussian_sigma(plan.epsilon, delta):.4g} unamplified. "
            "The guarantee holds; a larger privacy.options.effort may lower the noise"
        )
    return plan


def _tuned(
    mechanism: Mechanism, problem: _Problem, size: int, options: Mapping[str, Any]
) -> Factorization:
    if mechanism.optimised:
        return _optimised(mechanism, problem.workload, size)
    if (option := mechanism.tuned) is None or option in options:
        return mechanism.build(problem.workload, size, **options)

    def build(value: float) -> Factorization:
        return mechanism.build(problem.workload, size, **options, **{option: round(value, 4)})

    best = scipy.optimize.minimize_scalar(
        lambda value: _rough_rmse(problem, build(value)),
        bounds=(0, 1),
        options={"xatol": 0.03 if problem.sampler.estimates else 1e-3},
    )
    return build(float(best.x))


@lru_cache(maxsize=32)
def _optimised(mechanism: Mechanism, workload: Workload, size: int) -> Factorization:
    return mechanism.build(workload, size)


@lru_cache(maxsize=256)
def _rough_rmse(problem: _Problem, factorization: Factorization) -> float:
    """Where the multiplier is given it is `error`, which ranks plans at equal, unamplified ε."""
    sampler = problem.sampler
    strategy, noise = factorization.expand(sampler.rounds)
    if problem.epsilon is None:
        scale = sampler.sensitivity(strategy)
    else:
        scale = sampler.rough_multiplier(strategy, problem.epsilon, problem.delta, problem.effort)
    return scale * problem.workload.noise_gain(noise)


@lru_cache(maxsize=32)
def _solved(name: str, problem: _Problem, factorization: Factorization) -> tuple[NoisePlan, bool]:
    """The plan, and whether the work allowed for verifying its amplification ran short."""
    sampler, workload, delta = problem.sampler, problem.workload, problem.delta
    strategy, noise = factorization.expand(workload.rounds)
    epsilon, multiplier, limited = problem.epsilon, problem.multiplier, False
    if epsilon is not None:
        multiplier, limited = sampler.multiplier(strategy, epsilon, delta, problem.effort)
    else:
        assert multiplier is not None
        # A guarantee needs an ε above 0, and any larger one is true too.
        epsilon = max(sampler.epsilon(strategy, multiplier, delta, problem.effort), 1e-6)
    sensitivity, gain = sampler.sensitivity(strategy), workload.noise_gain(noise)
    plan = NoisePlan(
        mechanism=name,
        sampling=sampler.name,
        **dataclasses.asdict(workload),
        bands=factorization.bands,
        sensitivity=sensitivity,
        error=sensitivity * gain,
        noise_multiplier=multiplier,
        rmse=multiplier * gain,
        epsilon=float(epsilon),
        delta=delta,
        memory=factorization.vectors,
        factorization=factorization,
        milestones=sampler.milestones(multiplier, epsilon, delta),
        pattern=sampler.digest,
    )
    return plan, limited


def best_bands(cost: Callable[[int], float], most: int, *, likely: int, exact: bool) -> int:
    """Double the bands until the cost has clearly turned up, then close in on the best.

    Where `cost` is slow or an estimate (not `exact`), differences of 0.05% go to the fewer bands
    and the search stops at steps of about a fifth. `likely` is tried if the doubling passes it.
    """
    cost = cache(cost)
    tie = 0.0 if exact else 5e-4

    def better(bands: int, best: int) -> bool:
        return cost(bands) < cost(best) * (1 - tie if bands > best else 1 + tie / 2)

    best = bands = 1
    while bands < most and (bands < 4 * best or cost(bands) < 1.01 * cost(best)):
        bands = min(2 * bands, most)
        best = bands if better(bands, best) else best
    if likely < bands and better(likely, best):
        best = likely
    ratio = 2**0.5
    while ratio > (1 + 0.25 / best if exact else 1.1):
        for bands in (round(best / ratio), min(round(best * ratio), most)):
            if bands != best and better(bands, best):
                best = bands
                break
        ratio **= 0.5
    return best
