"""Preprocessing as torch modules, from an export's inputs to those of the model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.data.examples import INPUTS, NamedInput, Schema
from fedpriv.data.schemas import feature_bounds
from fedpriv.data.tables import encoder
from fedpriv.data.tables.bounds import Bounds
from fedpriv.features import pooling
from fedpriv.features.record import PADDING, FeatureRecord
from fedpriv.features.scattering_layer import ScatteringLayer
from fedpriv.runs.export.trained import base_name, code, listed

NUMBERS, CODES = "numbers", "codes"
_TYPES = {"integer": torch.int64, "boolean": torch.bool}


@dataclass(frozen=True)
class Input:
    """`shape` is of one row. Values that are invented for a trial lie from `low` to `high`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    about: str
    low: float | Sequence[float] = 0
    high: float | Sequence[float] = 1

    def invented(self, rows: int, rng: np.random.Generator) -> Tensor:
        values = rng.uniform(self.low, self.high, (rows, *self.shape))
        return torch.tensor(values if self.dtype.is_floating_point else values.round()).to(
            self.dtype
        )


class Front(nn.Module):
    inputs: list[Input]
    outside = ""  # the step that is left to the caller, if any


class Arrays(Front):
    def __init__(self, schema: Schema, name: str = INPUTS, about: str = "") -> None:
        super().__init__()
        by_channel = (-1,) + (1,) * (len(schema.input_shape) - 1)
        self.shift = nn.Buffer(torch.tensor(schema.shift or (0.0,)).view(by_channel))
        self.scale = nn.Buffer(torch.tensor(schema.scale or (1.0,)).view(by_channel))
        centre, radius = float(self.shift.mean()), float(self.scale.mean())
        about = about or "Values in the units of the training data, such as 0 to 255 for pixels"
        about += ", with the channels first" * (len(schema.input_shape) > 2 and name == INPUTS)
        self.inputs = [
            Input(name, schema.input_shape, torch.int64, about)
            if schema.integer_inputs
            else Input(
                name, schema.input_shape, torch.float32, about, centre - radius, centre + radius
            )
        ]

    def forward(self, values: Tensor) -> Tensor:
        if not values.is_floating_point():
            return values
        return (_finite(values) - self.shift) / self.scale


class NamedInputs(Front):
    """Several inputs, which the model's call cuts out of one flat row again."""

    def __init__(self, fields: Sequence[NamedInput]) -> None:
        super().__init__()
        self._fields, self.inputs = fields, []
        for own in fields:
            kind = _TYPES.get(own.kind, torch.float32)
            span = (own.shift - own.scale, own.shift + own.scale) if own.kind == "float" else (0, 1)
            self.inputs.append(Input(own.name, own.shape, kind, "As in the training data", *span))

    def forward(self, *parts: Tensor) -> Tensor:
        scaled = (
            _finite((part.float() - own.shift) / own.scale).reshape(-1, math.prod(own.shape))
            for part, own in zip(parts, self._fields, strict=True)
        )
        return torch.cat(list(scaled), 1)


