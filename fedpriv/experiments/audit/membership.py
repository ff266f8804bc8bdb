"""A membership attack on a trained model: can it tell those who trained it from those who did not?

The attacker holds a person's rows and the model. Under (ε, δ)-DP, an attack that wrongly accuses a
share α of outsiders finds at most min(e^ε·α + δ, 1 − (1 − δ − α)/e^ε) of the members (Kairouz, Oh
and Viswanath, arXiv 1311.0776).
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import auc, roc_curve

from fedpriv.compressors.channels import Floats
from fedpriv.compressors.protocol import real_number
from fedpriv.config import BUILT_IN_DATA
from fedpriv.data.clients.client_data import ClientData
from fedpriv.data.examples import Examples
from fedpriv.errors import InputError, whole_number
from fedpriv.experiments.audit.evidence import threshold_bound
from fedpriv.numerics.randomness import Key
from fedpriv.runs.folder import RunFolder
from fedpriv.server.reloading import check_unchanged, reloaded
from fedpriv.server.task import Task
from fedpriv.tasks.metrics import by_row
from fedpriv.tasks.objectives import objective_for

_FEWEST = 30
FALSE_RATES = (0.001, 0.01, 0.1)


@dataclass(frozen=True)
class MembershipAttack:
    """Its ROC curve: the share of members that it finds, for each share of outsiders accused."""

    name: str
    auc: float
    false_rates: list[float]
    true_rates: list[float]

    def found_at(self, false_rate: float) -> float:
        return self.true_rates[int(np.searchsorted(self.false_rates, false_rate, "right")) - 1]


@dataclass(frozen=True)
class MembershipAudit:
    """`people` members meet as many outsiders. Unless they are `alike`, nothing can be refuted."""

    epsilon_claimed: float | None
    delta: float
    public: bool
    people: int
    alike: bool
    attacks: list[MembershipAttack]
    epsilon_lower_bound: float
    confidence: float

    @property
    def passed(self) -> bool:
        claim = math.inf if self.epsilon_claimed is None else self.epsilon_claimed
        return not self.alike or self.epsilon_lower_bound <= claim

    def most_found(self, false_rates: Any) -> Floats:
        """The bound that the claim puts on any attack's curve."""
        rates = np.asarray(false_rates, float)
        if self.epsilon_claimed is None:
            return np.ones_like(rates)
        factor = math.exp(min(self.epsilon_claimed, 700))
        most = np.minimum(factor * rates + self.delta, 1 - (1 - self.delta - rates) / factor)
        return np.asarray(most.clip(max=1))


def audit_membership(
    run_dir: Path, *, trials: int = 50_000, confidence: float = 0.999, seed: int = 0
) -> MembershipAudit:
    """Members are training clients, and outsiders test clients: `trials` of each at most."""
    trials = whole_number("trials", trials, _FEWEST, 10**8)
    risk = 1 - real_number("confidence", confidence, 0.5, 1 - 1e-12)
    folder = RunFolder(run_dir)
    config, summary = folder.as_begun(folder.read_config()), folder.read_summary()
    task, clients = reloaded(config, folder, "Train it from a config, with model.name")
    rng = Key.from_seed(seed).generator("membership")
    groups = _members_and_outsiders(clients, task.test, trials, rng)
    at_start = _losses(task, groups)
    folder.read_weights(task.model)
    check_unchanged(folder, task, summary)

    scores = _scores(_losses(task, groups), at_start, groups)
    people = groups[0].population or 0
    is_member = np.arange(2 * people) < people
    claim = summary["privacy"] if task.coverage.of_people else {}
    delta = claim.get("delta") or 0.0
    data = config.data
    own_split = data.test is None and data.dataset in BUILT_IN_DATA
    return MembershipAudit(
        claim.get("epsilon"),
        delta,
        config.public,
        people,
        task.coverage.of_people and (isinstance(data.test, float) or own_split),
        [_attack(name, values, is_member) for name, values in scores.items()],
        threshold_bound(list(scores.values()), is_member, risk, delta, "").epsilon,
        confidence,
    )


def _members_and_outsiders(
    train: ClientData, test: Examples, most: int, rng: np.random.Generator
) -> tuple[Examples, Examples]:
    """As many of each, numbered in a random order. They differ in nothing but having trained."""
    ids = np.arange(len(test)) if test.clients is None else test.clients
    names, whose = np.unique(ids, return_inverse=True)
    people = min(most, train.clients, len(names))
    if people < _FEWEST:
        raise InputError(
            f"a membership attack needs {_FEWEST} training and {_FEWEST} test clients, and this "
            f"run has {train.clients:,} and {len(names):,}. Train with more, or raise data.test"
        )
    whose = rng.permutation(len(names))[whose]
    outsiders = replace(test, clients=whose, population=people).take(np.flatnonzero(whose < people))

    chosen = rng.choice(train.clients, people, replace=False)
    sizes = train.partition.sizes(chosen)
    if len(names) == len(test):  # a mean of several rows would stand out by its small spread
        sizes = sizes.clip(max=1)
    whose = np.repeat(np.arange(people), sizes)
    places = np.arange(len(whose)) - np.repeat(sizes.cumsum() - sizes, sizes)
    members = train.examples.take(train.partition.rows(chosen[whose], places[:, None]).ravel())
    return replace(members, clients=whose, population=people).labelled(), outsiders


def _losses(task: Task, groups: tuple[Examples, Examples]) -> Floats:
    objective = objective_for(task.schema, task.config.model.loss)
    found = [by_row(task.model, task.schema, group, objective)["loss"] for group in groups]
    return np.asarray(np.nan_to_num(np.concatenate(found), nan=1e30), float).clip(-1e30, 1e30)


def _scores(
    losses: Floats, at_start: Floats, groups: tuple[Examples, Examples]
) -> dict[str, Floats]:
    """Each attack's score for each person: the higher, the likelier a member."""
    members, outsiders = groups
    assert members.clients is not None and outsiders.clients is not None and members.population
    by_rows = {"low loss": -losses, "loss that fell in training": at_start - losses}
    targets = np.concatenate([members.targets, outsiders.targets])
    if targets.ndim == 1 and targets.dtype.kind == "i":
        ranks = by_rows["low loss for its class"] = np.empty(len(losses))
        for own in (targets == label for label in np.unique(targets)):
            ranks[own] = (rankdata(-losses[own]) - 0.5) / own.sum()
    whose = np.concatenate([members.clients, outsiders.clients + members.population])
    rows = np.bincount(whose, minlength=2 * members.population)
    # A member without a usable row trained nothing, and is never accused.
    return {
        name: np.where(rows, np.bincount(whose, values, len(rows)) / rows.clip(1), values.min() - 1)
        for name, values in by_rows.items()
    }


def _attack(name: str, scores: Floats, is_member: Any) -> MembershipAttack:
    false_rates, true_rates, _ = roc_curve(is_member, scores, drop_intermediate=False)
    area = float(auc(false_rates, true_rates))
    return MembershipAttack(name, area, false_rates.tolist(), true_rates.tolist())
