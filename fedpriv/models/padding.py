"""Rows of token ids that end in padding, which need not be computed."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpriv.features.record import PADDING


def used_lengths(tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each row, the length after which there is only padding."""
    return np.asarray(((tokens > PADDING) * np.arange(1, tokens.shape[-1] + 1)).max(-1))


def cut_lengths(tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each row, the shortest of a few fixed lengths that holds it: 8, 12, 16, 24, 32, 48…"""
    most = tokens.shape[-1]
    lengths = np.outer(2 ** np.arange(most.bit_length() + 1), (8, 12)).ravel().clip(max=most)
    return np.asarray(lengths[np.searchsorted(lengths, used_lengths(tokens))])


class PaddedModel(nn.Module, ABC):
    """It takes rows of any length, and its scores do not depend on how much padding follows.

    It `sorts` a batch's rows by length, unless its caller has cut them already.
    """

    sorts = True

    @abstractmethod
    def scores(self, tokens: Tensor) -> Tensor: ...

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.sorts:
            return self.scores(tokens)
        lengths, joined = cut_lengths(tokens.cpu().numpy()), None
        for length in np.unique(lengths).tolist():
            rows = torch.from_numpy(np.flatnonzero(lengths == length))
            found = self.scores(tokens[rows, :length])
            joined = found.new_zeros(len(tokens), found.shape[1]) if joined is None else joined
            joined[rows] = found
        assert joined is not None
        return joined
