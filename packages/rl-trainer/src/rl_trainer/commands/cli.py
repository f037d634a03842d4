"""The `rl` command."""

import functools
import os
import sys

import typer

from rl_config import ConfigError
from rl_trainer.commands.bench.command import bench
from rl_trainer.commands.chat.command import chat
from rl_trainer.commands.check.command import check
from rl_trainer.commands.common import exit_with
from rl_trainer.commands.evaluate import evaluate
from rl_trainer.commands.export import export
from rl_trainer.commands.from_verl.command import from_verl
from rl_trainer.commands.init import init
from rl_trainer.commands.plan import plan
from rl_trainer.commands.preview import preview
from rl_trainer.commands.report.command import report
from rl_trainer.commands.score import score
from rl_trainer.commands.train import train
from rl_trainer.errors import TrainingError
from rl_trainer.run import display

app = typer.Typer(
    help="Reinforcement-learning post-training for Hugging Face language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# `--trainer.steps=3` is read as an override, so that it is answered with the nearest real key.
command = functools.partial(app.command, context_settings={"ignore_unknown_options": True})

app.command("init")(init)
command("train")(train)
command("eval")(evaluate)
command("chat")(chat)
app.command("report")(report)
command("preview")(preview)
command("score")(score)
command("plan")(plan)
command("check")(check)
command("bench")(bench)
app.command("export")(export)
command("from-verl")(from_verl)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with display.printable_errors():
        try:
            app(prog_name="rl")
        except ConfigError as error:
            exit_with(f"error: {error}", 2)
        except TrainingError as error:
            exit_with(f"error: {error}", 1)
