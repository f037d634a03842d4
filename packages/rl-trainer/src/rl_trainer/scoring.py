"""Runs the rewards on completions that are already written."""

import asyncio
import reprlib
from pathlib import Path

from rl_config import Config, ConfigError, RolloutConfig
from rl_reward import Score
from rl_trainer.api import check_libraries
from rl_trainer.data import Example, read_rows, to_examples
from rl_trainer.reward_setup import attach_reward_models, check_reward_models, reward_loop
from rl_trainer.task import as_sample


def score_file(config: Config, file: Path) -> list[Score]:
    """A score for each row of a data file that has a `completion` column."""
    examples = to_examples(read_rows([file.absolute()], "FILE", config.data), config.data, prompt_required=False)
    samples = [as_sample(example, _completion(example)) for example in examples]
    # With no server to sample from and nothing to train, the only roles are the reward models.
    config.trainer.mode, config.algorithm.teacher = "rollout_only", None
    config.model.path = None
    config.rollout = RolloutConfig(backend="external", timeout_seconds=config.rollout.timeout_seconds)
    with reward_loop(config, [], examples) as rewards:
        if not config.reward.models:
            return asyncio.run(rewards.score(samples))
        check_libraries(config)
        check_reward_models(config)

        from rl_trainer.launch import start_roles
        from rl_trainer.planning.plan import Plan

        with start_roles(Plan.of(config)) as roles:
            attach_reward_models(config, roles, rewards)
            return roles.wait(rewards.score(samples))


def _completion(example: Example) -> str:
    match example.row.get("completion"):
        case str(text) | [*_, {"content": str(text)}]:
            return text
        case None:
            columns = ", ".join(map(str, example.row))
            raise ConfigError(f"{example.origin}: this row has no `completion`. Its columns are: {columns}.")
        case other:
            raise ConfigError(f"{example.origin}: `completion` must be text or messages, not {reprlib.repr(other)}.")
