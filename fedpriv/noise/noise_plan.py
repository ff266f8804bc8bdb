"""The noise of a central-DP run: its factorization, its scale, and the ε that it spends."""

import bisect
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from fedpriv.accounting.gaussian import gaussian_epsilon, gaussian_sigma
from fedpriv.errors import InputError, describe, notice
from fedpriv.noise import series
from fedpriv.noise.factorizations import Factorization
from fedpriv.noise.mechanisms import MECHANISMS, best_bands
from fedpriv.noise.request import Request, checked_request
from fedpriv.noise.sampling import check_round
from fedpriv.noise.series import Series
from fedpriv.noise.workload import Workload, sensitivities
from fedpriv.numerics.randomness import Key

if TYPE_CHECKING:
    from fedpriv.noise.streams import NoiseStream

CENTRAL_MECHANISMS = tuple(MECHANISMS)
_FORMAT = 2


@dataclass(frozen=True)
class NoisePlan:
    """Adding `stream(...).draw(t)` × clip to round t's sum makes the whole run (ε, δ)-DP.

    That holds under zero-out adjacency, if cohorts come from the sampler of the same name and
    separation. `memory` is the number of model-sized vectors that the stream keeps.
    """

    mechanism: str
    sampling: str
    rounds: int
    separation: int
    momentum: float
    decay: float
    bands: int | None
    sensitivity: float
    error: float
    noise_multiplier: float
    rmse: float
    epsilon: float
    delta: float
    memory: int
    factorization: Factorization = dataclasses.field(repr=False)
    milestones: tuple[tuple[int, float], ...] = dataclasses.field(default=(), repr=False)
    float32_rounds: int = dataclasses.field(default=0, repr=False)

    def epsilon_after(self, round: int) -> float:
        """An upper bound on the ε that the first `round` rounds have spent, at the plan's δ."""
        if round == 0:
            return 0.0
        check_round(round, self.rounds)
        if round == self.rounds:
            return self.epsilon
        if self.sampling == "poisson":
            # A client may take part in every round here, so the separation bounds nothing.
            return self.milestones[bisect.bisect_left(self.milestones, (round, 0.0))][1]
        sigma = self.noise_multiplier / float(self._sensitivities[round - 1])
        return min(self.epsilon, gaussian_epsilon(sigma, self.delta))

    @cached_property
    def _sensitivities(self) -> Series:
        return sensitivities(self.factorization.expand(self.rounds)[0], self.separation)

    def stream(self, key: Key, dim: int) -> "NoiseStream":
        """The noise for a model of `dim` parameters. The key is its whole secret state."""
        from fedpriv.noise.streams import NoiseStream

        return NoiseStream(
            self.factorization,
            scale=self.noise_multiplier,
            rounds=self.rounds,
            key=key,
            dim=dim,
            buffered=self.memory > 0,
            float32_rounds=self.float32_rounds,
        )

    def figures(self) -> dict[str, Any]:
        """The plan without its coefficients, for people to read."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`. Nothing in them is secret."""
        return {
            "format": _FORMAT,
            **self.figures(),
            "shape": self.factorization.shape,
            "weights": list(self.factorization.weights),
            "rates": list(self.factorization.rates),
            "milestones": [list(milestone) for milestone in self.milestones],
            "float32_rounds": self.float32_rounds,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], rounds_done: int) -> "NoisePlan":
        """A plan of format 1 drew the rounds that are done in float32."""
        try:
            fields = dict(stored)
            if (version := fields.pop("format")) not in (1, _FORMAT):
                raise ValueError(f"its format is {version!r}, not {_FORMAT}")
            if version == 1:
                fields["float32_rounds"] = rounds_done
            weights, rates = (tuple(map(float, fields.pop(key))) for key in ("weights", "rates"))
            factorization = Factorization(fields.pop("shape"), weights, rates)
            milestones = tuple((int(t), float(spent)) for t, spent in fields.pop("milestones"))
            return cls(**fields, factorization=factorization, milestones=milestones)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"the stored noise plan cannot be read ({describe(error)}): "
                "use the version of fedpriv that wrote it, or start a new run"
            ) from None


