"""Versioned requests and replies, as the flat records that a Flower message carries."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedpriv.compressors.protocol import Compressor
from fedpriv.compressors.registry import make_compressor
from fedpriv.config import CLIP_RANGE, Norm
from fedpriv.data.augmentation import Augmentation
from fedpriv.errors import PayloadError
from fedpriv.learning.algorithms import ClientAlgorithm, LocalEpochs, LocalSteps, most_examples

VERSION = 1
# Where a Flower message keeps the weights, and our request or reply.
WEIGHTS_KEY = "arrays"
RECORD_KEY = "fedpriv"
# Only a simulation's nodes send this record.
DIAGNOSTICS_KEY = "diagnostics"

Record = dict[str, Any]


class Checked(BaseModel):
    """Read from a peer that may be hostile: unknown fields and odd values are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            field = str(error.errors()[0]["loc"][0])[:40]
            raise PayloadError(f"the request's plan has a bad or missing {field!r}") from None


def left_out_unless_set(default: Any = None, **rules: Any) -> Any:
    """A field added since version 1. Ledgers hash the terms, and peers refuse unknown fields."""
    return Field(default=default, exclude_if=lambda value: value == default, **rules)


class Encoding(Checked):
    """What becomes of a client's update: one private report, or part of a sum of clipped ones.

    `epsilon` and `delta` are per report. A node builds the compressor from these fields and reads
    the cost from what it built. `details` is whatever else its trust model needs to know.
    """

    trust: Annotated[str, Field(max_length=200)]
    mechanism: str
    clip: Norm
    epsilon: Annotated[float, Field(ge=0)] = 0.0
    delta: Annotated[float, Field(ge=0, lt=1)] = 0.0
    frame_seed: Annotated[int, Field(ge=0)] = 0
    options: dict[str, Any] = {}
    sampling: str | None = left_out_unless_set(max_length=200)
    honest_nodes: int | None = left_out_unless_set(ge=1)
    details: dict[str, Any] = left_out_unless_set({})

    def compressor(self, dim: int) -> Compressor:
        return make_compressor(
            self.mechanism,
            dim=dim,
            epsilon=self.epsilon,
            delta=self.delta,
            seed=self.frame_seed,
            **self.options,
        )


class LocalTraining(Checked):
    """How a client computes its update. The bounds cap the work for one client."""

    model: str
    model_options: dict[str, Any] = {}
    local_steps: Annotated[int, Field(ge=1, le=1000)] = 1
    local_learning_rate: Annotated[float, Field(gt=0)] = 0.01
    batch_size: Annotated[int, Field(ge=1, le=4096)] = 1
    local_epochs: int | None = left_out_unless_set(ge=1, le=1000)
    max_examples: int | None = left_out_unless_set(ge=1)
    local_momentum: float = left_out_unless_set(0.0, ge=0, lt=1)
    proximal: float = left_out_unless_set(0.0, ge=0)
    loss: str | None = left_out_unless_set(max_length=200)
    dropout: bool = left_out_unless_set(False)
    adaptive_clip: bool = left_out_unless_set(False)
    augment_rotation: float = left_out_unless_set(0.0, ge=0, le=180)
    augment_shift: float = left_out_unless_set(0.0, ge=0, lt=1)
    augment_flip: bool = left_out_unless_set(False)
    augment_erase: float = left_out_unless_set(0.0, ge=0, le=1)

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.local_epochs:
            most = most_examples(self.local_epochs, self.batch_size)
            if self.local_steps > 1 or not 0 < (self.max_examples or 0) <= most:
                raise ValueError("local epochs take no local steps, and a bound on the examples")
        return self

    def length(self, weights: int) -> int:
        """Of a client's vector: its update, and its vote on an adaptive clip."""
        return weights + self.adaptive_clip

    def augmentation(self) -> Augmentation:
        return Augmentation(
            self.augment_rotation, self.augment_shift, self.augment_flip, self.augment_erase
        )

    def algorithm(self) -> ClientAlgorithm:
        common: dict[str, Any] = {
            "batch_size": min(self.batch_size, self.max_examples or self.batch_size),
            "rate": self.local_learning_rate,
            "momentum": self.local_momentum,
            "proximal": self.proximal,
            "dropout": self.dropout,
        }
        if self.local_epochs and self.max_examples:
            return LocalEpochs(epochs=self.local_epochs, max_examples=self.max_examples, **common)
        return LocalSteps(steps=self.local_steps, **common)


