"""`rl report`."""

from pathlib import Path
from typing import Annotated

import typer

from rl_trainer.report import write_report


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    output: Annotated[Path | None, typer.Option(help="Default: RUN/report.html; for several, ./report.html.")] = None,
) -> None:
    """Write one HTML page of curves and samples, and print its path."""
    print(write_report(runs, output))
