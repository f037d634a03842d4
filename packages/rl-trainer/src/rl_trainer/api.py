"""`train`, the Python side of `rl train`. What can be checked cheaply is checked before torch is imported."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_config import Config, ConfigError, load_config, require, require_library, servings
from rl_trainer.data import Prompt
from rl_trainer.data.task import Reward, Rows, read_examples, require_model
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.errors import WorkerLost
from rl_trainer.planning.placement import place
from rl_trainer.planning.trained import trained_models
from rl_trainer.run import display, identity
from rl_trainer.run.best import validation_interval
from rl_trainer.run.code import code_pieces
from rl_trainer.run.folder import RunFolder, open_run
from rl_trainer.run.loggers import check_loggers
from rl_trainer.run.logs import Warnings, redacted_logs
from rl_trainer.run.replay import replay_files
from rl_trainer.run.signals import deferred_signals
from rl_trainer.run.watch import phase
from rl_trainer.sampling.rewards import check_reward_models, collecting, listed, reward_loop
from rl_trainer.sampling.validation import warn_of_groups, with_room_for

if TYPE_CHECKING:
    from rl_trainer.planning.plan import Plan
    from rl_trainer.runtime.roles import Roles

log = logging.getLogger(__name__)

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
    config, callables = load_config(config), listed(rewards)
    check_runnable(config)
    check_loggers(config)
    warnings = Warnings(Path(str(config.trainer.output_dir)))
    with redacted_logs(warnings.add):
        if config.trainer.mode != "train_only":
            return _sample_and_train(config, train_rows, val_rows, callables, warnings)
        if train_rows is not None or val_rows is not None or callables:
            raise ConfigError("trainer.mode=train_only trains on trainer.replay, so it takes no rows or rewards.")
        return _replay(config, warnings)


def _sample_and_train(
    config: Config, train_rows: Rows | None, val_rows: Rows | None, callables: Sequence[Reward], warnings: Warnings
) -> list[dict[str, Any]]:
    train_examples = read_examples(config, "train", train_rows)
    val_examples = read_examples(config, "val", val_rows) if config.data.val or val_rows is not None else []
    if config.trainer.keep_best and not val_examples:
        raise ConfigError(f"trainer.keep_best={config.trainer.keep_best} needs data.val.")
    contents = identity.contents(train_examples, val_examples, callables, config.model.chat_template)
    with (
        reward_loop(config, callables, train_examples + val_examples) as scorer,
        open_run(config, contents, code_pieces(config, callables), warnings) as folder,
    ):
        vocabulary = Vocabulary.load(config)
        prompts, val = vocabulary.prompts(train_examples, "train"), vocabulary.prompts(val_examples, "val")
        if val:
            warn_of_groups(scorer, 1)

        from rl_trainer.loop import Loop
        from rl_trainer.sampling.episodes import Episode
        from rl_trainer.sampling.experience import Experience

        def run(roles: "Roles", progress: display.Progress) -> None:
            with collecting(config, vocabulary, roles, scorer) as collector:

                def sample(step: int) -> Experience:
                    return Experience.of(roles.wait(collector.for_training(prompts, step)))

                def validate(step: int) -> list[Episode]:
                    return roles.wait(collector.for_validation(val, step, len(prompts)))

                dropped = len(val_examples) - len(val)
                Loop(config, sample, validate if val else None, vocabulary, roles, folder, progress, dropped).run()

        return _run(run, config, vocabulary, folder, prompts, val)


def _replay(config: Config, warnings: Warnings) -> list[dict[str, Any]]:
    files = replay_files(config)
    with open_run(config, identity.replay_contents(files[0]), code_pieces(config, ()), warnings) as folder:
        from rl_trainer.loop import Loop
        from rl_trainer.sampling.experience import Experience, check_file

        vocabulary = Vocabulary.load(config)
        for file in files[folder.resume_step :]:
            check_file(file, vocabulary.checksum)

        def run(roles: "Roles", progress: display.Progress) -> None:
            def read(step: int) -> Experience:
                roles.check_signals()
                return Experience.load(files[step - 1])

            Loop(config, read, None, vocabulary, roles, folder, progress).run()

        return _run(run, config, vocabulary, folder)


def _run(
    run: Callable[["Roles", display.Progress], None],
    config: Config,
    vocabulary: Vocabulary,
    folder: RunFolder,
    prompts: Sequence[Prompt] = (),
    val: Sequence[Prompt] = (),
) -> list[dict[str, Any]]:
    """Starts the roles and gives them to `run`; and after a worker's death does so again, from the last checkpoint."""
    from rl_trainer.algorithms.parts import check_parts
    from rl_trainer.planning.plan import Plan
    from rl_trainer.runtime.launch import start_roles

    check_parts(config.algorithm)
    plan, restarts = Plan.of(with_room_for(config, val)), 0
    if plan.engines:
        vocabulary.check_readers()
    check_reward_models(config)
    folder.check_models(config)
    while True:
        try:
            with contextlib.ExitStack() as stack:
                with phase("start-up"):
                    roles = stack.enter_context(start_roles(plan))
                roles.check_signals = stack.enter_context(deferred_signals())
                hardware = _record_choices(plan, roles)
                display.settings(config, len(prompts), len(val), hardware, folder.resume_step)
                if (every := validation_interval(config.trainer)) != config.trainer.eval_every and val:
                    display.say(f"trainer.keep_best has the run validate as with trainer.eval_every={every}.")
                with phase("saving"):
                    run(roles, stack.enter_context(display.Progress(config.trainer.steps, folder.resume_step)))
            return folder.history()
        except WorkerLost as error:
            if (restarts := restarts + 1) > config.trainer.max_restarts:
                raise
            folder.reopen(config)
            again = f"Restart {restarts} of {config.trainer.max_restarts} (trainer.max_restarts)"
            log.warning("%s\n%s: going on after step %d.", str(error).splitlines()[0], again, folder.resume_step)


