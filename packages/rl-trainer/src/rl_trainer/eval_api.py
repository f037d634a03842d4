"""`evaluate`, the Python side of `rl eval`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rl_config import ConfigError, load_config
from rl_trainer.api import Settings, check_runnable
from rl_trainer.evaluation import Repeated, evaluation_metrics
from rl_trainer.reward_setup import check_reward_models, collecting, listed, reward_loop
from rl_trainer.task import Reward, Rows, read_examples
from rl_trainer.vocabulary import Vocabulary

if TYPE_CHECKING:
    pass


def evaluate(
    config: Settings,
    *,
    val_rows: Rows | None = None,
    rewards: Reward | Sequence[Reward] = (),
    samples: int = 1,
    pass_reward: float = 1.0,
) -> dict[str, float]:
    """Does what `rl eval` does: scores `model.path` on the validation data, and returns the `val/...` metrics.

    It draws `samples` for each prompt. For pass@k, one passes if its reward is at least `pass_reward`.
    """
    config = load_config(config)
    if samples < 1 or not math.isfinite(pass_reward):
        raise ConfigError(f"--samples must be at least 1 and --pass-reward finite, not {samples} and {pass_reward}.")
    if samples > 1 and not config.trainer.eval_temperature:
        raise ConfigError(f"{samples} greedy samples would all be the same. Add trainer.eval_temperature=1, say.")
    config.trainer.mode, config.algorithm.teacher = "rollout_only", None
    check_runnable(config)
    examples = read_examples(config, "val", val_rows)
    with reward_loop(config, listed(rewards), examples) as scorer:
        vocabulary = Vocabulary.load(config)
        prompts = Repeated(vocabulary.prompts(examples, "val"), samples)
        check_reward_models(config)

        from rl_trainer.launch import start_roles
        from rl_trainer.planning.plan import Plan

        with start_roles(Plan.of(config)) as roles, collecting(config, vocabulary, roles, scorer) as collector:
            return evaluation_metrics(roles.wait(collector.for_validation(prompts, 0)), samples, pass_reward)
