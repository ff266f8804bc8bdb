"""`fedpriv plan`: the noise that central-DP mechanisms need, before any training."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from fedpriv.cli.common import Json, print_json, print_table, progress

if TYPE_CHECKING:
    from fedpriv.noise.noise_plan import NoisePlan

_CAVEAT = (
    "rmse is the noise in the models for clip 1 and learning rate 1. "
    "It is an imperfect guide to accuracy: confirm a close ranking by training."
)
_QUIET_SECONDS = 1.0
_COLUMNS = ("mechanism", "sampling", "bands", "sensitivity", "error", "noise_multiplier", "rmse")


def command(
    rounds: Annotated[int, typer.Option(help="Rounds in the whole run.")],
    separation: Annotated[
        int, typer.Option(help="Rounds in one pass over the clients: clients / clients a round.")
    ],
    epsilon: Annotated[float, typer.Option(help="ε for each client, for the whole run.")],
    delta: Annotated[float, typer.Option(help="δ for each client, for the whole run.")],
    mechanism: Annotated[
        str | None,
        typer.Option(help="bisr, band-inv-mf, bsr, band-mf, blt or dp-sgd. Default: rank all."),
    ] = None,
    bands: Annotated[int | None, typer.Option(help="Default: search for the lowest rmse.")] = None,
    momentum: Annotated[float, typer.Option(help="The server's momentum.")] = 0.0,
    decay: Annotated[float, typer.Option(help="1 − learning rate × weight decay.")] = 1.0,
    sampling: Annotated[str, typer.Option(help="fixed, balls-in-bins or poisson.")] = "fixed",
    dim: Annotated[
        int | None, typer.Option(help="The model's parameters, to plan within a memory budget.")
    ] = None,
    memory_mb: Annotated[
        float | None, typer.Option(help="Memory for noise, with --dim. Default: 4096.")
    ] = None,
    json: Json = False,
) -> None:
    """Calibrate central-DP noise to (ε, δ), or rank all mechanisms by their noise."""
    from fedpriv.noise.noise_plan import plan_noise
    from fedpriv.noise.ranking import rank

    plan = partial(
        plan_noise,
        rounds=rounds,
        separation=separation,
        epsilon=epsilon,
        delta=delta,
        sampling=sampling,
        momentum=momentum,
        decay=decay,
        dim=dim,
        memory_mb=memory_mb,
    )
    with _progress_when_slow() as report:
        if mechanism is None:
            plans = rank(plan, sampling, bands, report)
        else:
            plans = [plan(mechanism, bands=bands, on_step=partial(report, 0, 1))]
            report(1, 1, "")
    if json:
        ranking = {"results": [each.figures() for each in plans], "note": _CAVEAT}
        print_json(plans[0].figures() | (ranking if mechanism is None else {}))
        return
    rows = [[*(getattr(each, name) for name in _COLUMNS), _memory(each, dim)] for each in plans]
    print_table([*_COLUMNS, "memory"], rows)
    print(f"\nCentral DP, zero-out adjacency: ε = {epsilon:g}, δ = {delta:g} for each client.")
    print(_CAVEAT)


@contextmanager
def _progress_when_slow() -> Iterator[Callable[[int, int, str], None]]:
    """Show the latest step once a second, so that a quick plan prints its result alone."""
    steps, finished = [(0, 1, "")], threading.Event()

    def watch() -> None:
        shown = None
        while not finished.wait(_QUIET_SECONDS):
            if steps[-1] != shown:
                show(*(shown := steps[-1]))
        if shown:
            show(*steps[-1])

    with progress("planning") as show:
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield lambda *step: steps.append(step)
        finally:
            finished.set()
            watcher.join()


def _memory(plan: "NoisePlan", dim: int | None) -> str:
    if plan.memory == 0:
        return "none" if plan.bands == 1 else "none (regenerated)"
    size = f", {plan.memory * dim * 8 / 2**20:,.1f} MB" if dim else ""
    return f"{plan.memory} vector{'s' * (plan.memory > 1)}{size}"
