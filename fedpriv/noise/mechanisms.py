"""The table of central mechanisms, and the search for a mechanism's number of bands."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

from fedpriv.noise import factorizations, optimised
from fedpriv.noise.factorizations import Factorization
from fedpriv.noise.workload import Workload


@dataclass(frozen=True)
class Mechanism:
    """`build(workload, size)`, where the size counts what `sized_by` names."""

    build: Callable[[Workload, int], Factorization]
    sized_by: Literal["bands", "buffers"] | None
    regenerates: bool = False
    optimised: bool = False


MECHANISMS = {
    "bisr": Mechanism(factorizations.bisr, "bands", regenerates=True),
    "band-inv-mf": Mechanism(optimised.band_inv_mf, "bands", regenerates=True, optimised=True),
    "bsr": Mechanism(factorizations.bsr, "bands"),
    "band-mf": Mechanism(optimised.band_mf, "bands", optimised=True),
    "blt": Mechanism(optimised.blt, "buffers", optimised=True),
    "dp-sgd": Mechanism(factorizations.identity, None),
}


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