class Columns(Front):
    """`Encoder`'s arithmetic, on a table's numbers and on the places of its categories."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        bounds = feature_bounds(schema)
        low, high = np.array(list(bounds.ranges.values())).reshape(-1, 2).T
        soft = [name in bounds.scales for name in bounds.ranges]
        hard = zip(
            bounds.ranges, zip(*encoder.centre_and_radius(low, high), strict=True), strict=True
        )
        maps = np.array([bounds.scales.get(name, own) for name, own in hard]).reshape(-1, 2)
        self.centre, self.radius = (nn.Buffer(torch.tensor(own)) for own in maps.T)
        self.soft = nn.Buffer(torch.tensor(soft, dtype=torch.bool))
        self.spans = nn.Buffer(torch.tensor(high > low))
        sizes = [len(values) + bounds.spare for values in bounds.categories.values()]
        self.column = nn.Buffer(torch.tensor(np.repeat(np.arange(len(sizes)), sizes or 0)))
        self.place = nn.Buffer(torch.tensor([place for size in sizes for place in range(size)]))
        self.scaled = Arrays(schema)
        both = (
            Input(
                NUMBERS,
                low.shape,
                torch.float64,
                _of_numbers(bounds),
                *(maps @ [[1, 1], [-1, 1]]).T,
            ),
            Input(
                CODES,
                (len(sizes),),
                torch.int64,
                _of_codes(bounds),
                -1,
                np.subtract(sizes, 1).tolist(),
            ),
        )
        self.inputs = [own for own in both if own.shape[0]]

    def forward(self, *parts: Tensor) -> Tensor:
        encoded = [self._numbers(p) if p.is_floating_point() else self._one_hot(p) for p in parts]
        return self.scaled.forward(torch.cat(encoded, 1))

    def _numbers(self, values: Tensor) -> Tensor:
        scores = ((values - self.centre) / self.radius).clamp(-1e6, 1e6).float()
        softly = encoder.SOFT_SCALE * scores.asinh().clamp(-encoder.FARTHEST, encoder.FARTHEST)
        scaled = torch.where(self.soft, softly, scores.clamp(-1, 1) * self.spans)
        return torch.where(values.isnan(), 0, scaled)

    def _one_hot(self, codes: Tensor) -> Tensor:
        return (codes.index_select(1, self.column) == self.place).float()


def _of_numbers(bounds: Bounds) -> str:
    dates = [name for name in bounds.ranges if name in bounds.dates]
    days = f". {listed(dates)}: in days since 1970 began" if dates else ""
    return f"The columns {listed(bounds.ranges)}, with NaN for a missing cell{days}"


def _of_codes(bounds: Bounds) -> str:
    lists = "; ".join(f"{code(name)}: {listed(own)}" for name, own in bounds.categories.items())
    other = "any other"
    if bounds.spare:
        other = (
            "a missing cell. Any other text gets the list's length, plus the CRC-32 of its "
            f"case-folded UTF-8 modulo {bounds.spare}"
        )
    return f"Each category's place in its list, from 0, or -1 for {other}. The lists are {lists}"


class ScatteringFront(Front):
    def __init__(self, raw: Schema, record: FeatureRecord) -> None:
        super().__init__()
        self._shape, self._mirrored = (1, *raw.input_shape)[-3:], record.mirrored
        self.prepared = Arrays(raw)
        self.layer = ScatteringLayer(
            *self._shape[1:], opponent=bool(record.opponent_colours), balanced=bool(record.balanced)
        )
        self.inputs = [Input(INPUTS, raw.input_shape, torch.uint8, "Bytes, channels first", 0, 255)]
        # `predict` goes by the type that it is given. Here the range says which was meant.
        if not 2 < max(raw.scale, default=0) < 128:
            self.inputs = self.prepared.inputs

    def forward(self, images: Tensor) -> Tensor:
        pixels = self.prepared(images) if images.is_floating_point() else images.float() / 255
        pixels = pixels.reshape(-1, *self._shape)
        features: Tensor = self.layer(pixels)
        if self._mirrored:
            features = torch.group_norm(features + self.layer(pixels.flip(3)), 1)
        return features.half().float()  # as they were stored for training


class Tokens(Front):
    """For a hub model of text, whose own tokenizer gives the inputs."""

    outside = "tokenizer"

    def __init__(self, record: FeatureRecord, length: int) -> None:
        super().__init__()
        steps = f"with {code(record.prefix)} before it, " * bool(record.prefix)
        steps += "in lower case, " * bool(record.lower_case)
        ids = (
            f"The text {steps}from the tokenizer of {base_name(record)}, with `truncation=True, "
            f'padding="max_length", max_length={length}, padding_side="right"`'
        )
        mask = "All ones" if record.hub_model().reads_padding else "From the same call"
        self.inputs = [
            Input("input_ids", (length,), torch.int64, ids, 0, 4),
            _Mask("attention_mask", (length,), torch.int64, mask),
        ]

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask > 0, ids, PADDING)


class _Mask(Input):
    def invented(self, rows: int, rng: np.random.Generator) -> Tensor:
        lengths = rng.integers(min(2, *self.shape), self.shape[0] + 1, (rows, 1))
        return torch.tensor(np.arange(*self.shape) < lengths).long()


class TextFeatures(Tokens):
    def __init__(self, record: FeatureRecord) -> None:
        most = record.hub_model().tokenizer().model_max_length
        super().__init__(record, min(record.max_tokens or most, most))
        self.encoder, self._record = _in_float32(record, images=False), record

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        found = pooling.encoder_of(self.encoder, "text")(input_ids=ids, attention_mask=mask)
        real = (mask > 0) & (mask.cumsum(1) > (self._record.unpooled_tokens or 0))
        return _standardised(pooling.pooled(found, real, self._record.pooling or [pooling.MEAN]))


class Pixels(Front):
    """For a hub model of images. Pillow's resizing has no exact match among tensor operations."""

    outside = "image processor"

    def __init__(self, record: FeatureRecord) -> None:
        super().__init__()
        blank = np.zeros((3, 8, 8), np.uint8)
        shape = record.hub_model().image_preprocessor(record.image_size)(blank).shape
        about = f"An RGB image from the image processor of {base_name(record)}"
        if record.image_size:
            about += ", but resized whole to this square with Pillow's bicubic filter"
        self.inputs = [Input("pixel_values", shape, torch.float32, about, -1, 1)]

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.half().float()  # as they were stored for training


