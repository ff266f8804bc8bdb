"""`fedpriv sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedpriv.cli.common import (
    Json,
    Overrides,
    RayAddress,
    Workers,
    print_json,
    print_table,
    progress,
)
from fedpriv.errors import FedprivError, InputError, notice

if TYPE_CHECKING:
    from fedpriv.experiments.sweep.outcomes import SweepResult

Axes = Annotated[
    list[str] | None,
    typer.Option("--grid", metavar="TABLE.KEY=A,B,C", help="A key's values. Repeatable."),
]
Seeds = Annotated[int | None, typer.Option(min=1, help="Runs of each setting. Default: 1.")]
Out = Annotated[Path | None, typer.Option(help="The folder to write. Default: under runs/.")]
Resume = Annotated[bool, typer.Option("--resume", help="Keep the runs that --out already holds.")]


def command(
    source: Annotated[str, typer.Argument(metavar="FILE.toml|PRESET")],
    axes: Axes = None,
    seeds: Seeds = None,
    settings: Overrides = None,
    out: Out = None,
    resume: Resume = False,
    workers: Workers = None,
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Train over a grid of config keys and seeds."""
    from fedpriv.config import parse_overrides
    from fedpriv.experiments.sweep.cells import Sweep, parse_grid, setting_text
    from fedpriv.experiments.sweep.job import run_sweep, stored_grid
    from fedpriv.experiments.sweep.page import sweep_json, sweep_table

    folder = output_folder(out, f"sweep-{Path(source).stem}", resume=resume)
    grid, repeats = stored_grid(folder) if resume else ({}, 1)
    grid = parse_grid(axes or ()) or grid
    if not grid and seeds is None and not resume:
        raise InputError("a sweep needs --grid table.key=a,b,c or --seeds N")
    sweep = Sweep(source, parse_overrides(settings or ()), grid, seeds or repeats)
    sweep = sweep.with_validation() if sweep.axes else sweep
    with progress("runs") as show:
        result = run_sweep(
            sweep, folder, workers=workers, ray_address=ray_address, resume=resume, show=show
        )
    if as_json:
        print_json({**sweep_json(result), "folder": str(folder)})
    else:
        print_table(*sweep_table(result))
        if sweep.axes and (best := result.best(result.rows())):
            print(f"\nBest on the validation clients: {setting_text(best.setting)}")
        print(f"Each ε is for one run: choosing among runs is outside it. Files are in {folder}")
    report_unfinished(result)


def output_folder(out: Path | None, name: str, *, resume: bool) -> Path:
    from fedpriv.runs.naming import new_folder

    if resume and out is None:
        raise InputError("--resume needs the folder to continue: add --out DIR")
    return out or new_folder(name)


def report_unfinished(result: "SweepResult") -> None:
    """A run that diverges is a result. One that fails for another cause fails the command."""
    for outcome in result.outcomes:
        if outcome.status != "finished":
            notice(f"{outcome.folder} {outcome.status}: {outcome.cause}")
    if failed := sum(outcome.status == "failed" for outcome in result.outcomes):
        raise FedprivError(
            f"{failed} of {len(result.outcomes)} runs failed, for the causes above. The others' "
            "results are written; --resume tries these again"
        )
