"""From our settings to a running vLLM engine."""

import contextlib
import os
import textwrap
from collections.abc import Iterator
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from rl_config import ConfigError, Serving
from rl_config.checks import vllm_arguments
from rl_controller.models import Device
from rl_rollout.vllm import media
from rl_rollout.vllm.extension import Executor, Extension
from rl_rollout.vllm.loading import model_arguments
from rl_rollout.vllm.processes import Node


def engine_config(
    serving: Serving, node: Node, device: Device, cache_bytes: int, limits: list[int | None], sleeps: bool, sees: bool
) -> Any:
    """This node's `VllmConfig`, for sequences that are no longer than any of `limits`."""
    key, parallel, alone = serving.key, serving.parallel, serving.replica_size == 1
    if current_platform.device_type != device.kind:
        raise ConfigError(f"{key}.backend=vllm can't use this machine's {device.kind}. Use {key}.backend=local.")
    ours = {
        **model_arguments(serving),
        "dtype": device.compute_dtype(serving.model.dtype),
        "runner": "generate" if serving.task == "generate" else "pooling",
        "tensor_parallel_size": parallel.tensor,
        "pipeline_parallel_size": parallel.pipeline,
        "data_parallel_size": parallel.data,
        "enable_expert_parallel": parallel.expert > 1,
        "distributed_executor_backend": "uni" if alone else "mp",
        "worker_extension_cls": f"{Extension.__module__}.{Extension.__name__}",
        "kv_cache_memory_bytes": cache_bytes,
        # Given the cache's size, vLLM uses this only to demand that so much is free.
        "gpu_memory_utilization": 0.01,
        "enable_sleep_mode": sleeps and device.kind != "cpu",
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
    }
    if node.count > 1:
        ours |= {"nnodes": node.count, "node_rank": node.rank, "master_addr": node.first_address}
        ours |= {"data_parallel_rpc_port": node.handshake_port}
    if serving.routes:
        ours["enable_return_routed_experts"] = True
    if sees:
        for name in sorted(serving.options.keys() & {*media.OPTIONS, *media.UNUSABLE}):
            raise ConfigError(f"{key}.options.{name} can't be set: the run processes pictures, by model.processor.")
        ours |= media.OPTIONS
    defaults = {"skip_tokenizer_init": True, "use_tqdm_on_load": False}
    with refusing(serving):
        arguments = AsyncEngineArgs(**defaults | vllm_arguments(serving.options) | ours)
        current_platform.pre_register_and_update()
        arguments.max_model_len = min(filter(None, [*limits, arguments.create_model_config().max_model_len]))
        # This context has the batch sizes for throughput.
        config = arguments.create_engine_config(UsageContext.LLM_CLASS, headless=node.rank > 0)
    layout = config.parallel_config
    if layout.nnodes_within_dp > 1 and device.kind == "cpu":
        # A worker counts its node's devices to tell which ranks are there, and would count one CPU.
        layout.assigned_physical_gpu_ids = list(range(layout.local_world_size))
    if not config.model_config.is_moe:
        # Without experts, each data-parallel engine is a world of its own, and needs its own place to meet.
        layout.master_port += layout.data_parallel_rank
    # Lets the workers go down to one thread once they have loaded. More would spin on the cores of others.
    os.environ[OMP_NUM_THREADS_SET_BY_VLLM] = "1"
    return config


def start_engine(serving: Serving, config: Any) -> Any:
    """The `AsyncLLM` on a replica's first node. It waits for the processes on the others."""
    executor = UniProcExecutor if serving.replica_size == 1 else Executor
    with refusing(serving):
        return AsyncLLM(config, executor, log_stats=False, log_requests=False)


@contextlib.contextmanager
def refusing(serving: Serving) -> Iterator[None]:
    """What vLLM raises inside comes out as a `ConfigError`."""
    key = serving.key
    try:
        yield
    except Exception as error:
        cause = textwrap.shorten(str(error), 400, placeholder=" ...")
        raise ConfigError(
            f"{key}.backend=vllm: vLLM can't serve {serving.model.path} with these settings. "
            f"If it doesn't support the model, use {key}.backend=local. It says: {cause}"
        ) from error
