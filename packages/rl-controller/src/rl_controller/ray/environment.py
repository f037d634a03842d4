"""What a worker's process gets of the driver's environment."""

import os
import re
import sys
from typing import Any

from rl_config import ConfigError

_PASSED_ON = ("HF_", "GLOO_", "NCCL_", "TORCH_NCCL_", "NVTE_", "PYTORCH_", "CUDA_DEVICE_MAX_CONNECTIONS")
_SECRET = re.compile(r"TOKEN|SECRET|PASSWORD|KEY|://\S*@", re.IGNORECASE)


def given_runtime_env(options: dict[str, Any], use_gpu: bool) -> dict[str, Any]:
    """The one actor option that is the user's to set. A request for at most the pool's one device is met anyway."""
    most = {"num_cpus": 1, "num_gpus": int(use_gpu)}
    for name, value in options.items():
        if name != "runtime_env" and value is not None and not (name in most and value <= most[name]):
            raise ConfigError(f"the actor option {name}={value!r} is not supported: the pool and the group decide that")
    return dict(options.get("runtime_env") or {})


def passed_on() -> dict[str, str]:
    """The driver's variables that workers need, secrets included."""
    return {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}


def with_drivers_variables(runtime_env: dict[str, Any], here: bool) -> dict[str, Any]:
    """Adds the driver's variables that aren't secret. `here` says that all workers are on the driver's machine."""
    # A cluster shows its runtime environments to all its users.
    public = {name: value for name, value in passed_on().items() if not _SECRET.search(f"{name}={value}")}
    if here:
        public |= {"HOME": os.path.expanduser("~"), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return runtime_env | {"env_vars": public | runtime_env.get("env_vars", {})}
