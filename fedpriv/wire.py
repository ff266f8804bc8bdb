"""Versioned requests and replies, as the flat records that a Flower message carries."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedpriv.compressors.protocol import Compressor
from fedpriv.compressors.registry import make_compressor
from fedpriv.errors import PayloadError

VERSION = 1
# Where a Flower message keeps the weights, and our request or reply.
WEIGHTS_KEY = "arrays"
RECORD_KEY = "fedpriv"
# Only a simulation's nodes send this record.
DIAGNOSTICS_KEY = "diagnostics"

Trust = Literal["local", "central", "none"]
Record = dict[str, Any]


class _Checked(BaseModel):
    """Read from a peer that may be hostile: unknown fields and odd values are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Encoding(_Checked):
    """What becomes of a client's update: one private report, or part of a sum of clipped ones.

    `epsilon` and `delta` are per report, under local trust. A node builds the compressor from
    these fields and reads the cost from what it built.
    """

    trust: Trust
    mechanism: str
    clip: Annotated[float, Field(ge=1e-12, le=1e12)]
    epsilon: Annotated[float, Field(ge=0)] = 0.0
    delta: Annotated[float, Field(ge=0, lt=1)] = 0.0
    frame_seed: Annotated[int, Field(ge=0)] = 0
    options: dict[str, Any] = {}

    def compressor(self, dim: int) -> Compressor:
        return make_compressor(
            self.mechanism,
            dim=dim,
            epsilon=self.epsilon,
            delta=self.delta,
            seed=self.frame_seed,
            **self.options,
        )


class LocalTraining(_Checked):
    """How a client computes its update. The bounds cap the work for one client."""

    model: str
    model_options: dict[str, Any] = {}
    local_steps: Annotated[int, Field(ge=1, le=1000)] = 1
    local_learning_rate: Annotated[float, Field(gt=0)] = 0.01
    batch_size: Annotated[int, Field(ge=1, le=4096)] = 1


class Guarantee(_Checked):
    """What the whole run costs a client, who takes part at most `reports` times."""

    epsilon: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(ge=0, lt=1)]
    reports: Annotated[int, Field(ge=1)]


class Terms(_Checked):
    """The part of a request that is the same in every round of a run."""

    run: Annotated[str, Field(max_length=64)]
    encoding: Encoding
    training: LocalTraining | None = None  # None where the node runs its own training code
    guarantee: Guarantee | None = None


@dataclass(frozen=True)
class Request:
    """Asks a node for one round's work from some of its clients, named by their slots on it."""

    terms: Terms
    round: int
    slots: NDArray[np.int64]

    def to_record(self) -> Record:
        return {
            "version": VERSION,
            "terms": self.terms.model_dump_json(),
            "round": self.round,
            "slots": self.slots.astype("<u4").tobytes(),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Request":
        _check_fields(record, {"terms": str, "round": int, "slots": bytes})
        try:
            terms = Terms.model_validate_json(record["terms"])
            slots = np.frombuffer(record["slots"], "<u4").astype(np.int64)
        except (ValidationError, ValueError):
            raise PayloadError("the request's terms or clients are malformed") from None
        if record["round"] < 1 or np.any(np.diff(slots) <= 0):
            raise PayloadError("a request needs a round from 1, and rising client slots")
        return cls(terms, record["round"], slots)


@dataclass(frozen=True)
class Reply:
    """The packed reports of all requested clients in order, or their sum as float32."""

    round: int
    payload: bytes

    def to_record(self) -> Record:
        return {"version": VERSION, "round": self.round, "payload": self.payload}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Reply":
        _check_fields(record, {"round": int, "payload": bytes})
        return cls(record["round"], record["payload"])


def _check_fields(record: Mapping[str, Any], types: dict[str, type]) -> None:
    if record.get("version") != VERSION:
        raise PayloadError(f"the message is not of wire version {VERSION}: use one fedpriv release")
    if set(record) != {"version", *types} or any(
        type(record[name]) is not kind for name, kind in types.items()
    ):
        raise PayloadError(f"the message must hold exactly: version, {', '.join(types)}")


def flatten(arrays: Iterable[NDArray[Any]]) -> NDArray[np.float32]:
    """The floating-point arrays as one vector. Integer ones, such as counters, are not trained."""
    floats = [array.ravel() for array in arrays if array.dtype.kind == "f"]
    return np.concatenate([*floats, np.empty(0, np.float32)], dtype=np.float32)
