"""Starts a plan's workers and runs the loop on them; and after a worker or a host is lost, does so again."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace

from rl_config import Config, ConfigError, with_values
from rl_trainer.callbacks import CallbackObserver
from rl_trainer.commands.report import report_afterwards
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.errors import TrainingError, WorkerLost
from rl_trainer.given import Given
from rl_trainer.loop import built_in_loop
from rl_trainer.planning.plan import Plan
from rl_trainer.run import display
from rl_trainer.run.folder import RunFolder
from rl_trainer.run.loggers import open_loggers
from rl_trainer.run.phases import phase
from rl_trainer.run.progress import Progress, announce
from rl_trainer.run.signals import deferred_signals
from rl_trainer.run.watch import Watch
from rl_trainer.runtime.launch import start_roles
from rl_trainer.runtime.roles import Roles
from rl_trainer.sampling.feeds import Feed
from rl_trainer.session.garbage import collecting_between_steps
from rl_trainer.session.lifecycle import Lifecycle
from rl_trainer.session.models import models_of
from rl_trainer.session.session import Session
from rl_trainer.session.validation import built_in_validation

log = logging.getLogger(__name__)


def drive(config: Config, plan: Plan, vocabulary: Vocabulary, folder: RunFolder, feed: Feed, given: Given) -> None:
    limit = config.trainer.max_restarts
    for restart in range(1, limit + 2):
        try:
            _attempt(config, plan, vocabulary, folder, feed, given, after_loss=restart > 1)
            return
        except WorkerLost as error:
            if restart > limit:
                raise
            folder.find_start()
            message = "%s\nRestart %d of %d (trainer.max_restarts): going on after step %d."
            log.warning(message, str(error).splitlines()[0], restart, limit, folder.start.step)


def _attempt(
    config: Config, plan: Plan, vocabulary: Vocabulary, folder: RunFolder, feed: Feed, given: Given, after_loss: bool
) -> None:
    with contextlib.ExitStack() as stack:
        with phase("start-up"):
            roles = stack.enter_context(start_roles(plan, after_loss))
            folder.find_start(roles.checksums)
        check_signals = stack.enter_context(deferred_signals())
        config, hardware = _with_choices(config, plan, roles)
        announce(config, hardware, feed.sizes, folder, own_loop=given.loop is not None)

        stack.enter_context(feed.opened(roles, folder.start.cursor))
        lifecycle = Lifecycle(config, replace(vocabulary, config=config), roles, folder, feed, check_signals)
        session = Session(lifecycle, models_of(lifecycle))
        lifecycle.validation = built_in_validation(session, feed)
        with phase("saving"):
            lifecycle.saver.load()
            folder.begin(config)

        stack.enter_context(report_afterwards(folder.path))
        stack.enter_context(_noting_failure(folder))
        observers = [
            stack.enter_context(open_loggers(config, folder)),
            stack.enter_context(Progress(config.trainer.steps, folder.start.step)),
            Watch(config, folder.history()),
            *map(CallbackObserver, given.callbacks),
        ]
        lifecycle.before_step = stack.enter_context(collecting_between_steps(config, plan.placement.inline))
        loop = given.loop or built_in_loop(config)
        lifecycle.run(lambda: loop(session), observers)


def _with_choices(config: Config, plan: Plan, roles: Roles) -> tuple[Config, str]:
    """The config with the type and the token budgets that the workers chose, and a description of the hardware."""
    if not plan.engines:
        return config, ""
    choices: dict[str, object] = {}
    for model, _ in plan.engines:
        device, budget = roles.engines[model.role].describe()
        if model.trainable and not model.engine.micro_batch_size:
            choices[f"{model.role}.max_tokens_per_micro_batch"] = budget
    dtype = str(device.compute_dtype(config.model.dtype)).removeprefix("torch.")
    if not plan.fits(device):
        display.say(
            "With prompts and responses as long as are allowed, memory may run out. `rl plan` says what to change."
        )
    count = plan.placement.total_devices
    devices = f"{count} x {device.kind}" if count > 1 else device.kind
    return with_values(config, choices | {"model.dtype": dtype}), f"{devices} in {dtype}"


@contextlib.contextmanager
def _noting_failure(folder: RunFolder) -> Iterator[None]:
    """Keeps the error that ends the run, for its report."""
    try:
        yield
    except TrainingError as error:
        folder.warnings.add(str(error), "error", **error.facts)
        raise
    except Exception as error:
        text = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
        folder.warnings.add(text, "error")
        raise
