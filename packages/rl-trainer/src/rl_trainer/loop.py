"""The training loop."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rl_config import Config
from rl_trainer.collect import Collector
from rl_trainer.data import Prompt
from rl_trainer.display import Progress
from rl_trainer.metrics import training_metrics, validation_metrics
from rl_trainer.order import prompt_indices
from rl_trainer.roles import Roles
from rl_trainer.run.folder import RunFolder
from rl_trainer.signals import deferred_signals
from rl_trainer.update import update_actor, with_advantages


@dataclass
class Loop:
    config: Config
    train: Sequence[Prompt]
    val: Sequence[Prompt]
    roles: Roles
    collector: Collector
    folder: RunFolder
    progress: Progress

    def run(self) -> None:
        trainer, start = self.config.trainer, self.folder.resume_step
        if start:
            self.roles.load(self.folder.checkpoints.path(start), start)
        self.folder.begin(self.config)

        with deferred_signals() as self.collector.check_for_stop:
            self._validate_if_due(start)
            for step in range(start + 1, trainer.steps + 1):
                self._step(step)
                overdue = self.folder.minutes_since_save() >= (trainer.save_every_minutes or math.inf)
                if step == trainer.steps or _every(trainer.save_every, step) or overdue:
                    self._save(step)
                self._validate_if_due(step)
            self.folder.save_model(lambda path: self.roles.actor.export(path, self.collector.vocabulary))

    def _step(self, step: int) -> None:
        began = time.perf_counter()
        prompts = [self.train[index] for index in prompt_indices(self.config, len(self.train), step)]
        with self._saving_on_failure(step - 1):
            episodes = self.collector.for_training(prompts, step)
        metrics = training_metrics(episodes, step)
        sampled = time.perf_counter()

        batch = with_advantages(episodes)
        metrics |= update_actor(self.config, batch, step, self.roles.actor, self.roles.reference)
        self.roles.publish_weights(step)
        updated = time.perf_counter()

        self.folder.write_samples("samples", step, [episode.record() for episode in episodes])
        metrics |= {"time/sample": sampled - began, "time/update": updated - sampled}
        metrics["time/step"] = time.perf_counter() - began
        self.folder.log(step, metrics)
        self.progress.trained(step, metrics)

    def _validate_if_due(self, step: int) -> None:
        due = step in (0, self.config.trainer.steps) or _every(self.config.trainer.eval_every, step)
        if self.val and due and not self.folder.has_validation(step):
            with self._saving_on_failure(step):
                episodes = self.collector.for_validation(self.val, step)
            self.folder.write_samples("validation", step, [episode.record() for episode in episodes])
            metrics = validation_metrics(episodes)
            self.folder.log(step, metrics)
            self.progress.validated(step, metrics)

    def _save(self, step: int) -> None:
        self.folder.save_checkpoint(step, self.roles.save, self.config.trainer.keep_checkpoints)

    @contextlib.contextmanager
    def _saving_on_failure(self, step: int) -> Iterator[None]:
        """Sampling leaves the weights as they are, so a signal or a reward that breaks costs no training."""
        try:
            yield
        except BaseException:
            self._save(step)
            raise


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0
