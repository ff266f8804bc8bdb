"""The frozen plan: clipping, sampling, mechanism and horizon, checked before any work starts."""

import math
from dataclasses import dataclass

from fedpriv.compressors.registry import LOCAL_MECHANISMS, is_local
from fedpriv.compressors.report_plan import ReportPlan
from fedpriv.config import Config
from fedpriv.errors import unknown
from fedpriv.learning.optimizers import ServerOptimizer
from fedpriv.noise.noise_plan import CENTRAL_MECHANISMS, NoisePlan
from fedpriv.noise.sampling import Sampler, expected_cohort, make_sampler, separation
from fedpriv.numerics.randomness import Key
from fedpriv.wire import Encoding, Guarantee, LocalTraining, Terms, Trust


@dataclass(frozen=True)
class Plan:
    """What is accounted is what runs: the strategy, sampler and requests all come from here."""

    config: Config
    clients: int
    clients_per_round: int
    rounds: int
    dim: int
    nodes: int
    reports: ReportPlan | None = None  # under local DP
    noise: NoisePlan | None = None  # under central DP

    @property
    def trust(self) -> Trust:
        return trust_of(self.config.privacy.mechanism)

    @property
    def sampling(self) -> str:
        return self.config.privacy.sampling or "fixed"

    @property
    def secret_schedule(self) -> bool:
        """Amplification holds only while nobody learns who took part when, or how many."""
        return self.sampling != "fixed"

    @property
    def expected_cohort(self) -> float:
        return expected_cohort(self.sampling, self.clients, self.clients_per_round)

    @property
    def bits_per_report(self) -> int:
        return self.reports.bits if self.reports else 32 * self.dim

    def reports_after(self, round: int) -> int:
        """The most times that any client has taken part by the end of `round`."""
        if self.sampling == "poisson":
            return round
        if self.sampling == "balls-in-bins":
            return -(-round // separation(self.clients, self.clients_per_round))
        return -(-round * self.clients_per_round // self.clients)

    def epsilon_after(self, round: int) -> float | None:
        if self.reports:
            return self.reports.epsilon_after(self.reports_after(round))
        return self.noise.epsilon_after(round) if self.noise else None

    @property
    def guarantee(self) -> Guarantee | None:
        budget = self.reports or self.noise
        if budget is None:
            return None
        reports = self.reports_after(self.rounds)
        return Guarantee(epsilon=float(budget.epsilon), delta=float(budget.delta), reports=reports)

    @property
    def noise_to_signal(self) -> float:
        """The norm of the noise that the run adds up, over the most that its updates can add up."""
        if self.reports:
            variance = self.reports.error * self.dim / (self.rounds * self.clients_per_round)
            return math.sqrt(variance) / max(abs(self.reports.gain), 1e-12)
        if self.noise:
            # `rmse` averages over rounds; the last model's error is about √2 times as large.
            damping = 1 - (self.config.training.momentum or 0) * is_sgd(self.config)
            total = self.noise.rmse * math.sqrt(2 * self.dim) * damping
            return total / (self.rounds * self.expected_cohort)
        return 0.0

    def sampler(self, key: Key) -> Sampler:
        return make_sampler(
            self.sampling,
            clients=self.clients,
            clients_per_round=self.clients_per_round,
            rounds=self.rounds,
            key=key.derive("schedule"),
        )

    def optimizer(self) -> ServerOptimizer:
        training = self.config.training
        assert training.learning_rate is not None
        return ServerOptimizer(
            self.rounds,
            training.learning_rate,
            training.optimizer,
            training.momentum or 0.0,
            training.weight_decay,
            training.schedule,
            training.warmup_rounds,
        )

    def terms(self, key: Key) -> Terms:
        """What nodes are told. Its run id and frame seed reveal nothing of `key`."""
        privacy, training = self.config.privacy, self.config.training
        encoding = Encoding(trust=self.trust, mechanism=privacy.mechanism, clip=privacy.clip)
        if self.reports:
            encoding = encoding.model_copy(
                update={
                    "epsilon": float(self.reports.epsilon_per_report),
                    "delta": float(self.reports.delta_per_report),
                    "frame_seed": key.public_seed("frame"),
                    "options": dict(self.reports.options),
                }
            )
        return Terms(
            run=f"{key.public_seed('run'):016x}",
            encoding=encoding,
            training=LocalTraining(
                model=self.config.model.name,
                model_options=self.config.model.options,
                local_steps=training.local_steps,
                local_learning_rate=training.local_learning_rate,
                batch_size=training.batch_size or 1,
            ),
            guarantee=self.guarantee,
        )


def trust_of(mechanism: str) -> Trust:
    if mechanism == "none":
        return "none"
    if mechanism in CENTRAL_MECHANISMS:
        return "central"
    if is_local(mechanism):
        return "local"
    raise unknown("mechanism", mechanism, [*LOCAL_MECHANISMS, *CENTRAL_MECHANISMS, "none"])


def is_sgd(config: Config) -> bool:
    return config.training.optimizer == "sgd"
