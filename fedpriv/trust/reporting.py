"""What local and shuffle trust share: one private report a client, from a compressor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from fedpriv import plugins
from fedpriv.compressors.packing import join, payload_size
from fedpriv.compressors.protocol import Chunked, Compressor, at_report, has_report_coins
from fedpriv.compressors.registry import is_local, takes_option
from fedpriv.compressors.report_plan import ReportPlan
from fedpriv.config import PrivacyConfig
from fedpriv.errors import PayloadError, Refusal, notice
from fedpriv.noise.mechanisms import is_noise, is_noise_option
from fedpriv.numerics import rounding
from fedpriv.numerics.randomness import Key
from fedpriv.trust.seams import Contribution, Estimate, Indices, PrivacyPlan, ServerSide, Train
from fedpriv.trust.summing.subtotals import UNSOUND, Checker, Subtotal, SummingServer
from fedpriv.trust.views import ReportView, View
from fedpriv.wire import Encoding, Request


def is_compressor(mechanism: str) -> bool:
    return is_local(mechanism) and not is_noise(mechanism)


def compressor_options(privacy: PrivacyConfig) -> dict[str, Any]:
    """Without those that are left over from a noise mechanism."""
    options = dict(privacy.options)
    for option in privacy.options:
        if is_noise_option(option) and not takes_option(privacy.mechanism, option):
            notice(f"{privacy.mechanism} does not use {option}, so it is ignored")
            del options[option]
    return options


def requested_compressor(encoding: Encoding, dim: int) -> Compressor:
    try:
        return encoding.compressor(dim)
    except TypeError as error:  # an option such as "seed"
        raise Refusal(f"cannot build the compressor: {error}") from None


def encoded(compressor: Compressor, request: Request, train: Train, slots: Indices) -> bytes:
    """The reports of these clients, in this order. Public coins follow a report's place."""
    codec, clip = compressor.for_round(request.round), request.terms.encoding.clip
    payloads: list[bytes] = []
    counts: list[int] = []
    place = request.first
    for updates, rng in train(slots):
        if updates.on_cpu and isinstance(own := at_report(codec, place), Chunked):
            payloads.append(own.encode_chunks(updates.rows(clip, small=True), len(updates), rng))
            counts.append(len(updates))
            place += len(updates)
            continue
        for rows in updates.rows(clip):
            payloads.append(_encode(at_report(codec, place), rows, rng))
            counts.append(len(rows))
            place += len(rows)
    return join(payloads, counts, codec.bits)


def _encode(codec: Compressor, rows: Any, rng: np.random.Generator) -> bytes:
    if isinstance(rows, np.ndarray):
        return codec.encode(rows, rng)
    from fedpriv.compressors.on_device import encode_tensor

    return encode_tensor(codec, rows, rng)


@dataclass(frozen=True)
class ReportServer(ServerSide):
    """Debiases all of a round's reports in one pass, and averages over those received."""

    compressor: Compressor
    clip: float

    def first_reports(self, round: int, asked: Sequence[int]) -> list[int]:
        if not has_report_coins(self.compressor.for_round(round)):
            return super().first_reports(round, asked)
        return [int(first) for first in np.cumsum([0, *asked])[:-1]]

    def estimate(self, round: int, offered: Sequence[Contribution]) -> Estimate:
        codec = self.compressor.for_round(round)
        sound = [p for p in offered if len(p.payload) == payload_size(p.clients, codec.bits)]
        sound = [part for part in sound if part.clients]
        try:
            total = _decoded(codec, sound)
        except PayloadError:
            sound = [part for part in sound if _decodes(codec, part)]
            total = _decoded(codec, sound)
        reports = sum(part.clients for part in sound)
        dropped = sum(1 for part in offered if part.clients or part.payload) - len(sound)
        return self.averaged(total, reports, dropped)

    def averaged(self, total: Any, reports: int, dropped: int) -> Estimate:
        mean = total * (self.clip / max(1, reports))
        return Estimate(mean.astype(np.float32), reports, dropped)


@dataclass(frozen=True)
class _NodeByNode(SummingServer):
    """Debiases each node's reports alone, for rounds in which they are larger than their sums."""

    server: ReportServer
    build: Callable[[], Compressor]

    def first_reports(self, round: int, asked: Sequence[int]) -> list[int]:
        return self.server.first_reports(round, asked)

    @cached_property
    def checker(self) -> Checker:
        return _ReportChecker(self.build)

    def release(self, round: int, whole: Subtotal) -> Estimate:
        total = whole.floats(self.server.compressor.dim)
        return self.server.averaged(total, whole.reports, whole.dropped)


