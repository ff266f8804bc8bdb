"""The rules for dense layers, embeddings and norms.

A rule takes a `Tape` and then a torch function's arguments, as one client's code gave them. It
returns the function's result, or None to leave that call to `vmap`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.nn import functional

from fedpriv.updates.kernels.image_layers import By, Norm, affine_of, suits_norm
from fedpriv.updates.kernels.products import can_skip, gains, linear_of, quick_linear
from fedpriv.updates.methods.ghost.tape import Tape, Uses
from fedpriv.updates.methods.interception import is_plain_look_up, padding_row


class _QuickLinear(torch.autograd.Function):
    """With weights that take no gradient."""

    @staticmethod
    def forward(context: Any, by: Any, rows: Tensor, weight: Tensor, bias: Any) -> Any:
        context.by, context.weight = by, weight
        return by(rows, weight, bias)

    @staticmethod
    def backward(context: Any, grads: Tensor) -> tuple[None, Tensor, None, None]:
        return None, context.by(grads, context.weight.T), None, None


def _product(tape: Tape, inputs: Tensor, rows: Tensor, matrix: Tensor) -> Callable[..., Any]:
    tokens = tape.tokens
    by_token = tokens is not None and inputs.shape[1:-1] in (tokens.shape[1:], (tokens[0].size,))
    if tokens is not None and by_token and can_skip(rows, matrix):
        return partial(_QuickLinear.apply, partial(linear_of, tokens.ravel()))
    return partial(_QuickLinear.apply, quick_linear) if gains(rows, matrix) else functional.linear


def linear(
    tape: Tape, input: Tensor, weight: Tensor, bias: Tensor | None = None, turned: bool = False
) -> Tensor | None:
    """A `turned` weight is shaped (inputs, outputs)."""
    one_bias = bias is None or bias.shape == weight.shape[turned:][:1]
    if not (input.dim() and weight.dim() == 2 and one_bias and tape.takes(input, weight, bias)):
        return None
    inputs, matrix = tape.stacked(input), tape.shared(weight)
    rows = inputs.reshape(-1, inputs.shape[-1])
    matrix = matrix.T if turned else matrix
    with temporarily_pop_interpreter_stack():
        outputs = _product(tape, inputs, rows, matrix)(rows, matrix, tape.shared(bias))
    seen = rows.detach().unflatten(0, (tape.clients, -1))

    def of_weight(uses: Uses, grads: Tensor) -> None:
        grads = grads.unflatten(0, seen.shape[:2])
        uses.add_factors(*((seen, grads) if turned else (grads, seen)))

    def of_bias(uses: Uses, grads: Tensor) -> None:
        uses.add_formed(grads.unflatten(0, (tape.clients, -1)).sum(1))

    outputs = tape.watch(outputs, (weight, of_weight), (bias, of_bias))
    return tape.dealt(outputs, *inputs.shape[:-1])


def matmul(tape: Tape, input: Tensor, other: Tensor) -> Tensor | None:
    return linear(tape, input, other, turned=True)


def addmm(tape: Tape, input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Tensor | None:
    """GPT-2's dense layers are written so."""
    return None if scales else linear(tape, mat1, mat2, input, turned=True)


