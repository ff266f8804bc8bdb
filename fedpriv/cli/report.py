"""`fedpriv report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedpriv.cli.common import Json, print_json


def command(
    run_dirs: Annotated[
        list[Path], typer.Argument(metavar="RUN_DIR...", help="Finished runs' folders.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html", help="Default: report.html, in the run's folder if it is alone."
        ),
    ] = None,
    plots: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also save each plot there, as SVG, PDF and CSV."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write one page about a run, or overlay several. It needs no network."""
    from fedpriv.files import check_output, write_atomically
    from fedpriv.reports.run_page import REPORT_FILE, report_page

    out = out or (run_dirs[0] if len(run_dirs) == 1 else Path()) / REPORT_FILE
    check_output(out, keep=[p for run in run_dirs for p in run.glob("*") if p.suffix != ".html"])
    write_atomically(out, report_page(run_dirs, plots))
    if as_json:
        print_json({"report": str(out), "runs": [str(run) for run in run_dirs]})
    else:
        print(out)
