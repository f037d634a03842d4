"""The rules for `model.quantization` and `offload_optimizer=always`, which only some engines and samplers have."""

from rl_config.backends import BACKENDS
from rl_config.errors import ConfigError
from rl_config.roles import has_sampler
from rl_config.samplers import samplers_with
from rl_config.schema import Config
from rl_config.sections.engine import EngineConfig
from rl_config.sections.model import ModelConfig
from rl_config.serving import sampler_of


def check_features(model: ModelConfig, engine: EngineConfig, key: str) -> None:
    """For the engine with the settings `key`, which is `actor` or `critic`."""
    if engine.offload_optimizer == "always":
        able = [name for name, backend in BACKENDS.items() if backend.host_masters]
        _require_backend(f"{key}.offload_optimizer=always", able, engine, key)
    if not model.quantization:
        return
    section = "critic.model" if key == "critic" else "model"
    given = f"{section}.quantization={model.quantization}"
    _require_backend(given, [name for name, backend in BACKENDS.items() if backend.nf4], engine, key)
    if not model.lora.rank:
        raise ConfigError(f"{given} needs a {section}.lora.rank above 0, since weights in 4 bits can't train.")
    if engine.devices > 1:
        raise ConfigError(
            f"{given} is for one device, and {key}.devices={engine.devices}. Without it, they shard the base."
        )
    if engine.offload_weights:
        raise ConfigError(f"{given} keeps its one copy on the device, so {key}.offload_weights can't be true.")


def check_quantized_sampler(config: Config) -> None:
    if not config.model.quantization or not has_sampler(config):
        return
    given, sampler = f"model.quantization={config.model.quantization}", sampler_of(config)
    if not sampler.capabilities.borrows_model:
        raise ConfigError(
            f"{given} needs rollout.backend={samplers_with('borrows_model')}, which shares the actor's 4 bits. "
            f"rollout.backend={sampler.backend} can't."
        )
    if config.trainer.mode == "rollout_only":
        return
    if not config.cluster.colocate or (config.rollout.devices or 1) > 1:
        apart = f"rollout.devices={config.rollout.devices}" if config.cluster.colocate else "cluster.colocate=false"
        raise ConfigError(f"With {given} the sampler shares the actor's weights on its device, so {apart} can't be.")


def _require_backend(given: str, able: list[str], engine: EngineConfig, key: str) -> None:
    if engine.backend not in able:
        raise ConfigError(
            f"{given} is not available with {key}.backend={engine.backend}. Use {key}.backend={' or '.join(able)}."
        )
