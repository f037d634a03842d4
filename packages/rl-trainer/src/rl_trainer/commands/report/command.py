"""`rl report`."""

from pathlib import Path
from typing import Annotated

import typer

from rl_trainer.commands.report import write_report
from rl_trainer.commands.report.table import table
from rl_trainer.run import display


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    output: Annotated[Path | None, typer.Option(help="Default: RUN/report.html; for several, ./report.html.")] = None,
) -> None:
    """Write one HTML page of curves and samples. Print a table of the runs, and then the page's path."""
    page, described = write_report(runs, output)
    display.show(f"{table(described)}\n\n{page}")
