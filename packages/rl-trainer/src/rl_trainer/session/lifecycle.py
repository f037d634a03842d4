"""All that happens around a loop's steps: weight syncs, metrics, validation, checkpoints, signals and failures."""

import contextlib
import logging
import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rl_config import Config
from rl_controller import Batch, WorkerError, WorkerGroup
from rl_trainer.callbacks import Observer
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.errors import LoopError, TrainingError
from rl_trainer.export import save_model
from rl_trainer.metrics import Metrics
from rl_trainer.run.best import validation_interval
from rl_trainer.run.display import say
from rl_trainer.run.divergence import GradientGuard, divergence, shows_divergence
from rl_trainer.run.files import safe_records
from rl_trainer.run.folder import RunFolder
from rl_trainer.run.phases import lacks_memory, phase
from rl_trainer.run.replay import batch_file
from rl_trainer.runtime.roles import Roles
from rl_trainer.sampling.experience import model_inputs
from rl_trainer.sampling.failures import UnusableSamples
from rl_trainer.sampling.feeds import Feed
from rl_trainer.session.saver import Saver
from rl_trainer.session.step import Step

log = logging.getLogger(__name__)

Validate = Callable[[int], Metrics]
Validation = Callable[[int], tuple[Metrics, list[dict[str, Any]]]]
"""Gives a step's validation metrics, and the lines of its samples file."""


