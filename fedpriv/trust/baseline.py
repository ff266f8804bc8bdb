"""A user's compressor that claims no privacy, such as top-k, as a baseline for the private ones.

It is in no table of trust models, and no owner's policy can name it, so only a simulation runs it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedpriv.compressors.custom import probe
from fedpriv.compressors.protocol import Compressor, has_report_coins
from fedpriv.compressors.registry import make_baseline, used_options
from fedpriv.compressors.report_plan import ReportPlan
from fedpriv.config import CLIP_RANGE, PrivacyConfig
from fedpriv.errors import InputError
from fedpriv.noise.noise_plan import NoisePlan
from fedpriv.numerics.randomness import Key
from fedpriv.trust import reporting
from fedpriv.trust.seams import Membership, NodeSide, Price, PrivacyPlan, Sizes, Train, TrustModel
from fedpriv.wire import Encoding, Reply, Request


def _compressor(encoding: Encoding, dim: int) -> Compressor:
    return make_baseline(encoding.mechanism, dim, encoding.frame_seed, encoding.options)


class _Plan(reporting.ReportingPlan):
    @property
    def guarantee(self) -> None:
        return None

    def epsilon_after(self, round: int) -> None:
        return None

    def encoding(self, key: Key) -> Encoding:
        return self.compressor_encoding(f"{__name__}:BASELINE", key)

    def builder(self, key: Key) -> Callable[[], Compressor]:
        return partial(_compressor, self.encoding(key), self.shape.dim)

    def figures(self) -> dict[str, Any]:
        return super().figures() | {"epsilon_per_report": None, "delta_per_report": None}

    def caveats(self) -> list[str]:
        return ["This run has no privacy: its compressor claims none."]

    def preview(self) -> dict[str, Any]:
        return {}

    def remedy(self) -> str:
        return "Raise training.clients_per_round, or compress less"


def _plan(privacy: PrivacyConfig, shape: Sizes, stored: NoisePlan | None) -> PrivacyPlan:
    name, sampler = privacy.mechanism, shape.sampler(privacy.sampling)
    if privacy.clip == CLIP_RANGE[1]:
        raise InputError(
            f'privacy.clip is "none", but {name} takes updates in units of the clip. Set it to a '
            "number above the norm of any update"
        )
    options = used_options(name, reporting.compressor_options(privacy))
    codec = make_baseline(name, shape.dim, 0, options)
    error, gain = probe(name, codec)
    reports = ReportPlan(
        mechanism=name,
        dim=shape.dim,
        reports_per_client=sampler.turns_after(shape.rounds),
        epsilon_per_report=0.0,
        delta_per_report=0.0,
        options=options,
        bits=codec.bits,
        epsilon=math.inf,
        delta=0.0,
        composition="basic",
        error=error,
        gain=gain,
        report_coins=has_report_coins(codec.for_round(1)),
    )
    return _Plan(privacy, shape, sampler, reports)


@dataclass(frozen=True)
class _Node(NodeSide):
    codec: Compressor

    def price(self, clients: int) -> Price:
        return Price(math.inf, 0.0, "replacement")

    def answer(self, request: Request, train: Train, membership: Membership | None) -> Reply:
        return Reply(request.round, reporting.encoded(self.codec, request, train, request.named))


BASELINE = TrustModel(
    name="none",
    adjacency=None,
    takes=reporting.is_compressor,
    keys=frozenset({"epsilon", "delta"}),  # for the survey and the tests of private rows
    plan=_plan,
    accept=lambda terms, dim, peers: _Node(_compressor(terms.encoding, dim)),
)
