"""The Python entry points. Everything that can be checked cheaply is checked before torch is imported."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from rl_config import Config, load_config
from rl_reward import RewardLoop
from rl_trainer import display
from rl_trainer.metrics import validation_metrics
from rl_trainer.run import identity
from rl_trainer.run.folder import open_run
from rl_trainer.task import Reward, Rows, Vocabulary, check_rewards, read_examples, require_model

Settings = Config | Mapping[str, Any] | str | os.PathLike[str]


def train(
    config: Settings,
    *,
    train_rows: Rows | None = None,
    val_rows: Rows | None = None,
    rewards: Reward | Sequence[Reward] = (),
) -> list[dict[str, Any]]:
    """Does what `rl train` does, and returns the lines of `metrics.jsonl`.

    Args:
        config: A YAML file, a mapping of the same shape, or a `Config`.
        train_rows: Mappings that take the place of `data.train`.
        val_rows: Mappings that take the place of `data.val`.
        rewards: Functions, each alone or as `(function, weight)`, that are added to `reward.functions`.
    """
    config, callables = load_config(config), _listed(rewards)
    require_model(config)
    train_examples = read_examples(config, "train", train_rows)
    val_examples = read_examples(config, "val", val_rows) if config.data.val or val_rows is not None else []
    with RewardLoop(config.reward, callables) as reward_loop:
        check_rewards(reward_loop, train_examples + val_examples)
        with open_run(config, identity.contents(train_examples, val_examples, callables)) as folder:
            vocabulary = Vocabulary.load(config)
            prompts, val = vocabulary.prompts(train_examples, "train"), vocabulary.prompts(val_examples, "val")

            from rl_trainer.collect import Collector
            from rl_trainer.loop import Loop
            from rl_trainer.roles import start_roles

            with start_roles(config) as roles:
                config.actor.max_tokens_per_micro_batch = roles.actor.max_tokens_per_micro_batch()
                display.plan(config, len(prompts), len(val), roles.actor.hardware(), folder.resume_step)
                collector = Collector(config, vocabulary, roles.sampler, reward_loop)
                with display.Progress(config.trainer.steps, folder.resume_step) as progress:
                    Loop(config, prompts, val, roles, collector, folder, progress).run()
            return folder.history()


def evaluate(
    config: Settings, *, val_rows: Rows | None = None, rewards: Reward | Sequence[Reward] = ()
) -> dict[str, float]:
    """Does what `rl eval` does: scores `model.path` on the validation data, and returns the `val/...` metrics."""
    config = load_config(config)
    require_model(config)
    examples = read_examples(config, "val", val_rows)
    with RewardLoop(config.reward, _listed(rewards)) as reward_loop:
        check_rewards(reward_loop, examples)
        vocabulary = Vocabulary.load(config)
        prompts = vocabulary.prompts(examples, "val")

        from rl_trainer.collect import Collector
        from rl_trainer.roles import start_sampler

        with start_sampler(config) as sampler:
            return validation_metrics(Collector(config, vocabulary, sampler, reward_loop).for_validation(prompts, 0))


def _listed(rewards: Reward | Sequence[Reward]) -> list[Reward]:
    if callable(rewards) or (isinstance(rewards, tuple) and len(rewards) == 2 and isinstance(rewards[1], int | float)):
        return [rewards]
    return list(rewards)
