"""Layers that a processor runs quicker than torch's own, on one client's small batch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedpriv.learning.precision import sum_of_outer_products
from fedpriv.numerics import lstm, sparse_convolution
from fedpriv.numerics.simd import LANES

_LARGEST_LSTM_BATCH = 32
_LARGEST_LSTM = 256  # beyond this, its weights leave a core's own cache
_MOST_NONZERO = 0.5


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def _panels(matrix: Tensor) -> Tensor:
    return torch.unflatten(matrix, 1, (-1, LANES)).transpose(0, 1)


class _Recurrence(torch.autograd.Function):
    """One layer. `weight` is for the hidden state, the inputs and a constant 1, side by side."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor) -> Any:
        length, (batch, size) = len(inputs), cell.shape
        seen = torch.empty(length + 1, batch, weight.shape[1])
        gates, cells = torch.empty(length, batch, 4 * size), torch.empty(length + 1, batch, size)
        seen[0, :, :size], seen[:-1, :, size:-1], seen[..., -1], cells[0] = hidden, inputs, 1, cell
        lstm.forwards(*_arrays(seen, _panels(weight.T), gates, cells))
        ctx.save_for_backward(weight, seen, gates, cells)
        return seen[1:, :, :size].clone(), cells[-1].clone()

    @staticmethod
    def backward(ctx: Any, slopes: Tensor, of_cell: Tensor) -> Any:
        weight, seen, gates, cells = ctx.saved_tensors
        of_hidden, of_cell = torch.stack([slopes[-1], of_cell]).contiguous()
        size, found = cells.shape[2], torch.empty_like(gates)
        panels = _panels(weight[:, :size])
        lstm.backwards(*_arrays(slopes, panels, gates, cells, of_hidden, of_cell, found))
        of_inputs = found @ weight[:, size:-1] if ctx.needs_input_grad[0] else None
        of_weight = sum_of_outer_products(found.flatten(0, 1), seen[:-1].flatten(0, 1))
        return of_inputs, of_weight, of_hidden, of_cell


def long_short_term_memory(*arguments: Any) -> Any:
    """`torch.lstm`, as `nn.LSTM` calls it."""
    inputs, state, weights, biased, layers, dropout, training, both_ways, batch_first = arguments
    if isinstance(state, Tensor):  # a packed sequence, whose arguments differ
        return torch.lstm(*arguments)
    (_, batch, size), each = state[1].shape, 4 if biased else 2
    plain = not both_ways and len(weights) == each * layers and inputs.dtype == torch.float32
    if not plain or size % LANES or size > _LARGEST_LSTM or batch > _LARGEST_LSTM_BATCH:
        return torch.lstm(*arguments)
    flow, last = inputs.transpose(0, 1) if batch_first else inputs, []
    for layer in range(layers):
        of_inputs, of_hidden, *biases = weights[layer * each : (layer + 1) * each]
        bias = biases[0] + biases[1] if biased else torch.zeros(4 * size)
        weight = torch.cat([of_hidden, of_inputs, bias[:, None]], 1)
        flow = functional.dropout(flow, dropout, training and layer > 0)
        flow, cell = _Recurrence.apply(flow, weight, state[0][layer], state[1][layer])
        last.append((flow[-1], cell))
    return flow.transpose(0, 1) if batch_first else flow, *map(torch.stack, zip(*last, strict=True))


class _Convolution(torch.autograd.Function):
    """For images that are padded already, and whose channels lie together."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, stride: Any) -> Any:
        ctx.save_for_backward(images, weight)
        ctx.stride, ctx.biased = stride, bias is not None
        return functional.conv2d(images, weight, bias, stride)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> Any:
        images, weight = ctx.saved_tensors
        given = _arrays(slopes.permute(0, 2, 3, 1), images.permute(0, 2, 3, 1))
        if sparse_convolution.count_nonzero(given[0].ravel()) > _MOST_NONZERO * slopes.numel():
            how = (ctx.stride, (0, 0), (1, 1), False, (0, 0), 1, list(ctx.needs_input_grad[:3]))
            return *torch.ops.aten.convolution_backward(
                slopes, images, weight, [len(weight)], *how
            ), None
        outputs, channels, down, across = weight.shape
        chunks = weight.permute(0, 2, 3, 1).reshape(outputs, down, -1, sparse_convolution.CHUNK)
        kernels = chunks.permute(1, 2, 0, 3).contiguous()
        of_images, of_kernels = torch.zeros(given[1].shape), torch.zeros_like(kernels)
        sparse_convolution.backwards(ctx.stride, *given, *_arrays(kernels, of_images, of_kernels))
        of_weight = of_kernels.permute(2, 0, 1, 3).reshape(outputs, down, across, channels)
        of_bias = torch.from_numpy(given[0]).flatten(0, 2).sum(0) if ctx.biased else None
        return of_images.permute(0, 3, 1, 2), of_weight.permute(0, 3, 1, 2), of_bias, None


def convolution(images: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """`conv2d`, as `nn.Conv2d` calls it. Its backward pass skips the slopes that are zero."""
    bias, stride, padding, dilation, groups = rest
    ordinary = isinstance(padding, tuple) and (dilation, groups) == ((1, 1), 1)
    fits = not weight.shape[1] * weight.shape[3] % sparse_convolution.CHUNK
    if not (ordinary and fits and isinstance(stride, tuple) and images.dtype == torch.float32):
        return functional.conv2d(images, weight, *rest)
    if any(padding):
        images = functional.pad(images, (padding[1], padding[1], padding[0], padding[0]))
    output: Tensor = _Convolution.apply(images, weight, bias, stride)
    return output
