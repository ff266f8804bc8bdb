"""Ghost clipping for any model that `vmap` can follow, by a table of rules for its layers.

It is the book-keeping method of Bu et al. (arXiv 2210.00038): the one backward pass computes no
gradient of a weight that has a rule, and the clipped sum comes from what the rules have noted.
"""

import itertools
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.data.clients.client_data import Batch
from fedpriv.models.checks.trial import leaves
from fedpriv.models.padding import PaddedModel
from fedpriv.updates.ghost_clipping import Block, Formed
from fedpriv.updates.kernels.image_layers import LANES
from fedpriv.updates.local_model import LocalModel, Trained
from fedpriv.updates.methods import loop
from fedpriv.updates.methods.ghost import layer_rules, sequences
from fedpriv.updates.methods.ghost.convolutions import convolution
from fedpriv.updates.methods.ghost.tape import Tape, Uses
from fedpriv.updates.methods.interception import _JOINING, LEAVING_LAYOUT, Interceptor, keep_layout
from fedpriv.updates.methods.sizing import MOST_CLIENTS, Method, limits
from fedpriv.updates.precision import without_denormals

_CELLS = {
    "lstm": sequences.lstm_cell,
    "gru": sequences.gru_cell,
    "rnn_tanh": sequences.plain_cell(torch.tanh),
    "rnn_relu": sequences.plain_cell(torch.relu),
}
RULES: dict[Any, Callable[..., Any]] = {
    functional.linear: layer_rules.linear,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), layer_rules.matmul),
    torch.addmm: layer_rules.addmm,
    **{own: partial(convolution, own) for own in (torch.conv1d, torch.conv2d, torch.conv3d)},
    functional.embedding_bag: layer_rules.embedding_bag,
    functional.layer_norm: layer_rules.layer_norm,
    functional.rms_norm: layer_rules.rms_norm,
    functional.group_norm: layer_rules.group_norm,
    functional.instance_norm: layer_rules.instance_norm,
    functional.batch_norm: layer_rules.batch_norm,
    functional.dropout: layer_rules.dropout,
    functional.scaled_dot_product_attention: sequences.attention,
    functional.multi_head_attention_forward: sequences.multi_head_attention,
    # `TransformerEncoder` asks this of its padding, for a path that takes no gradients.
    torch._nested_tensor_from_mask_left_aligned: lambda *_: False,
    **{getattr(torch, name): partial(sequences.recurrent, own) for name, own in _CELLS.items()},
    **{getattr(torch, f"{n}_cell"): partial(sequences.one_cell, own) for n, own in _CELLS.items()},
}

_SMALL = 2**12  # values in a client's block, below which handling it is mostly overhead
_FEW_EXAMPLES = 4
_MOST_PADDED = 128  # tokens of one client that cost less than a pass over all weights


class _Ruled(Interceptor):
    """Within it, a torch function goes to its rule first."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (rule := RULES.get(func)) and (
            found := rule(self.tape, *args, **kwargs or {})
        ) is not None:
            return found
        if func in LEAVING_LAYOUT and self.tape.channels_last and args and self.tape.takes(args[0]):
            keep_layout(self.tape.stacked(args[0]))
        return super().__torch_function__(func, types, args, kwargs)

    def look_up(self, tokens: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
        found = layer_rules.look_up(self.tape, tokens, weight, options)
        return super().look_up(tokens, weight, options) if found is None else found


class _Trial(_Ruled):
    """For blank inputs. It keeps what the model's calls return, and refuses unsafe ones."""

    def __init__(self, local: LocalModel, made: list[Tensor], tape: Tape) -> None:
        super().__init__(tape)
        self._local, self._made, tape.made = local, made, made

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _JOINING:
            raise RuntimeError(f"under vmap, {func.__name__} can reach another client's rows")
        if (kwargs or {}).get("scale_grad_by_freq") and self._local.algorithm.batch_size > 1:
            raise NotImplementedError  # a short batch is filled up with copies, which would count
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor) and self.tape.takes(result):
            self._made.append(self.tape.stacked(result))
        return result


