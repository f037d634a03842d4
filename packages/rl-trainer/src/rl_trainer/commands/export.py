"""`rl export`."""

from pathlib import Path
from typing import Annotated

import typer

from rl_trainer.export import export_checkpoint


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")],
    step: Annotated[int | None, typer.Option(help="The checkpoint's step. Default: the last whole one.")] = None,
    output: Annotated[Path | None, typer.Option(help="A new folder. Default: RUN/exports/step-NNNNNN.")] = None,
) -> None:
    """Write a checkpoint as a Hugging Face model folder, and print its path."""
    print(export_checkpoint(run, step, output))
