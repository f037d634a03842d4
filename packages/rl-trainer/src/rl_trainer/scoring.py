"""Runs the rewards on completions that are already written."""

import asyncio
import reprlib
from pathlib import Path

from rl_config import Config, ConfigError
from rl_reward import RewardLoop, Score
from rl_trainer.data import Example, read_rows, to_examples
from rl_trainer.task import as_sample, check_rewards


def score_file(config: Config, file: Path) -> list[Score]:
    """A score for each row of a data file that has a `completion` column."""
    examples = to_examples(read_rows([file.absolute()], "FILE"), config.data, prompt_required=False)
    samples = [as_sample(example, _completion(example)) for example in examples]
    with RewardLoop(config.reward) as rewards:
        check_rewards(rewards, examples)
        return asyncio.run(rewards.score(samples))


def _completion(example: Example) -> str:
    match example.row.get("completion"):
        case str(text) | [*_, {"content": str(text)}]:
            return text
        case None:
            columns = ", ".join(map(str, example.row))
            raise ConfigError(f"{example.origin}: this row has no `completion`. Its columns are: {columns}.")
        case other:
            raise ConfigError(f"{example.origin}: `completion` must be text or messages, not {reprlib.repr(other)}.")
