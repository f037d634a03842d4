"""`train`, the Python side of `rl train`."""

from collections.abc import Sequence
from typing import Any

from rl_config import load_config
from rl_trainer.callbacks import Callback
from rl_trainer.given import Agent, Environment, Given, Reward, Rows, Settings, Tool, listed, with_objects
from rl_trainer.session.session import Loop
from rl_trainer.session.start import run_training


def train(
    config: Settings,
    *,
    train_rows: Rows | None = None,
    val_rows: Rows | None = None,
    rewards: Reward | Sequence[Reward] = (),
    tools: Sequence[Tool] = (),
    environment: Environment | None = None,
    agent: Agent | None = None,
    loop: Loop | None = None,
    callbacks: Callback | Sequence[Callback] = (),
) -> list[dict[str, Any]]:
    """Does what `rl train` does, and returns the lines of `metrics.jsonl`.

    Args:
        config: A YAML file, a mapping of the same shape, or a `Config`, which is left as it is.
        train_rows: Mappings that take the place of `data.train`.
        val_rows: Mappings that take the place of `data.val`.
        rewards: Functions, each alone or as `(function, weight)`, that are added to `reward.functions`.
        tools: Functions that the model may call, after those of `rollout.tools`.
        environment: A class, a factory or a mapping of those, in place of `rollout.environment`.
        agent: A function of `(row, url)`, in place of `rollout.agent`.
        loop: A function of a `Session` that takes the place of the built-in loop.
        callbacks: Functions of `(step, metrics)`, called after each step. If one returns true, the run ends there.
    """
    given = Given(
        train_rows=train_rows,
        val_rows=val_rows,
        rewards=listed(rewards),
        tools=tools,
        environment=environment,
        agent=agent,
        loop=loop,
        callbacks=[callbacks] if callable(callbacks) else list(callbacks),
    )
    return run_training(with_objects(load_config(config), given), given)