@dataclass(frozen=True)
class _ReportChecker:
    build: Callable[[], Compressor]  # a user's own may not survive the way to a worker

    @cached_property
    def _compressor(self) -> Compressor:
        return self.build()

    def __call__(self, round: int, part: Contribution) -> Subtotal:
        codec = self._compressor.for_round(round)
        if len(part.payload) != payload_size(part.clients, codec.bits):
            return UNSOUND
        try:
            return (
                Subtotal(_decoded(codec, [part]), 1, part.clients) if part.clients else Subtotal()
            )
        except PayloadError:
            return UNSOUND


def _decoded(codec: Compressor, parts: Sequence[Contribution]) -> Any:
    """The sum. Payloads whose reports follow on from each other are decoded in one call."""
    stretches: list[list[Contribution]] = []
    for part in parts:
        last = stretches[-1][-1] if stretches else None
        if last and (not has_report_coins(codec) or last.first + last.clients == part.first):
            stretches[-1].append(part)
        else:
            stretches.append([part])
    total = np.zeros(codec.dim)
    for stretch in stretches:
        counts = [part.clients for part in stretch]
        payload = join([part.payload for part in stretch], counts, codec.bits)
        total += at_report(codec, stretch[0].first).decode_sum(payload, sum(counts))
    return total


def _decodes(codec: Compressor, part: Contribution) -> bool:
    try:
        _decoded(codec, [part])
    except PayloadError:
        return False
    return True


@dataclass(frozen=True)
class ReportingPlan(PrivacyPlan):
    reports: ReportPlan

    def compressor_encoding(self, trust: str, key: Key, **others: Any) -> Encoding:
        return Encoding.planned(
            trust=trust,
            mechanism=self.privacy.mechanism,
            clip=self.clip,
            epsilon=float(self.reports.epsilon_per_report),
            delta=float(self.reports.delta_per_report),
            frame_seed=key.public_seed("frame"),
            options=dict(self.reports.options),
            **others,
        )

    def builder(self, key: Key) -> Callable[[], Compressor]:
        return partial(self.encoding(key).compressor, self.shape.dim)

    def one_pass_server(self, key: Key) -> ReportServer:
        return ReportServer(self.builder(key)(), self.clip)

    def server(self, key: Key) -> ServerSide:
        server = self.one_pass_server(key)
        return _NodeByNode(server, self.builder(key)) if self.has_large_rounds else server

    @property
    def has_large_rounds(self) -> bool:
        sums = 4 * self.shape.dim * self.shape.nodes
        return super().has_large_rounds and self.round_bytes >= sums

    @property
    def needs_the_mean(self) -> None:
        return None

    @property
    def bits_per_report(self) -> int:
        return self.reports.bits

    @property
    def round_bytes(self) -> int:
        return payload_size(round(self.sampler.expected_cohort), self.reports.bits)

    @property
    def largest_reply(self) -> int:
        return payload_size(self.sampler.largest_cohort, self.reports.bits)

    @property
    def noise_to_signal(self) -> float:
        shape = self.shape
        variance = self.reports.error * shape.dim / (shape.rounds * self.sampler.expected_cohort)
        return math.sqrt(variance) / max(abs(self.reports.gain), 1e-12)

    def figures(self) -> dict[str, Any]:
        return {
            "epsilon_per_report": self.reports.epsilon_per_report,
            "delta_per_report": self.reports.delta_per_report,
            "options": dict(self.reports.options),
            **({"report_coins": True} if self.reports.report_coins else {}),
        }

    def caveats(self) -> list[str]:
        if plugins.is_reference(self.privacy.mechanism):
            return ["ε is the custom compressor's own claim: check it with `fedpriv audit`."]
        return [rounding.CAVEAT] * getattr(self.reports.compressor(0), "continuous", False)

    def preview(self) -> dict[str, Any]:
        variance = self.reports.error * self.shape.dim / round(self.sampler.expected_cohort)
        per_report = self.reports.epsilon_per_report
        return {"epsilon_per_report": per_report, "noise_per_round": variance**0.5}

    def view(self, key: Key) -> View:
        return ReportView(lambda: self.encoding(key).compressor(self.shape.dim))

    def remedy(self) -> str:
        if self.sampler.turns_after(self.shape.rounds) > 1:
            return (
                "Each client splits its ε over several reports: lower training.rounds or "
                "training.clients_per_round until it sends one, or raise data.clients"
            )
        sent = self.shape.rounds * self.sampler.expected_cohort
        needed = float(f"{4 * self.noise_to_signal**2 * sent:.2g}")
        return (
            f"Raise data.clients and training.clients_per_round to about {needed:,.0f} reports "
            "in all, or raise privacy.epsilon"
        )
