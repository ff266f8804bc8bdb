"""The ways to deal rows out to invented clients, and the one place where their names are known."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv import plugins
from fedpriv.config import DataConfig
from fedpriv.data import store
from fedpriv.data.clients import partitions
from fedpriv.data.clients.own_partition import dealt_by_own_code
from fedpriv.data.clients.partitions import Indices, Listed
from fedpriv.data.examples import Dataset, Schema
from fedpriv.errors import InputError, unknown

_ALPHA = 0.5
_SAMPLED_ROWS = 1000  # that the direction of feature skew is found from
_POWER_STEPS = 20


@dataclass(frozen=True)
class Deck:
    """Shuffled `rows` of a data set's training part. The survey deals before there is one."""

    rows: Indices
    clients: int
    data: DataConfig
    rng: np.random.Generator
    dataset: Dataset | None

    @property
    def alpha(self) -> float:
        return self.data.alpha or _ALPHA

    @property
    def targets(self) -> NDArray[Any]:
        assert self.dataset is not None
        return self.dataset.train.targets


@dataclass(frozen=True)
class Dealer:
    """If it `reads` something of everyone's rows, one person's row can move other people."""

    deal: Callable[[Deck], Listed] = lambda deck: partitions.iid(deck.rows, deck.clients)
    reads: str | None = None
    keys: Mapping[str, Any] = field(default_factory=dict)  # of [data], with their defaults
    lacks: Callable[[Schema], str | None] = lambda schema: None
    counts_clients: bool = False  # it, and not the config, says how many there are


def _dirichlet(deck: Deck) -> Listed:
    labels = deck.targets.clip(min=0)
    return partitions.dirichlet(deck.rows, labels, deck.clients, deck.alpha, deck.rng)


def _shards(deck: Deck) -> Listed:
    each = deck.data.shards_per_client or 1
    if deck.clients * each > len(deck.rows):
        raise InputError(
            f"{deck.clients:,} clients of {each} shards need at least {deck.clients * each:,} "
            f"rows, but there are {len(deck.rows):,}. Set data.clients lower"
        )
    return partitions.shards(deck.rows, deck.targets, deck.clients, each, deck.rng)


def _quantity(deck: Deck) -> Listed:
    return partitions.quantity(deck.rows, deck.clients, deck.alpha, deck.rng)


def _feature_skew(deck: Deck) -> Listed:
    assert deck.dataset is not None
    schema, inputs = deck.dataset.schema, store.take(deck.dataset.train.inputs, deck.rows)
    labels = np.zeros(len(deck.rows), np.int64)
    if not _lacks_classes(schema):
        labels = deck.targets[deck.rows].clip(min=0)

    def flat(stored: NDArray[Any]) -> NDArray[np.float64]:
        rows = schema.prepare(stored).reshape(len(stored), -1)
        return np.asarray(np.nan_to_num(rows), np.float64)

    axis = _leading_axis(flat(inputs[:_SAMPLED_ROWS]), labels[:_SAMPLED_ROWS], deck.rng)
    places = np.concatenate([np.einsum("ij,j", flat(part), axis) for part in store.chunks(inputs)])
    places += deck.alpha * places.std() * deck.rng.standard_normal(len(places))
    return partitions.by_place(deck.rows, labels, places, deck.clients)


def _leading_axis(
    sample: NDArray[np.float64], labels: Indices, rng: np.random.Generator
) -> NDArray[np.float64]:
    """The direction in which rows of one class differ most."""
    for label in np.unique(labels):
        sample[labels == label] -= sample[labels == label].mean(axis=0)
    axis = rng.standard_normal(sample.shape[1])
    for _ in range(_POWER_STEPS):
        # einsum adds in one order, however many threads there are.
        axis = np.einsum("ij,i", sample, np.einsum("ij,j", sample, axis))
        axis /= np.abs(axis).max() or 1
    return np.asarray(axis)


def _own(deck: Deck) -> Listed:
    assert deck.dataset is not None
    return dealt_by_own_code(deck.data, deck.dataset, deck.rows, deck.rng)


def _lacks_classes(schema: Schema) -> str | None:
    return "classes, one a row" if schema.target_shape or not schema.classes else None


def _lacks_order(schema: Schema) -> str | None:
    return "one class or quantity a row" if schema.target_shape else None


def _lacks_numbers(schema: Schema) -> str | None:
    return "inputs that are measured, and not tokens" if schema.integer_inputs else None


_SIZES = dict.fromkeys(("clients", "examples_per_client"))
_SKEWED = _SIZES | {"alpha": _ALPHA}
_DEALERS = {
    "natural": Dealer(),
    "iid": Dealer(keys=_SIZES),
    "resample": Dealer(keys=_SIZES | {"examples_per_client": 1}),
    "dirichlet": Dealer(_dirichlet, "labels", _SKEWED, _lacks_classes),
    "shards": Dealer(_shards, "labels", _SIZES | {"shards_per_client": 2}, _lacks_order),
    "quantity": Dealer(_quantity, None, _SKEWED),
    "feature-skew": Dealer(_feature_skew, "inputs", _SKEWED, _lacks_numbers),
}
_OWN = Dealer(_own, "rows", dict.fromkeys(("clients", "partition_options")), counts_clients=True)
PARTITION_KEYS = tuple(dict.fromkeys(k for one in (*_DEALERS.values(), _OWN) for k in one.keys))


def dealer_for(name: str | None) -> Dealer:
    if name in _DEALERS:
        return _DEALERS[name]
    if plugins.is_reference(name or ""):
        return _OWN
    raise unknown("data.partition", name or "", _DEALERS)
