"""What a model is trained for: its loss, and the metrics that say how well it does.

Planning imports this module, so it leaves importing torch to those who bring tensors.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpriv import plugins
from fedpriv.data.clients.client_data import Batch
from fedpriv.data.examples import Schema
from fedpriv.errors import InputError
from fedpriv.features.record import PADDING
from fedpriv.tasks.segmentation import overlaps

if TYPE_CHECKING:
    from torch import Tensor

Loss = Callable[["Tensor", "Tensor"], "Tensor"]
Rows = Mapping[str, NDArray[Any]]
_TORCH_IGNORES = -100


class Scales(NamedTuple):
    """What suits a table, in units of the length of a row's inputs."""

    clip: float  # where the noise is a hundredth of the signal
    largest_clip: float  # one that biases nothing
    distance: float  # how far each output's weights have to move


# A wrong class's gradient is √2 long. A quantity's errors are a small part of its range.
_OF_CLASSES, _OF_QUANTITY = Scales(1.4, 1.75, 0.75), Scales(0.25, 0.8, 0.36)


class Pace(NamedTuple):
    """What suits inputs other than a table's."""

    distance: float = 8.0  # how far, in norm, the weights are expected to have to move
    momentum: float | None = None


@dataclass(frozen=True)
class Objective(ABC):
    """`own_loss` is a user's function of outputs and targets, in place of the usual loss."""

    own_loss: Loss | None = None

    target_type: ClassVar[type[np.generic]]
    # Whether a softmax of the outputs gives probabilities, which calibration can repair.
    gives_probabilities: ClassVar[bool]
    scales: ClassVar[Scales] = _OF_CLASSES

    def pace(self, *, from_scratch: bool) -> Pace:
        return Pace()

    def of_constant(self, loss: NDArray[Any], outputs: int) -> dict[str, Any]:
        """Further metrics of a constant prediction, which follow from its loss."""
        return {}

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """One loss an example."""
        return self._each(outputs, targets)

    def _each(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        if self.own_loss is None:
            return self._usual_losses(outputs, targets)
        losses = self.own_loss(self._for_own_loss(outputs).float(), targets)
        if getattr(losses, "shape", None) not in (targets.shape[:1], targets.shape):
            raise InputError(
                "model.loss must return a tensor with one loss an example. Take no mean or sum "
                'over the batch, and give torch\'s losses reduction="none"'
            )
        return losses

    def _for_own_loss(self, outputs: "Tensor") -> "Tensor":
        return outputs

    def training_targets(self, targets: NDArray[Any], length: int | None = None) -> NDArray[Any]:
        """For inputs that are cut to `length`, if that is given."""
        return targets

    def padded_rows(self, batch: Batch) -> NDArray[Any]:
        """What shows where texts end, shaped (clients, steps, examples, tokens)."""
        return batch.inputs().swapaxes(0, 1)

    def end_blank_texts(self, blank: Batch, length: int) -> None:
        """From here on, their `padded_rows` hold padding."""
        np.asarray(blank.data.examples.inputs)[..., length:] = PADDING

    @abstractmethod
    def _usual_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor": ...

    @abstractmethod
    def by_row(self, outputs: "Tensor", targets: "Tensor") -> dict[str, "Tensor"]:
        """The few numbers a row that the metrics need, so that outputs need not be kept.

        A row's loss counts for its `weight`, if that is among them.
        """

    @abstractmethod
    def metrics(self, rows: Rows, schema: Schema) -> dict[str, float]:
        """From `by_row`'s numbers."""

    @abstractmethod
    def worst_first(self, means: Rows, schema: Schema) -> tuple[str, NDArray[np.float64]]:
        """The main metric's name and sorted values, from each client's means of those numbers."""


class Classification(Objective):
    """Cross-entropy. It reports `accuracy`, and for two classes `auc`, `precision` and `recall`."""

    target_type, gives_probabilities = np.int64, True

    def of_constant(self, loss: NDArray[Any], outputs: int) -> dict[str, Any]:
        return {"auc": np.full(loss.shape, 0.5)} if outputs == 2 else {}

    def _usual_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return _cross_entropy(outputs, targets)

    def by_row(self, outputs: "Tensor", targets: "Tensor") -> dict[str, "Tensor"]:
        rows = {"correct": outputs.argmax(-1) == targets}
        if outputs.shape[1] == 2:
            rows |= {"margin": outputs[:, 1] - outputs[:, 0], "positive": targets == 1}
        return rows

    def metrics(self, rows: Rows, schema: Schema) -> dict[str, float]:
        metrics = {"accuracy": float(rows["correct"].mean())}
        if "margin" in rows:
            said, positive = rows["margin"] > 0, rows["positive"]
            hits = int((said & positive).sum())
            metrics["auc"] = _auc(rows["margin"], positive)
            for name, among in {"precision": said, "recall": positive}.items():
                metrics[name] = hits / int(among.sum()) if among.any() else np.nan
        return metrics

    def worst_first(self, means: Rows, schema: Schema) -> tuple[str, NDArray[np.float64]]:
        return "accuracy", np.sort(means["correct"])


class Regression(Objective):
    """Half the squared error. It reports `rmse`, in the target's units."""

    target_type, gives_probabilities, scales = np.float32, False, _OF_QUANTITY

    def pace(self, *, from_scratch: bool) -> Pace:
        return Pace(4.0, 0.8)  # it is badly conditioned, which momentum suits

    def _usual_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return 0.5 * (outputs.reshape(-1) - targets) ** 2

    def _for_own_loss(self, outputs: "Tensor") -> "Tensor":
        return outputs.reshape(-1)  # a column would broadcast against the targets

    def training_targets(self, targets: NDArray[Any], length: int | None = None) -> NDArray[Any]:
        return targets.clip(-1, 1)  # the target's bounds; test rows keep their true values

    def by_row(self, outputs: "Tensor", targets: "Tensor") -> dict[str, "Tensor"]:
        return {"square": (outputs.reshape(-1) - targets) ** 2}

    def metrics(self, rows: Rows, schema: Schema) -> dict[str, float]:
        return {"rmse": float(rows["square"].mean()) ** 0.5 * schema.target_scale}

    def worst_first(self, means: Rows, schema: Schema) -> tuple[str, NDArray[np.float64]]:
        return "rmse", np.sqrt(np.sort(means["square"])[::-1]) * schema.target_scale


class MultiLabel(Objective):
    """Binary cross-entropy, summed over the labels that are known.

    It reports `f1` over all pairs of a row and a label, `macro_f1`, and as `accuracy` the share of
    rows with every label right.
    """

    target_type, gives_probabilities = np.int8, False

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        known = targets >= 0
        losses = self._each(outputs.where(known, 0), targets.clamp(min=0).float())
        return losses if losses.dim() == 1 else losses.where(known, 0).sum(-1)

    def _usual_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import softplus

        return softplus(outputs * (1 - 2 * targets))

    def by_row(self, outputs: "Tensor", targets: "Tensor") -> dict[str, "Tensor"]:
        said = outputs > 0
        hits, errors = said & (targets == 1), (said != (targets == 1)) & (targets >= 0)
        counts = {"hits": hits.sum(-1), "errors": errors.sum(-1)}
        return counts | {"label_hits": hits, "label_errors": errors}

    def metrics(self, rows: Rows, schema: Schema) -> dict[str, float]:
        whole = _f1(rows["hits"].sum(keepdims=True), rows["errors"].sum(keepdims=True))
        by_label = _f1(rows["label_hits"].sum(axis=0), rows["label_errors"].sum(axis=0))
        return {
            "accuracy": float((rows["errors"] == 0).mean()),
            "f1": float(whole[0]) if len(whole) else np.nan,
            "macro_f1": float(by_label.mean()) if len(by_label) else np.nan,
        }

    def worst_first(self, means: Rows, schema: Schema) -> tuple[str, NDArray[np.float64]]:
        return "f1", np.sort(_f1(means["hits"], means["errors"]))


class NextToken(Objective):
    """Cross-entropy, as a mean over the positions whose target is a token and no padding.

    It reports `perplexity` and `accuracy`, with every token counting alike.
    """

    target_type, gives_probabilities = np.int64, False

    def pace(self, *, from_scratch: bool) -> Pace:
        return Pace(128.0, 0.9) if from_scratch else Pace()

    def of_constant(self, loss: NDArray[Any], outputs: int) -> dict[str, Any]:
        return {"perplexity": np.exp(loss)}

    def training_targets(self, targets: NDArray[Any], length: int | None = None) -> NDArray[Any]:
        return targets[..., :length]

    def padded_rows(self, batch: Batch) -> NDArray[Any]:
        return batch.targets

    def end_blank_texts(self, blank: Batch, length: int) -> None:
        blank.targets[..., length:] = PADDING

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """A user's loss gets each position as an example of its own."""
        losses = self._each(outputs.flatten(0, 1), targets.flatten().clamp(min=0).long())
        real = targets >= 0
        return losses.view_as(targets).where(real, 0).sum(-1) / real.sum(-1).clamp(min=1)

    def _usual_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return _cross_entropy(outputs, targets)

    def by_row(self, outputs: "Tensor", targets: "Tensor") -> dict[str, "Tensor"]:
        real = targets >= 0
        return {
            "weight": real.sum(-1),
            "correct": (outputs.argmax(-1) == targets).sum(-1),
            "nats": _cross_entropy(outputs, targets.clamp(min=0).long()).where(real, 0).sum(-1),
        }

    def metrics(self, rows: Rows, schema: Schema) -> dict[str, float]:
        tokens = rows["weight"].sum()
        return {
            "accuracy": float(rows["correct"].sum() / tokens),
            "perplexity": float(_perplexity(rows["nats"].sum(), tokens)),
        }

    def worst_first(self, means: Rows, schema: Schema) -> tuple[str, NDArray[np.float64]]:
        return "perplexity", np.sort(_perplexity(means["nats"], means["weight"]))[::-1]


class Segmentation(Objective):
    """Cross-entropy, as a mean over an image's labelled pixels.

    It reports `dice`, `iou` and `accuracy`, each as the mean of the images' own.
    """

    target_type, gives_probabilities = np.int16, False

    def pace(self, *, from_scratch: bool) -> Pace:
        return Pace(32.0, 0.9) if from_scratch else Pace()

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """A user's loss finds an unlabelled pixel marked as torch's own losses expect."""
        known = targets >= 0
        losses = self._each(outputs, targets.long().where(known, _TORCH_IGNORES))
        if losses.dim() == 1:
            return losses
        return losses.where(known, 0).flatten(1).sum(1) / known.flatten(1).sum(1).clamp(min=1)

    def _usual_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return -outputs.log_softmax(1).gather(1, targets.clamp(min=0)[:, None])[:, 0]

    def by_row(self, outputs: "Tensor", targets: "Tensor") -> dict[str, "Tensor"]:
        return overlaps(outputs, targets)

    def metrics(self, rows: Rows, schema: Schema) -> dict[str, float]:
        means = {name: float(rows[name].mean()) for name in ("dice", "iou")}
        return {"accuracy": float(rows["correct"].mean()), **means}

    def worst_first(self, means: Rows, schema: Schema) -> tuple[str, NDArray[np.float64]]:
        return "dice", np.sort(means["dice"])


_OBJECTIVES: dict[str, Callable[[Loss | None], Objective]] = {
    "classification": Classification,
    "regression": Regression,
    "multi-label": MultiLabel,
    "next-token": NextToken,
    "segmentation": Segmentation,
}


def objective_for(schema: Schema, loss: str | None = None) -> Objective:
    """The objective of the schema's task, with the loss that `module:function` names."""
    return _OBJECTIVES[schema.task](None if loss is None else _own_loss(loss))


def _own_loss(reference: str) -> Loss:
    function = plugins.load(reference) if plugins.is_reference(reference) else None
    if not callable(function) or inspect.isclass(function):
        raise InputError(
            f"model.loss is {reference!r}, which is no function. Give the module:function of one "
            "that maps (outputs, targets) to one loss an example"
        )
    takes_reduction = inspect.isfunction(function) and (
        "reduction" in inspect.signature(function).parameters
    )
    loss: Loss = partial(function, reduction="none") if takes_reduction else function
    return loss


def _cross_entropy(outputs: "Tensor", targets: "Tensor") -> "Tensor":
    return -outputs.log_softmax(-1).gather(-1, targets[..., None])[..., 0]


def _perplexity(nats: NDArray[Any], tokens: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):
        return np.asarray(np.exp(nats / tokens))


def _f1(hits: NDArray[Any], errors: NDArray[Any]) -> NDArray[np.float64]:
    """Where it is defined: a label must be present, or be predicted."""
    defined = hits + errors > 0
    return np.asarray(2 * hits[defined] / (2 * hits + errors)[defined])


def _auc(scores: NDArray[Any], positive: NDArray[np.bool_]) -> float:
    from sklearn.metrics import roc_auc_score

    defined = 0 < positive.sum() < len(positive) and np.isfinite(scores).all()
    return float(roc_auc_score(positive, scores)) if defined else np.nan
