"""`rl eval`."""

import sys
from typing import Annotated

import typer

from rl_config import load_config
from rl_trainer import display, eval_api
from rl_trainer.commands.common import ConfigFile, Json, Overrides
from rl_trainer.run.files import json_line


def evaluate(
    config_file: ConfigFile,
    overrides: Overrides = None,
    json: Json = False,
    samples: Annotated[int, typer.Option(help="For each prompt. Several need trainer.eval_temperature.")] = 1,
    pass_reward: Annotated[float, typer.Option(help="A sample passes if its reward is at least this.")] = 1.0,
) -> None:
    """Score model.path on data.val, with pass@k and 95% intervals."""
    metrics = eval_api.evaluate(load_config(config_file, overrides or []), samples=samples, pass_reward=pass_reward)
    sys.stdout.write(json_line(metrics) if json else display.evaluation(metrics))
