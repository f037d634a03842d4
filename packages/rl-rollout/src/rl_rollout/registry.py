"""Finds the class of a sampler backend, and opens the sampler that a `RolloutConfig` describes."""

import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

from rl_config import (
    ClusterConfig,
    ConfigError,
    ModelConfig,
    RolloutConfig,
    Serving,
    installed_sampler,
    parse_options,
)
from rl_config.checks import check_servers, check_serving
from rl_rollout.contract import SamplerClass, SamplerServer, SamplerWorker
from rl_rollout.managed import ManagedSampler
from rl_rollout.opening import join_servers, start_workers

_BUILT_IN = {
    "local": "rl_rollout.local.worker:LocalWorker",
    "vllm": "rl_rollout.vllm.worker:VllmWorker",
    "external": "rl_rollout.external.server:ExternalServer",
}


class SamplerRegistry:
    """The sampler backends, by name.

    Another package adds one with an entry point in the group `rl_rollout.backends`. The entry point has the backend's
    name, and points to a subclass of `SamplerWorker`, or for servers that the user runs of `SamplerServer`.
    """

    @classmethod
    def get_sampler_cls(cls, backend: str) -> SamplerClass:
        sampler: SamplerClass = resolve_name(_BUILT_IN[backend]) if backend in _BUILT_IN else installed_sampler(backend)
        external = sampler.capabilities.external
        base = SamplerServer if external else SamplerWorker
        if not (isinstance(sampler, type) and issubclass(sampler, base)):
            raise ConfigError(
                f"rollout.backend={backend} has capabilities.external={external}, so it must be a subclass of "
                f"rl_rollout.{base.__name__}, which {sampler!r} is not."
            )
        return sampler

    @classmethod
    def check(cls, serving: Serving) -> None:
        """Refuses a backend whose library is missing, or settings that its library would refuse. It starts nothing."""
        serving.require_library()
        if issubclass(sampler := cls.get_sampler_cls(serving.backend), SamplerWorker):
            sampler.check(serving)

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        model: ModelConfig,
        config: RolloutConfig | None = None,
        cluster: ClusterConfig | None = None,
        *,
        weights_folder: str | os.PathLike[str] | None = None,
        routes: bool = False,
    ) -> AsyncIterator[ManagedSampler]:
        """Starts the sampler that `config.backend` names, with the weights of `model`, and ends it afterwards.

        Args:
            model: The model to sample from.
            config: The backend, its devices, layout and options, or its servers.
            cluster: The kind of device, and a Ray cluster to use instead of this machine.
            weights_folder: Where weights are written for external servers, which must see it under the same path.
                Without it they are only sampled from. The other backends need no files.
            routes: Whether requests may ask which experts their tokens took, with `SamplingParams.routes`.
        """
        config = parse_options(RolloutConfig, asdict(config or RolloutConfig()), "rollout")
        cluster = cluster or ClusterConfig()
        if not model.path:
            raise ConfigError("model.path is required.")
        serving = Serving.for_sampler(model, config, cluster, routes)
        check_servers(config, serving)
        check_serving(serving, actor_devices=serving.replica_size)
        cls.check(serving)
        backend = cls.get_sampler_cls(serving.backend)
        with contextlib.ExitStack() as stack:
            if issubclass(backend, SamplerServer):
                folder = None if weights_folder is None else Path(weights_folder)
                yield await join_servers(backend, serving, config, folder, stack)
            else:
                yield start_workers(backend, serving, config, cluster, stack)