def look_up(tape: Tape, tokens: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor | None:
    if not (is_plain_look_up(options) and tape.takes(tokens, weight)):
        return None
    stacked, padding = tape.stacked(tokens), padding_row(weight, options)
    seen = stacked.reshape(tape.clients, -1)

    def of_table(uses: Uses, grads: Tensor) -> None:
        grads = grads.unflatten(0, seen.shape)
        uses.add_look_ups(seen, grads.masked_fill((seen == padding)[..., None], 0))

    rows = tape.watch(functional.embedding(seen.flatten(), tape.shared(weight)), (weight, of_table))
    return tape.each(rows.view(*stacked.shape, -1))


def embedding_bag(tape: Tape, input: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    """For sums and means of bags of one size."""
    unusual = options["offsets"] is not None or options["per_sample_weights"] is not None
    if unusual or options["mode"] == "max" or input.dim() != 2:
        return None
    if (rows := look_up(tape, input, weight, options)) is None:
        return None
    real = (input != padding_row(weight, options))[..., None]
    total = rows.where(real, 0).sum(1)
    return total if options["mode"] == "sum" else total / real.sum(1).clamp(min=1)


def _norm(
    tape: Tape,
    normalise: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    last_axes: int = 0,
) -> Tensor | None:
    """`normalise(inputs, weight, bias)` treats each index of the first axis alone. The weights
    belong to the `last_axes`, or else to the second."""
    if input.dim() <= (last_axes or 1) or not tape.takes(input, weight, bias):
        return None
    inputs = tape.stacked(input).flatten(0, 1)
    outputs, seen = normalise(inputs, tape.shared(weight), tape.shared(bias)), inputs.detach()
    axes = [*range(1, seen.dim() + 1 - last_axes)] if last_axes else [1, *range(3, seen.dim() + 1)]

    def of_bias(uses: Uses, grads: Tensor) -> None:
        uses.add_formed(grads.unflatten(0, (tape.clients, -1)).sum(axes))

    def of_weight(uses: Uses, grads: Tensor) -> None:
        of_bias(uses, normalise(seen, None, None).mul_(grads))

    outputs = tape.watch(outputs, (weight, of_weight), (bias, of_bias))
    return tape.dealt(outputs, tape.clients, -1)


def _quick_norm(
    tape: Tape, input: Tensor, weight: Any, bias: Any, by: By, eps: float
) -> Tensor | None:
    """For large images. The one backward pass also gives each image's gradients of the weights."""
    if not (tape.channels_last and input.dim() == 4 and tape.takes(input, weight, bias)):
        return None
    images, shared = tape.stacked(input).flatten(0, 1), (tape.shared(weight), tape.shared(bias))
    if not suits_norm(images, *shared, by):
        return None

    def of_row(row: int, uses: Uses, grads: Tensor) -> None:
        uses.add_formed(grads[:, row].unflatten(0, (tape.clients, -1)).sum(1))

    notes = (weight, partial(of_row, 0)), (bias, partial(of_row, 1))
    affine = tape.watch(affine_of(images, *shared), *notes)
    with temporarily_pop_interpreter_stack():
        outputs = Norm.apply(images, affine, by, eps)
    return tape.dealt(outputs, tape.clients, -1)


def layer_norm(
    tape: Tape, input: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> Tensor | None:
    def normalise(inputs: Tensor, weight: Any, bias: Any) -> Tensor:
        return functional.layer_norm(inputs, shape, weight, bias, eps)

    return _norm(tape, normalise, input, weight, bias, len(shape))


def rms_norm(tape: Tape, input: Tensor, shape: list[int], weight: Any, eps: Any) -> Tensor | None:
    def normalise(inputs: Tensor, weight: Any, _: None) -> Tensor:
        return functional.rms_norm(inputs, shape, weight, eps)

    return _norm(tape, normalise, input, weight, None, len(shape))


def group_norm(
    tape: Tape, input: Tensor, groups: int, weight: Any, bias: Any, eps: float
) -> Tensor | None:
    def normalise(inputs: Tensor, weight: Any, bias: Any) -> Tensor:
        # With the channels last, torch's variance loses its digits beside a large mean.
        return torch.group_norm(inputs.contiguous(), groups, weight, bias, eps)

    found = _quick_norm(tape, input, weight, bias, groups, eps)
    return _norm(tape, normalise, input, weight, bias) if found is None else found


def instance_norm(tape: Tape, input: Tensor, **options: Any) -> Tensor | None:
    if options["running_mean"] is not None or options["running_var"] is not None:
        return None
    weight, bias, eps = (options[name] for name in ("weight", "bias", "eps"))
    return group_norm(tape, input, input.shape[1], weight, bias, eps)


def batch_norm(
    tape: Tape, input: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, **options: Any
) -> Tensor | None:
    """Only with fixed statistics: those of the batch would be all clients'."""

    def normalise(inputs: Tensor, weight: Any, bias: Any) -> Tensor:
        # torch's own backward pass is wrong for one image, if its gradient has another layout.
        scale = (variance + options["eps"]).rsqrt() * (1 if weight is None else weight)
        shift, shape = (0 if bias is None else bias) - mean * scale, (-1, *[1] * (inputs.dim() - 2))
        scaled: Tensor = inputs * scale.view(shape)
        return scaled.add_(shift.view(shape)).to(inputs.dtype)

    if options["training"] or not tape.are_fixed(mean, variance):
        return None
    found = _quick_norm(tape, input, weight, bias, (mean, variance), options["eps"])
    return _norm(tape, normalise, input, weight, bias) if found is None else found


def dropout(
    tape: Tape, input: Tensor, p: float, training: bool = True, inplace: bool = False
) -> Tensor:
    """Each client's mask comes from its own stream."""
    if not (training and 0 < p < 1):
        return functional.dropout(input, p, training, inplace)
    masks = torch.empty(tape.clients, *input.shape)
    with temporarily_pop_interpreter_stack():  # `vmap` allows no draws
        for own, stream in zip(masks, tape.streams, strict=True):
            own.bernoulli_(1 - p, generator=stream)
    mask = tape.each(masks.div_(1 - p).to(input.device, input.dtype))
    return input.mul_(mask) if inplace else input * mask
