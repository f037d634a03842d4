"""The largest step that the settings allow. A plan reads no data, so it takes every step to be that large."""

from rl_config import Config, Serving, episode_keys, is_offline
from rl_controller.models import ModelInfo
from rl_trainer.planning.floors import StepSize


def largest_step(config: Config, info: ModelInfo) -> StepSize:
    prompts = config.trainer.prompts_per_step
    if is_offline(config):
        # A row costs most if nearly all of it is trained on.
        longest = min(config.data.max_tokens, info.context_length or config.data.max_tokens)
        return StepSize(prompts, 2 if config.algorithm.name == "dpo" else 1, 1, longest - 1)
    prompt, response = config.data.max_prompt_tokens, config.rollout.max_new_tokens
    context = info.context_length or prompt + response
    return StepSize(prompts, config.rollout.samples_per_prompt, min(prompt, context), min(response, context))


def longest_sequence(config: Config, serving: Serving) -> int | None:
    """The most tokens of a prompt with its response. None: as many as the model's context holds."""
    # Nothing else limits the prompts that an agent or an environment writes, or that a reward model reads.
    if serving.name != "rollout" or episode_keys(config) & {"agent", "environment"}:
        return None
    return config.data.max_prompt_tokens + config.rollout.max_new_tokens


def length_keys(config: Config) -> list[str]:
    """The settings that limit a sequence."""
    return ["data.max_tokens"] if is_offline(config) else ["data.max_prompt_tokens", "rollout.max_new_tokens"]
