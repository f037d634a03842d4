"""From a run's checkpoint to a Hugging Face model folder."""

from pathlib import Path

from rl_config import ConfigError, load_config
from rl_trainer.run.checkpoints import Checkpoints
from rl_trainer.run.files import step_name, write_folder
from rl_trainer.task import require_model
from rl_trainer.vocabulary import Vocabulary


def export_checkpoint(source: Path, step: int | None, output: Path | None) -> Path:
    """`source` is a run folder, or one of its checkpoints. Returns the folder that was written."""
    run = source = source.absolute()
    if source.parent.name == "checkpoints" and (number := source.name.removeprefix("step-")).isdigit():
        if step not in (None, int(number)):
            raise ConfigError(f"--step {step} contradicts {source}. Give the run folder, or leave --step out.")
        run, step = source.parents[1], int(number)
    if not (run / "run.json").is_file():
        raise ConfigError(f"{source} is not a run folder, or a checkpoint in one.")
    config, checkpoints = load_config(run / "config.yaml"), Checkpoints(run / "checkpoints")
    if config.trainer.mode == "rollout_only":
        raise ConfigError(f"{run} has trainer.mode=rollout_only, so it trained no model.")
    if not checkpoints.steps():
        raise ConfigError(f"{run} has no checkpoint yet.")
    step = checkpoints.last_whole() if step is None else step
    if step not in checkpoints.steps():
        raise ConfigError(
            f"{run} has no checkpoint of step {step}, only of {', '.join(map(str, checkpoints.steps()))}."
        )
    if fault := checkpoints.fault(step):
        raise ConfigError(f"Checkpoint {checkpoints.path(step)} is damaged: {fault}.")
    if output and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ConfigError(f"--output: {output} exists and is not an empty folder.")
    require_model(config)

    from rl_engines import EngineRegistry

    vocabulary = Vocabulary.load(config)
    engine = EngineRegistry.get_engine_cls("language_model", config.actor.backend, "cpu")

    def write(folder: Path) -> None:
        engine.export_checkpoint(config.model, checkpoints.path(step) / "actor", folder)
        vocabulary.save(folder)

    output = output.resolve() if output else run / "exports" / step_name(step)
    try:
        write_folder(output, write)
    except OSError as error:
        raise ConfigError(f"Can't write to {output}: {error.strerror}.") from None
    return output
