"""`fedpriv deploy`: choosing a study's job, and printing what one of questions has found."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from fedpriv.cli.analyses.findings import print_findings, print_privacy
from fedpriv.cli.common import print_table

if TYPE_CHECKING:
    from fedpriv.deploy.operator.orders import JobOrder
    from fedpriv.wire.jobs import Job

JobName = Annotated[
    str, typer.Option(metavar="NAME", help="train, survey, stats, fit, test or calibrate.")
]
By = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="For stats: also describe each of its groups.")
]
Use = Annotated[
    str | None,
    typer.Option(
        metavar="A,B,C",
        help="The columns to survey, describe or fit. Default: the bounds' or the last survey's.",
    ),
]


def order_of(job: str, by: str | None, use: str | None) -> "JobOrder":
    from fedpriv.deploy.operator.orders import JobOrder

    names = next(csv.reader([" ".join((use or "").split())], skipinitialspace=True), [])
    if use is not None and not any(names):
        raise typer.BadParameter("--use names no column. Write it like --use age,sex")
    return JobOrder(cast("Job", job), by, tuple(filter(None, map(str.strip, names))))


def print_job(summary: Mapping[str, Any], folder: Path) -> None:
    from fedpriv.reports.job_page import TITLES, job_table

    if summary["job"] not in TITLES:
        print_findings(summary, folder)
        return
    print_table(*job_table(summary))
    print()
    print_privacy(summary["privacy"], folder)
