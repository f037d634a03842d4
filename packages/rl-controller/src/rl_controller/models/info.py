"""What a model's configuration says about it, read without loading weights."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    vocab_size: int
    layers: int
    hidden_size: int
    query_size: int
    key_size: int
    mlp_size: int
    """The feed-forward width that one token passes through; for a mixture of experts, summed over its experts."""
    context_length: int | None
    stop_ids: frozenset[int]
    unshareable: str | None
    """A feature that the fast path doesn't implement and that a short trial wouldn't show."""

    @classmethod
    def of(cls, config: Any, generation_config: Any = None) -> "ModelInfo":
        text = config.get_text_config()

        def size(*names: str, default: int) -> int:
            values = (value for name in names for value in _settings(text, name))
            return next((value for value in values if isinstance(value, int) and value > 0), default)

        hidden, heads = size("hidden_size", "d_model", default=1), size("num_attention_heads", default=1)
        head_size = size("head_dim", default=hidden // heads)
        expert_size = size("moe_intermediate_size", "intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
        return cls(
            vocab_size=text.vocab_size,
            layers=size("num_hidden_layers", "num_layers", default=1),
            hidden_size=hidden,
            query_size=heads * head_size,
            key_size=size("num_key_value_heads", default=heads) * head_size,
            mlp_size=expert_size * size("num_experts_per_tok", default=1),
            context_length=_rope_limit(text) or size("max_position_embeddings", default=0) or None,
            stop_ids=frozenset(id for source in (config, text, generation_config) for id in _eos_ids(source)),
            unshareable=_unshareable(text),
        )


def _settings(config: Any, name: str) -> list[Any]:
    """The setting's value; or each layer's, where they differ and transformers refuses to give one for all."""
    try:
        return [getattr(config, name, None)]
    except RuntimeError:
        return [getattr(layer, name) for layer in config.per_layer_config]


def _eos_ids(source: Any) -> list[int]:
    ids = getattr(source, "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or [])


def _rope_limit(config: Any) -> int | None:
    # Past this length LongRoPE changes the frequencies of a whole batch, so a result would depend on its neighbours.
    rope = _settings(config, "rope_parameters")[0] or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def _unshareable(config: Any) -> str | None:
    if layer_types := getattr(config, "layer_types", None):
        others = sorted(set(layer_types) - {"full_attention"})
        return f"it has layers of type {', '.join(others)}" if others else None
    limits = [name for name in ("sliding_window", "attention_chunk_size") if any(_settings(config, name))]
    return f"its attention uses {limits[0]}" if limits else None