class ImageFeatures(Pixels):
    def __init__(self, record: FeatureRecord) -> None:
        super().__init__(record)
        self.encoder, self._record = _in_float32(record, images=True), record

    def forward(self, pixels: Tensor) -> Tensor:
        poolings, resized = self._record.pooling, bool(self._record.image_size)
        return _standardised(pooling.image_vectors(self.encoder, pixels, poolings, resized=resized))


def _in_float32(record: FeatureRecord, *, images: bool) -> Any:
    return record.model_copy(update={"precision": None}).encoder(images=images)


def _finite(values: Tensor) -> Tensor:
    return torch.where(values.abs() < torch.inf, values, 0)


def _standardised(vectors: Tensor) -> Tensor:
    return functional.layer_norm(vectors, vectors.shape[-1:], eps=1e-12)


def _prepared(schema: Schema, name: str, about: str, outside: str) -> Front:
    front = Arrays(schema, name, about)
    front.outside = outside
    return front


def _windows(schema: Schema, record: FeatureRecord | None) -> Front:
    about = "Token ids, as in training"
    if record and record.sha256:
        about = f"From the tokenizer or chat template of {base_name(record)}"
    elif record and record.characters:
        about = f"0, and then 2 plus each character's place in {code(record.characters)}, or 1"
    elif record:
        about = "0, and then the text's bytes in UTF-8"
    about += ". Fill up the end with 0"
    return _prepared(schema, "input_ids", about, "tokenizer" if record else "")


_OF_TRANSFORM: dict[str, Callable[[Schema, FeatureRecord], Front]] = {
    "scattering": lambda schema, record: ScatteringFront(schema.raw, record),
    "tokens": lambda schema, record: Tokens(record, schema.input_shape[0]),
    "text-encoder": lambda _, record: TextFeatures(record),
    "pixels": lambda _, record: Pixels(record),
    "image-encoder": lambda _, record: ImageFeatures(record),
    "function": lambda schema, record: _prepared(
        schema, "features", f"What {code(record.name)} gives for each example", "own function"
    ),
}


def front_for(schema: Schema, record: FeatureRecord | None) -> Front:
    if schema.form.sequences:
        return _windows(schema, record)
    if record is not None:
        return _OF_TRANSFORM[record.kind](schema, record)
    if schema.fields:
        return NamedInputs(schema.fields)
    return Columns(schema) if schema.columns else Arrays(schema)
