"""What a run needs on each of its hosts: the driver's packages, and its folders."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from rl_config import BACKENDS, ConfigError
from rl_trainer.planning.plan import Plan

if TYPE_CHECKING:
    from rl_controller.ray import HostWatch

_PACKAGES = "rl-config rl-controller rl-engines rl-rollout rl-reward rl-trainer"
_PACKAGES += " torch transformers tokenizers safetensors tensordict peft numpy"
_DISTRIBUTIONS = {"megatron": "megatron-core"}
"""Where a backend's library is installed under another name than it is imported by."""


def check_hosts(plan: Plan, hosts: HostWatch) -> None:
    libraries = [BACKENDS[m.engine.backend].library for m, _ in plan.engines if m.engine.backend in BACKENDS]
    libraries += [serving.capabilities.library for serving in plan.placement.servings]
    hosts.check_packages([*_PACKAGES.split(), *(_DISTRIBUTIONS.get(name, name) for name in libraries if name)])
    if plan.engines:
        _check_run_folder(plan, hosts)
    _check_models(plan, hosts)


def _check_run_folder(plan: Plan, hosts: HostWatch) -> None:
    folder = Path(str(plan.config.trainer.output_dir))
    for left_by_a_kill in folder.glob(".seen-*"):
        left_by_a_kill.unlink()
    # Only a new file tells the same folder from another of that name.
    with tempfile.NamedTemporaryFile(prefix=".seen-", dir=folder) as marker:
        for names in hosts.unseen({marker.name: plan.placement.actor}).values():
            raise ConfigError(
                f"trainer.output_dir: {folder} can't be seen from {names}, and each rank writes its part of a "
                "checkpoint there. Choose a folder on a file system that all nodes share."
            )


def _check_models(plan: Plan, hosts: HostWatch) -> None:
    """A model need be only where it is loaded, and a copy at the same path will do."""
    placement = plan.placement
    reads = [(model.key, model.model.path, placement.actor) for model, _ in plan.engines]
    for serving in placement.servings:
        key = "model.path" if serving.name == "rollout" else f"{serving.key}.path"
        reads.append((key, serving.model.path, placement.served[serving.name]))
    if plan.engines:
        reads.append(("trainer.resume_from", plan.config.trainer.resume_from, placement.actor))
    keys: dict[str, str] = {}
    readers: dict[str, list[int]] = defaultdict(list)
    for key, path, devices in reads:
        # A hub id is no absolute path.
        if path and os.path.isabs(path) and os.path.exists(path):
            keys.setdefault(path, key)
            readers[path] += devices
    for path, names in hosts.unseen(readers).items():
        raise ConfigError(
            f"{keys[path]}: {path} can't be seen from {names}. Put it on a file system that all nodes share."
        )
