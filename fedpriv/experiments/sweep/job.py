"""A sweep on Ray: each worker takes whole runs, and each run has its own folder."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedpriv.errors import Diverged, FedprivError, InputError, describe
from fedpriv.experiments.sweep.cells import Cell, Sweep, setting_text
from fedpriv.experiments.sweep.outcomes import Outcome, SweepResult
from fedpriv.experiments.sweep.page import write_sweep_report
from fedpriv.files import read_versioned_json, write_json
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.naming import require_empty
from fedpriv.runtime.pool import Pool, open_pool
from fedpriv.server.checkpoints import State

FORMAT = 1
_RECORD = "sweep.json"

OnProgress = Callable[[int, int, str], None]


class SweepJob:
    """Made by `plan_sweep`, which has checked it. The folder's lock must be held to run it."""

    def __init__(self, sweep: Sweep, cells: list[Cell], out: Path, record: dict[str, Any]) -> None:
        self.sweep, self.cells, self.out, self._record = sweep, cells, out, record

    @property
    def gpu(self) -> bool:
        return any(cell.config.training.device == "cuda" for cell in self.cells)

    def stored(self, cell: Cell) -> Outcome | None:
        """What an earlier attempt left, if that need not be done again."""
        folder = RunFolder(self.out / _folder(cell))
        if cause := self._record["diverged"].get(cell.name):
            return Outcome(_folder(cell), cell.setting, cell.config.seed, "diverged", cause=cause)
        return _finished(cell, folder.read_summary()) if State(folder).finished else None

    def waiting(self) -> list[Cell]:
        return [cell for cell in self.cells if self.stored(cell) is None]

    def run(self, pool: Pool, show: OnProgress) -> SweepResult:
        write_json(self.out / _RECORD, self._record)
        outcomes = {cell.name: found for cell in self.cells if (found := self.stored(cell))}
        waiting = [cell for cell in self.cells if cell.name not in outcomes]
        show(len(outcomes), len(self.cells), "")
        shared = pool.share(self.out.resolve())
        for position, outcome in pool.as_completed(_run_cell, shared, waiting):
            outcomes[waiting[position].name] = outcome
            if outcome.status == "diverged":
                self._record["diverged"][waiting[position].name] = outcome.cause
                write_json(self.out / _RECORD, self._record)
            show(len(outcomes), len(self.cells), f"{outcome.status} {waiting[position].name}")
        result = SweepResult(self.sweep.axes, [outcomes[cell.name] for cell in self.cells])
        write_sweep_report(result, self.out)
        return result


def run_sweep(
    sweep: Sweep,
    out: Path,
    *,
    workers: int | None,
    ray_address: str | None = None,
    resume: bool = False,
    show: OnProgress = lambda done, total, status: None,
) -> SweepResult:
    """On a cluster, `out` must be on a file system that the workers share."""
    job = plan_sweep(sweep, out, resume=resume)
    with RunFolder(out).locked():
        count = len(job.waiting())
        with open_pool(workers if count else 0, ray_address, most=count, gpu=job.gpu) as pool:
            return job.run(pool, show)


def stored_grid(out: Path) -> tuple[dict[str, list[Any]], int]:
    """The grid and the number of seeds with which the sweep in `out` last ran."""
    record = _read_record(out) or {"grid": {}, "seeds": 1}
    return record["grid"], record["seeds"]


def plan_sweep(sweep: Sweep, out: Path, *, resume: bool) -> SweepJob:
    """Check everything that can be checked before work starts. A resumed sweep may have grown."""
    record = _read_record(out)
    if record is None:
        require_empty(out)
    elif not resume:
        raise InputError(f"{out} holds a sweep: add --resume to continue it, or choose a new --out")
    cells = sweep.cells()
    same = {"config": sweep.base().to_toml(), "keys": sorted(sweep.axes)}
    own = {name: repr(options) for name, options in sweep.options.items()}
    before = record or {**same, "options": {}, "diverged": {}}
    options = {**own, **before["options"]}
    if any(before[key] != same[key] for key in same) or any(options[n] != own[n] for n in own):
        raise InputError(
            f"the config or the grid's keys have changed since the sweep in {out} began. "
            "Resume it as it was, with more values or seeds if you like, or choose a new --out"
        )
    now = {"format": FORMAT, "grid": sweep.grid, "seeds": sweep.seeds, "options": options}
    job = SweepJob(sweep, cells, out, before | now)
    _check_plans(job.waiting())
    return job


def _read_record(out: Path) -> dict[str, Any] | None:
    if not (out / _RECORD).is_file():
        return None
    record = read_versioned_json(out / _RECORD, FORMAT)
    if missing := {"config", "keys", "options", "grid", "seeds", "diverged"} - set(record):
        raise InputError(f"{out / _RECORD} is damaged: it has no {min(missing)}. Restore it")
    return record


def _check_plans(cells: list[Cell]) -> None:
    """Plan each value of each key once. That also loads users' modules, for workers to receive."""
    from fedpriv.server.preparation import prepare
    from fedpriv.server.session import plan_task

    seen: set[str] = set()
    given: list[str] = []

    def is_new(text: str) -> bool:
        given.append(text)
        return given.count(text) == 1

    for cell in cells:
        values = {repr(item) for item in cell.setting.items()} or {""}
        if values <= seen:
            continue
        seen |= values
        try:
            with _notices(is_new):
                plan_task(prepare(cell.config)[0])
        except InputError as error:
            where = f"with {setting_text(cell.setting)}: " if cell.setting else ""
            raise InputError(f"{where}{error}") from error


def _folder(cell: Cell) -> str:
    return f"cells/{cell.name}"


def _finished(cell: Cell, summary: dict[str, Any]) -> Outcome:
    outcome = Outcome(_folder(cell), cell.setting, cell.config.seed, "finished", summary)
    if summary["loss"] is None:
        return replace(outcome, status="diverged", summary=None, cause="the loss is not finite")
    return outcome


def _run_cell(out: Path, cell: Cell) -> Outcome:
    from fedpriv.server.simulation import simulate

    if not (out / _RECORD).exists():
        raise FedprivError(f"a Ray worker cannot see {out}: give --out a folder that all share")
    try:
        with _notices(lambda text: False):
            result = simulate(cell.config, out / _folder(cell), workers=0, resume=True)
    except Exception as error:
        cause = str(error) if isinstance(error, FedprivError) else describe(error)
        failed = Outcome(_folder(cell), cell.setting, cell.config.seed, "failed", cause=cause)
        return replace(failed, status="diverged") if isinstance(error, Diverged) else failed
    return _finished(cell, result.summary)


@contextmanager
def _notices(keep: Callable[[str], bool]) -> Iterator[None]:
    """Every run of a sweep would repeat the same notices."""

    def passes(record: logging.LogRecord) -> bool:
        return keep(record.getMessage())

    logger = logging.getLogger("fedpriv")
    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)
