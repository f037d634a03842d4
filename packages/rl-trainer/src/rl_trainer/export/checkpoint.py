"""From a run's checkpoint to a Hugging Face model folder."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rl_config import Config, ConfigError, ModelConfig, is_hub_model
from rl_trainer.data.task import require_model
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.errors import TrainingError
from rl_trainer.export.adapter import export_adapter, is_adapter
from rl_trainer.export.folder import Export, write_export
from rl_trainer.run.best import best_of
from rl_trainer.run.checkpoints import Checkpoints, run_of
from rl_trainer.run.divergence import diverged_after, lacked_gradient
from rl_trainer.run.files import step_name
from rl_trainer.run.folder import stored_config
from rl_trainer.run.origin import check_base, read_origin

log = logging.getLogger(__name__)

Step = int | Literal["best"] | None


def export_checkpoint(source: Path, step: Step = None, output: Path | None = None, base: str | None = None) -> Export:
    """Does what `rl export` does, short of uploading.

    Args:
        source: A run folder, one of its checkpoints, or a peft adapter's folder.
        step: Which checkpoint. None is the last whole one.
        output: A new folder, in the place of the one under the run's `exports`.
        base: Where the run's base model is now, if it has moved.
    """
    source = Path(os.path.abspath(source))
    if output and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ConfigError(f"--output: {output} exists and is not an empty folder.")
    if is_adapter(source):
        if not output or step is not None or base:
            raise ConfigError(f"{source} is an adapter. To merge it give --output, and neither --step nor --base.")
        return export_adapter(ModelConfig(path=str(source)), output.absolute())
    if not (found := run_of(source)):
        raise ConfigError(f"{source} is not a run folder, or a checkpoint in one.")
    run, named = found
    if named is not None and step not in (None, named):
        raise ConfigError(f"--step {step} contradicts {source}. Give the run folder, or leave --step out.")
    config, checkpoints = stored_config(run), Checkpoints(run / "checkpoints")
    if config.trainer.mode == "rollout_only":
        raise ConfigError(f"{run} has trainer.mode=rollout_only, so it trained no model.")
    if base and base != config.model.path:
        config.model.path, config.model.revision = base if is_hub_model(base, Path()) else os.path.abspath(base), None
    elif moved := _base_beside(run, config):
        config.model.path = str(moved)
    if config.model.chat_template and (template := run / "given_template.jinja").is_file():
        config.model.chat_template = str(template)  # The user's file may have changed since.
    # Held before anything slow, so that a run that goes on doesn't prune it meanwhile.
    with _held(run, checkpoints, step if named is None else named) as number:
        if fault := checkpoints.fault(number):
            raise ConfigError(f"Checkpoint {checkpoints.path(number)} is damaged: {fault}.")
        if diverged_after(run, number):
            earlier = [saved for saved in checkpoints.steps() if saved < number]
            remedy = f"Export an earlier step, with --step {earlier[-1]}" if earlier else "No earlier one is kept"
            raise TrainingError(f"{run} diverged: the model of step {number} gave logits that aren't finite. {remedy}.")
        if lacked_gradient(run, number):
            message = "%s ended without a finite gradient at the weights of step %d, which may have diverged. %s"
            log.warning(message, run, number, "Score the export with `rl eval` before you use it.")
        try:
            require_model(config)
        except ConfigError as error:
            remedy = f"If the run's base model has moved, name its place: rl export {run} --base PATH"
            raise ConfigError(f"{error} {remedy}") from None
        check_base(run, config.model)

        from rl_engines import EngineRegistry

        vocabulary = Vocabulary.load(config)
        engine = EngineRegistry.get_engine_cls("language_model", config.actor.backend, "cpu")

        def write_weights(folder: Path) -> None:
            engine.export_checkpoint(vocabulary.config.model, checkpoints.path(number) / "actor", folder)

        output = output.absolute() if output else run / "exports" / step_name(number)
        try:
            return write_export(vocabulary, run, number, write_weights, output)
        except OSError as error:
            raise ConfigError(f"Can't write to {output}: {error.strerror}.") from None


def _base_beside(run: Path, config: Config) -> Path | None:
    """The base model's new folder, if it moved together with the run. Its checksums must still confirm it."""
    was = Path(str(config.model.path))
    if not was.is_absolute() or was.exists() or "files" not in read_origin(run)["models"].get("model.path", {}):
        return None
    now = Path(os.path.normpath(run / os.path.relpath(was, str(config.trainer.output_dir))))
    return now if (now / "config.json").is_file() or is_adapter(now) else None


@contextlib.contextmanager
def _held(run: Path, checkpoints: Checkpoints, step: Step) -> Iterator[int]:
    """The chosen step. If the run prunes it just before it is held, the choice is made again."""
    with contextlib.ExitStack() as stack:
        while True:
            number = _chosen(run, checkpoints, step)
            try:
                stack.enter_context(checkpoints.held(number))
                break
            except ConfigError:
                if number in checkpoints.steps():
                    raise
        yield number


def _chosen(run: Path, checkpoints: Checkpoints, step: Step) -> int:
    if not (steps := checkpoints.steps()):
        raise ConfigError(f"{run} has no checkpoint yet.")
    if step is None:
        return checkpoints.last_whole()
    if step == "best":
        if not (best := best_of(run)):
            raise ConfigError(f"--step best: none of the checkpoints of {run} was validated. It needs data.val.")
        if best.base_wins:
            message = "The base model scored %s=%.4g, and step %d, the best that has a checkpoint, no more: %.4g."
            log.warning(message, best.metric, best.base_value, best.step, best.value)
        return best.step
    if step not in steps:
        raise ConfigError(f"{run} has no checkpoint of step {step}, only of {', '.join(map(str, steps))}.")
    return step
