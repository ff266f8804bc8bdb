"""A comparison on Ray: the measurements, then any training runs, on the same workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedpriv.experiments.compare.inputs import unit_rows
from fedpriv.experiments.compare.measure import Case, Measurement, measure
from fedpriv.experiments.compare.page import write_comparison
from fedpriv.experiments.sweep.cells import Sweep
from fedpriv.experiments.sweep.job import OnProgress, plan_sweep
from fedpriv.experiments.sweep.outcomes import SweepResult
from fedpriv.numerics.jit import Array
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.naming import require_empty
from fedpriv.runtime.pool import open_pool

_TRAINING = "train"


@dataclass(frozen=True)
class Comparison:
    results: list[Measurement]
    training: SweepResult | None


def run_comparison(
    cases: Sequence[Case],
    sweep: Sweep | None,
    out: Path,
    *,
    workers: int | None,
    ray_address: str | None = None,
    resume: bool = False,
    show: OnProgress = lambda done, total, status: None,
) -> Comparison:
    """Resuming keeps the training runs that finished, and measures again."""
    if not (resume and (out / _TRAINING).is_dir()):
        require_empty(out)
    job = plan_sweep(sweep, out / _TRAINING, resume=resume) if sweep else None
    total = len(cases) + (len(job.cells) if job else 0)
    kinds = {(case.input, case.dim): case.seed for case in cases}
    inputs = {kind: unit_rows(*kind, seed) for kind, seed in kinds.items()}
    gpu = job is not None and job.gpu
    with RunFolder(out).locked(), open_pool(workers, ray_address, most=total, gpu=gpu) as pool:
        found = {}
        for position, result in pool.as_completed(_measure, pool.share(inputs), cases):
            found[position] = result
            show(len(found), total, f"measured {result.compressor}")
        results, training = [found[position] for position in range(len(cases))], None
        if job:
            with RunFolder(job.out).locked():
                training = job.run(pool, lambda done, _, text: show(len(cases) + done, total, text))
        write_comparison(results, training, out)
    return Comparison(results, training)


def _measure(inputs: Mapping[tuple[str, int], Array], case: Case) -> Measurement:
    return measure(case, inputs[case.input, case.dim])
