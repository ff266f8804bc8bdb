"""What claims measure with. Each piece of work is recorded as it ends, and never done twice."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from fedpriv.config import Config, Source, load_config
from fedpriv.data.examples import Dataset
from fedpriv.errors import notices
from fedpriv.experiments.papers.data_sets import DataSets
from fedpriv.experiments.papers.record import Record
from fedpriv.runs.folder import RunFolder

T = TypeVar("T")
RUNS = "runs"


@dataclass(frozen=True)
class RunFigures:
    """A run's figures on its test set. `accuracies` and `losses` are those after `rounds`."""

    accuracy: float
    loss: float
    rounds: list[int]
    accuracies: list[float]
    losses: list[float]
    clients: int
    parameters: int
    bits: int | None
    privacy: dict[str, Any]


def on_equal_seeds(runs: Mapping[str, list[RunFigures]]) -> dict[str, list[RunFigures]]:
    """Those of the seeds that all have finished, so that they can be compared seed by seed."""
    return {name: own[: min(map(len, runs.values()))] for name, own in runs.items()}


@dataclass(frozen=True)
class Training:
    """What the user chose for every training run. Under `finished_only`, none is trained."""

    data: DataSets = field(default_factory=DataSets)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    seeds: int | None = None
    workers: int | None = 0
    finished_only: bool = False

    @property
    def changes(self) -> str:
        """A sentence for the page, if the runs are not as the claim has them."""
        settings = ", ".join(f"{key} = {value}" for key, value in self.overrides.items())
        return settings and f" Set for these runs: {settings}."


class Unfinished(Exception):
    """A run that a claim needs has not finished, and cannot or may not be trained now."""


@dataclass(frozen=True)
class Workbench:
    """`tell` hears of each training run as it begins."""

    out: Path
    record: Record
    training: Training = field(default_factory=Training)
    tell: Callable[[str], None] = lambda status: None
    _loaded: dict[str, Dataset] = field(default_factory=dict)

    @property
    def quick(self) -> bool:
        return self.record.quick

    def piece(self, work: Callable[..., T], *arguments: object) -> T:
        """`work(*arguments)`, where the arguments and the result are plain data."""
        return self._once(f"{work.__name__} {json.dumps(arguments)}", lambda: work(*arguments))

    def train(
        self, name: str, source: Source, overrides: Mapping[str, Any], seeds: int, rows: Any = None
    ) -> list[RunFigures]:
        """A run for each seed, in runs/NAME-SEED. One that is there already is resumed."""
        found = []
        for seed in range(self.training.seeds or seeds):
            folder = RunFolder(self.out / RUNS / f"{name}-{seed}")
            if self.training.finished_only and not folder.summary_file.exists():
                break
            config = load_config(source, {**overrides, **self.training.overrides, "seed": seed})
            found.append(self._trained(folder, config, rows))
        if not found:
            raise Unfinished(f"The run {name}-0 has not finished.")
        return found

    def _once(self, key: str, work: Callable[[], T]) -> T:
        if key not in self.record.pieces:
            self.record.pieces[key] = work()
            self.record.write(self.out)
        return cast(T, self.record.pieces[key])

    def _trained(self, folder: RunFolder, config: Config, rows: Any) -> RunFigures:
        key = f"{folder.path.name} {json.dumps(config.as_dict(), sort_keys=True, default=str)}"
        return RunFigures(**self._once(key, lambda: asdict(self._run(folder, config, rows))))

    def _run(self, folder: RunFolder, config: Config, rows: Any) -> RunFigures:
        from fedpriv.runtime.hiring import on_demand
        from fedpriv.server.division import load
        from fedpriv.server.simulation import simulate

        self.tell(f"training {folder.path.name}")
        config, workers = folder.as_begun(config), self.training.workers
        if (reading := repr((config.data, config.model))) not in self._loaded:
            self._loaded.clear()
            with on_demand(workers, None, config.training.device):
                self._loaded[reading] = load(config, rows, folder)
        with notices(lambda text: False):  # a baseline that is mostly noise is the point here
            run = simulate(
                config,
                folder.path,
                workers=workers,
                resume=True,
                dataset=self._loaded[reading],
            )
        summary, tested = run.summary, [line for line in run.history if "accuracy" in line]
        return RunFigures(
            accuracy=summary["accuracy"],
            loss=summary["loss"],
            rounds=[line["round"] for line in tested],
            accuracies=[line["accuracy"] for line in tested],
            losses=[line["loss"] for line in tested],
            clients=summary["clients"],
            parameters=summary["parameters"],
            bits=summary["bits_per_report"],
            privacy=summary["privacy"],
        )