class Lifecycle:
    """The inside of a `Session`.

    Attributes:
        validation: That of `data.val`, if there is any.
        before_step: Is called when nothing of the step before is held here any more.
    """

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        roles: Roles,
        folder: RunFolder,
        feed: Feed,
        check_signals: Callable[[], None],
    ) -> None:
        self.config, self.vocabulary, self.roles, self.feed = config, vocabulary, roles, feed
        self.saver = Saver(folder, roles, feed.cursor)
        self.validation: Validation | None = None
        self.before_step: Callable[[], object] = lambda: None
        self._folder, self._check_signals = folder, check_signals
        self._guard = GradientGuard(config, folder.history_to_start())
        self._observers: Sequence[Observer] = ()
        self._validate: Validate | None = None
        self._step: Step | None = None
        self._trial_row: Batch | None = None
        self._has_begun = self._has_ended = self._has_diverged = False
        self._can_save = True
        roles.check_signals = self._stop_if_signalled

    def run(self, loop: Callable[[], object], observers: Sequence[Observer]) -> None:
        """Calls the loop. If it fails, the last finished step is saved, if the weights are still that step's."""
        self._observers = observers
        try:
            loop()
            if not self._has_begun:
                raise LoopError("The loop took no step. Write it as `for step in session.steps(): ...`.")
            if not self._has_ended:
                self._end_after_break()
        except BaseException as error:
            if shows_divergence(error):
                raise self._divergence() from error
            self._save_after(error)
            raise

    def steps(self, validate: Validate | None) -> Iterator[int]:
        if self._has_begun:
            raise LoopError("session.steps() can be called once. For phases, test the step inside one loop.")
        self._has_begun, self._validate = True, validate
        return self._steps()

    def current_step(self, caller: str) -> Step:
        if self._step is None:
            raise LoopError(f"`{caller}` belongs inside `for step in session.steps():`.")
        return self._step

    def check_step(self, number: int, caller: str) -> None:
        """Refuses any step but the current one, which outside the steps is the last finished."""
        if not self._has_begun and number != self.saver.step:
            raise LoopError(f"Take the step for session.{caller} from `for step in session.steps():`.")
        current = self._step.number if self._step else self.saver.step
        if not isinstance(number, int) or number != current:
            shown = number if isinstance(number, int) else f"a {type(number).__name__}"
            raise LoopError(f"The first argument of session.{caller} must be the current step, {current}, not {shown}.")
        if caller == "rows":
            self.current_step("session.rows")

    def sample(self, number: int, prompts: list[Any] | None, samples: int | None, score: bool) -> Batch:
        # What is sampled outside a step, as by a validation of the user's, is in no step's file or metrics.
        step = self.current_step("session.sample(step)") if prompts is None else self._step or Step(number)
        if self.roles.sampler and self.roles.has_unpublished_weights:
            raise LoopError(
                "The actor has been updated, and the sampler doesn't have its new weights. "
                "Call session.publish() before you sample again."
            )
        began = time.perf_counter()
        with phase("sampling"):
            if self.roles.sampler:
                self.roles.return_devices()
            if prompts is None:
                experience = self.feed.sample(number)
            else:
                name = f"step {number}, call {step.sample_calls + 1}" if self._step else f"after step {number}"
                experience = self.feed.sample_given(number, name, prompts, samples, score)
        step.sample_seconds += time.perf_counter() - began
        if prompts is None and not self.roles.engines:
            with phase("saving"):
                stored = replace(experience, records=safe_records(experience.records))
                stored.save(batch_file(self._folder.path, number), self.vocabulary.checksum)
        return step.add(experience)

    @contextlib.contextmanager
    def calling(self, role: str) -> Iterator[WorkerGroup]:
        """The role's engine, for calls inside."""
        with phase("training"):
            try:
                # A step ends with a sync in any case, so within one the sampler needn't keep its weights.
                yield self.roles.take_devices_for(role, keep_weights=self._step is None)
            except BaseException as error:
                if lacks_memory(error):
                    traceback.clear_frames(error.__traceback__)  # They hold the pass's tensors.
                # A pass that failed has changed no weight. But on several devices, ranks may be left waiting.
                recovered = isinstance(error, Exception) and all(g.recover() for g in self.roles.engines.values())
                self._can_save = self._can_save and recovered
                raise

    def before_optimizer_step(self, role: str, batch: Batch) -> None:
        self.saver.weights_changed = True
        if role == "actor":
            self.roles.has_unpublished_weights = True
            if len(batch):
                self._trial_row = model_inputs(batch[:1])

    def publish(self) -> None:
        if self.roles.engines:
            if self._step and self._save_is_due(self._step.number):
                self._try_actor()  # Now, while it has the devices.
            with phase("training"):
                self.roles.publish(self._step.number if self._step else self.saver.step)

    def log(self, metrics: Metrics) -> None:
        if self._step:
            self._step.logged |= metrics
        else:
            self._folder.log(self.saver.step, metrics)

    def _steps(self) -> Iterator[int]:
        start, last = self.saver.step, self.config.trainer.steps
        if start == self._folder.first_step or self._validation_is_due(start):
            self._validate_once(start)
        for number in range(start + 1, last + 1):
            self._stop_if_signalled()
            self.before_step()
            self._step = Step(number)
            yield number
            if self._end_step():
                break
        self._end_run()

    def _end_step(self) -> bool:
        """Returns whether an observer ends the run."""
        step = self.current_step("the end of a step")
        self.publish()
        metrics = self.feed.cursor.metrics() | step.metrics()
        with phase("saving"):
            if step.records:
                self._folder.write_samples("samples", step.number, step.records)
            self._folder.log(step.number, metrics)
        self.saver.note_end_of(step.number)
        self._step = None
        self._guard.stepped(step.number, metrics)
        for observer in self._observers:
            observer.stepped(step.number, metrics)
        if self._save_is_due(step.number) or self._guard.fault():
            self._save_unless_diverged()
        if fault := self._guard.fault():
            raise fault
        if self._validation_is_due(step.number):
            self._validate_once(step.number)
        line = self._folder.last_line
        endings = [observer.ends_run(step.number, line) for observer in self._observers]
        return any(endings)

    def _end_after_break(self) -> None:
        """Ends a run whose loop has left its steps early. The step in progress counts if it updated or logged."""
        if self._step and not self._step.is_empty:
            self._end_step()
        self._step = None
        self._end_run()

    def _end_run(self) -> None:
        step, self._has_ended = self.saver.step, True
        self._save_unless_diverged()
        if step < self.config.trainer.steps:
            say(f"The run ends early, after step {step}. Started again, it goes on with step {step + 1}.")
        if not self.roles.engines:
            return
        self._validate_once(step)
        if fault := self._guard.fault(finished=True):
            raise fault
        with phase("saving"):
            actor = self.roles.take_devices_for("actor")
            save_model(self.vocabulary, self._folder.path, step, actor.export)

    def _validation_is_due(self, step: int) -> bool:
        trainer = self.config.trainer
        return bool(self.roles.engines) and (step == trainer.steps or _every(validation_interval(trainer), step))

    def _validate_once(self, step: int) -> None:
        if not (self.validation or self._validate):
            return
        if not self._folder.has_validation(step):
            metrics: Metrics = {}
            records: list[dict[str, Any]] = []
            if self.validation:
                with phase("sampling"):
                    self.roles.return_devices()
                    metrics, records = self.validation(step)
            if self._validate:
                metrics |= self._validate(step)
            with phase("saving"):
                if records:
                    self._folder.write_samples("validation", step, records)
                self._folder.log_validation(step, metrics)
            for observer in self._observers:
                observer.validated(step, metrics, records)
        if self._folder.is_best(step):
            self._save()

    def _save_is_due(self, step: int) -> bool:
        trainer = self.config.trainer
        if not self.roles.engines:
            return True  # Without weights, a checkpoint is only a note of how far the run has come.
        overdue = self._folder.minutes_since_save() >= (trainer.save_every_minutes or math.inf)
        return step == trainer.steps or _every(trainer.save_every, step) or overdue

    def _try_actor(self) -> None:
        """Scores one row with the actor, if it has changed since the last try."""
        if (row := self._trial_row) is not None:
            with self.calling("actor") as actor:
                self._has_diverged = not actor.score(row).flat("scores").isfinite().all()
            self._trial_row = None

    def _save_unless_diverged(self) -> None:
        """Tries the actor first, so that weights that have diverged displace no checkpoint."""
        self._try_actor()
        if self._has_diverged:
            raise self._divergence()
        self._save()

    def _save(self) -> None:
        self._can_save = False  # If this fails, a second try would too.
        self.saver.save(prune=not self._guard.in_doubt)
        self._can_save = True

    def _save_after(self, error: BaseException) -> None:
        if isinstance(error, UnusableSamples):
            self._folder.write_samples(error.kind, error.step, error.records)
        if lacks_memory(error):
            traceback.clear_frames(error.__traceback__)
        workers_are_whole = not isinstance(error, WorkerError) or all(g.recover() for g in self.roles.engines.values())
        if self._can_save and not self._has_diverged and workers_are_whole and self.saver.can_save:
            self._save()
        elif isinstance(error, LoopError) or not isinstance(error, TrainingError | WorkerError):
            self._warn_of_unsaved_steps()

    def _warn_of_unsaved_steps(self) -> None:
        if self.saver.step > self._folder.saved_step:
            log.warning(
                "Step %d can't be saved%s, so the same command goes on with step %d. For more checkpoints, set "
                "trainer.save_every.",
                self.saver.step,
                ", because the weights have changed since" if self.saver.weights_changed else " after this failure",
                self._folder.saved_step + 1,
            )

    def _stop_if_signalled(self) -> None:
        """A step that has changed the weights runs to its end first, since only then can the run be saved."""
        if not self.saver.weights_changed:
            self._check_signals()

    def _divergence(self) -> Exception:
        step = self._step.number if self._step and self.saver.weights_changed else self.saver.step
        return divergence(self.config, step, self._folder.checkpoints.steps())


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0
