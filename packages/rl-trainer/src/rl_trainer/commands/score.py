"""`rl score`."""

import sys
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from rl_config import load_config
from rl_reward import Score
from rl_trainer.commands.common import ConfigFile, Json, Overrides
from rl_trainer.commands.scoring import score_file
from rl_trainer.run import display
from rl_trainer.run.files import json_line
from rl_trainer.runtime.checks import refuse_offline


def score(
    config_file: ConfigFile,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A data file with a `completion` column.")],
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Run the rewards on written completions, loading no model.

    It exits with 1 if no row gets a reward.
    """
    config = load_config(config_file, overrides or [])
    refuse_offline(config, "rl score")
    scores = score_file(config, file)
    for number, result in enumerate(scores, 1):
        if json:
            line = {"reward": result.reward, "error": result.error} | ({"failed": True} if result.failed else {})
            sys.stdout.write(json_line(line | {k: v for k, v in result.metrics.items() if k not in line}))
        else:
            extras = "".join(f"  {name} {value:.4g}" for name, value in result.metrics.items())
            display.show(f"row {number}: {_outcome(result)}{extras}")
    if rewards := [result.reward for result in scores if result.reward is not None]:
        display.say(f"Mean reward {fmean(rewards):.4g} ({len(rewards)} scored).")
    for outcome, verb in ("failed", "failed"), ("unscored", "are unscored"):
        if errors := [(number, result.error) for number, result in enumerate(scores, 1) if _outcome(result) == outcome]:
            display.say(f"{len(errors)} of {len(scores)} rows {verb}. Row {errors[0][0]}: {errors[0][1]}")
    if not rewards:
        sys.exit(1)


def _outcome(score: Score) -> str:
    if score.reward is None:
        return "failed" if score.failed else "unscored"
    return f"{score.reward:.4g}"
