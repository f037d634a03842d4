"""The training loop."""

import contextlib
import copy
import math
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rl_config import Config, ConfigError
from rl_controller import Batch, WorkerError
from rl_trainer.algorithms.update import Updater
from rl_trainer.commands.report import report_afterwards
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.errors import TrainingError
from rl_trainer.export import save_model
from rl_trainer.run.best import validation_interval
from rl_trainer.run.display import Progress
from rl_trainer.run.files import safe_records
from rl_trainer.run.folder import RunFolder
from rl_trainer.run.loggers import open_loggers
from rl_trainer.run.replay import batch_file
from rl_trainer.run.watch import Watch, divergence, lacks_memory, phase, shows_divergence
from rl_trainer.runtime.roles import Roles
from rl_trainer.sampling.episodes import Episode
from rl_trainer.sampling.experience import Experience
from rl_trainer.sampling.failures import UnusableSamples
from rl_trainer.sampling.metrics import validation_metrics

_INPUTS = ["prompt_ids", "response_ids", "loss_mask", "group_id"]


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
    dropped: int = 0
    """Validation rows that the model has no room for."""

    def __post_init__(self) -> None:
        self._updater, self._watch = Updater(self.config, self.roles.engines), Watch(self.config)

    def run(self) -> None:
        if start := self.folder.resume_step:
            self.roles.load(self.folder.checkpoints.path(start), start)
            self._updater.load(self.folder.checkpoints.path(start))
        self.folder.begin(self.config)
        self._watch.resumed(self.folder.history())
        with (
            report_afterwards(self.folder.path),
            self._noting_failure(),
            open_loggers(self.config, self.folder) as self._to_loggers,
            phase("saving"),
        ):
            self._steps_after(start)

    def _steps_after(self, start: int) -> None:
        self._validate_if_due(start)
        for step in range(start + 1, self.config.trainer.steps + 1):
            self._step(step)
            self._validate_if_due(step)
        if self._trains:
            self._watch.check_gradients(finished=True)
            with self.roles.training():
                save_model(
                    self.vocabulary, self.folder.path, self.config.trainer.steps, self.roles.engines["actor"].export
                )

    def _step(self, step: int) -> None:
        began = time.perf_counter()
        with self._saving_on_failure(step - 1):
            experience = self.experience(step)
        metrics, sampled = dict(experience.metrics), time.perf_counter()

        if self._trains:
            with phase("training"), self._saving_on_lack_of_memory(step - 1), self.roles.training(version=step):
                metrics |= self._updater.update(experience.batch, step)
                saves = self._save_is_due(step) or self._watch.would_stop(metrics)
                diverged = saves and not self._gives_finite_logits(experience.batch[:1])
            metrics["time/update"] = time.perf_counter() - sampled
        else:
            # Without weights, a checkpoint is only a note of how far the run has come.
            saves, diverged = True, False
            experience = replace(experience, records=safe_records(experience.records))
            experience.save(batch_file(self.folder.path, step), self.vocabulary.checksum)

        self.folder.write_samples("samples", step, experience.records)
        metrics |= {"time/sample": sampled - began, "time/step": time.perf_counter() - began}
        self.folder.log(step, metrics)
        self._to_loggers(step, metrics)
        self.progress.stepped(step, metrics)
        self._watch.stepped(step, metrics)
        if diverged:
            raise divergence(self.config, step, self.folder.checkpoints.steps())
        if saves:
            self._save(step)
        self._watch.check_gradients()

    def _validate_if_due(self, step: int) -> None:
        trainer = self.config.trainer
        due = step == 0 or (self._trains and (step == trainer.steps or _every(validation_interval(trainer), step)))
        if self.validate and due and not self.folder.has_validation(step):
            with self._saving_on_failure(step):
                episodes = self.validate(step)
            records = [episode.record() for episode in episodes]
            self.folder.write_samples("validation", step, records)
            metrics = validation_metrics(episodes, self.dropped)
            if "teacher" in self.roles.engines:
                with phase("training"), self._saving_on_lack_of_memory(step), self.roles.training():
                    batch = Batch.from_trajectories([own for episode in episodes for own in episode.trajectories])
                    metrics["val/teacher_kl"] = self._updater.teacher_kl(batch)
            self.folder.log(step, metrics)
            self._to_loggers(step, metrics)
            self.progress.validated(step, metrics)
            self._watch.validated(step, records)
        if self.validate and due and self.folder.is_best(step):
            self._save(step)

    def _save_is_due(self, step: int) -> bool:
        trainer = self.config.trainer
        overdue = self.folder.minutes_since_save() >= (trainer.save_every_minutes or math.inf)
        return step == trainer.steps or _every(trainer.save_every, step) or overdue

    def _gives_finite_logits(self, row: Batch) -> bool:
        """A trial before saving, so that weights that have diverged displace no checkpoint and aren't exported."""
        inputs = row.select(_INPUTS, {"media"} & {*row.non_tensor_batch}, [])
        logprobs = self.roles.engines["actor"].score(inputs).flat("scores")
        return bool(logprobs[row.flat("loss_mask")].isfinite().all())

    def _save(self, step: int) -> None:
        def write(checkpoint: Path) -> None:
            self.roles.save(checkpoint)
            self._updater.save(checkpoint)

        with phase("saving"):
            self.folder.save_checkpoint(step, write, prune=not self._watch.in_doubt)

    @contextlib.contextmanager
    def _saving_on_failure(self, step: int) -> Iterator[None]:
        """Sampling leaves the weights as they are, so a signal or a reward that breaks costs no training."""
        with phase("sampling"):
            try:
                yield
            except BaseException as error:
                if shows_divergence(error):
                    raise divergence(self.config, step, self.folder.checkpoints.steps()) from error
                if isinstance(error, UnusableSamples):
                    self.folder.write_samples(error.kind, error.step, error.records)
                # After a `WorkerError` the workers are gone, and their weights with them.
                if not isinstance(error, WorkerError):
                    self._recover_from(error)
                    self._save(step)
                raise

    @contextlib.contextmanager
    def _saving_on_lack_of_memory(self, step: int) -> Iterator[None]:
        """Until an update's first optimizer step, the weights are still those of `step`."""
        before = copy.copy(self._updater)
        try:
            yield
        except Exception as error:
            if self._updater.updates == before.updates and self._recover_from(error):
                self._updater = before
                self._save(step)
            raise

    def _recover_from(self, error: BaseException) -> bool:
        """A pass that ran out of memory has changed no weight. Returns whether the engines can still save."""
        if not lacks_memory(error):
            return False
        traceback.clear_frames(error.__traceback__)  # They hold the pass's tensors.
        return all(group.recover() for group in self.roles.engines.values())

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """Keeps the error that ends the run, for its report."""
        try:
            yield
        except Exception as error:
            text = str(error) if isinstance(error, TrainingError | ConfigError) else f"{type(error).__name__}: {error}"
            self.folder.warnings.add(text, "error")
            raise

    @property
    def _trains(self) -> bool:
        return bool(self.roles.engines)


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0
