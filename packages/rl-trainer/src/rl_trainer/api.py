"""The Python entry points. Everything that can be checked cheaply is checked before torch is imported."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from rl_config import Config, ConfigError, load_config
from rl_config.backends import require_library
from rl_reward import RewardLoop
from rl_trainer import display
from rl_trainer.metrics import validation_metrics
from rl_trainer.planning.placement import place
from rl_trainer.run import identity
from rl_trainer.run.folder import RunFolder, open_run
from rl_trainer.run.replay import replay_files
from rl_trainer.signals import deferred_signals
from rl_trainer.task import Reward, Rows, Vocabulary, check_rewards, read_examples, require_model
from rl_trainer.trained import trained_models

if TYPE_CHECKING:
    from rl_trainer.roles import Roles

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
    check_runnable(config)
    if config.trainer.mode == "train_only":
        if train_rows is not None or val_rows is not None or callables:
            raise ConfigError("trainer.mode=train_only trains on trainer.replay, so it takes no rows or rewards.")
        return _replay(config)
    train_examples = read_examples(config, "train", train_rows)
    val_examples = read_examples(config, "val", val_rows) if config.data.val or val_rows is not None else []
    with RewardLoop(config.reward, callables) as reward_loop:
        check_rewards(reward_loop, train_examples + val_examples)
        with open_run(config, identity.contents(train_examples, val_examples, callables)) as folder:
            vocabulary = Vocabulary.load(config)
            prompts, val = vocabulary.prompts(train_examples, "train"), vocabulary.prompts(val_examples, "val")

            from rl_trainer.collect import Collector
            from rl_trainer.experience import Experience
            from rl_trainer.loop import Loop

            with _running(config, vocabulary, folder, len(prompts), len(val)) as (roles, check, progress):
                collector = Collector(config, vocabulary, roles.sampler, reward_loop, check)

                def sample(step: int) -> Experience:
                    return Experience.of(collector.for_training(prompts, step))

                validate = partial(collector.for_validation, val) if val else None
                Loop(config, sample, validate, vocabulary, roles, folder, progress).run()
            return folder.history()


def _replay(config: Config) -> list[dict[str, Any]]:
    files = replay_files(config)
    with open_run(config, {}) as folder:
        from rl_trainer.experience import Experience, check_file
        from rl_trainer.loop import Loop

        vocabulary = Vocabulary.load(config)
        for file in files[folder.resume_step :]:
            check_file(file, vocabulary.checksum)
        with _running(config, vocabulary, folder) as (roles, check, progress):

            def read(step: int) -> Experience:
                check()
                return Experience.load(files[step - 1])

            Loop(config, read, None, vocabulary, roles, folder, progress).run()
        return folder.history()


@contextlib.contextmanager
def _running(
    config: Config, vocabulary: Vocabulary, folder: RunFolder, prompts: int = 0, val: int = 0
) -> Iterator[tuple["Roles", Callable[[], None], display.Progress]]:
    """The started roles, a function that raises after a signal or a worker's failure, and the progress bar."""
    from rl_trainer.launch import start_roles
    from rl_trainer.planning.plan import Plan

    plan, hardware = Plan.of(config), ""
    if "critic" in plan.roles(0):
        vocabulary.check_critic()
    with start_roles(plan) as roles, deferred_signals() as check_signals:
        for model, _ in plan.engines:
            device, budget = roles.engines[model.role].describe()
            if model.trainable and not model.engine.micro_batch_size:
                getattr(config, model.role).max_tokens_per_micro_batch = budget
        if plan.engines:
            count, bfloat16 = plan.placement.total_devices, device.compute_dtype(config.model.dtype).itemsize == 2
            config.model.dtype = "bfloat16" if bfloat16 else "float32"
            hardware = f"{f'{count} x ' * (count > 1)}{device.kind} in {config.model.dtype}"
        display.settings(config, prompts, val, hardware, folder.resume_step)
        if plan.engines and not plan.fits(device):
            display.say(
                "With prompts and responses as long as are allowed, memory may run out. `rl plan` says what to change."
            )

        def check() -> None:
            roles.check()
            check_signals()

        with display.Progress(config.trainer.steps, folder.resume_step) as progress:
            yield roles, check, progress


def evaluate(
    config: Settings, *, val_rows: Rows | None = None, rewards: Reward | Sequence[Reward] = ()
) -> dict[str, float]:
    """Does what `rl eval` does: scores `model.path` on the validation data, and returns the `val/...` metrics."""
    config = load_config(config)
    config.trainer.mode = "rollout_only"
    check_runnable(config)
    examples = read_examples(config, "val", val_rows)
    with RewardLoop(config.reward, _listed(rewards)) as reward_loop:
        check_rewards(reward_loop, examples)
        vocabulary = Vocabulary.load(config)
        prompts = vocabulary.prompts(examples, "val")

        from rl_trainer.collect import Collector
        from rl_trainer.launch import start_roles
        from rl_trainer.planning.plan import Plan

        with start_roles(Plan.of(config)) as roles:
            collector = Collector(config, vocabulary, roles.sampler, reward_loop, roles.check)
            return validation_metrics(collector.for_validation(prompts, 0))


def check_runnable(config: Config) -> None:
    require_model(config)
    if config.rollout.backend == "external" and config.trainer.mode != "train_only":
        raise ConfigError("rollout.backend=external is not available in this version, except to rl plan.")
    for model in trained_models(config):
        require_library(model.engine.backend, model.role)
    if not (placement := place(config)).inline and not find_spec("ray"):
        raise ConfigError(
            f"This run needs Ray for its {placement.total_devices} device(s), and Ray is not installed. "
            "Install rl-trainer[ray], or use one device with cluster.executor=inline."
        )


def _listed(rewards: Reward | Sequence[Reward]) -> list[Reward]:
    if callable(rewards) or (isinstance(rewards, tuple) and len(rewards) == 2 and isinstance(rewards[1], int | float)):
        return [rewards]
    return list(rewards)
