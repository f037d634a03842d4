"""`rl export`."""

from pathlib import Path
from typing import Annotated

import typer

from rl_config import ConfigError
from rl_trainer.export.checkpoint import Step, export_checkpoint
from rl_trainer.run import display


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")],
    step: Annotated[str | None, typer.Option(help="A checkpoint's step, or best. Default: the last whole one.")] = None,
    output: Annotated[Path | None, typer.Option(help="A new folder. Default: RUN/exports/step-NNNNNN.")] = None,
    base: Annotated[str | None, typer.Option(help="Where the run's base model is now, if it has moved.")] = None,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Also upload it to this hub repository.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let --push create, or write to, a public one.")] = False,
) -> None:
    """Write a checkpoint as a Hugging Face model folder, and print its path."""
    if public and push is None:
        raise ConfigError("--public needs --push REPO.")
    if push is not None:
        from rl_trainer.export import hub

        hub.check_push(push)
    written = export_checkpoint(run, _step(step), output, base)
    display.show(str(written.folder))
    if push is not None:
        display.show(hub.push(written, push, public))


def _step(text: str | None) -> Step:
    if text is None:
        return None
    if text == "best":
        return "best"
    if not text.isdecimal():
        raise ConfigError(f"--step must be a step's number or best, not {text}.")
    return int(text)
