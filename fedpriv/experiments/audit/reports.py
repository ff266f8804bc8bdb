"""What a server sees of a compressor's reports, and the scores that it can learn from that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.compressors import packing
from fedpriv.compressors.channels import Floats
from fedpriv.compressors.protocol import Compressor, at_report, has_report_coins
from fedpriv.numerics.clipping import clip_rows

BATCH_VALUES = 2**20
_WHOLE_REPORT_BYTES = 2
_EDGE_BYTES = 32
# Short reports repeat under a few numbers, and are then decoded once. Long ones never do.
_FEW_NUMBERS, _MANY_NUMBERS = 4, 128


@dataclass(frozen=True)
class Reports:
    """What tests see of each report: its estimate along the pair's difference, and its bytes."""

    along: Floats
    tokens: NDArray[Any]

    def __getitem__(self, part: slice) -> "Reports":
        return Reports(self.along[part], self.tokens[part])


Score = Callable[[Reports], Floats]


def difference(first: Floats, second: Floats) -> Floats:
    clipped = clip_rows(np.stack([first, second]))
    return np.asarray(clipped[0] - clipped[1])


def observe(
    codec: Compressor, x: Floats, direction: Floats, trials: int, rng: np.random.Generator
) -> Reports:
    size = max(1, min(trials, BATCH_VALUES // codec.dim))
    # A server chooses the reports' numbers, so it can ask with the same public coins every time.
    numbers = 1
    if has_report_coins(codec):
        size = numbers = min(size, _FEW_NUMBERS if codec.bits <= 16 else _MANY_NUMBERS)
    rows = np.tile(x.astype(np.float32), (size, 1))
    decoders = [at_report(codec, number) for number in range(numbers)]
    known: dict[tuple[int, bytes], float] = {}

    def along(number: int, report: bytes) -> float:
        if (number, report) not in known:
            known[number, report] = float(decoders[number].decode_sum(report, 1) @ direction)
        return known[number, report]

    estimates, tokens = [], []
    for done in range(0, trials, size):
        count = min(size, trials - done)
        reports = packing.split(codec.encode(rows[:count], rng), count, codec.bits)
        estimates += [along(i % numbers, report.tobytes()) for i, report in enumerate(reports)]
        if numbers > 1 and codec.bits <= 8:
            reports = np.column_stack([np.arange(count, dtype=np.uint8), reports])
        tokens.append(_tokens(reports))
        if codec.bits > 32:
            known.clear()
    return Reports(np.array(estimates), np.concatenate(tokens))


def _tokens(reports: NDArray[np.uint8]) -> NDArray[Any]:
    """A short report as one number; of a long one, the bytes at both ends."""
    if reports.shape[1] == _WHOLE_REPORT_BYTES:
        return np.ascontiguousarray(reports).view(">u2").astype(np.uint16)
    if reports.shape[1] <= 2 * _EDGE_BYTES:
        return reports.copy()
    return np.hstack([reports[:, :_EDGE_BYTES], reports[:, -_EDGE_BYTES:]])


def frequency_score(first: Reports, second: Reports) -> Score:
    """A log-likelihood ratio learnt from counts. It sees leaks that the decoder ignores."""
    kinds = 256**first.tokens.itemsize
    logs = [
        np.log([np.bincount(column, minlength=kinds) + 1.0 for column in sample.tokens.T])
        for sample in (first, second)
    ]
    ratios = logs[0] - logs[1]
    return lambda reports: np.asarray(ratios[np.arange(len(ratios)), reports.tokens].sum(axis=1))
