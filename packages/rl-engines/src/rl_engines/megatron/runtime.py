"""What Megatron keeps once for a process: its modules and its process groups."""

import contextlib
import functools
import gc
import importlib
import logging
import warnings
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist

from rl_config import ConfigError, EngineConfig
from rl_controller.models import Device, compat
from rl_engines.megatron import cpu

_users: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
_started: dict[str, object] = {}


@functools.cache
def import_megatron() -> None:
    """Without its notices about optional libraries and deprecations, on which a user can't act."""
    if (logger := logging.getLogger("megatron")).level == logging.NOTSET:
        logger.setLevel(logging.ERROR)
    extensions = logging.getLogger("torch.utils.cpp_extension")
    disabled, extensions.disabled = extensions.disabled, True
    try:
        # With Megatron's loader in our pickles, the driver would have to import Megatron to read a rank's answer.
        with warnings.catch_warnings(action="ignore"), compat.keeping_storage_loader():
            for name in ("adapter", "model", "optimizer"):
                importlib.import_module(f"rl_engines.megatron.{name}")
    finally:
        extensions.disabled = disabled


@contextlib.contextmanager
def building(user: object, config: EngineConfig, device: Device, key: str) -> Iterator[None]:
    """Collective. Inside, Megatron's models can be built. They are valid for as long as `user` lives."""
    import_megatron()
    if _started.setdefault("kind", device.kind) != device.kind:
        raise ConfigError(f"{key}.backend=megatron can't run on {device.kind} in a process where it ran elsewhere.")
    # As it runs, Megatron makes calls that it or torch has deprecated.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"megatron\.")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if device.kind == "cpu":
            cpu.adapt_megatron()
            stack.enter_context(cpu.building())
        _start_groups(config, device, key)
        yield
    _users[user] = key


def _start_groups(config: EngineConfig, device: Device, key: str) -> None:
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel.random import initialize_rng_tracker

    if not dist.is_initialized():
        # Megatron needs groups even for one rank, which has nothing to send.
        compat.start_lone_process_group()
    if (size := dist.get_world_size()) != config.devices:
        raise ConfigError(f"{key}.devices={config.devices}, but Megatron spans all {size} processes of this group.")

    parallel = config.parallel
    layout = parallel.tensor, parallel.pipeline, parallel.sequence, parallel.expert, dist.group.WORLD
    if _started.get("layout") == layout:
        return
    if _started.get("layout"):
        gc.collect()
        if _users:
            other = next(iter(_users.values()))
            raise ConfigError(f"{key}.parallel must equal {other}.parallel: Megatron has one layout in a process.")
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        context_parallel_size=parallel.sequence,
        expert_model_parallel_size=parallel.expert,
        expert_tensor_parallel_size=1,
        create_gloo_process_groups=False,
    )
    # NCCL needs all of a group's ranks in its first operation, and a pipeline's first has only two.
    dist.all_reduce(torch.zeros(1, device=device.place), group=parallel_state.get_pipeline_model_parallel_group())
    # Nothing is initialised or dropped at random, so this tracker leaves the process's generators alone.
    initialize_rng_tracker(inference_rng_tracker=True, force_reset=True)
    _started["layout"] = layout