class Guarantee(Checked):
    """What the whole run costs a client, who takes part at most `reports` times."""

    epsilon: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(ge=0, lt=1)]
    reports: Annotated[int, Field(ge=1)]


class Terms(Checked):
    """The part of a request that is the same in every round of a run."""

    run: Annotated[str, Field(max_length=64)]
    encoding: Encoding
    training: LocalTraining | None = None  # None where the node runs its own training code
    guarantee: Guarantee | None = None
    trained: list[str] | None = left_out_unless_set()  # the arrays that change, if not all do


@dataclass(frozen=True)
class Request:
    """Asks a node for one round's work from some of its clients, named by their slots on it.

    Without `slots` the node chooses. `first` is the number of its first report in the round, which
    public coins follow. `node` tells a simulation's worker which node it stands in for.
    `clip` is the round's, where that adapts.
    """

    terms: Terms
    round: int
    slots: NDArray[np.int64] | None
    first: int = 0
    node: int = 0
    clip: float | None = None

    @property
    def named(self) -> NDArray[np.int64]:
        if self.slots is None:
            raise PayloadError("under this trust model a request must name its clients")
        return self.slots

    def digest(self, prefix: bytes, weights: NDArray[np.float32]) -> bytes:
        """Identifies all that an answer depends on, but the round and the node's own data."""
        digest = hashlib.sha256(prefix + self.terms.model_dump_json().encode() + weights.tobytes())
        digest.update(b"" if self.slots is None else self.slots.tobytes())
        digest.update(f"first {self.first}".encode() if self.first else b"")
        digest.update(f"clip {self.clip!r}".encode() if self.clip else b"")
        return digest.digest()

    def to_record(self) -> Record:
        record: Record = {
            "version": VERSION,
            "terms": self.terms.model_dump_json(),
            "round": self.round,
        }
        if self.slots is not None:
            record["slots"] = self.slots.astype("<u4").tobytes()
        numbers = {"first": self.first, "node": self.node, "clip": self.clip}
        return record | {name: number for name, number in numbers.items() if number}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Request":
        optional = {"slots": bytes, "first": int, "node": int, "clip": float}
        _check_fields(record, {"terms": str, "round": int}, optional)
        try:
            terms = Terms.model_validate_json(record["terms"])
            slots = np.frombuffer(record.get("slots", b""), "<u4").astype(np.int64)
        except (ValidationError, ValueError):
            raise PayloadError("the request's terms or clients are malformed") from None
        if record["round"] < 1 or np.any(np.diff(slots) <= 0):
            raise PayloadError("a request needs a round from 1, and rising client slots")
        if not CLIP_RANGE[0] <= record.get("clip", 1) <= CLIP_RANGE[1]:
            raise PayloadError("the request's clip is out of range")
        named = slots if "slots" in record else None
        numbers = {name: record[name] for name in ("first", "node", "clip") if name in record}
        return cls(terms, record["round"], named, **numbers)


@dataclass(frozen=True)
class Reply:
    """Packed reports in order, or a sum. `reports` is set where the server cannot know it."""

    round: int
    payload: bytes
    reports: int | None = None

    def to_record(self) -> Record:
        record: Record = {"version": VERSION, "round": self.round, "payload": self.payload}
        return record if self.reports is None else record | {"reports": self.reports}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Reply":
        _check_fields(record, {"round": int, "payload": bytes}, {"reports": int})
        return cls(record["round"], record["payload"], record.get("reports"))


def _check_fields(
    record: Mapping[str, Any], required: dict[str, type], optional: dict[str, type]
) -> None:
    if record.get("version") != VERSION:
        raise PayloadError(f"the message is not of wire version {VERSION}: use one fedpriv release")
    types = {"version": int, **required, **optional}
    if not required.keys() <= set(record) or any(
        type(value) is not types.get(name) for name, value in record.items()
    ):
        raise PayloadError(f"the message must hold exactly: version, {', '.join(required)}")
    if any(types[name] is int and not 0 <= record.get(name, 0) < 2**40 for name in optional):
        raise PayloadError("a count in the message is out of range")


def flatten(arrays: Iterable[NDArray[Any]]) -> NDArray[np.float32]:
    """The floating-point arrays as one vector. Integer ones, such as counters, are not trained."""
    floats = [array.ravel() for array in arrays if array.dtype.kind == "f"]
    return np.concatenate([*floats, np.empty(0, np.float32)], dtype=np.float32)
