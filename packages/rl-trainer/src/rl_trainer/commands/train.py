"""`rl train`."""

from pathlib import Path

from rl_config import load_config
from rl_trainer import api, display
from rl_trainer.commands.common import ConfigFile, Overrides, exit_with
from rl_trainer.errors import Interrupted
from rl_trainer.run.files import read_lines
from rl_trainer.run.folder import best_step, samples_file


def train(config_file: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model.

    Run again with the same trainer.output_dir, it resumes.
    """
    config = load_config(config_file, overrides or [])
    try:
        history = api.train(config)
    except Interrupted as stop:
        exit_with(str(stop), 128 + stop.signal)
    run = Path(str(config.trainer.output_dir))
    if config.trainer.mode == "rollout_only":
        print(f"The batches are in {run / 'batches'}. Train on them with trainer.mode=train_only trainer.replay={run}")
        return
    before, after = (read_lines(samples_file(run, "validation", step)) for step in (0, config.trainer.steps))
    # Replayed rewards are the sampling run's, and say nothing about this one.
    if config.trainer.mode == "full":
        print(display.summary(history, before, after))
    print(f"The trained model is in {run / 'model'}")
    best = best_step(history, metric) if (metric := config.trainer.keep_best) else None
    if best not in (None, config.trainer.steps):
        print(f"Step {best} had the highest {metric}. Get that model with: rl export {run} --step {best}")
