"""What the commands share: their usual arguments, and how they end with a message."""

import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from rl_trainer.run import display

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file of settings.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Settings that win over it.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def exit_with(message: str, status: int) -> NoReturn:
    display.say(message)
    sys.exit(status)
