"""What a worker's process gets of the driver's environment."""

import os
import re
import sys
from typing import Any

from rl_config import ConfigError

_PASSED_ON = (
    *("HF_", "VLLM_", "NVTE_", "FLASHINFER_", "TRITON_"),
    *("TORCH_", "PYTORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "CUBLAS_", "CUDNN_", "CUDA_DEVICE_MAX_CONNECTIONS"),
    *("GLOO_", "NCCL_", "FI_", "OFI_NCCL_", "UCX_", "NVSHMEM_"),
)
_OF_ONE_MACHINE = ("VLLM_HOST_IP", "VLLM_PORT")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|KEY", re.IGNORECASE)
# NCCL_IB_PKEY names a partition of the fabric, and many of vLLM's variables count tokens.
_SMALL_NUMBER = re.compile(r"-?\d{1,7}|0x[\da-f]{1,4}", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"://\S*@")


def given_runtime_env(options: dict[str, Any], use_gpu: bool) -> dict[str, Any]:
    """The one actor option that is the user's to set. A request for at most the pool's one device is met anyway."""
    most = {"num_cpus": 1, "num_gpus": int(use_gpu)}
    for name, value in options.items():
        if name != "runtime_env" and value is not None and not (name in most and value <= most[name]):
            raise ConfigError(f"the actor option {name}={value!r} is not supported: the pool and the group decide that")
    return dict(options.get("runtime_env") or {})


def passed_on() -> dict[str, str]:
    """The driver's variables that workers need, secrets included."""
    return {
        name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON) and name not in _OF_ONE_MACHINE
    }


def with_drivers_variables(runtime_env: dict[str, Any], here: bool) -> dict[str, Any]:
    """Adds the driver's variables that aren't secret. `here` says that all workers are on the driver's machine."""
    # A cluster shows its runtime environments to all its users.
    public = {name: value for name, value in passed_on().items() if not _is_secret(name, value)}
    if here:
        public |= {"HOME": os.path.expanduser("~"), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return runtime_env | {"env_vars": public | runtime_env.get("env_vars", {})}


def _is_secret(name: str, value: str) -> bool:
    return bool(_LOGIN_IN_URL.search(value) or (_SECRET_NAME.search(name) and not _SMALL_NUMBER.fullmatch(value)))
