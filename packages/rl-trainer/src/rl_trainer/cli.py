"""The `rl` command."""

import functools
import os
import shlex
import sys
from pathlib import Path
from statistics import fmean
from typing import Annotated, NoReturn

import typer

from rl_config import ConfigError, load_config
from rl_trainer import api, display
from rl_trainer.errors import Interrupted, TrainingError
from rl_trainer.export import export_checkpoint
from rl_trainer.planning.drawing import draw
from rl_trainer.report import write_report
from rl_trainer.run.files import json_line, read_lines
from rl_trainer.run.folder import best_step, samples_file
from rl_trainer.scoring import score_file
from rl_trainer.starter import write_starter
from rl_trainer.task import load_prompts, require_model

app = typer.Typer(
    help="Reinforcement-learning post-training for Hugging Face language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# `--trainer.steps=3` is read as an override, so that it is answered with the nearest real key.
command = functools.partial(app.command, context_settings={"ignore_unknown_options": True})

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file of settings.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Settings that win over it.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="It is made if need be.")] = Path()) -> None:
    """Write a config, data and a reward to start from.

    They train as they are. No file is overwritten.
    """
    paths = write_starter(folder)
    print(f"Wrote {', '.join(map(str, paths))}.\nTrain with: rl train {shlex.quote(str(paths[0]))}")


@command()
def train(config_file: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model.

    Run again with the same trainer.output_dir, it resumes.
    """
    config = load_config(config_file, overrides or [])
    try:
        history = api.train(config)
    except Interrupted as stop:
        _exit(str(stop), 128 + stop.signal)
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


@command("eval")
def evaluate(
    config_file: ConfigFile,
    overrides: Overrides = None,
    json: Json = False,
    samples: Annotated[int, typer.Option(help="For each prompt. Several need trainer.eval_temperature.")] = 1,
    pass_reward: Annotated[float, typer.Option(help="A sample passes if its reward is at least this.")] = 1.0,
) -> None:
    """Score model.path on data.val, with pass@k and 95% intervals."""
    metrics = api.evaluate(load_config(config_file, overrides or []), samples=samples, pass_reward=pass_reward)
    sys.stdout.write(json_line(metrics) if json else display.evaluation(metrics))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    output: Annotated[Path | None, typer.Option(help="Default: RUN/report.html; for several, ./report.html.")] = None,
) -> None:
    """Write one HTML page of curves and samples, and print its path."""
    print(write_report(runs, output))


@command()
def preview(config_file: ConfigFile, overrides: Overrides = None, json: Json = False) -> None:
    """Show training rows as the model will see them.

    It shows the first three; with --json, every row that is kept.
    """
    prompts = load_prompts(load_config(config_file, overrides or []))
    if json:
        for prompt in prompts:
            row = {"prompt": prompt.prompt, "answer": prompt.example.answer, "text": prompt.text}
            sys.stdout.write(json_line({**row, "tokens": len(prompt.ids)}))
        return
    for prompt in prompts[:3]:
        print(f"--- {prompt.example.origin}: {len(prompt.ids)} tokens\n{prompt.text}")
        if prompt.example.answer is None:
            print("--- no answer. A reward can read any column; to see one here and in reports, set data.answer_key.\n")
        else:
            print(f"--- answer: {display.excerpt(repr(prompt.example.answer))}\n")
    lengths = [len(prompt.ids) for prompt in prompts]
    print(f"{len(prompts)} prompts of {min(lengths)} to {max(lengths)} tokens, {fmean(lengths):.0f} on average.")


@command()
def score(
    config_file: ConfigFile,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A data file with a `completion` column.")],
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Run the rewards on written completions, loading no model.

    It exits with 1 if no row gets a reward.
    """
    scores = score_file(load_config(config_file, overrides or []), file)
    for number, result in enumerate(scores, 1):
        if json:
            line = {"reward": result.reward, "error": result.error}
            sys.stdout.write(json_line(line | {k: v for k, v in result.metrics.items() if k not in line}))
        else:
            extras = "".join(f"  {name} {value:.4g}" for name, value in result.metrics.items())
            print(f"row {number}: {'unscored' if result.reward is None else f'{result.reward:.4g}'}{extras}")
    if rewards := [result.reward for result in scores if result.reward is not None]:
        print(f"Mean reward {fmean(rewards):.4g} ({len(rewards)} scored).", file=sys.stderr)
    if errors := [(number, result.error) for number, result in enumerate(scores, 1) if result.reward is None]:
        print(f"{len(errors)} of {len(scores)} rows are unscored. Row {errors[0][0]}: {errors[0][1]}", file=sys.stderr)
    if not rewards:
        sys.exit(1)


@command()
def plan(config_file: ConfigFile, overrides: Overrides = None, json: Json = False) -> None:
    """Show which devices a run would use, and how much memory.

    It reads only the model's configuration. With cluster.device and cluster.device_memory_gib it plans for other
    hardware than this machine's.
    """
    config = load_config(config_file, overrides or [])
    require_model(config)

    from rl_trainer.planning.plan import Hardware, Plan

    planned, hardware = Plan.of(config), Hardware.described(config)
    planned.check(hardware.device.kind)
    summary = planned.summary(hardware)
    sys.stdout.write(json_line(summary) if json else draw(summary) + "\n")


@command()
def check(
    config_file: ConfigFile,
    overrides: Overrides = None,
    json: Json = False,
    shrink: Annotated[
        bool | None, typer.Option(help="Use a small random model of the same architecture. Default: for a large one.")
    ] = None,
) -> None:
    """Compare the engines, their layout and the sampler with plain transformers.

    It starts the run's workers, and needs no data or reward. It exits with 1 if a difference is too large.
    """
    config = load_config(config_file, overrides or [])
    api.check_runnable(config)

    from rl_trainer.check.compare import check_run

    result = check_run(config, shrink)
    sys.stdout.write(json_line(result) if json else display.differences(result))
    if result["failed"]:
        _exit(f"error: too far from plain transformers: {', '.join(result['failed'])}.", 1)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")],
    step: Annotated[int | None, typer.Option(help="The checkpoint's step. Default: the last whole one.")] = None,
    output: Annotated[Path | None, typer.Option(help="A new folder. Default: RUN/exports/step-NNNNNN.")] = None,
) -> None:
    """Write a checkpoint as a Hugging Face model folder, and print its path."""
    print(export_checkpoint(run, step, output))


@command("from-verl")
def from_verl(
    arguments: Annotated[list[str], typer.Argument(metavar="ARG", help="verl's key=value overrides.")],
) -> None:
    """Print a verl command line as a config, and list what couldn't be carried over."""
    from rl_trainer.from_verl import convert

    settings, notes = convert(arguments)
    sys.stdout.write(settings)
    for note in notes:
        display.say(note)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="rl")
    except ConfigError as error:
        _exit(f"error: {error}", 2)
    except TrainingError as error:
        _exit(f"error: {error}", 1)


def _exit(message: str, status: int) -> NoReturn:
    display.say(message)
    sys.exit(status)
