"""`rl eval`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rl_config import load_config
from rl_trainer.commands.common import ConfigFile, Json, Overrides
from rl_trainer.run import display
from rl_trainer.run.files import json_line
from rl_trainer.sampling import evaluation as eval_api


def evaluate(
    config_file: ConfigFile,
    overrides: Overrides = None,
    json: Json = False,
    samples: Annotated[int, typer.Option(help="For each prompt. Several need trainer.eval_temperature.")] = 1,
    pass_reward: Annotated[
        float | None,
        typer.Option(help="A sample passes if its reward is at least this. Default: if its answer gets full marks."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Also score this model, and give the paired difference.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="The folder for the samples. Default: a new one in the run folder's eval/.")
    ] = None,
) -> None:
    """Score model.path on data.val, with pass@k and 95% intervals.

    A model may be a hub id, a model folder, a run folder, a checkpoint or an adapter.
    """
    config = load_config(config_file, overrides or [])
    metrics = eval_api.evaluate(config, samples=samples, pass_reward=pass_reward, against=against, output=output)
    if json:
        sys.stdout.write(json_line(metrics))
    else:
        display.show(display.evaluation(metrics))
