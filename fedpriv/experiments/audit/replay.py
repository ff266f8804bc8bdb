"""The game with a compressor's public coins held fixed, as they are for a server that knows them.

Coins from the public seed look random across a payload. Made again, they repeat. So this game
encodes one payload many times, with nothing new but `rng`, and learns a test for each place in it.
"""

import copy
from collections.abc import Callable

import numpy as np

from fedpriv.compressors.channels import Floats
from fedpriv.compressors.protocol import Compressor
from fedpriv.experiments.audit import game
from fedpriv.experiments.audit.reports import (
    BATCH_VALUES,
    Reports,
    difference,
    frequency_score,
    observe,
)

Build = Callable[[], Compressor]
Pair = tuple[Floats, Floats]

_MOST_REPLAYS = 128
_STAGES = 3  # learn the scores, choose a threshold, test


def restarted(build: Build, rng: np.random.Generator) -> Build:
    """Gives the compressor as it is before its first report. One without state is made once."""
    codec = build()
    rows = rng.standard_normal((_rows(codec, 256), codec.dim))
    first, second = (codec.encode(rows, copy.deepcopy(rng)) for _ in range(2))
    return (lambda: codec) if first == second else build


def ignores_rng(fresh: Build, pair: Pair, rng: np.random.Generator) -> bool:
    """Whether the payload is a fixed function of the input, which no finite ε allows."""
    twin, count = copy.deepcopy(rng), _rows(fresh(), 4096)
    payloads = [{fresh().encode(np.tile(x, (count, 1)), twin) for _ in range(3)} for x in pair]
    unused = twin.bytes(16) == copy.deepcopy(rng).bytes(16)
    return unused and len(payloads[0]) == len(payloads[1]) == 1 and payloads[0] != payloads[1]


def lower_bound(
    fresh: Build, pair: Pair, trials: int, risk: float, rng: np.random.Generator
) -> float:
    """From about `trials` reports in all. The claim holds at each place, so on average too."""
    codec, direction = fresh(), difference(*pair)
    replays = min(_MOST_REPLAYS, trials // 40)
    places = _rows(codec, trials // (2 * _STAGES * replays))
    stages = [slice(stage * replays, (stage + 1) * replays) for stage in range(_STAGES)]

    def by_place(x: Floats) -> list[Reports]:
        seen = [observe(fresh(), x, direction, places, rng) for _ in range(_STAGES * replays)]
        along = np.stack([reports.along for reports in seen], axis=1)
        tokens = np.stack([reports.tokens for reports in seen], axis=1)
        return [Reports(*place) for place in zip(along, tokens, strict=True)]

    # Indexed by the kind of score, the input, the place and the replay.
    scores = np.empty((2, 2, places, _STAGES * replays))
    for place, both in enumerate(zip(*map(by_place, pair), strict=True)):
        learnt = [reports[stages[0]] for reports in both]
        centre = np.mean([reports.along for reports in learnt])
        scores[0, :, place] = [reports.along - centre for reports in both]
        scores[1, :, place] = list(map(frequency_score(*learnt), both))

    choosing, testing = (scores[..., stage].reshape(2, 2, -1) for stage in stages[1:])
    found = [game.best_threshold(first, second, risk, codec.delta) for first, second in choosing]
    best = found.index(max(found))
    return game.tested_bound(testing[best, 0], testing[best, 1], found[best][1], risk, codec.delta)


def _rows(codec: Compressor, wanted: int) -> int:
    return max(1, min(wanted, BATCH_VALUES // codec.dim))
