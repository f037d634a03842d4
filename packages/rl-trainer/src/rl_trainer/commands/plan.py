"""`rl plan`."""

import sys

from rl_config import load_config
from rl_trainer.commands.common import ConfigFile, Json, Overrides
from rl_trainer.data.task import require_model
from rl_trainer.planning.drawing import draw
from rl_trainer.run.files import json_line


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
