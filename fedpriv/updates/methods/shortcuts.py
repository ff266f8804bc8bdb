"""Quicker ways to take one client's step through large layers, wherever a model calls them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedpriv.updates.kernels import image_layers
from fedpriv.updates.kernels.products import gains, quick_linear
from fedpriv.updates.methods.interception import (
    LEAVING_LAYOUT,
    Interceptor,
    is_plain_look_up,
    keep_layout,
    padding_row,
)

# From this size on, it pays to add a layer's gradient to its weight without forming it.
_LARGE = 2**16
_FEW_ROWS = 64  # with more, the product's arithmetic outweighs its passes over the weight
_DENSE_WORK = 2**24  # multiplications that dwarf the cost of a function in Python
_VALUES_FOR_A_CALL = 2**13  # a pass over them takes as long as watching one call
# With the channels last torch's are slower, and batch norm can get a single image's gradient wrong.
_NORMS = {
    getattr(holder, f"{kind}_norm")
    for holder in (torch, functional)
    for kind in ("batch", "group", "instance")
}


class Use(NamedTuple):
    """One use of a large weight. The gradient of `zero` is its output gradient."""

    weight: int
    inputs: Tensor
    zero: Tensor
    padding_row: int | None  # None for a dense layer

    def add_to(self, target: Tensor, grads: Tensor, times: float) -> None:
        if self.padding_row is None:
            inputs = self.inputs.reshape(-1, target.shape[1])
            target.addmm_(grads.reshape(len(inputs), -1).T, inputs, alpha=times)
            return
        tokens = self.inputs.reshape(-1).long()
        grads = grads.reshape(len(tokens), -1)
        if self.padding_row >= 0:
            grads = grads.masked_fill((tokens == self.padding_row)[:, None], 0)
        target.index_add_(0, tokens, grads, alpha=times)


class _QuickDense(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs = inputs.contiguous()
        context.save_for_backward(inputs, weight)
        return quick_linear(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wanted = context.saved_tensors, context.needs_input_grad
        rows = grads.reshape(-1, len(weight))
        return (
            quick_linear(grads, weight.T) if wanted[0] else None,
            quick_linear(rows.T, inputs.view(len(rows), -1).T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


class Shortcuts(Interceptor):
    """Keeps the gradients of large `weights` factored, and uses quicker products and convolutions.

    If it `turns` images, they have their channels last, and large ones go to our own kernels.
    """

    def __init__(self, weights: list[Tensor], turns: bool = False) -> None:
        super().__init__()
        self._weights, self._turns = weights, turns
        self._large = {
            id(weight): place
            for place, weight in enumerate(weights)
            if weight.dim() == 2 and weight.numel() >= _LARGE
        }
        self.uses: list[Use] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._turns and func in LEAVING_LAYOUT and args:
            keep_layout(args[0])
        if self._turns and (norm := _norm_of(func, args, kwargs)) and norm.suits(args[0]):
            affine = image_layers.affine_of(args[0], norm.weight, norm.bias)
            return image_layers.Norm.apply(args[0], affine, norm.by, norm.eps)
        if func is torch.lstm and _lstm_work(args):
            from fedpriv.updates.kernels import lstm_layer

            return lstm_layer.run(*args)
        return super().__torch_function__(func, types, args, kwargs)

    def _note(self, weight: Tensor, inputs: Tensor, output: Tensor, padding: int | None) -> Tensor:
        zero = output.new_zeros(()).expand(output.shape).requires_grad_()
        self.uses.append(Use(self._large[id(weight)], inputs.detach(), zero, padding))
        return output + zero

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        usual = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
        if not (usual and input.dim() > 1 and torch.is_grad_enabled()):
            return functional.linear(input, weight, bias)
        if _is_heavy(input, weight):
            output: Tensor = _QuickDense.apply(input, weight, bias)
            return output
        if id(weight) in self._large:
            return self._note(weight, input, functional.linear(input, weight.detach(), bias), None)
        return functional.linear(input, weight, bias)

    def look_up(self, tokens: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
        if not (
            id(weight) in self._large and torch.is_grad_enabled() and is_plain_look_up(options)
        ):
            return functional.embedding(tokens, weight, **options)
        output = functional.embedding(tokens, weight.detach())
        return self._note(weight, tokens, output, padding_row(weight, options))

    def conv2d(self, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if _has_one_position(input, weight, args):
            return _as_dense(input, weight, args[0], args[2])
        if turned := self._turns and input.dim() == 4:
            input = input.to(memory_format=torch.channels_last)
        if turned and _is_usual(args) and image_layers.suits_convolution(input, weight, *args):
            output: Tensor = image_layers.Convolution.apply(input, weight, args[0], args[2])
            return output
        return functional.conv2d(input, weight, *args, **kwargs)


class ShortcutTrial(Shortcuts):
    """Watches one step on blank inputs, to see which shortcuts would pay."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__(weights)
        self._calls = self._images = self._kernels = self._halved = 0
        self._spared = 0  # time, in values passed over
        self._normalises = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls += 1
        self._spared += _lstm_work(args) // 16 if func is torch.lstm else 0
        if func in _NORMS:
            norm = _norm_of(func, args, kwargs)
            self._normalises |= not (norm and norm.suits(args[0]))
        return super().__torch_function__(func, types, args, kwargs)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if _is_heavy(input, weight):
            self._spared += input.numel() * len(weight) // 16
        return super().linear(input, weight, bias)

    def conv2d(self, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = functional.conv2d(input, weight, *args, **kwargs)
        if _has_one_position(input, weight, args):
            self._spared += weight.numel()
        elif input.is_cpu:
            self._images += output.numel()
            self._kernels += weight.numel()
            if _is_usual(args) and image_layers.suits_convolution(input, weight, *args):
                self._halved += output.numel() * weight[0].numel()
        return output

    def paying(self) -> Shortcuts | None:
        """With the channels last, torch converts each kernel in place of each image."""
        turning = 4 * self._images - 8 * self._kernels + self._halved // 16
        turning = 0 if self._normalises else max(0, turning)
        factoring = sum(self._weights[use.weight].numel() for use in self.uses)
        if self._spared + turning + factoring < _VALUES_FOR_A_CALL * self._calls:
            return None
        return Shortcuts(self._weights, turning > 0)


def _is_heavy(inputs: Tensor, weight: Tensor) -> bool:
    many_rows = inputs.numel() > _FEW_ROWS * weight.shape[-1]
    return many_rows and inputs.numel() * len(weight) >= _DENSE_WORK and gains(inputs, weight)


def _lstm_work(arguments: tuple[Any, ...]) -> int:
    """The multiplications in a call of `torch.lstm` that is worth our own kernel, or else 0."""
    if not isinstance(weights := arguments[2], list | tuple) or isinstance(arguments[1], Tensor):
        return 0
    work: int = arguments[0].shape[:-1].numel() * sum(weight.numel() for weight in weights)
    if work < _DENSE_WORK // 2:
        return 0
    from fedpriv.updates.kernels import lstm_layer

    return work if lstm_layer.suits(arguments) else 0


def _is_usual(options: tuple[Any, ...]) -> bool:
    """Whether they are a convolution's as `nn.Conv2d` gives them."""
    return len(options) == 5 and all(isinstance(own, tuple) for own in options[1:4])


def _has_one_position(images: Tensor, weight: Tensor, options: tuple[Any, ...]) -> bool:
    """Whether a large convolution gives a single pixel, as late in a ResNet on small images."""
    if not (
        weight.numel() >= _LARGE and images.is_cpu and images.dim() == 4 and _is_usual(options)
    ):
        return False
    _, stride, padding, dilation, groups = options
    sides = zip(images.shape[2:], weight.shape[2:], stride, padding, strict=False)
    single = [pad < kernel <= side + 2 * pad < kernel + step for side, kernel, step, pad in sides]
    return single == [True, True] and dilation == (1, 1) and groups == 1


def _as_dense(
    images: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...]
) -> Tensor:
    """For its convolution, torch would convert the whole weight in each step."""
    (top, left), (height, width) = padding, images.shape[2:]
    if height == width == 1:  # all other taps meet only padding
        weight = weight[:, :, top, left].contiguous()
    else:
        below, right = weight.shape[2] - top - height, weight.shape[3] - left - width
        images = functional.pad(images, (left, right, top, below))
    return functional.linear(images.flatten(1), weight.flatten(1), bias)[..., None, None]


class _Norm(NamedTuple):
    by: image_layers.By
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def suits(self, images: Tensor) -> bool:
        return image_layers.suits_norm(images, self.weight, self.bias, self.by)


def _norm_of(func: Any, args: Any, options: Any) -> _Norm | None:
    """A call of a group norm, or of a batch norm whose statistics are fixed."""
    fixed = func is functional.batch_norm and not options["training"]
    if fixed and all(own is not None and not own.requires_grad for own in args[1:]):
        return _Norm(args[1:], options["weight"], options["bias"], options["eps"])
    if func is functional.group_norm:
        return _Norm(args[1], options["weight"], options["bias"], options["eps"])
    return None
