"""What a trust model's adversary sees of a run, so that `fedpriv audit` can play that part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedpriv.compressors.protocol import Compressor
from fedpriv.noise.factorizations import Factorization

Sum = NDArray[np.float64]


@dataclass(frozen=True)
class Sight:
    """One noisy sum a round, in clips, which `read` takes from the payloads and the mean released.

    It holds the clients of one `node`, or of all. Multiplied by C, the rounds' noise is white,
    and the plan needs its deviation to be at least `deviation`.
    """

    name: str
    deviation: float
    read: Callable[[Sequence[bytes], Sum], Sum]
    node: int | None = None


@dataclass(frozen=True)
class SumView:
    factorization: Factorization
    sights: Sequence[Sight]


@dataclass(frozen=True)
class ReportView:
    """Every report, in its order. It has a name only if the request named its client."""

    compressor: Callable[[], Compressor]  # made anew from what is public


View = SumView | ReportView
