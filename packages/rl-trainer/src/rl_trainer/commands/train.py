"""`rl train`."""

from pathlib import Path

from rl_config import load_config
from rl_trainer import api
from rl_trainer.commands.common import ConfigFile, Overrides, exit_with
from rl_trainer.errors import Interrupted
from rl_trainer.run import display
from rl_trainer.run.best import best_of, by_code, lower_is_better
from rl_trainer.run.files import read_lines
from rl_trainer.run.folder import samples_file, stored_config
from rl_trainer.run.origin import read_origin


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
        display.show(
            f"The batches are in {run / 'batches'}. Train on them with trainer.mode=train_only trainer.replay={run}"
        )
        return
    first, last = history[0]["step"], history[-1]["step"]
    before, after = (read_lines(samples_file(run, "validation", step)) for step in (first, last))
    # Replayed rewards are the sampling run's, and say nothing about this one. Nor do those from before an edit.
    if config.trainer.mode == "full":
        display.show(display.summary(by_code(history, read_origin(run)["edits"])[-1] or history[-1:], before, after))
    display.show(f"The trained model is in {run / 'model'}")
    # A resume may have inherited the setting.
    if not (stored_config(run).trainer.keep_best and (best := best_of(run))):
        return
    if best.base_wins:
        display.show(
            f"The base model was best: its {best.metric} was {best.base_value:.3g} at step 0, "
            f"against {best.value:.3g} at step {best.step}, the best that is kept."
        )
    elif best.step != last:
        extreme = "lowest" if lower_is_better(best.metric) else "highest"
        display.show(
            f"Step {best.step} had the {extreme} {best.metric}. Get that model with: rl export {run} --step {best.step}"
        )