def _record_choices(plan: "Plan", roles: "Roles") -> str:
    """Writes into the config what the workers chose, and describes the hardware."""
    config = plan.config
    if not plan.engines:
        return ""
    for model, _ in plan.engines:
        device, budget = roles.engines[model.role].describe()
        if model.trainable and not model.engine.micro_batch_size:
            getattr(config, model.role).max_tokens_per_micro_batch = budget
    count, bfloat16 = plan.placement.total_devices, device.compute_dtype(config.model.dtype).itemsize == 2
    config.model.dtype = "bfloat16" if bfloat16 else "float32"
    if not plan.fits(device):
        display.say(
            "With prompts and responses as long as are allowed, memory may run out. `rl plan` says what to change."
        )
    return f"{f'{count} x ' * (count > 1)}{device.kind} in {config.model.dtype}"


def check_runnable(config: Config) -> None:
    """Also settles `rollout.backend=auto`, which workers on other nodes might read differently."""
    require_model(config)
    if config.rollout.backend == "external" and config.trainer.mode != "train_only":
        require(config, "rollout.urls")
    check_libraries(config)


def check_libraries(config: Config) -> None:
    config.rollout.backend = servings(config)[0].backend  # type: ignore[assignment]
    placement = place(config)
    for model in trained_models(config):
        require_library(model.engine.backend, model.role)
    for serving in placement.servings:
        if serving.backend == "vllm" and not find_spec("vllm"):
            raise ConfigError(
                f"{serving.key}.backend=vllm needs vllm, which is not installed. Install rl-trainer[vllm]; "
                "in a clone, use `uv run --extra vllm rl ...`."
            )
    if not placement.inline and not find_spec("ray"):
        raise ConfigError(
            f"This run needs Ray for its {placement.total_devices} device(s), and Ray is not installed. "
            "Install rl-trainer[ray], or use one device with cluster.executor=inline."
        )
