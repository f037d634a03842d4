"""The training loop."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import cast

from rl_config import Config
from rl_controller import ClassWithInitArgs, WorkerGroup
from rl_controller.models import Device
from rl_reward import RewardLoop
from rl_rollout import Sampler
from rl_trainer import display
from rl_trainer.collect import Collector
from rl_trainer.data import Prompt
from rl_trainer.errors import Interrupted
from rl_trainer.metrics import Metrics, training_metrics, validation_metrics
from rl_trainer.order import prompt_indices
from rl_trainer.run.folder import RunFolder
from rl_trainer.signals import deferred_signals
from rl_trainer.task import Vocabulary
from rl_trainer.update import update_actor, with_advantages
from rl_trainer.workers import PolicyWorker, RolloutWorker


def run_training(
    config: Config,
    folder: RunFolder,
    vocabulary: Vocabulary,
    train: Sequence[Prompt],
    val: Sequence[Prompt],
    rewards: RewardLoop,
) -> None:
    trainer, start = config.trainer, folder.resume_step
    with contextlib.ExitStack() as stack:

        def group(worker: ClassWithInitArgs) -> WorkerGroup:
            return stack.enter_context(WorkerGroup(cls_with_init=worker))

        device = Device.select(config.cluster)
        display.plan(
            config, len(train), len(val), f"{device.kind} in {device.compute_dtype(config.model.dtype)}", start
        )
        actor = group(ClassWithInitArgs(PolicyWorker, config))
        # Always the initial model, also on a resume.
        reference = (
            group(ClassWithInitArgs(PolicyWorker, config, trainable=False)) if config.algorithm.kl_coef else None
        )
        rollout = group(ClassWithInitArgs(RolloutWorker, config, actor.model()))
        collector = Collector(config, vocabulary, cast(Sampler, rollout), rewards)

        if start:
            actor.load(folder.checkpoints.path(start) / "actor")
            rollout.load_weights(None, start)
        config.actor.max_tokens_per_micro_batch = actor.max_tokens_per_micro_batch()
        folder.begin(config)
        progress = stack.enter_context(display.Progress(trainer.steps, start))

        def save(step: int) -> None:
            folder.save_checkpoint(step, lambda path: actor.save(path / "actor"), trainer.keep_checkpoints)

        @contextlib.contextmanager
        def saving_on_failure(step: int) -> Iterator[None]:
            """Sampling leaves the weights as they are, so a reward that breaks costs no training."""
            try:
                yield
            except BaseException:
                save(step)
                raise

        def validate_if_due(step: int) -> None:
            due = step in (0, trainer.steps) or _every(trainer.eval_every, step)
            if val and due and not folder.has_validation(step):
                with saving_on_failure(step):
                    episodes = collector.for_validation(val, step)
                folder.write_samples("validation", step, [episode.record() for episode in episodes])
                metrics = validation_metrics(episodes)
                folder.log(step, metrics)
                progress.validated(step, metrics)

        validate_if_due(start)
        signals = stack.enter_context(deferred_signals())
        for step in range(start + 1, trainer.steps + 1):
            if signals:
                save(step - 1)
                raise Interrupted(signals[0], f"Stopped and saved after step {step - 1}. The same command resumes.")
            began = time.perf_counter()

            prompts = [train[index] for index in prompt_indices(config, len(train), step)]
            with saving_on_failure(step - 1):
                episodes = collector.for_training(prompts, step)
            metrics = training_metrics(episodes, step)
            sampled = time.perf_counter()

            metrics |= update_actor(config, with_advantages(episodes), step, actor, reference)
            rollout.load_weights(None, step)
            updated = time.perf_counter()

            folder.write_samples("samples", step, [episode.record() for episode in episodes])
            metrics |= {"time/sample": sampled - began, "time/update": updated - sampled}
            metrics["time/step"] = time.perf_counter() - began
            folder.log(step, metrics)
            progress.trained(step, metrics)

            if step == trainer.steps or _every(trainer.save_every, step):
                save(step)
            validate_if_due(step)

        folder.save_model(lambda path: actor.export(path, vocabulary.stop_ids))


def run_validation(config: Config, vocabulary: Vocabulary, val: Sequence[Prompt], rewards: RewardLoop) -> Metrics:
    with WorkerGroup(cls_with_init=ClassWithInitArgs(RolloutWorker, config)) as rollout:
        return validation_metrics(Collector(config, vocabulary, cast(Sampler, rollout), rewards).for_validation(val, 0))


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0
