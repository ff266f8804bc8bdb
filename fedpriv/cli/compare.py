"""`fedpriv compare`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any, TypeVar

import typer

from fedpriv.cli.common import (
    Json,
    Overrides,
    RayAddress,
    Workers,
    comma_list,
    print_json,
    print_table,
    progress,
)
from fedpriv.cli.compressors import ConfigSource, Delta, Options, Seed, with_options
from fedpriv.cli.sweep import Axes, Out, Resume, Seeds, output_folder, report_unfinished
from fedpriv.errors import InputError

T = TypeVar("T")

_DEFAULT_EPSILONS = (1.0, 2.0, 4.0, 8.0)


def _list_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def command(
    compressors: Annotated[
        str | None, _list_option("A,B", "Shipped ones, or module:Class. Default: all.")
    ] = None,
    epsilon: Annotated[str | None, _list_option("E,E", "ε per report. Default: 1,2,4,8.")] = None,
    dim: Annotated[str | None, _list_option("D,D", "Default: 100,1000,7850.")] = None,
    value_bits: Annotated[
        str | None, _list_option("B,B", "Default: the best, and without --dim also 1,2,3,4,6.")
    ] = None,
    delta: Delta = None,
    inputs: Annotated[str, _list_option("A,B", "The first is plotted.")] = "random,sparse,gradient",
    options: Options = None,
    config: ConfigSource = None,
    reports: Annotated[
        int | None, typer.Option(min=2, help="Reports a measurement. Default: to about 1%.")
    ] = None,
    seed: Seed = 0,
    train: Annotated[
        str | None,
        _list_option("FILE|PRESET", "Also train this with each, at its own ε or at --epsilon."),
    ] = None,
    axes: Axes = None,
    seeds: Seeds = None,
    settings: Overrides = None,
    out: Out = None,
    resume: Resume = False,
    workers: Workers = None,
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Measure local-DP compressors side by side."""
    from fedpriv.config import parse_overrides
    from fedpriv.experiments.compare.job import run_comparison
    from fedpriv.experiments.compare.measure import plan_cases, training_sweep
    from fedpriv.experiments.compare.page import compare_table
    from fedpriv.experiments.sweep.cells import parse_grid
    from fedpriv.experiments.sweep.page import sweep_json, sweep_table

    if train is None and (axes or seeds or settings or resume):
        raise InputError("--grid, --seeds, --set and --resume are for training: add --train")
    folder = output_folder(out, "compare", resume=resume)
    overrides = parse_overrides(settings or ())
    names = _values(compressors, str, "--compressors")
    chosen = with_options(names, options, config or train, overrides)
    epsilons = _values(epsilon, float, "--epsilon")
    cases = plan_cases(
        chosen,
        epsilons or _DEFAULT_EPSILONS,
        _values(dim, int, "--dim"),
        _values(value_bits, int, "--value-bits"),
        inputs=_values(inputs, str, "--inputs") or (),
        delta=delta,
        reports=reports,
        seed=seed,
    )
    sweep = None
    if train is not None:
        grid = parse_grid(axes or ())
        sweep = training_sweep(train, overrides, chosen, epsilons, delta, grid, seeds or 1)
    with progress("compare") as show:
        found = run_comparison(
            cases, sweep, folder, workers=workers, ray_address=ray_address, resume=resume, show=show
        )
    if as_json:
        training = sweep_json(found.training) if found.training else None
        results = [asdict(result) for result in found.results]
        print_json({"results": results, "training": training, "folder": str(folder)})
    else:
        print_table(*compare_table(found.results))
        if found.training:
            print()
            print_table(*sweep_table(found.training))
        print("\nFor one report of a unit vector: error is E‖x̂ − x‖² ÷ d, and gain is E⟨x̂, x⟩.")
        print(f"The plots are in {folder / 'compare.html'}")
    if found.training:
        report_unfinished(found.training)


def _values(text: str | None, convert: Callable[[str], T], option: str) -> list[T] | None:
    return None if text is None else list(dict.fromkeys(comma_list(text, convert, option)))
