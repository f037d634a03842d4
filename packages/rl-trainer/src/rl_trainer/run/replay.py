"""Finds the batches that a `train_only` run trains on."""

from pathlib import Path

from rl_config import Config, ConfigError, algorithm_parts, load_stored, lookup, require
from rl_trainer.run.files import step_name

# They shape a batch, and training reads it by them.
_MUST_MATCH = ("rollout.temperature", "rollout.samples_per_prompt", "trainer.prompts_per_step")


def batch_file(run: Path, step: int) -> Path:
    return run / "batches" / f"{step_name(step)}.safetensors"


def replay_files(config: Config) -> list[Path]:
    """One for each step. Refuses a run that has too few, or that sampled with other settings."""
    require(config, "trainer.replay")
    run, steps = Path(str(config.trainer.replay)), config.trainer.steps
    if run == Path(str(config.trainer.output_dir)):
        raise ConfigError(f"trainer.replay and trainer.output_dir are both {run}. Choose another trainer.output_dir.")
    if not batch_file(run, 1).is_file() or not (run / "config.yaml").is_file():
        problem = "has no saved batches" if run.is_dir() else "is not a folder"
        raise ConfigError(f"trainer.replay: {run} {problem}. It must be the folder of a trainer.mode=rollout_only run.")
    sampled = load_stored(run / "config.yaml")
    for key in _MUST_MATCH:
        if lookup(config, key) != lookup(sampled, key):
            raise ConfigError(f"{key} is {lookup(config, key)}, but trainer.replay has {lookup(sampled, key)}.")
    ours, theirs = algorithm_parts(config.algorithm), algorithm_parts(sampled.algorithm)
    if ours.advantage == "remax" != theirs.advantage:
        raise ConfigError("ReMax needs greedy baselines, and trainer.replay wasn't sampled with algorithm.name=remax.")
    if ours.resample_rounds and not theirs.resample_rounds:
        raise ConfigError("trainer.replay was sampled without resampling. Set algorithm.resample_rounds=0.")
    if ours.routing_replay == "sampler" != theirs.routing_replay:
        raise ConfigError(
            "algorithm.routing_replay=sampler needs batches that were sampled with it, and trainer.replay has no "
            "routes. Sample again, or set algorithm.routing_replay=true for the trainer's own."
        )
    for step in range(2, steps + 1):
        if not batch_file(run, step).is_file():
            raise ConfigError(f"trainer.steps is {steps}, but trainer.replay has batches only up to step {step - 1}.")
    return [batch_file(run, step) for step in range(1, steps + 1)]
