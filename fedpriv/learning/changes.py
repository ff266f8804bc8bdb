"""How far one weight tensor has moved, for each client of a batch that steps together.

Each kind keeps that in its cheapest exact form. A client that has run out of steps stays where it
is, and its numbers never depend on how long the others go on.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedpriv.data.partitions import Indices
from fedpriv.learning.algorithms import ClientAlgorithm
from fedpriv.learning.interception import Site
from fedpriv.learning.pieces import Factored, Formed, Piece, Scattered, overlaps


class Whole:
    """Every client's own copy of the change, in units of the rate."""

    def __init__(self, algorithm: ClientAlgorithm, steps: Indices) -> None:
        self._algorithm, self._steps = algorithm, steps
        self._velocity: Tensor | None = None
        self.moved = torch.empty(0)

    def descend(self, step: int, gradient: Tensor) -> None:
        algorithm = self._algorithm
        if algorithm.proximal and step:
            gradient = gradient.add(self.moved, alpha=algorithm.proximal * algorithm.rate)
        if algorithm.momentum:
            if self._velocity is not None:
                gradient = gradient.add(self._velocity, alpha=algorithm.momentum)
            self._velocity = gradient
        if not step:
            self.moved = -gradient
        elif (done := self._steps <= step).any():
            by_client = torch.from_numpy(done).view(-1, *[1] * (gradient.dim() - 1))
            self.moved -= gradient.masked_fill(by_client.to(gradient.device), 0)
        else:
            self.moved -= gradient

    def piece(self) -> Piece:
        return Formed(self.moved.reshape(len(self._steps), -1) * self._algorithm.gain)


class Dense:
    """A dense layer's change as Σ slope ⊗ input, over the examples so far.

    Its output for a new x is W·x − rate·Σ slope·⟨input, x⟩, so all clients share one product
    with W. Momentum and the proximal term only weigh the earlier steps differently.
    """

    def __init__(
        self, weight: Tensor, site: Site, algorithm: ClientAlgorithm, steps: Indices
    ) -> None:
        self._algorithm, self._steps, self._rows = algorithm, steps, site.rows
        self._response = algorithm.response(max(1, steps.max()))
        # Rounding can follow alignment, so every client starts on a multiple of 64 bytes.
        length = len(self._response) * site.rows
        multiple = 1 if algorithm.most_steps == 1 else 16 // math.gcd(16, *weight.shape)
        room = multiple * math.ceil(length / multiple)
        self._slopes, self._inputs = (weight.new_empty(len(steps), room, n) for n in weight.shape)
        self._slopes[:, length:], self._inputs[:, length:] = 0, 0
        self._overlaps: Tensor | None = None

    def _weighed(self, by_step: np.ndarray[tuple[int, ...], np.dtype[np.float64]]) -> Tensor:
        weights = torch.from_numpy(by_step.repeat(self._rows, -1)).to(self._slopes)
        return self._slopes[:, : weights.shape[-1]] * weights[..., None]

    def past(self, step: int) -> tuple[Tensor, Tensor]:
        slopes = self._weighed(-self._algorithm.rate * self._response[:step][::-1])
        return slopes, self._inputs[:, : step * self._rows]

    @staticmethod
    def correction(inputs: Tensor, slopes: Tensor, earlier: Tensor) -> Tensor:
        return (inputs @ earlier.T) @ slopes

    def _own(self, step: int) -> slice:
        return slice(step * self._rows, (step + 1) * self._rows)

    def enter(self, step: int, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Outside `vmap`: notes all clients' inputs, and corrects the shared weight's outputs."""
        own = self._own(step)
        self._inputs[:, own] = inputs.detach()
        slopes, earlier = self.past(step)
        if inputs.requires_grad or not inputs.is_cpu or self._algorithm.most_steps == 1:
            return outputs.baddbmm(inputs @ earlier.mT, slopes) if step else outputs
        # The first layer's overlaps need no gradient, and serve the norms as well.
        stops = np.minimum(self._steps * self._rows, own.stop)
        self._overlaps = overlaps(self._inputs, stops, own.start, self._overlaps)
        return outputs.baddbmm_(self._overlaps[:, own, : own.start], slopes) if step else outputs

    def descend(self, step: int, slopes: Tensor, inputs: Tensor | None = None) -> None:
        for kept, new in ((self._slopes, slopes), (self._inputs, inputs)):
            if new is not None:
                kept[:, self._own(step)] = new.reshape(len(new), self._rows, -1)

    def piece(self) -> Piece:
        lengths = self._steps * self._rows
        ages = (self._steps[:, None] - 1 - np.arange(len(self._response))).clip(min=0)
        weighed = self._weighed(-self._algorithm.gain * self._response[ages])
        self._slopes[:, : weighed.shape[1]] = weighed
        if self._algorithm.most_steps == 1:
            return Factored(self._slopes, self._inputs)
        for client in np.flatnonzero(self._steps < len(self._response)):
            self._slopes[client, lengths[client] :] = self._inputs[client, lengths[client] :] = 0
        return Factored(self._slopes, self._inputs, lengths.tolist(), self._overlaps)


class Embedded:
    """An embedding's change in the rows that a client has looked up, in order of first use."""

    def __init__(
        self, weight: Tensor, site: Site, algorithm: ClientAlgorithm, steps: Indices
    ) -> None:
        self._algorithm, self._steps, self._site = algorithm, steps, site
        self._length, self._table_rows = max(1, steps.max()) * site.rows, len(weight)
        self._rows = Whole(algorithm, steps)
        # A token that a client has not seen leads to one last row, which stays zero.
        self._slots = weight.new_full((len(steps), len(weight)), self._length, dtype=torch.int64)
        self._tokens = self._slots.new_zeros(len(steps), self._length)

    def past(self, step: int) -> tuple[Tensor, Tensor]:
        return self._slots, self._rows.moved

    def correction(self, tokens: Tensor, slots: Tensor, moved: Tensor) -> Tensor:
        return self._algorithm.rate * functional.embedding(slots[tokens], moved)

    def descend(self, step: int, slopes: Tensor, tokens: Tensor) -> None:
        clients, rows = len(tokens), self._site.rows
        tokens, slopes = tokens.reshape(clients, rows).long(), slopes.reshape(clients, rows, -1)
        places = torch.arange(step * rows, (step + 1) * rows, device=tokens.device)
        self._tokens[:, places] = tokens
        self._slots.scatter_reduce_(1, tokens, places.expand(clients, -1), "amin")
        slopes = slopes.masked_fill((tokens == self._site.padding_row)[..., None], 0)
        gradient = slopes.new_zeros(clients, self._length + 1, slopes.shape[2])
        owners = torch.arange(clients, device=tokens.device)[:, None]
        gradient.index_put_((owners, self._slots.gather(1, tokens)), slopes, accumulate=True)
        self._rows.descend(step, gradient)

    def piece(self) -> Piece:
        values = self._rows.moved[:, :-1] * self._algorithm.gain
        lengths = (self._steps * self._site.rows).tolist()
        return Scattered(self._tokens, values, self._table_rows, lengths)
