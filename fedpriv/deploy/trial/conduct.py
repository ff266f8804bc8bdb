"""A trial from its command's options to its results."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpriv.config import BUILT_IN_DATA, Config
from fedpriv.deploy.layout import new_folder
from fedpriv.deploy.operator.design import read_source
from fedpriv.deploy.operator.orders import JobOrder
from fedpriv.deploy.owner.joining import Rows
from fedpriv.deploy.trial import agenda, sites
from fedpriv.deploy.trial.parties import Parties
from fedpriv.errors import FedprivError, InputError

# Takes a job, its summary, and why it has failed. That cause may quote a site's rows.
OnJob = Callable[[str, dict[str, Any], str | None], None]


@dataclass(frozen=True)
class Trial:
    source: str
    overrides: dict[str, Any]
    files: Sequence[Path]
    split: str | None
    jobs: Sequence[str]
    by: str | None
    columns: tuple[str, ...]
    terms: tuple[str, ...]
    as_it_is: bool

    def conduct(self, out: Path, on_job: OnJob) -> dict[str, Any]:
        """Until the first job is set up, a failure leaves nothing. Later, it ends only its job."""
        with new_folder(out), tempfile.TemporaryDirectory(dir=out) as scratch:
            config, name = read_source(self.source, self.overrides, trains=False)
            rows, changes = self._sites(config, Path(scratch))
            # The sites' rows are the only ones, or the operator would read them too.
            overrides = self.overrides | changes | {"data.dataset": Config().data.dataset}
            data, columns = config.replace(changes).data, self.columns
            if not columns and agenda.needs_survey(data, self.by):
                columns = sites.column_names(next(iter(rows.values())), data, self.split)
            jobs = self.jobs or agenda.usual_jobs(data, self.by)
            steps = agenda.steps(self.source, overrides, jobs, self._orders(columns))
            for option, given, needed in (("by", self.by, "stats"), ("terms", self.terms, "fit")):
                if given and needed not in [step.order.job for step in steps]:
                    raise InputError(f"--{option} is for the job {needed}. Add that to --jobs")
            parties = Parties(out, name, self.as_it_is)
            parties.begin(steps[0].config, steps[0].order, rows)
        try:
            results = _run_all(steps, parties, on_job)
            return {"jobs": results, "sites": parties.accounts()}
        finally:
            if not config.data.public:
                parties.remove()

    def _orders(self, columns: tuple[str, ...]) -> dict[str, JobOrder]:
        return {
            "survey": JobOrder("survey", None, columns),
            "stats": JobOrder("stats", self.by, columns),
            "fit": JobOrder("fit", None, self.terms or columns),
        }

    def _sites(self, config: Config, scratch: Path) -> tuple[dict[str, Rows], dict[str, None]]:
        """Each site's rows, and the changes to the config under which they are read."""
        own = [] if config.data.dataset in BUILT_IN_DATA else [Path(config.data.dataset)]
        paths = list(self.files or own)
        if len(paths) != 1 if self.split else not self.files:
            raise InputError(
                "a trial needs its sites' rows. Give a file for each site, or one file with "
                "--split COLUMN"
            )
        files = sites.named_files(paths)
        if self.split is None:
            return {n: Rows(path, sites.mapping_beside(path)) for n, path in files.items()}, {}
        parts = sites.split(paths[0], self.split, config.data, scratch)
        mapping = sites.mapping_beside(paths[0])
        return {n: Rows(path, mapping) for n, path in parts.items()}, sites.REWRITTEN


def _run_all(steps: Sequence[agenda.PlannedJob], parties: Parties, on_job: OnJob) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for step in steps:
        job, cause = step.order.job, None
        try:
            if results:
                parties.move_on(step.config, step.order)
            results[job] = parties.run(job)
        except FedprivError as error:
            results[job], cause = {"failed": True}, str(error)
        on_job(job, results[job], cause)
    return results
