"""`rl bench`."""

from collections.abc import Collection, Sequence
from typing import Annotated

import typer

from rl_config import ConfigError, load_config, sampler_of
from rl_trainer.commands.bench.workloads import SHAPES, WORKLOADS
from rl_trainer.commands.common import Json
from rl_trainer.run.files import json_line


def bench(
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Settings of the timed runs.")
    ] = None,
    shape: Annotated[
        str | None, typer.Option(help=f"The model's size: {', '.join(SHAPES)}. Default: chosen from the device.")
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(help=f"{', '.join(WORKLOADS)}. May be repeated. Default: those that suit the device."),
    ] = None,
    json: Json = False,
) -> None:
    """Time training steps on this machine, against the least that they could take.

    The model is random and of real size, so nothing is downloaded. The first of trainer.steps=4 isn't counted.
    """
    _check_names("--shape", [shape] if shape else [], SHAPES)
    _check_names("--workload", workload or [], WORKLOADS)
    _check_settings(overrides or [])

    from rl_trainer.commands.bench.results import describe, run_benchmark

    for result in run_benchmark(shape, workload or [], overrides or []):
        print(json_line(result).rstrip() if json else describe(result), flush=True)


def _check_names(option: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ConfigError(f"{option}={name} is unknown. Choose from: {', '.join(known)}.")


def _check_settings(overrides: Sequence[str]) -> None:
    config, default = load_config(None, overrides), load_config()
    changed = {
        "model.path": config.model.path,
        "data.train": config.data.train,
        "data.val": config.data.val,
        "trainer.output_dir": config.trainer.output_dir != default.trainer.output_dir,
        "trainer.mode": config.trainer.mode != "full",
        f"rollout.backend={config.rollout.backend}": sampler_of(config).capabilities.external,
        "cluster.address": config.cluster.address,
    }
    if refused := [key for key, value in changed.items() if value]:
        raise ConfigError(
            f"rl bench takes no {refused[0]}: it times steps on this machine, with its own model, data and folder."
        )
    if config.trainer.steps < 2:
        raise ConfigError("trainer.steps must be at least 2 for rl bench, since the first step isn't counted.")
