"""`rl check`."""

import sys
from typing import Annotated

import typer

from rl_config import load_config
from rl_trainer.commands.common import ConfigFile, Json, Overrides, exit_with
from rl_trainer.run import display
from rl_trainer.run.files import json_line
from rl_trainer.runtime.checks import runnable


def check(
    config_file: ConfigFile,
    overrides: Overrides = None,
    json: Json = False,
    shrink: Annotated[
        bool | None, typer.Option(help="Use a small random model of the same architecture. Default: for a large one.")
    ] = None,
) -> None:
    """Compare the engines, their layout and the sampler with plain transformers.

    It starts the run's workers, and needs no data or reward. It exits with 1 if a difference is too large.
    """
    config = load_config(config_file, overrides or [])
    config = runnable(config)

    from rl_trainer.commands.check.compare import check_run

    result = check_run(config, shrink)
    sys.stdout.write(json_line(result) if json else display.differences(result))
    if result["failed"]:
        exit_with(f"error: too far from plain transformers: {', '.join(result['failed'])}.", 1)
