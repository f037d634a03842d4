"""The training loop."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rl_config import Config
from rl_controller import Batch, WorkerError
from rl_trainer.collect import Episode
from rl_trainer.display import Progress
from rl_trainer.experience import Experience
from rl_trainer.metrics import validation_metrics
from rl_trainer.report import report_afterwards
from rl_trainer.roles import Roles
from rl_trainer.run.folder import RunFolder
from rl_trainer.run.loggers import open_loggers
from rl_trainer.run.replay import batch_file
from rl_trainer.update import Updater
from rl_trainer.vocabulary import Vocabulary
from rl_trainer.watch import Watch, phase


@dataclass
class Loop:
    config: Config
    experience: Callable[[int], Experience]
    """Samples and scores a step's prompts, or reads the step's saved batch."""
    validate: Callable[[int], list[Episode]] | None
    vocabulary: Vocabulary
    roles: Roles
    folder: RunFolder
    progress: Progress

    def __post_init__(self) -> None:
        self._updater, self._watch = Updater(self.config, self.roles.engines), Watch(self.config)

    def run(self) -> None:
        if start := self.folder.resume_step:
            self.roles.load(self.folder.checkpoints.path(start), start)
            self._updater.load(self.folder.checkpoints.path(start))
        self.folder.begin(self.config)
        self._watch.resumed(self.folder.history())
        with report_afterwards(self.folder.path), open_loggers(self.config, self.folder) as self._to_loggers:
            self._steps_after(start)

    def _steps_after(self, start: int) -> None:
        trainer = self.config.trainer
        self._validate_if_due(start)
        for step in range(start + 1, trainer.steps + 1):
            self._step(step)
            overdue = self.folder.minutes_since_save() >= (trainer.save_every_minutes or math.inf)
            # Without weights, a checkpoint is only a note of how far the run has come.
            if step == trainer.steps or _every(trainer.save_every, step) or overdue or not self._trains:
                self._save(step)
            self._validate_if_due(step)
        if self._trains:
            with self.roles.training():
                self.folder.save_model(self._export)

    def _step(self, step: int) -> None:
        began = time.perf_counter()
        with self._saving_on_failure(step - 1):
            experience = self.experience(step)
        metrics, sampled = dict(experience.metrics), time.perf_counter()

        if self._trains:
            with phase("training"), self.roles.training(version=step):
                metrics |= self._updater.update(experience.batch, step)
            metrics["time/update"] = time.perf_counter() - sampled
        else:
            experience.save(batch_file(self.folder.path, step), self.vocabulary.checksum)

        self.folder.write_samples("samples", step, experience.records)
        metrics |= {"time/sample": sampled - began, "time/step": time.perf_counter() - began}
        self.folder.log(step, metrics)
        self._to_loggers(step, metrics)
        self.progress.stepped(step, metrics)
        self._watch.stepped(step, metrics)

    def _validate_if_due(self, step: int) -> None:
        trainer = self.config.trainer
        due = step == 0 or (self._trains and (step == trainer.steps or _every(trainer.eval_every, step)))
        if self.validate and due and not self.folder.has_validation(step):
            with self._saving_on_failure(step):
                episodes = self.validate(step)
            records = [episode.record() for episode in episodes]
            self.folder.write_samples("validation", step, records)
            metrics = validation_metrics(episodes)
            if "teacher" in self.roles.engines:
                with phase("training"), self.roles.training():
                    batch = Batch.from_trajectories([own for episode in episodes for own in episode.trajectories])
                    metrics["val/teacher_kl"] = self._updater.teacher_kl(batch)
            self.folder.log(step, metrics)
            self._to_loggers(step, metrics)
            self.progress.validated(step, metrics)
            self._watch.validated(step, records)
        if self.validate and due and self.folder.best_step() == step:
            self._save(step)

    def _save(self, step: int) -> None:
        def write(checkpoint: Path) -> None:
            self.roles.save(checkpoint)
            self._updater.save(checkpoint)

        with phase("saving"):
            self.folder.save_checkpoint(step, write)

    def _export(self, folder: Path) -> None:
        self.roles.engines["actor"].export(folder)
        self.vocabulary.save(folder)

    @contextlib.contextmanager
    def _saving_on_failure(self, step: int) -> Iterator[None]:
        """Sampling leaves the weights as they are, so a signal or a reward that breaks costs no training."""
        with phase("sampling"):
            try:
                yield
            except WorkerError:
                raise  # The workers are gone, and their weights with them.
            except BaseException:
                self._save(step)
                raise

    @property
    def _trains(self) -> bool:
        return bool(self.roles.engines)


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0
