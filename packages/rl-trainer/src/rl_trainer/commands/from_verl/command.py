"""`rl from-verl`."""

import sys
from typing import Annotated

import typer

from rl_trainer.run import display


def from_verl(
    arguments: Annotated[list[str], typer.Argument(metavar="ARG", help="verl's key=value overrides, or a script.")],
) -> None:
    """Print a verl command line as a config, and list what couldn't be carried over."""
    from rl_trainer.commands.from_verl import convert

    settings, notes = convert(arguments)
    sys.stdout.write(settings)
    for note in notes:
        display.say(note)
