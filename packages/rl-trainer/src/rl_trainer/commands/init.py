"""`rl init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from rl_trainer.commands.starter import write_starter


def init(folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="It is made if need be.")] = Path()) -> None:
    """Write a config, data and a reward to start from.

    They train as they are. No file is overwritten.
    """
    paths = write_starter(folder)
    print(f"Wrote {', '.join(map(str, paths))}.\nTrain with: rl train {shlex.quote(str(paths[0]))}")
