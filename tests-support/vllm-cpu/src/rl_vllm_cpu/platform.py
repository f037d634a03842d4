"""vLLM's CPU platform, without its compiled code. Most of vLLM can't be imported before this module has been."""

import gc
import importlib
import logging
import os
import sys
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

# Optional, of use only on a GPU, and slow to import.
for package in ("b12x", "ml_dtypes"):
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
# Advice that only a compiled build could follow.
_ADVICE = ("Inductor compilation was", "Enforce eager set", "OMP_NUM_THREADS=", "%s is not found in LD_PRELOAD")
for source in ("vllm.config.vllm", "vllm.utils.torch_utils", "vllm.v1.worker.cpu_worker"):
    logging.getLogger(source).addFilter(lambda record: not str(record.msg).startswith(_ADVICE))
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)


class TorchCpuPlatform(CpuPlatform):  # type: ignore[misc]
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls) -> Any:
        """One that vLLM has no kernels for."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return 0

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm.model_executor.models import registry

        # That process exists to keep CUDA out of this one, and it imports everything again.
        registry._run_in_subprocess = lambda function: function()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        if vllm_config.model_config:
            vllm_config.model_config.enforce_eager = True
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.utils import system_utils

        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.parallel_config.enable_dbo = False
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.TorchCpuWorker"
        os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_DISABLE_SHARED_EXPERTS_STREAM="1")
        # Imports are nearly all of the start, so the engine's processes are forked once they are done.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        system_utils.is_in_ray_actor = system_utils.cuda_is_in_bad_fork = lambda: False
        importlib.import_module(f"{__package__}.worker")
        gc.freeze()

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Small, so that short prompts meet the prefix cache too."""
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = 16
