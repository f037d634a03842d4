"""`rl plan`."""

import sys
from typing import Annotated

import typer

from rl_config import ConfigError, load_config
from rl_trainer.commands.common import ConfigFile, Json, Overrides
from rl_trainer.data.task import require_model
from rl_trainer.planning.drawing import draw
from rl_trainer.run.files import json_line


def plan(
    config_file: ConfigFile,
    overrides: Overrides = None,
    json: Json = False,
    tflops: Annotated[
        float | None, typer.Option(help="A device's multiply rate, from rl bench. Default on a GPU: an H100's.")
    ] = None,
    gb_per_second: Annotated[float | None, typer.Option(help="Its memory's bandwidth, likewise.")] = None,
) -> None:
    """Show which devices a run would use, how much memory, and about how long a step takes.

    It reads only the model's configuration. With cluster.device and cluster.device_memory_gib it plans for other
    hardware than this machine's.
    """
    for option, rate in ("--tflops", tflops), ("--gb-per-second", gb_per_second):
        if rate is not None and not 1e-6 <= rate <= 1e9:
            raise ConfigError(f"{option}={rate:g} is no rate of a device. `rl bench` prints this machine's.")
    config = load_config(config_file, overrides or [])
    require_model(config)

    from rl_trainer.planning.summary import summarize

    summary = summarize(config, tflops, gb_per_second)
    sys.stdout.write(json_line(summary) if json else draw(summary) + "\n")
