"""The settings of the `vllm` backend, as far as they can be checked without importing it."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from rl_config.errors import ConfigError
from rl_config.sections.local_sampler import LocalSamplerOptions
from rl_config.sections.parallel import ParallelConfig
from rl_config.values import parse_options

_VLLM_NAMES = {"max_sequences": "max_num_seqs"}
"""vLLM's name for each of the options that it shares with the `local` backend."""
_OWNED = {
    "model revision tokenizer dtype trust_remote_code runner convert hf_overrides hf_config_path pooler_config": (
        "the model's own settings decide it"
    ),
    "*_parallel_size data_parallel_* enable_expert_parallel distributed_executor_backend nnodes node_rank master_*": (
        "{key}.parallel decides it"
    ),
    "gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override": "rollout.memory_fraction decides it",
    "max_model_len": "data.max_prompt_tokens and rollout.max_new_tokens decide it",
    "*generation_config logprobs_mode logits_processors masked_token_ids spec_* speculative_config watermark_config": (
        "samples and their log-probs must be those of the trainer's model and settings"
    ),
    "enable_sleep_mode sleep_preserve_parameter_names worker_* weight_transfer_config enable_lora load_format": (
        "the run loads the weights and puts the engine to sleep itself"
    ),
}


def check_vllm_options(options: Mapping[str, Any], parallel: ParallelConfig, key: str) -> None:
    if parallel.sequence > 1:
        raise ConfigError(f"{key}.parallel.sequence={parallel.sequence} is not available with {key}.backend=vllm.")
    if parallel.expert not in (1, devices := parallel.tensor * parallel.data):
        raise ConfigError(
            f"{key}.parallel.expert={parallel.expert} must be 1 or {devices}: vLLM divides the experts over all of "
            f"{key}.parallel.tensor={parallel.tensor} x {key}.parallel.data={parallel.data}."
        )
    for name in options:
        for patterns, reason in _OWNED.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                raise ConfigError(f"{key}.options.{name} can't be set: {reason.format(key=key)}.")
    shared = {name: value for name, value in options.items() if name in _VLLM_NAMES}
    parse_options(LocalSamplerOptions, shared, f"{key}.options")
    for name in shared:
        if _VLLM_NAMES[name] in options:
            raise ConfigError(f"{key}.options.{_VLLM_NAMES[name]} is vLLM's name for {key}.options.{name}. Give one.")


def check_vllm_routes(options: Mapping[str, Any], parallel: ParallelConfig, key: str) -> None:
    refusal = "is not available with algorithm.routing_replay=sampler: vLLM returns no routes then."
    if parallel.pipeline > 1:
        raise ConfigError(f"{key}.parallel.pipeline={parallel.pipeline} {refusal} Use {key}.parallel.tensor.")
    for name in ("enable_prefix_caching", "enable_return_routed_experts"):
        if options.get(name) is False:
            raise ConfigError(f"{key}.options.{name}=false {refusal}")


def vllm_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as vLLM's engine arguments."""
    arguments = {name: value for name, value in options.items() if name not in _VLLM_NAMES}
    for name, vllm_name in _VLLM_NAMES.items():
        if options.get(name) is not None:
            arguments[vllm_name] = int(options[name])
    return arguments


def check_vllm_temperature(temperature: float, key: str) -> None:
    """vLLM rejects a higher one. It raises a lower one, and its log-probs would then differ from the trainer's."""
    if temperature and not 0.01 <= temperature <= 2:
        raise ConfigError(
            f"{key}={temperature} is outside vLLM's range of 0.01 to 2. Use rollout.backend=local for it."
        )
