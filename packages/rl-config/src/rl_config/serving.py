"""The models that a run serves from replicas: the sampler, and each reward model."""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Literal

from rl_config.errors import ConfigError
from rl_config.schema import Config
from rl_config.sections.local_sampler import LocalSamplerOptions
from rl_config.sections.model import LoraConfig, ModelConfig
from rl_config.sections.parallel import ParallelConfig
from rl_config.sections.vllm import check_vllm_options
from rl_config.values import parse_options


@dataclass(frozen=True, kw_only=True)
class Serving:
    name: str = "rollout"
    """The role: `rollout`, `reward.0`, ..."""
    key: str = "rollout"
    """Where its settings are, for messages."""
    backend: str
    model: ModelConfig
    task: Literal["generate", "classify"] = "generate"
    parallel: ParallelConfig
    options: dict[str, Any]
    devices: int | None = None
    """None: as many as the actor has."""

    @property
    def replica_size(self) -> int:
        return _size(self.parallel)


def servings(config: Config) -> list[Serving]:
    """The sampler first."""
    rollout = config.rollout
    found = [
        Serving(
            backend=_sampler_backend(config),
            model=replace(config.model, lora=LoraConfig()),
            parallel=rollout.parallel,
            options=rollout.options,
            devices=rollout.devices or None,
        )
    ]
    for index, own in enumerate(config.reward.models):
        dtype = config.model.dtype if own.dtype == "auto" else own.dtype
        serving = Serving(
            name=f"reward.{index}",
            key=f"reward.models.{index}",
            backend=own.backend,
            model=ModelConfig(path=own.path, dtype=dtype, trust_remote_code=own.trust_remote_code),
            task="generate" if own.judge.prompt else "classify",
            parallel=own.parallel,
            options=own.options,
            devices=own.devices or None,
        )
        automatic = "vllm" if serving.replica_size > 1 else "local"
        found.append(replace(serving, backend=automatic) if own.backend == "auto" else serving)
    return found


def check_serving(serving: Serving, actor_devices: int) -> None:
    key, parallel = serving.key, serving.parallel
    if serving.backend == "external":
        if serving.options or parallel != ParallelConfig():
            name = "options" if serving.options else "parallel"
            raise ConfigError(f"{key}.{name} can't apply to {key}.backend=external. Give it to `vllm serve`.")
        return
    if (devices := serving.devices or actor_devices) % serving.replica_size:
        raise ConfigError(
            f"{key if serving.devices else 'actor'}.devices={devices} doesn't divide into replicas of "
            f"{serving.replica_size}: {key}.parallel.tensor={parallel.tensor} x "
            f"{key}.parallel.pipeline={parallel.pipeline} x {key}.parallel.data={parallel.data}."
        )
    if serving.backend == "vllm":
        check_vllm_options(serving.options, parallel, key)
        return
    for name, size in vars(parallel).items():
        if size > 1:
            raise ConfigError(
                f"{key}.parallel.{name}={size}: the local backend runs each replica on one device. "
                f"For more replicas, raise {key}.devices. To split one, use {key}.backend=vllm."
            )
    parse_options(LocalSamplerOptions, serving.options, f"{key}.options")


def _size(parallel: ParallelConfig) -> int:
    return parallel.tensor * parallel.pipeline * parallel.data


def _sampler_backend(config: Config) -> str:
    cluster = config.cluster
    if config.rollout.backend != "auto":
        return config.rollout.backend
    # Asking torch would take seconds, and this is needed to report a mistake in the settings.
    has_gpu = os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    on_cuda = cluster.device == "cuda" or (cluster.device == "auto" and has_gpu)
    usable = on_cuda and cluster.executor != "inline" and find_spec("vllm") and find_spec("ray")
    return "vllm" if usable or _size(config.rollout.parallel) > 1 else "local"
