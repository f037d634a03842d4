"""The models that a run serves from replicas: the sampler, and each reward model."""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Literal

from rl_config.errors import ConfigError
from rl_config.roles import has_sampler
from rl_config.samplers import (
    DEFAULT_SAMPLER,
    GPU_SAMPLER,
    SAMPLERS,
    SamplerCapabilities,
    sampler_capabilities,
    samplers_with,
)
from rl_config.schema import ClusterConfig, Config
from rl_config.sections.model import LoraConfig, ModelConfig
from rl_config.sections.parallel import ParallelConfig
from rl_config.sections.rollout import RolloutConfig
from rl_config.support.endpoints import check_endpoint


@dataclass(frozen=True, kw_only=True)
class Serving:
    """One served model, with its backend chosen."""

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
    routes: bool = False
    """Whether requests may ask which experts their tokens took."""

    @classmethod
    def for_sampler(
        cls, model: ModelConfig, rollout: RolloutConfig, cluster: ClusterConfig, routes: bool = False
    ) -> "Serving":
        return cls(
            backend=_sampler_backend(model, rollout, cluster, _seems_cuda(cluster)),
            model=replace(model, lora=LoraConfig()),
            parallel=rollout.parallel,
            options=rollout.options,
            devices=rollout.devices or None,
            routes=routes,
        )

    @property
    def replica_size(self) -> int:
        return _size(self.parallel)

    @property
    def capabilities(self) -> SamplerCapabilities:
        return sampler_capabilities(self.backend)

    def require_library(self) -> None:
        """A plan needs no library, so only what is about to start a replica calls this."""
        if (library := self.capabilities.library) and not find_spec(library):
            advice = f"Install rl-rollout[{library}]; in a clone, use `uv run --extra {library} rl ...`."
            raise ConfigError(
                f"{self.key}.backend={self.backend} needs {library}, which is not installed. "
                + (advice if self.backend in SAMPLERS else "Install it.")
            )


def sampler_of(config: Config) -> Serving:
    routes = config.algorithm.routing_replay == "sampler" and has_sampler(config)
    return Serving.for_sampler(config.model, config.rollout, config.cluster, routes)


def sampler_on(config: Config, *, cuda: bool, installed: bool = False) -> str:
    """What `rollout.backend` means on a kind of device. `installed`: there the libraries are, even if not here."""
    return _sampler_backend(config.model, config.rollout, config.cluster, cuda, installed)


def servings(config: Config) -> list[Serving]:
    """The sampler, and then the reward models."""
    found = [sampler_of(config)]
    for index, reward in enumerate(config.reward.models):
        backend: str = reward.backend
        if backend == "auto":
            backend = GPU_SAMPLER if _size(reward.parallel) > 1 else DEFAULT_SAMPLER
        dtype = config.model.dtype if reward.dtype == "auto" else reward.dtype
        serving = Serving(
            name=f"reward.{index}",
            key=f"reward.models.{index}",
            backend=backend,
            model=ModelConfig(path=reward.path, dtype=dtype, trust_remote_code=reward.trust_remote_code),
            task="generate" if reward.judge.prompt else "classify",
            parallel=reward.parallel,
            options=reward.options,
            devices=reward.devices or None,
        )
        found.append(serving)
    return found


def check_serving(serving: Serving, actor_devices: int) -> None:
    """Refuses a layout or an option that the backend can't honour."""
    key, parallel, capabilities = serving.key, serving.parallel, serving.capabilities
    if capabilities.external:
        if parallel != ParallelConfig():
            raise ConfigError(f"{key}.parallel can't apply to {key}.backend={serving.backend}. Give it to the server.")
    elif (devices := serving.devices or actor_devices) % serving.replica_size:
        raise ConfigError(
            f"{key if serving.devices else 'actor'}.devices={devices} doesn't divide into replicas of "
            f"{serving.replica_size}: {key}.parallel.tensor={parallel.tensor} x "
            f"{key}.parallel.pipeline={parallel.pipeline} x {key}.parallel.data={parallel.data}."
        )
    for name, size in vars(parallel).items():
        if size > 1 and not capabilities.splits_replicas:
            raise ConfigError(
                f"{key}.parallel.{name}={size}: the {serving.backend} backend runs each replica on one device. "
                f"For more replicas, raise {key}.devices. "
                f"To split one, use {key}.backend={samplers_with('splits_replicas')}."
            )
    capabilities.check_options(serving.options, parallel, key)
    if serving.routes:
        if not capabilities.returns_routes:
            raise ConfigError(
                f"algorithm.routing_replay=sampler needs the experts that each token took, which "
                f"{key}.backend={serving.backend} doesn't return. Use {key}.backend={samplers_with('returns_routes')}, "
                "or algorithm.routing_replay=true for the trainer's own."
            )
        capabilities.check_routes(serving.options, parallel, key)


def check_servers(rollout: RolloutConfig, sampler: Serving) -> None:
    """Checks the addresses of external servers, and refuses them for a backend that has none."""
    for name in ("urls", "api_key_env"):
        if getattr(rollout, name) and not sampler.capabilities.external:
            raise ConfigError(
                f"rollout.{name} is only for rollout.backend={samplers_with('external')}, not {rollout.backend}."
            )
    for index, url in enumerate(rollout.urls):
        check_endpoint(url, rollout.api_key_env, "rollout", f"urls.{index}")


def _size(parallel: ParallelConfig) -> int:
    return parallel.tensor * parallel.pipeline * parallel.data


def _sampler_backend(
    model: ModelConfig, rollout: RolloutConfig, cluster: ClusterConfig, on_cuda: bool, installed: bool = False
) -> str:
    if rollout.backend != "auto":
        return rollout.backend
    if model.quantization:
        return DEFAULT_SAMPLER  # It alone shares the actor's 4 bits.
    if _size(rollout.parallel) > 1:
        return GPU_SAMPLER
    if not on_cuda or cluster.executor == "inline":
        return DEFAULT_SAMPLER
    if installed or (find_spec(str(SAMPLERS[GPU_SAMPLER].library)) and find_spec("ray")):
        return GPU_SAMPLER
    return DEFAULT_SAMPLER


def _seems_cuda(cluster: ClusterConfig) -> bool:
    """By the settings, or else by this machine. Asking torch or a cluster would delay the report of a mistake."""
    has_gpu = os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return cluster.device == "cuda" or (cluster.device == "auto" and has_gpu)