def plan_noise(
    mechanism: str,
    *,
    rounds: int,
    separation: int,
    epsilon: float,
    delta: float,
    sampling: str = "fixed",
    bands: int | None = None,
    momentum: float = 0.0,
    decay: float = 1.0,
    dim: int | None = None,
    memory_mb: float | None = None,
    options: Mapping[str, Any] | None = None,
    on_step: Callable[[str], None] = lambda status: None,
) -> NoisePlan:
    """Calibrate a mechanism to (ε, δ). The same arguments always give the same plan.

    Without `bands`, it takes those with the lowest `rmse` that `memory_mb` allows for `dim`
    parameters. `on_step` is told of each step of that search.
    """
    request = checked_request(
        mechanism,
        Workload(rounds, separation, momentum, decay),
        epsilon=epsilon,
        delta=delta,
        sampling=sampling,
        bands=bands,
        dim=dim,
        memory_mb=memory_mb,
        options=options or {},
    )

    def rough_rmse(bands: int) -> float:
        on_step(f"{mechanism}: trying {bands} bands")
        return _rough_rmse(request, bands)

    exact = sampling == "fixed" and not MECHANISMS[mechanism].optimised
    size = request.size or best_bands(
        rough_rmse, request.most_bands, likely=separation, exact=exact
    )
    on_step(f"{mechanism}: calibrating the noise")
    plan, limited = _calibrated(request, size)
    if plan.memory < plan.factorization.vectors:
        notice(
            f"the memory budget cannot hold {plan.factorization.vectors} noise vectors, so "
            f"{mechanism} regenerates them: the same noise, at {plan.bands} draws a round"
        )
    if limited:
        notice(
            f"delta = {delta:g} is too small to verify all of the amplification of {mechanism} "
            f"in reasonable time, so its noise multiplier is {plan.noise_multiplier:.4g}, "
            f"against {plan.sensitivity * gaussian_sigma(epsilon, delta):.4g} unamplified. "
            "The guarantee holds; a larger privacy.options.effort may lower the noise"
        )
    return plan


@lru_cache(maxsize=32)
def _factorization(mechanism: str, workload: Workload, size: int) -> Factorization:
    return MECHANISMS[mechanism].build(workload, size)


def _gram(strategy: Series, bins: int) -> Series:
    from fedpriv.accounting.balls_in_bins import slot_gram

    return slot_gram(series.strided_sums(abs(strategy), bins), bins)


@lru_cache(maxsize=256)
def _rough_rmse(request: Request, bands: int) -> float:
    workload, budget = request.workload, (request.epsilon, request.delta)
    strategy, noise = _factorization(request.mechanism, workload, bands).expand(workload.rounds)
    if request.sampling == "balls-in-bins":
        from fedpriv.accounting.balls_in_bins import estimate_sigma

        sigma = estimate_sigma(_gram(strategy, workload.separation), *budget, request.effort)
    else:
        sigma = sensitivities(strategy, workload.separation)[-1] * gaussian_sigma(*budget)
    return sigma * workload.noise_gain(noise)


@lru_cache(maxsize=32)
def _calibrated(request: Request, size: int) -> tuple[NoisePlan, bool]:
    """The plan, and whether the work allowed for verifying its amplification ran short."""
    workload, budget = request.workload, (request.epsilon, request.delta)
    factorization = _factorization(request.mechanism, workload, size)
    strategy, noise = factorization.expand(workload.rounds)
    sensitivity = float(sensitivities(strategy, workload.separation)[-1])
    sigma, limited = sensitivity * gaussian_sigma(*budget), False
    milestones: tuple[tuple[int, float], ...] = ()
    if request.sampling == "poisson":
        from fedpriv.accounting.poisson import poisson_milestones, poisson_sigma

        rate = 1 / workload.separation
        sigma = poisson_sigma(rate, workload.rounds, *budget)
        milestones = poisson_milestones(sigma, rate, workload.rounds, *budget)
    elif request.sampling == "balls-in-bins":
        from fedpriv.accounting.balls_in_bins import verified_sigma

        gram = _gram(strategy, workload.separation)
        amplified = verified_sigma(gram, *budget, request.effort)
        sigma = min(sigma, amplified.sigma)
        limited = amplified.limited
        if len(gram) < min(workload.separation, 256):
            notice(
                f"balls-in-bins accounting can use only {len(gram)} of the {workload.separation} "
                "bins, so it adds more noise than needed: choose a rounder number of bins"
            )
    gain = workload.noise_gain(noise)
    fits = factorization.vectors <= request.most_vectors
    regenerated = MECHANISMS[request.mechanism].regenerates and not fits
    plan = NoisePlan(
        mechanism=request.mechanism,
        sampling=request.sampling,
        **dataclasses.asdict(workload),
        bands=factorization.bands,
        sensitivity=sensitivity,
        error=sensitivity * gain,
        noise_multiplier=sigma,
        rmse=sigma * gain,
        epsilon=request.epsilon,
        delta=request.delta,
        memory=0 if regenerated else factorization.vectors,
        factorization=factorization,
        milestones=milestones,
    )
    return plan, limited
