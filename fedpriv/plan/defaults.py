"""From a config to its plan: the defaults filled in, the budget calibrated, and the warnings."""

import math
from dataclasses import replace

from fedpriv.compressors.report_plan import ReportPlan, plan_reports
from fedpriv.config import Config
from fedpriv.data.examples import Schema
from fedpriv.errors import InputError, notice
from fedpriv.noise.noise_plan import NoisePlan, plan_noise
from fedpriv.noise.sampling import separation
from fedpriv.plan.frozen import Plan, is_sgd, trust_of
from fedpriv.wire import Trust

_MOST_CLIENTS = 2**32 - 1
_DEFAULT_PASSES = 5
# How far, in norm, the default learning rate expects the weights to have to move.
_DISTANCE = 8.0
_ADAM_RATE = 0.02
# Tables are badly conditioned, which momentum suits. These distances are multiples of the above.
_TABLE_MOMENTUM = 0.8
_TABLE_DISTANCES = {"classification": 2.0, "regression": 0.5}
# Values that a node should compute in a round, for its message to be worth sending.
_WORK_PER_NODE = 1.5e7
_MOST_NODES = 64
_UNUSED_KEYS: dict[Trust, tuple[str, ...]] = {
    "local": ("bands", "sampling", "noise_memory_mb"),
    "central": ("value_bits", "epsilon_per_report"),
    "none": (
        *("epsilon", "epsilon_per_report", "delta", "value_bits"),
        *("bands", "sampling", "noise_memory_mb"),
    ),
}


