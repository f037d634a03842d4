"""The models and layouts that the `veomni` backend refuses. It is known without importing VeOmni."""

from rl_config import ConfigError, EngineConfig
from rl_controller.models import FAMILIES, ModelInfo

_FAMILIES = [name for name, family in FAMILIES.items() if family.veomni]


def expert_count(info: ModelInfo) -> int:
    """Of one layer. 0 for a dense model."""
    return info.config.num_experts if info.config.model_type == "qwen3_moe" else 0


def check_model(info: ModelInfo, key: str) -> None:
    if (family := info.config.model_type) not in _FAMILIES:
        reason = f"its model_type is {family}, which is none of {', '.join(_FAMILIES)}"
    elif "AutoModelForCausalLM" in getattr(info.config, "auto_map", ()):
        reason = "it comes with its own code, and VeOmni would run other code in its place"
    elif getattr(info.config, "quantization_config", None):
        reason = "it is quantized"
    elif info.special_layers:
        reason = info.special_layers
    else:
        return
    raise ConfigError(f"{key}.backend=veomni can't run this model: {reason}.")


def check_parallel(info: ModelInfo, config: EngineConfig, shard_devices: int | None, key: str) -> None:
    def given(name: str) -> str:
        return f"{key}.parallel.{name}={getattr(config.parallel, name)}"

    for name in ("tensor", "pipeline"):
        if getattr(config.parallel, name) > 1:
            raise ConfigError(
                f"{given(name)} is not available with {key}.backend=veomni, which shards the weights over "
                f"{key}.devices and has {key}.parallel.sequence and {key}.parallel.expert."
            )
    sequence, expert, shards = config.parallel.sequence, config.parallel.expert, shard_devices or config.devices
    if info.heads % sequence or (info.key_heads % sequence and sequence % info.key_heads):
        raise ConfigError(
            f"With {key}.backend=veomni, {given('sequence')} must divide the model's {info.heads} attention heads, "
            f"and divide or be a multiple of its {info.key_heads} key heads."
        )
    if expert > 1 and not expert_count(info):
        raise ConfigError(f"{given('expert')} needs a mixture-of-experts model, and this one has no experts.")
    if expert_count(info) % expert:
        raise ConfigError(f"{given('expert')} must divide the model's {expert_count(info)} experts.")

    among = f"{key}.options.shard_devices={shards}" if shard_devices else f"{key}.devices={shards}"
    for name in ("sequence", "expert"):
        if shards % getattr(config.parallel, name):
            raise ConfigError(f"{given(name)} must divide {among}.")
    if expert > 1:
        rows = (info.hidden_size, 2 * info.config.moe_intermediate_size)
        if info.adapter and info.adapter.experts:
            rows = (info.hidden_size, info.config.moe_intermediate_size)  # The factors have the columns as their rows.
        if any(size % (shards // expert) for size in rows):
            raise ConfigError(
                f"With {among} and {given('expert')}, VeOmni shards each expert over {shards // expert} devices, "
                f"which must divide the {rows[0]} and {rows[1]} rows of its two matrices."
            )
