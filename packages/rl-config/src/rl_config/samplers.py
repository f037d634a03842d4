"""The sampler backends and what each can do, as far as it can be known without importing them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rl_config.errors import ConfigError
from rl_config.sections.local_sampler import LocalSamplerOptions
from rl_config.sections.parallel import ParallelConfig
from rl_config.sections.vllm import check_vllm_options, check_vllm_routes, check_vllm_temperature
from rl_config.values import parse_options

SAMPLER_ENTRY_POINTS = "rl_rollout.backends"
"""The group through which other packages add theirs. Each points to a class that has `capabilities`."""


def _refuse_options(options: Mapping[str, Any], parallel: ParallelConfig, key: str) -> None:
    if options:
        raise ConfigError(f"{key}.options.{min(options)} can't apply: this {key}.backend takes no options.")


def _accept_routes(options: Mapping[str, Any], parallel: ParallelConfig, key: str) -> None:
    pass


def _accept_temperature(temperature: float, key: str) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class SamplerCapabilities:
    """What checks, planning and launch need to know about a sampler backend."""

    external: bool = False
    """Its replicas are the user's servers at `rollout.urls`. They take no devices, and read weights from a folder."""
    in_process: bool = False
    """It can run in the driver's process, or in the actor's. Otherwise each replica needs processes on Ray."""
    borrows_model: bool = False
    """In the actor's process it samples from the engine's own model, if the engine lends it."""
    sleeps: bool = False
    """It can free its device, and so take turns on it with other roles."""
    splits_replicas: bool = False
    """A replica may have several devices, as `parallel` describes."""
    takes_media: bool = False
    """A prompt may have images and videos."""
    streams: bool = False
    """It calls a request's `on_ids`. Otherwise an agent that asks for a stream gets each reply in one piece."""
    returns_routes: bool = False
    """Started with `serving.routes`, it tells which experts each token took, as `Generation.routes`."""
    classifies: bool = False
    """It serves sequence classifiers too. Otherwise transformers does."""
    preallocates_cache: bool = False
    """On a GPU it takes all the cache that it is allowed at the start, and is planned for as vLLM is."""
    frees_behind_windows: bool = False
    """It lets go of the keys and values of a sample's own tokens once they lie behind a layer's window."""
    library: str | None = None
    """A module that it needs, which the extra of the same name installs."""
    check_options: Callable[[Mapping[str, Any], ParallelConfig, str], None] = _refuse_options
    """Given `options`, `parallel` and their section's key, raises a `ConfigError` for what it can't honour."""
    check_temperature: Callable[[float, str], None] = _accept_temperature
    """The same for a temperature and its key."""
    check_routes: Callable[[Mapping[str, Any], ParallelConfig, str], None] = _accept_routes
    """As `check_options`, for what keeps it from returning routes."""


def _check_local_options(options: Mapping[str, Any], parallel: ParallelConfig, key: str) -> None:
    parse_options(LocalSamplerOptions, options, f"{key}.options")


SAMPLERS = {
    "local": SamplerCapabilities(
        in_process=True,
        borrows_model=True,
        sleeps=True,
        takes_media=True,
        streams=True,
        returns_routes=True,
        frees_behind_windows=True,
        check_options=_check_local_options,
    ),
    "vllm": SamplerCapabilities(
        sleeps=True,
        splits_replicas=True,
        takes_media=True,
        streams=True,
        returns_routes=True,
        classifies=True,
        preallocates_cache=True,
        library="vllm",
        check_options=check_vllm_options,
        check_temperature=check_vllm_temperature,
        check_routes=check_vllm_routes,
    ),
    # A server that takes weight updates is vLLM too.
    "external": SamplerCapabilities(external=True, check_temperature=check_vllm_temperature),
}
DEFAULT_SAMPLER = "local"
"""What `auto` means, unless the next one is needed or can be used."""
GPU_SAMPLER = "vllm"
"""What `auto` means for replicas of several devices, and for the policy on CUDA if it is installed."""


def sampler_capabilities(backend: str) -> SamplerCapabilities:
    if backend in SAMPLERS:
        return SAMPLERS[backend]
    capabilities: SamplerCapabilities = installed_sampler(backend).capabilities
    return capabilities


def installed_sampler(backend: str) -> Any:
    """The class that another package has registered under this name. This imports its module."""
    from importlib.metadata import entry_points  # Slow to import, and only other packages' backends need it.

    installed = entry_points(group=SAMPLER_ENTRY_POINTS)
    if backend not in installed.names:
        names = ", ".join(sorted({*SAMPLERS, *installed.names}))
        raise ConfigError(
            f"rollout.backend={backend} is not available. Installed backends: {names}. "
            f"A package adds one through the entry point group {SAMPLER_ENTRY_POINTS}."
        )
    target = installed[backend].value
    try:
        sampler = installed[backend].load()
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"rollout.backend={backend} is installed, but {target} can't be imported: {error}") from error
    if not isinstance(getattr(sampler, "capabilities", None), SamplerCapabilities):
        raise ConfigError(f"rollout.backend={backend}: {target} needs `capabilities = SamplerCapabilities(...)`.")
    return sampler


def samplers_with(capability: str) -> str:
    """The built-in backends that have a capability, for a message."""
    return " or ".join(name for name, capabilities in SAMPLERS.items() if getattr(capabilities, capability))