def make_plan(
    config: Config,
    *,
    clients: int,
    dim: int,
    schema: Schema | None = None,
    noise: NoisePlan | None = None,
    warn: bool = True,
) -> Plan:
    """Plan for `clients` training clients. A resumed run passes the `noise` that it began with."""
    trust = trust_of(config.privacy.mechanism)
    if schema and schema.curvature and is_sgd(config) and config.training.momentum is None:
        config = config.replace({"training.momentum": _TABLE_MOMENTUM})
    config = _with_schedule(_with_privacy(config, trust, clients), trust, clients)
    rounds, asked = config.training.rounds, config.training.clients_per_round
    assert rounds is not None and asked is not None
    # Where validation took clients, rounds shrink alike, so that nobody reports more often.
    cohort = max(1, asked * clients // max(clients, config.data.clients or 0))
    nodes = config.data.nodes or _default_nodes(cohort, dim * (4 if trust == "local" else 1))
    plan = Plan(config, clients, cohort, rounds, dim, min(nodes, clients))
    if trust == "local":
        plan = replace(plan, reports=_plan_reports(plan))
    if trust == "central":
        plan = replace(plan, noise=noise or _plan_noise(plan))
    filled = {"data.nodes": plan.nodes, "training.learning_rate": _learning_rate(plan, schema)}
    plan = replace(plan, config=config.replace(filled))
    if warn:
        _warn_if_swamped(plan)
    return plan


def _with_privacy(config: Config, trust: Trust, clients: int) -> Config:
    privacy = config.privacy
    filled: dict[str, object] = {}
    for name in _UNUSED_KEYS[trust]:
        if getattr(privacy, name) is not None:
            notice(f"privacy.{name} is ignored: {privacy.mechanism} does not use it")
            filled[f"privacy.{name}"] = None
    has_epsilon = privacy.epsilon or (trust == "local" and privacy.epsilon_per_report)
    if trust != "none" and not has_epsilon:
        raise InputError("privacy.epsilon is not set: give each client's budget for the whole run")
    if trust == "central" or privacy.mechanism == "gaussian-local":
        if privacy.delta == 0:
            raise InputError(f"{privacy.mechanism} needs privacy.delta above 0, such as 1e-5")
        filled["privacy.delta"] = privacy.delta or float(f"1e-{max(5, len(str(clients - 1)) + 1)}")
    if trust == "central":
        filled["privacy.sampling"] = privacy.sampling or "fixed"
    return config.replace(filled)


def _with_schedule(config: Config, trust: Trust, clients: int) -> Config:
    training = config.training
    population = max(clients, config.data.clients or 0)
    if population > _MOST_CLIENTS:
        raise InputError(f"data.clients is {population:,}: use at most {_MOST_CLIENTS:,}")
    # Local DP does best with one report a client; central DP can afford several passes.
    visits = population * (1 if trust == "local" else _DEFAULT_PASSES)
    rounds, cohort = training.rounds, training.clients_per_round
    if cohort is None:
        cohort = max(1, min(population, visits // (rounds or (50 if trust == "local" else 100))))
    if cohort > population:
        raise InputError(
            f"training.clients_per_round is {cohort:,}, but there are only {population:,} "
            "training clients. Lower it, or add clients"
        )
    rounds = rounds or max(1, visits // cohort)
    if training.warmup_rounds >= rounds:
        raise InputError(f"training.warmup_rounds must be below the run's {rounds} rounds")
    momentum = training.momentum
    return config.replace(
        {
            "training.rounds": rounds,
            "training.clients_per_round": cohort,
            "training.momentum": (0.0 if is_sgd(config) else 0.9) if momentum is None else momentum,
            "training.eval_every": training.eval_every or max(1, rounds // 10),
        }
    )


def _default_nodes(cohort: int, work_per_client: int) -> int:
    """A power of two, so that common core counts divide it. It never depends on the machine."""
    worthwhile = max(2.0, min(_MOST_NODES, cohort * work_per_client / _WORK_PER_NODE))
    return int(min(cohort, 2 ** int(math.log2(worthwhile))))


def _plan_reports(plan: Plan) -> ReportPlan:
    privacy = plan.config.privacy
    return plan_reports(
        privacy.mechanism,
        dim=plan.dim,
        reports_per_client=plan.reports_after(plan.rounds),
        epsilon=privacy.epsilon,
        epsilon_per_report=privacy.epsilon_per_report,
        delta=privacy.delta or 0.0,
        value_bits=privacy.value_bits,
        options=privacy.options,
    )


def _plan_noise(plan: Plan) -> NoisePlan:
    privacy, training = plan.config.privacy, plan.config.training
    assert privacy.epsilon and privacy.delta
    if training.weight_decay and training.learning_rate is None:
        raise InputError("under central DP, weight decay needs training.learning_rate: set it")
    momentum, decay = training.momentum or 0.0, _decay(plan.config, training.learning_rate or 0)
    if not is_sgd(plan.config):
        momentum, decay = 0.0, 1.0
    constant = training.schedule == "constant" and not training.warmup_rounds
    if privacy.mechanism != "dp-sgd" and not (is_sgd(plan.config) and constant):
        notice(
            f"the noise is optimised for another workload: SGD at a constant rate with momentum "
            f"{momentum:g}. The guarantee holds all the same, but rmse does not describe this run"
        )
    if plan.sampling == "balls-in-bins":
        notice("calibrating the noise by sampling, which takes some seconds")
    return plan_noise(
        privacy.mechanism,
        rounds=plan.rounds,
        separation=separation(plan.clients, plan.clients_per_round),
        epsilon=privacy.epsilon,
        delta=privacy.delta,
        sampling=plan.sampling,
        bands=privacy.bands,
        momentum=momentum,
        decay=decay,
        dim=plan.dim,
        memory_mb=privacy.noise_memory_mb,
        options=privacy.options,
    )


def _decay(config: Config, learning_rate: float) -> float:
    decay = 1 - learning_rate * config.training.weight_decay
    if decay <= 0:
        raise InputError("training.learning_rate × weight_decay must be below 1: lower one of them")
    return decay


def _learning_rate(plan: Plan, schema: Schema | None) -> float:
    """By default the step of SGD's classic bound: distance ÷ (noisy gradient norm × √rounds)."""
    training = plan.config.training
    rate = training.learning_rate
    if rate is None and not is_sgd(plan.config):
        rate = _ADAM_RATE
    if rate is None:
        norm = plan.config.privacy.clip * math.hypot(1, plan.noise_to_signal * plan.rounds**0.5)
        momentum = training.momentum or 0
        rate = _DISTANCE * (1 - momentum) / norm / plan.rounds**0.5
        if schema and schema.curvature:
            stable = 1.8 * (1 + momentum) / schema.curvature  # SGD oscillates from a factor of 2
            rate = min(rate * _TABLE_DISTANCES[schema.task], stable)
        rate = float(f"{rate:.2g}")
    _decay(plan.config, rate)
    return rate


def _warn_if_swamped(plan: Plan) -> None:
    ratio = plan.noise_to_signal
    if ratio <= 1:
        return
    if plan.trust == "central":
        remedy = "Raise training.clients_per_round (with data.clients) or privacy.epsilon"
    elif plan.reports_after(plan.rounds) > 1:
        remedy = (
            "Each client splits its ε over several reports: lower training.rounds or "
            "training.clients_per_round until it sends one, or raise data.clients"
        )
    else:
        needed = float(f"{4 * ratio**2 * plan.rounds * plan.clients_per_round:.2g}")
        remedy = (
            f"Raise data.clients and training.clients_per_round to about {needed:,.0f} reports "
            "in all, or raise privacy.epsilon"
        )
    notice(
        f"the noise will swamp the signal: it is {ratio:.3g} times the most that the updates can "
        f"add up to. {remedy}, or choose a smaller model"
    )