class OnePass:
    def __init__(self, local: LocalModel) -> None:
        self._local, layers = local, list(local.model.modules())
        numbers = {id(weight): number for number, weight in enumerate(local.weights.values())}
        self._places: list[tuple[Any, str, Tensor, int]] = [
            (layer._parameters, name, weight, numbers[id(weight)])
            for layer in layers
            for name, weight in layer._parameters.items()
            if weight is not None and id(weight) in numbers
        ]
        self.recurrent = [layer for layer in layers if isinstance(layer, nn.RNNBase)]
        # A processor pools much faster with the channels last, but torch normalises groups slower.
        grouped = [own.num_channels for own in layers if isinstance(own, nn.GroupNorm)]
        grouped += [own.num_features for own in layers if isinstance(own, nn.InstanceNorm2d)]
        self._channels_last = local.device == "cpu" and not any(own % LANES for own in grouped)

    def __call__(
        self,
        batch: Batch,
        mode: Callable[[Tape], _Ruled] = _Ruled,
        tokens: NDArray[np.bool_] | None = None,
    ) -> Trained:
        local = self._local
        inputs, targets, shares = next(local.steps(batch))
        uses = [Uses(weight, len(batch)) for weight in local.weights.values()]
        root = torch.zeros((), device=local.device, requires_grad=True)

        def losses(inputs: Tensor, targets: Tensor) -> Tensor:
            tape = Tape(uses, root, batch.seeds, self._channels_last, tokens)
            for holder, name, _, number in self._places:
                holder[name] = tape.weights[number]
            for layer in self.recurrent:  # on a GPU, it would ask where each view lies
                vars(layer)["flatten_parameters"] = lambda: None
            with mode(tape):
                found: Tensor = local.losses(inputs, targets)
            return found

        try:
            with torch.enable_grad(), without_denormals(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                by_client = (torch.vmap(losses)(inputs, targets) * shares).sum(1)
                downhill, sources = by_client.sum() * -local.algorithm.gain, [u.views for u in uses]
                if mode is not _Ruled and leaves(downhill) & {id(p[2]) for p in self._places}:
                    raise RuntimeError("it keeps a trained weight outside of its layers")
                unruled = torch.autograd.grad(downhill, [root, *sources], allow_unused=True)[1:]
        finally:
            for holder, name, weight, _ in self._places:
                holder[name] = weight
            if not local.layers:
                local.snapshot.restore()
        for own, gradients in zip(uses, unruled, strict=True):
            if gradients is not None:
                own.add_formed(gradients)
        return Trained(_merged([own.block() for own in uses]), by_client.detach())

    def tried(self, blank: Batch) -> tuple[int, int] | None:
        """The values in one client's pass and in its largest activation, if it gives the loop's.

        It raises if `vmap` fails.
        """
        local, made = self._local, list[Tensor]()
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in local.model.modules()):
            return None  # no rule or check sees into it
        try:
            blocks = self(blank, partial(_Trial, local, made)).blocks
        except NotImplementedError:
            return None
        if not (local.layers or local.algorithm.dropout):
            one = torch.ones(1, device=local.device)
            found, plain = (
                torch.cat([block.weighted_sum(one) for block in own])
                for own in (blocks, loop.offer(local).compute(blank).blocks)
            )
            if (found - plain).norm() > 1e-2 * plain.norm():
                return None
        largest = max((own.numel() for own in made), default=0)
        made += [part for block in blocks for part in vars(block).values() if torch.is_tensor(part)]
        sizes = {own.untyped_storage().data_ptr(): own.untyped_storage().nbytes() for own in made}
        for weight in local.model.parameters():
            sizes.pop(weight.untyped_storage().data_ptr(), None)
        return sum(sizes.values()) // 4, largest


def _merged(blocks: list[Block]) -> list[Block]:
    """With each run of small formed blocks as one."""
    merged: list[Block] = []
    for small, run in itertools.groupby(blocks, lambda b: type(b) is Formed and b.size <= _SMALL):
        own: list[Any] = list(run)
        joins = small and len(own) > 1
        merged += [Formed(torch.cat([b.updates.flatten(1) for b in own], 1))] if joins else own
    return merged


def offer(local: LocalModel) -> Method | None:
    """For one step, unless a single client's pass is so large that the loop is as quick."""
    size, cached = local.algorithm.batch_size, limits(local).cached_values
    inputs = size * math.prod(local.schema.input_shape)
    weights = sum(weight.numel() for weight in local.model.parameters())
    if local.algorithm.most_steps > 1 or 2 * inputs > cached:
        return None
    if isinstance(local.model, PaddedModel) and inputs * weights > _MOST_PADDED * local.dim:
        return None  # the loop cuts each client's padding off
    method, tried = OnePass(local), min(size, _FEW_EXAMPLES)
    if method.recurrent and size > _FEW_EXAMPLES and local.device == "cpu":
        return None  # the loop has the fused kernels
    if (held := method.tried(local.blank_batch(1, 1, tried))) is None:
        return None
    values, largest = held
    # Enough clients to dwarf the cost of starting a pass, and of reading the weights.
    by_memory = max(24 * cached, 4 * weights) * tried // (values * size)
    width = min(MOST_CLIENTS, cached // inputs, by_memory)
    if largest > cached // 16:  # such a layer waits for memory once its batch outgrows the cache
        width = min(width, max(cached, weights) * tried // (largest * size))
    return Method(method, 1, width, width) if width > 1 else None
