"""Measuring compressors: the error, gain, size and encoding time of single reports."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from fedpriv.compressors import packing
from fedpriv.compressors.custom import probe
from fedpriv.compressors.protocol import Analysed, Compressor, at_report, one_of
from fedpriv.compressors.registry import (
    LOCAL_MECHANISMS,
    make_compressor,
    needs_delta,
    takes_option,
)
from fedpriv.config import Source
from fedpriv.errors import InputError, notice
from fedpriv.experiments.compare.inputs import INPUTS
from fedpriv.experiments.sweep.cells import MECHANISM, Grid, Sweep
from fedpriv.numerics.jit import Array
from fedpriv.numerics.randomness import Key

DEFAULT_DIMS = (100, 1000, 7850)
DEFAULT_VALUE_BITS = (1, 2, 3, 4, 6)
DEFAULT_DELTA = 1e-5

# Measuring stops at these standard errors, or at a limit of work.
_MSE_PRECISION = 0.0125
_GAIN_PRECISION = 0.015
_MOST_VALUES = 2**27
_MOST_REPORTS = 2**14
_LEAST_REPORTS = 2**10
_ENOUGH_HITS = 30


@dataclass(frozen=True)
class Case:
    """`chosen_bits` is true where the compressor, and not the user, picked the value bits."""

    compressor: str
    epsilon: float
    delta: float
    dim: int
    options: dict[str, Any]
    input: str
    seed: int
    reports: int | None = None
    chosen_bits: bool = True

    @property
    def shipped(self) -> bool:
        return self.compressor in LOCAL_MECHANISMS

    def build(self) -> Compressor:
        sizes: dict[str, Any] = {"dim": self.dim, "epsilon": self.epsilon, "delta": self.delta}
        return make_compressor(self.compressor, seed=self.seed, **sizes, **self.options)

    def with_bits(self, value_bits: int) -> "Case":
        return replace(self, options={**self.options, "value_bits": value_bits}, chosen_bits=False)


@dataclass(frozen=True)
class Measurement:
    """For one report of a unit vector x: `mse` is E‖x̂ − x‖² ÷ dim and `gain` is E⟨x̂, x⟩.

    `encode_seconds` is processor time for one report. `_se` marks a standard error.
    """

    compressor: str
    epsilon_per_report: float
    delta_per_report: float
    dim: int
    value_bits: int | None
    value_bits_chosen: bool
    input: str
    bits: int
    mse: float
    mse_se: float
    mse_predicted: float | None
    gain: float
    gain_se: float
    encode_seconds: float
    reports: int


def delta_for(compressor: str, delta: float | None) -> float:
    if delta is None and needs_delta(compressor):
        notice(f"{compressor} needs a δ, and gets {DEFAULT_DELTA:g} a report: --delta sets it")
        return DEFAULT_DELTA
    return delta or 0.0


def plan_cases(
    compressors: Mapping[str, dict[str, Any]],
    epsilons: Sequence[float],
    dims: Sequence[int] | None = None,
    value_bits: Sequence[int] | None = None,
    *,
    inputs: Sequence[str] = INPUTS,
    delta: float | None = None,
    reports: int | None = None,
    seed: int = 0,
) -> list[Case]:
    """Checked cases for compressors with their options.

    Every input is tried at the largest dimension, and the first input at all of them. With neither
    `dims` nor `value_bits`, some of each are tried.
    """
    inputs = [one_of("input", kind, INPUTS) for kind in inputs]
    *smaller, largest = sorted(set(dims or DEFAULT_DIMS))
    places = [(largest, kind) for kind in inputs] + [(dim, inputs[0]) for dim in smaller]
    if value_bits and not any(takes_option(name, "value_bits") for name in compressors):
        notice("--value-bits is ignored: none of these compressors uses it")
    cases = []
    for name, options in compressors.items():
        share, has_bits = delta_for(name, delta), takes_option(name, "value_bits")
        for epsilon in epsilons:
            plain = [Case(name, epsilon, share, d, options, i, seed, reports) for d, i in places]
            if has_bits and value_bits:
                cases += [case.with_bits(bits) for bits in value_bits for case in plain]
                continue
            cases += plain
            if has_bits and not dims:
                own = _value_bits(plain[0], plain[0].build())
                cases += [plain[0].with_bits(bits) for bits in DEFAULT_VALUE_BITS if bits != own]
    for case in cases:
        case.build()
    for case in {case.compressor: case for case in cases}.values():
        if not case.shipped:
            probe(case.compressor, case.build())
    return cases


def training_sweep(
    source: Source,
    overrides: Mapping[str, Any],
    compressors: Mapping[str, dict[str, Any]],
    epsilons: Sequence[float] | None,
    delta: float | None,
    grid: Grid,
    seeds: int,
) -> Sweep:
    """Train with each compressor, at the config's budget or else at each ε per report.

    Validation clients are set aside only where `grid` gives something to choose among.
    """
    fixed: Grid = {MECHANISM: list(compressors)}
    if epsilons:
        fixed["privacy.epsilon_per_report"] = list(epsilons)
    if clash := set(grid) & {*fixed, *(["privacy.epsilon"] if epsilons else [])}:
        raise InputError(f"--grid cannot vary {min(clash)} here: use --compressors and --epsilon")
    # The config's value bits were chosen for its own ε.
    implied: dict[str, Any] = {"privacy.value_bits": None} if epsilons else {}
    implied |= {"privacy.delta": delta} if delta else {}
    # Options that were set for the config's own mechanism are in `compressors` already.
    shared = {key: v for key, v in overrides.items() if not key.startswith("privacy.options")}
    sweep = Sweep(source, implied | shared, fixed | grid, seeds, compressors)
    return sweep.with_validation() if grid else sweep


def measure(case: Case, rows: Array) -> Measurement:
    """Encode the batch again and again, each time in a new round, and decode each report alone."""
    codec, rng = case.build(), Key.from_seed(case.seed).generator("compare")
    codec.encode(rows[:1], rng)  # loading the kernels is no part of the time
    limit = case.reports or max(_LEAST_REPORTS // 4, min(_MOST_REPORTS, _MOST_VALUES // case.dim))
    exact = rows.astype(float)
    errors, gains, seconds = [], [], 0.0
    for round_number, done in enumerate(range(0, limit, len(rows)), 1):
        count, current = min(len(rows), limit - done), codec.for_round(round_number)
        began = time.process_time()
        payload = current.encode(rows[:count], rng)
        seconds += time.process_time() - began
        for i, report in enumerate(packing.split(payload, count, codec.bits)):
            x = exact[i]
            miss = at_report(current, i).decode_sum(report.tobytes(), 1) - x
            errors.append(float(miss @ miss) / case.dim)
            gains.append(float(miss @ x) + 1)
        if not case.reports and round_number % 4 == 0 and _precise(errors, gains):
            break
    return Measurement(
        compressor=case.compressor,
        epsilon_per_report=case.epsilon,
        delta_per_report=codec.delta,
        dim=case.dim,
        value_bits=_value_bits(case, codec),
        value_bits_chosen=case.chosen_bits,
        input=case.input,
        bits=codec.bits,
        mse=float(np.mean(errors)),
        mse_se=_standard_error(errors),
        mse_predicted=cast(Analysed, codec).error if case.shipped else None,
        gain=float(np.mean(gains)),
        gain_se=_gain_error(errors, gains),
        encode_seconds=seconds / len(errors),
        reports=len(errors),
    )


def _value_bits(case: Case, codec: Compressor) -> int | None:
    options = cast(Analysed, codec).options if case.shipped else case.options
    return int(options["value_bits"]) if "value_bits" in options else None


def _precise(errors: list[float], gains: list[float]) -> bool:
    if len(errors) < _LEAST_REPORTS:
        return False
    hopeless = _gain_error(errors, gains) > 1
    return _standard_error(errors) <= _MSE_PRECISION * float(np.mean(errors)) and (
        hopeless or _gain_error(errors, gains) <= _GAIN_PRECISION
    )


def _gain_error(errors: list[float], gains: list[float]) -> float:
    """Rare reports carry all of a sparse row's gain under vqSGD, and a sample may hold none.

    Its spread then looks like zero, so the error of an average direction stands in.
    """
    if np.count_nonzero(np.round(gains, 5)) >= _ENOUGH_HITS:
        return _standard_error(gains)
    return max(_standard_error(gains), math.sqrt(float(np.mean(errors)) / len(errors)))


def _standard_error(values: list[float]) -> float:
    return float(np.std(values)) / math.sqrt(max(1, len(values) - 1))
