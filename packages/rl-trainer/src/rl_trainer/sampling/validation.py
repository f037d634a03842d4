"""What validation needs beyond a training step: room for its longest prompt, and groups for some rewards."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from rl_config import Config
from rl_reward import RewardLoop
from rl_trainer.data import Prompt

log = logging.getLogger(__name__)


def with_room_for(config: Config, prompts: Sequence[Prompt]) -> Config:
    """The config to plan with, since validation keeps prompts beyond `data.max_prompt_tokens`.

    It shares every section but `data` with `config`.
    """
    longest = max((len(prompt.ids) for prompt in prompts), default=0)
    if longest <= config.data.max_prompt_tokens:
        return config
    return replace(config, data=replace(config.data, max_prompt_tokens=longest))


def warn_of_groups(rewards: RewardLoop, samples: int) -> None:
    """Warns if a reward compares a prompt's samples, and validation draws only one."""
    if samples == 1 and rewards.group_rewards:
        log.warning(
            "Reward `%s` is given a prompt's samples as a group, but validation draws one sample for each prompt. "
            "If it compares them, val/reward says nothing. For real groups use `rl eval --samples 4 "
            "trainer.eval_temperature=1`.",
            "`, `".join(rewards.group_rewards),
        )
