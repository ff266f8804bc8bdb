"""BISR's claims about the noise that stays in the model. Nothing here is random."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from fedpriv.experiments.papers.claims import (
    Claim,
    Criterion,
    Evidence,
    FigureTable,
    OverSeeds,
    listed,
)
from fedpriv.experiments.papers.workbench import Workbench
from fedpriv.noise.solving import plan_noise
from fedpriv.reports.plots import Axis, Plot, Series

Optimiser = tuple[float, float]  # momentum β and decay α

_PLAIN: Optimiser = (0.0, 1.0)
_OPTIMISERS = (_PLAIN, (0.9, 1.0), (0.9, 0.9999))
_TURNS = (4, 16)
_ROUNDS = Axis("rounds n", log=True)
_RMSE = Axis("RMSE", log=True)
_DEFINITION = (
    "RMSE is the noise that stays in the model, sensitivity × ‖AC⁻¹‖ ÷ √n, for n rounds in which "
    "a client takes part k times, b = n/k rounds apart."
)


def error_and_bands(
    mechanism: str, rounds: int, turns: int, optimiser: Optimiser, bands: int | None
) -> tuple[float, int | None]:
    """Without `bands`, the best are searched for. The budget has no part in either figure."""
    plan = plan_noise(
        mechanism,
        rounds=rounds,
        separation=rounds // turns,
        momentum=optimiser[0],
        decay=optimiser[1],
        bands=bands,
        epsilon=1.0,
        delta=1e-5,
    )
    return plan.error, plan.bands


def _error(
    bench: Workbench,
    mechanism: str,
    rounds: int,
    turns: int,
    optimiser: Optimiser = _PLAIN,
    bands: int | None = None,
) -> float:
    return bench.piece(error_and_bands, mechanism, rounds, turns, optimiser, bands)[0]


def _title(turns: int, optimiser: Optimiser) -> str:
    return f"k = {turns}, momentum {optimiser[0]:g}, decay {optimiser[1]:g}"


def _sizes(bench: Workbench) -> list[int]:
    return [256, 1024] if bench.quick else [2**power for power in range(8, 15)]


def _span(ratios: Sequence[float]) -> str:
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


_MATCHES_BSR = Criterion("BISR's RMSE ÷ BSR's, at worst", "1 or less", high=1.05)
_NEAR_BLT = Criterion("BISR's RMSE ÷ BLT's under plain SGD, at worst", "near 1", high=1.1)


def _against_rivals(bench: Workbench) -> Evidence:
    sizes, plots, rows = _sizes(bench), [], []
    over_bsr, over_blt = {}, {}
    for setting in itertools.product(_TURNS, _OPTIMISERS):
        errors = {
            name: np.array([_error(bench, name, n, *setting) for n in sizes])
            for name in ("bisr", "bsr", "blt")
        }
        over_bsr[setting] = (errors["bisr"] / errors["bsr"]).tolist()
        over_blt[setting] = (errors["bisr"] / errors["blt"]).tolist()
        series = [Series(name, sizes, values.tolist()) for name, values in errors.items()]
        plots.append(Plot(series, _ROUNDS, _RMSE, _title(*setting)))
        rows.append([_title(*setting), _span(over_bsr[setting]), _span(over_blt[setting])])
    worst = max(over_bsr, key=lambda setting: max(over_bsr[setting]))
    everywhere = np.array(list(over_bsr.values()))
    worst_size = sizes[int(np.argmax(over_bsr[worst]))]
    return Evidence(
        {
            _MATCHES_BSR: OverSeeds(max(over_bsr[worst])),
            _NEAR_BLT: OverSeeds(max(max(over_blt[turns, _PLAIN]) for turns in _TURNS)),
        },
        f"{_DEFINITION} n runs from {sizes[0]} to {sizes[-1]:,}. BISR and BSR each have their best "
        "bands, and BLT has four buffers. The paper has BLT for plain SGD only.",
        plots,
        FigureTable(["Over all n", "BISR ÷ BSR", "BISR ÷ BLT"], rows),
        {
            _MATCHES_BSR: f"BSR has less error in {np.sum(everywhere > 1)} of {everywhere.size} "
            f"cases, most so at n = {worst_size:,}, {_title(*worst)}. We have not found why the "
            "paper has BISR ahead; it may give BSR other bands than its best."
        },
    )


def lower_bound(rounds: int, turns: int) -> float:
    """No factorization A = BC of plain SGD has less error. It is of order √k·log n + k.

    The squared sensitivity is at least ‖C‖²_F / b, the mean over the b cycles with random signs,
    and ‖B‖_F·‖C‖_F is at least A's nuclear norm. It is also at least ‖Cπ‖² for the first cycle π,
    and ‖B‖_F·‖Cπ‖ ≥ ‖Aπ‖.
    """
    separation = rounds // turns
    angles = (2 * np.arange(rounds) + 1) * np.pi / (4 * rounds + 2)
    nuclear = float(np.sum(0.5 / np.sin(angles)))
    one_cycle = float(np.linalg.norm(np.arange(rounds) // separation + 1))
    return max(nuclear / math.sqrt(separation), one_cycle) / math.sqrt(rounds)


_FOLLOWS = Criterion("BISR's RMSE ÷ the lower bound, at worst", "a constant", high=2)
_BEST_BANDS = Criterion("Its best bands ÷ b·ln b, at the largest n and k", "near 1", 0.33, 3)


def _against_bound(bench: Workbench) -> Evidence:
    sizes, errors, bands, rows, gaps = _sizes(bench), [], [], [], []
    for look, turns in enumerate(_TURNS):
        best = [bench.piece(error_and_bands, "bisr", n, turns, _PLAIN, None) for n in sizes]
        bounds, separations = [lower_bound(n, turns) for n in sizes], [n // turns for n in sizes]
        ratios = [error / bound for (error, _), bound in zip(best, bounds, strict=True)]
        gaps += ratios
        errors += [
            Series(f"bisr, k = {turns}", sizes, [error for error, _ in best], look=look),
            Series(f"lower bound, k = {turns}", sizes, bounds, style="dashed", look=look),
        ]
        bands.append(Series(f"best, k = {turns}", separations, [p for _, p in best], look=look))
        (least, chosen), n, b = best[-1], sizes[-1], separations[-1]
        advised = min(n, round(b * math.log(b)))
        loss = _error(bench, "bisr", n, turns, bands=advised) / least
        rows.append(
            [str(turns), _span(ratios), f"{b:,}", f"{chosen:,}", f"{advised:,}", f"{loss:.2f}"]
        )
    steps = sorted({b for series in bands for b in series.x})
    bands.append(Series("b·ln b", steps, [b * math.log(b) for b in steps], style="bound"))
    return Evidence(
        {_FOLLOWS: OverSeeds(max(gaps)), _BEST_BANDS: OverSeeds((chosen or 0) / (b * math.log(b)))},
        f"Plain SGD, with n from {sizes[0]} to {sizes[-1]:,}. The paper's bound is "
        "Ω(√k·log n + k). With constants it is the larger of ‖A‖∗/√(nb) and ‖Aπ‖/√n, where ‖A‖∗ "
        "is the sum of A's singular values and π marks one client's turns.",
        [
            Plot(errors, _ROUNDS, _RMSE, "Error"),
            Plot(bands, Axis("separation b", log=True), Axis("bands p", log=True), "Best bands"),
        ],
        FigureTable(
            ["k", "RMSE ÷ bound", "Largest b", "Best p", "b·ln b, up to n", "RMSE there ÷ best"],
            rows,
        ),
        {
            _BEST_BANDS: "The paper's p = O(b·log b) comes from an upper bound on the error, and "
            "gives no constant. The exact error is least at fewer bands, so fedpriv searches."
        },
    )


_FEW_BANDS = 16
_BISR_WINS = Criterion(
    f"BISR's RMSE ÷ Band-MF's at up to {_FEW_BANDS} bands, at worst", "below 1", high=1
)
_OPTIMISED_WINS = Criterion("The same for BandInvMF", "below 1", high=1)


def _at_few_bands(bench: Workbench) -> Evidence:
    rounds, most = (512, 5) if bench.quick else (4096, 8)
    bands, plots = [2**power for power in range(1, most + 1)], []
    worst = {_BISR_WINS: 0.0, _OPTIMISED_WINS: 0.0}
    for setting in itertools.product(_TURNS[:1] if bench.quick else _TURNS, _OPTIMISERS[::2]):
        turns, optimiser = setting
        errors = {
            name: np.array([_error(bench, name, rounds, turns, optimiser, p) for p in bands])
            for name in ("bisr", "band-inv-mf", "band-mf")
        }
        for criterion, name in ((_BISR_WINS, "bisr"), (_OPTIMISED_WINS, "band-inv-mf")):
            ratios = (errors[name] / errors["band-mf"])[np.array(bands) <= _FEW_BANDS]
            worst[criterion] = max(worst[criterion], float(ratios.max()))
        series = [Series(name, bands, values.tolist()) for name, values in errors.items()]
        plots.append(Plot(series, Axis("bands p", log=True, ticks=bands), _RMSE, _title(*setting)))
    return Evidence(
        {criterion: OverSeeds(ratio) for criterion, ratio in worst.items()},
        f"n = {rounds:,}, with {listed(bands)} bands. Equal bands take equal memory.",
        plots,
    )


CLAIMS = (
    Claim(
        "bisr-rmse",
        "BISR's RMSE matches or beats BSR's and is near BLT's, with momentum and weight decay too",
        (_MATCHES_BSR, _NEAR_BLT),
        _against_rivals,
    ),
    Claim(
        "bisr-bound",
        "BISR follows the lower bound, with its best bandwidth near b·log b",
        (_FOLLOWS, _BEST_BANDS),
        _against_bound,
    ),
    Claim(
        "bisr-bands",
        "At small bandwidths, BISR and BandInvMF beat Band-MF",
        (_BISR_WINS, _OPTIMISED_WINS),
        _at_few_bands,
    ),
)
