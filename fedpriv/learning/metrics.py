"""The loss, and how good a model is on held-out examples."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpriv.data.examples import Examples, Schema
from fedpriv.learning.scoring import predict_scores, probabilities, quick_scores

__all__ = ["evaluate", "example_losses", "predict_scores", "probabilities"]


def example_losses(scores: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy for class numbers, and half the squared error for real targets."""
    if targets.is_floating_point():
        return 0.5 * (scores.reshape(-1) - targets) ** 2
    return -scores.log_softmax(-1).gather(-1, targets[:, None])[:, 0]


def evaluate(model: nn.Module, schema: Schema, examples: Examples) -> dict[str, float | None]:
    """`loss` and `accuracy`, with `auc` for two classes and `rmse`, in the target's units."""
    scores = quick_scores(model, schema, examples.inputs).double()
    targets = torch.tensor(examples.targets)
    loss = float(example_losses(scores, targets).mean())
    metrics = {"accuracy": np.nan, "loss": loss}
    if schema.task == "regression":
        metrics["rmse"] = (2 * loss) ** 0.5 * schema.target_scale
    else:
        metrics["accuracy"] = float((scores.argmax(-1) == targets).double().mean())
        if schema.outputs == 2:
            metrics["auc"] = _auc((scores[:, 1] - scores[:, 0]).numpy(), examples.targets == 1)
    return {name: value if np.isfinite(value) else None for name, value in metrics.items()}


def _auc(scores: NDArray[Any], positive: NDArray[np.bool_]) -> float:
    from sklearn.metrics import roc_auc_score

    defined = 0 < positive.sum() < len(positive) and np.isfinite(scores).all()
    return float(roc_auc_score(positive, scores)) if defined else np.nan
